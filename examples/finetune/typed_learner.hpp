// The learner of one model, policy and device.
#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "finetune/gemma.hpp"
#include "finetune/gpt2.hpp"
#include "finetune/learner.hpp"
#include "finetune/llama.hpp"
#include "finetune/trainer.hpp"

namespace finetune {

// What --precision, --matmul, --update and --state choose together. policies.py has the presets.
template <class Storage, class Matmul, class Update, class State>
struct policy {
  using weight = Storage;
  using gradient = Storage;
  using activation = Storage;
  using matmul = Matmul;
  using update = Update;
  using state = State;
  using scaler =
      std::conditional_t<std::same_as<Storage, lp::half>, lp::dynamic_scaler, lp::no_scaler>;
};

// The values of --base.
namespace bases {
using none = all_trained;
using bf16 = lp::as_stored;
using int8 = lp::int8_blocks;
using nvfp4 = lp::nvfp4_blocks;
}  // namespace bases

template <class Model, class P, class Exec>
class typed_learner final : public learner {
 public:
  typed_learner(const model_config& config, const model_settings& chosen,
                const examples::settings& run, const Exec& exec)
      : trainer_(config, chosen, run.lr, exec), chosen_(chosen), last_logits_(0, exec) {
    if (chosen.lora_rank == 0) return;
    model_.requires_grad(false);
    for_each_adapted([](auto& layer) {
      layer.lora_a().requires_grad(true), layer.lora_b().requires_grad(true);
    });
    if (chosen.trained_tokens.empty()) return;
    trainer_.tokens.emplace_back(model_.embedding(), chosen.trained_tokens);
    if (!config.ties_head) trainer_.tokens.emplace_back(model_.lm_head, chosen.trained_tokens);
  }

  void prepare_training(bool uses_muon) override {
    if (uses_muon) optimizer_.use_muon(Model::block_prefix, chosen_.splits_of);
    model_.add_to(optimizer_);
    for (auto& each : trainer_.tokens) each.add_to(optimizer_);
  }

  // An adapter whose two factors are both zero has no gradient, and so stays zero. B starts so.
  void restrict_adapters(
      const std::function<bool(const std::string&, std::size_t)>& has_adapter) override {
    for_each_adapted([&](auto& layer) {
      const auto a = layer.lora_a().values();
      const lp::index_t rank = chosen_.lora_rank;
      for (lp::index_t row = 0; row < a.extent(0); row += rank) {
        if (!has_adapter(layer.name(), static_cast<std::size_t>(row / rank)))
          lp::fill(layer.executor(), lp::view(&a(row, 0), rank * a.extent(1)), 0);
      }
    });
  }

  float loss(const batch& part) override {
    model_.blocks().set_recompute(true);  // with no backward, that only saves memory
    trainer_.stage(part);
    trainer_.launch_loss(nn::phase::evaluation, trainer_.staged_labels());
    return model_.lm_head.value();
  }

  step_outcome step(std::span<const micro_batch> parts, float lr) override {
    float earlier = 0;
    for (const micro_batch& each : parts) {
      model_.blocks().set_recompute(each.recomputes);
      trainer_.stage(each.sequences);
      trainer_.launch_gradients(each.weight, trainer_.staged_labels());
      if (parts.size() > 1) optimizer_.for_each([](auto& own) { own.accumulate(); });
      if (&each != &parts.back()) earlier += each.weight * model_.lm_head.value();
    }
    optimizer_.for_each([lr](auto& own) { own.rule().lr = lr; });
    trainer_.launch_update();
    const auto [last, is_applied] = trainer_.outcome();
    return {earlier + parts.back().weight * last, is_applied};
  }

  std::vector<float> next_logits(const std::vector<std::int32_t>& tokens,
                                 lp::index_t cached) override {
    model_.blocks().set_recompute(true);
    trainer_.stage({tokens, {}, std::ssize(tokens)}, cached);
    const auto hidden = trainer_.launch_generation(cached);
    const auto logits =
        model_.lm_head.logits(lp::view(&hidden(hidden.extent(0) - 1, 0), 1, hidden.extent(1)));
    lp::convert(last_logits_.executor(), logits, last_logits_.shaped(logits.shape()));
    std::vector<float> on_host(static_cast<std::size_t>(logits.size()));
    last_logits_.copy_to(on_host.data(), on_host.size());
    return on_host;
  }

  bool keep_as_stored(const std::string& name) override {
    bool is_found = false;
    model_.for_each_layer([&](auto& layer) {
      if constexpr (requires { layer.keep_as_stored(); }) {
        if (layer.name() == name) layer.keep_as_stored(), is_found = true;
      }
    });
    return is_found;
  }

  void list_model(lp::state_list& state) override { state.add(model_); }
  void list_adapters(lp::state_list& state) override {
    for_each_adapted([&](auto& layer) { state.add(layer.adapter()); });
    for (auto& each : trainer_.tokens) state.add(each.rows());
  }
  void list_base(lp::state_list& state) override {
    model_.for_each_layer([&](auto& layer) {
      if constexpr (requires { layer.base_layer(); }) {
        state.add(layer.base_layer());
      } else {
        state.add(layer);
      }
    });
  }
  void list_optimizer(lp::state_list& state) override { state.add(optimizer_); }
  bool has_masters() const override {
    return !std::same_as<typename P::update, lp::stochastic_update> &&
           !std::same_as<typename P::update, lp::direct_update>;
  }
  void reload_weights() override {
    optimizer_.for_each([](auto& each) { each.reload_weights(); });
  }
  void read_tokens_from_tables() override {
    for (auto& each : trainer_.tokens) each.read_from_table();
  }
  void write_tokens_to_tables() override {
    for (auto& each : trainer_.tokens) each.write_to_table();
  }
  void distribute(const examples::ranks& team) override {
    optimizer_.for_each([&](auto& each) { lp::distribute(each, team); });
  }
  std::vector<lp::diagnostics> watch(const std::string& name) override {
    return trainer_.watch(name);
  }
  std::uint64_t seed() const override { return optimizer_.primary.seed(); }

 private:
  void for_each_adapted(const auto& f) {
    model_.for_each_layer([&](auto& layer) {
      if constexpr (requires { layer.adapter(); }) f(layer);
    });
  }

  trainer<Model, P, Exec> trainer_;
  model_settings chosen_;
  Model& model_ = trainer_.model;
  examples::optimizers<P, lp::adamw, Exec>& optimizer_ = trainer_.optimizer;
  lp::buffer<float, Exec> last_logits_;
};

template <class P, class Base, class Device>
struct offer {
  offer(const char* policy_name, const char* base) noexcept {
    learners()[{Device::name, policy_name, base}] = make;
    if constexpr (requires { Device::free_bytes(1); }) free_gpu_bytes = Device::free_bytes;
  }

  static std::unique_ptr<learner> make(const model_config& config, const model_settings& for_model,
                                       const examples::settings& chosen,
                                       const examples::ranks& team) {
    auto exec = Device::executor(chosen, team);
    using Exec = decltype(exec);
    const auto of = [&]<class Model>(std::type_identity<Model>) -> std::unique_ptr<learner> {
      return std::make_unique<typed_learner<Model, P, Exec>>(config, for_model, chosen, exec);
    };
    using family = model_config::family;
    if (config.type == family::gpt2) return of(std::type_identity<gpt2<P, Base, Exec>>{});
    if (config.type == family::gemma) return of(std::type_identity<gemma<P, Base, Exec>>{});
    return of(std::type_identity<llama<P, Base, Exec>>{});
  }
};

}  // namespace finetune
