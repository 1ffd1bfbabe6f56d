// A model with its optimizer, whatever its family, policy and device.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/ranks.hpp"
#include "common/settings.hpp"
#include "finetune/model.hpp"

namespace finetune {

inline constexpr std::int32_t ignored_label = -100;

// Sequences that lie end to end, with no padding. Each label is the next token, if that counts.
struct batch {
  std::vector<std::int32_t> tokens;
  std::vector<std::int32_t> labels;
  lp::index_t length;                      // of every sequence, unless there are offsets
  std::vector<std::int32_t> offsets = {};  // at which sequences of any lengths start

  // Within its own sequence.
  lp::index_t position_of(lp::index_t row) const {
    return offsets.empty() ? row % length : row - *(std::ranges::upper_bound(offsets, row) - 1);
  }
};

// A step's loss is the sum of those of its micro-batches, each times its `weight`.
struct micro_batch {
  batch sequences;
  float weight;
  bool recomputes;  // its activations, which changes no result
};

struct step_outcome {
  float loss;
  bool is_applied;
};

class learner {
 public:
  virtual ~learner() = default;

  // The mean over the labels that count, in evaluation.
  virtual float loss(const batch& part) = 0;
  virtual step_outcome step(std::span<const micro_batch> parts, float lr) = 0;
  // Of the token that follows these, which follow `cached` earlier ones.
  virtual std::vector<float> next_logits(const std::vector<std::int32_t>& tokens,
                                         lp::index_t cached) = 0;

  // Adds the trained weights to the optimizer, which generating does not need.
  virtual void prepare_training(bool uses_muon) = 0;
  // Takes the adapter from each projection that `has_adapter` does not name. It is given a layer,
  // and the place of a projection among those that the layer joins.
  virtual void restrict_adapters(
      const std::function<bool(const std::string&, std::size_t)>& has_adapter) = 0;
  // Returns whether it has a layer of that name with products.
  virtual bool keep_as_stored(const std::string& name) = 0;

  virtual void list_model(lp::state_list& state) = 0;
  virtual void list_adapters(lp::state_list& state) = 0;
  virtual void list_base(lp::state_list& state) = 0;  // the model without its adapters
  virtual void list_optimizer(lp::state_list& state) = 0;
  virtual bool has_masters() const = 0;  // or compensations
  virtual void reload_weights() = 0;
  // The trained tokens have copies of their embeddings. After a load, one side follows the other.
  virtual void read_tokens_from_tables() = 0;
  virtual void write_tokens_to_tables() = 0;
  virtual void distribute(const examples::ranks& team) = 0;
  virtual std::vector<lp::diagnostics> watch(const std::string& name) = 0;
  virtual std::uint64_t seed() const = 0;
};

using learner_maker = std::unique_ptr<learner> (*)(const model_config&, const model_settings&,
                                                   const examples::settings&,
                                                   const examples::ranks&);

// By device, policy and base. Each joins from its own object file.
inline std::map<std::array<std::string, 3>, learner_maker>& learners() {
  static std::map<std::array<std::string, 3>, learner_maker> all;
  return all;
}

// The memory that so many ranks have on their GPUs. Null in a build for the CPU alone.
inline std::size_t (*free_gpu_bytes)(int rank_count) = nullptr;

}  // namespace finetune
