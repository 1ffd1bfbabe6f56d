// How much memory a run will take.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "finetune/batches.hpp"
#include "finetune/config.hpp"

namespace finetune {

// As policies.py names them.
struct policy_choice {
  std::string storage;
  std::string matmul;
  std::string update;
  std::string state;

  std::string name() const { return storage + '-' + matmul + '-' + update + '-' + state; }
};

struct run_size {
  policy_choice policy;
  batching batches;
  std::int64_t context;
  bool recompute;
  std::int64_t lora_rank;  // or 0
  std::string base;
  bool trains_tokens;
  bool has_update_flag;
  bool uses_muon;
  bool has_report;
  bool is_on_gpu;
};

// In a step that does not recompute. A report must see the layers of every step.
inline std::int64_t most_kept_tokens(const run_size& run) {
  if (run.recompute) return 0;
  return run.has_report ? INT64_MAX : run.batches.most_kept_tokens();
}

// A dense output layer that saves its logits has one product less. That is worth their memory if it
// is at most half of what the layer's own weights take, with their state in floats. It rounds them,
// so `recompute`, which changes no result, has no say.
inline bool saves_logits(const model_config& c, const run_size& run) {
  return run.policy.matmul != "block_int8" && run.policy.state == "float" && run.lora_rank == 0 &&
         !run.is_on_gpu && run.batches.most_kept_tokens() <= 4 * c.width;
}

inline double real(std::int64_t count) { return static_cast<double>(count); }

// The widths that a block's MLP passes through.
inline std::int64_t mlp_widths(const model_config& c) {
  return (c.type == model_config::family::gpt2 ? 2 : 3) * c.mlp_width;
}

// With their gradients and the optimizer's state.
inline double weight_bytes(const model_config& c, const run_size& run) {
  const bool is_gpt2 = c.type == model_config::family::gpt2;
  const std::int64_t mlp = mlp_widths(c);
  const double block_weights = real(c.width) * real(c.qkv_width() + c.query_width() + mlp);
  const double in_blocks = real(c.blocks) * block_weights;
  const double in_tables =
      real(c.width) * real((c.ties_head ? 1 : 2) * c.vocabulary + (is_gpt2 ? c.max_positions : 0));
  const double in_adapters =
      real(c.blocks * run.lora_rank) *
      real((is_gpt2 ? 4 : 7) * c.width + c.qkv_width() + c.query_width() + mlp);

  const auto& [storage, matmul, update, state] = run.policy;
  const double number = storage == "float" ? 4 : 2;
  const double master =
      update == "master_copy" ? 4 : (update == "split_master" || update == "kahan" ? 2 : 0);
  const double moment = state == "float" ? 4 : (state == "bfloat16" ? 2 : 33.0 / 32);
  // A trained weight, its gradient, what ranks exchange, any master, the sum over micro-batches,
  // and its rule's state.
  const bool accumulates = run.batches.micro_batches > 1;
  const double stateless =
      (run.batches.ranks > 1 ? 3 : 2) * number + master + (accumulates ? 4 : 0);
  const double under_adamw = stateless + 2 * moment;
  const double of_matrix = run.uses_muon ? stateless + 6 : under_adamw;
  const double frozen = run.base == "nvfp4" ? 4.5 / 8 : (run.base == "int8" ? 8.5 / 8 : number);
  const double frozen_table = run.trains_tokens ? 2 * number : number;
  // Two copies in int8 serve all micro-batches of a step.
  const double held = accumulates && !run.recompute && matmul == "block_int8" ? 2 : 0;
  return run.lora_rank > 0 ? in_blocks * frozen + in_tables * frozen_table + in_adapters * of_matrix
                           : in_blocks * (of_matrix + held) + in_tables * under_adamw;
}

inline double activation_bytes(const model_config& c, const run_size& run) {
  const bool is_gpt2 = c.type == model_config::family::gpt2;
  const double number = run.policy.storage == "float" ? 4 : 2;

  // Memory stays once a pass has needed it. Validation keeps as little as a step that recomputes.
  const std::int64_t limit = most_kept_tokens(run);
  double kept = 0;
  double recomputed = real(run.batches.most_validation_tokens());
  for (const std::int64_t each : run.batches.step_tokens(run.batches.steps)) {
    double& most = each > limit ? recomputed : kept;
    most = std::max(most, real(each));
  }
  const double tokens = std::max(kept, recomputed);

  // For each token: the outputs of a block's layers, of which no backward reads the branches' ends.
  const std::int64_t outputs = (c.type == model_config::family::llama ? 6 : 8) * c.width +
                               (c.has_qk_norm ? 2 : 1) * c.qkv_width() + c.query_width() +
                               mlp_widths(c);
  const double block = real(outputs + 7 * run.lora_rank) * number + real(c.heads) * 8;
  const double stream = real(c.width) * number;
  const double saved = block - (run.has_report ? 0 : (is_gpt2 ? 4 : 2) * stream);
  // The gradients take as much as the outputs, for one block at a time.
  const double blocks =
      2 * tokens * block + real(c.blocks - 1) * kept * saved + real(c.blocks) * recomputed * stream;

  // A chunk of logits with their gradient, or a sample of them; any that are saved; and the arrays
  // before and after the blocks.
  const double logits = tokens * real(c.vocabulary);
  const double chunk = std::max(tokens * 768, run.is_on_gpu ? std::min(0x1p26, logits) : 0);
  const double sample = run.policy.matmul == "block_int8" ? tokens * 11'500 + logits / 50 : 0;
  const double head = std::max(chunk * (4 + number), sample) +
                      (saves_logits(c, run) ? logits * number : 0) + 10 * tokens * stream;
  return blocks + head;
}

// Of all ranks together.
inline double bytes_needed(const model_config& c, const run_size& run) {
  constexpr double program = 48 << 20;
  constexpr double slack = 1.01;
  return slack * real(run.batches.ranks) *
         (weight_bytes(c, run) + activation_bytes(c, run) + program);
}

}  // namespace finetune
