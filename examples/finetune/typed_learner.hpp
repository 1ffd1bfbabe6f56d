// The training step, under any policy.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/example.hpp"
#include "common/optimizers.hpp"
#include "finetune/gpt2.hpp"
#include "finetune/learner.hpp"
#include "finetune/llama.hpp"

namespace finetune {

// The presets, and one more.
using lp::fast_bf16, lp::fp32, lp::mixed_bf16, lp::mixed_fp16, lp::mixed_fp8, lp::mixed_int8,
    lp::pure_bf16;
struct lean : lp::pure_bf16 {
  using state = lp::block8;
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
      : model_(config, chosen, exec),
        optimizer_({.lr = run.lr}, {}, chosen.seed, exec),
        tokens_(0, exec),
        positions_(0, exec),
        labels_(0, exec) {
    if (chosen.lora_rank > 0) {
      model_.requires_grad(false);
      for_each_adapted([](auto& layer) {
        layer.lora_a().requires_grad(true), layer.lora_b().requires_grad(true);
      });
    }
    if (run.optimizer == "muon") optimizer_.use_muon(Model::block_prefix, chosen.splits_of);
    model_.add_to(optimizer_);
  }

  float loss(const batch& part, nn::phase phase) override {
    model_.lm_head.forward(forward(part.tokens, {part.length, phase}), sent(part.labels, labels_),
                           phase);
    return model_.lm_head.value();
  }

  bool step(float weight) override {
    model_.backward(model_.lm_head.backward(optimizer_.primary.loss_scale_ptr(), weight));
    if (!watchers_.empty()) watchers_[0].observe_layers(model_);
    return optimizer_.step({.clip_norm = 1}).applied();
  }

  std::vector<float> next_logits(const std::vector<std::int32_t>& tokens,
                                 lp::index_t cached) override {
    const auto hidden = forward(tokens, {std::ssize(tokens), nn::phase::evaluation, true, cached});
    const auto logits =
        model_.lm_head.logits(lp::view(&hidden(hidden.extent(0) - 1, 0), 1, hidden.extent(1)));
    lp::convert(tokens_.executor(), logits, last_logits_.shaped(logits.shape()));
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
  bool has_masters() const override { return std::same_as<typename P::update, lp::master_copy>; }
  void reload_weights() override {
    optimizer_.for_each([](auto& each) { each.reload_weights(); });
  }
  void distribute(const examples::ranks& team) override {
    optimizer_.for_each([&](auto& each) { lp::distribute(each, team); });
  }
  std::vector<lp::diagnostics> watch(const std::string& name) override {
    return watchers_ = optimizer_.watch(name);
  }
  std::uint64_t seed() const override { return optimizer_.primary.seed(); }

 private:
  void for_each_adapted(const auto& f) {
    model_.for_each_layer([&](auto& layer) {
      if constexpr (requires { layer.adapter(); }) f(layer);
    });
  }

  static indices sent(const std::vector<std::int32_t>& values,
                      lp::buffer<std::int32_t, Exec>& memory) {
    const indices there = memory.shaped({std::ssize(values)});
    memory.copy_from(values.data(), values.size());
    return there;
  }

  activations<P> forward(const std::vector<std::int32_t>& tokens, const pass& now) {
    std::vector<std::int32_t> positions;
    while (positions.size() < tokens.size())
      positions.push_back(
          static_cast<std::int32_t>(now.cached + std::ssize(positions) % now.length));
    return model_.forward(sent(tokens, tokens_), sent(positions, positions_), now);
  }

  Model model_;
  examples::optimizers<P, lp::adamw, Exec> optimizer_;
  std::vector<lp::diagnostics> watchers_;
  lp::buffer<std::int32_t, Exec> tokens_;
  lp::buffer<std::int32_t, Exec> positions_;
  lp::buffer<std::int32_t, Exec> labels_;
  lp::buffer<float, Exec> last_logits_{0, tokens_.executor()};
};

template <class P, class Base, class Device>
struct offer {
  offer(const char* precision, const char* base) noexcept {
    learners()[{Device::name, precision, base}] = make;
  }

  static std::unique_ptr<learner> make(const model_config& config, const model_settings& for_model,
                                       const examples::settings& chosen,
                                       const examples::ranks& team) {
    auto exec = Device::executor(chosen, team);
    using Exec = decltype(exec);
    if (config.type == model_config::family::gpt2)
      return std::make_unique<typed_learner<gpt2<P, Base, Exec>, P, Exec>>(config, for_model,
                                                                           chosen, exec);
    return std::make_unique<typed_learner<llama<P, Base, Exec>, P, Exec>>(config, for_model, chosen,
                                                                          exec);
  }
};

}  // namespace finetune
