// A training step of the finetune example's Llama, in SmolLM2-135M's shape, with random weights.
#include <random>

#include "finetune/llama.hpp"
#include "gpu/device_work.cuh"

namespace gpu_bench {

finetune::model_config smollm2(const device_work& w) {
  finetune::model_config c{};
  c.type = finetune::model_config::family::llama;
  c.vocabulary = w.shrunk(49152);
  c.blocks = w.shrunk(30);
  c.key_heads = w.shrunk(3);
  c.heads = 3 * c.key_heads;
  c.head_width = 64;
  c.width = c.query_width();
  c.mlp_width = w.shrunk(1536);
  c.max_positions = 8192;
  c.eps = 1e-5F;
  c.ties_head = true;
  c.frequencies = lp::nn::rotary_frequencies(c.head_width, 100000);
  return c;
}

finetune::indices on_device(device_work& w, const std::vector<std::int32_t>& values) {
  auto& there = w.keep<lp::buffer<std::int32_t, lp::gpu>>(std::ssize(values), w.gpu);
  there.copy_from(values.data(), values.size());
  return lp::view(there);
}

// By all programs. The host model has no such count.
std::int64_t mebibytes_in_use() {
  std::size_t unused = 0;
  std::size_t total = 0;
#if defined(__CUDACC__)
  check(cudaMemGetInfo(&unused, &total));
#endif
  return static_cast<std::int64_t>((total - unused) >> 20U);
}

// The ignored labels come first in each sequence, as those of a prompt do.
void llama_step(device_work& w, index_t sequences, index_t full_length, index_t percent_ignored) {
  using P = lp::mixed_bf16;
  constexpr std::int32_t ignored_label = -100;
  const finetune::model_config config = smollm2(w);
  const index_t length = w.shrunk(full_length);

  std::mt19937 generator(0);
  std::uniform_int_distribution<std::int32_t> any_token(
      0, static_cast<std::int32_t>(config.vocabulary - 1));
  std::vector<std::int32_t> host_tokens;
  std::vector<std::int32_t> host_positions;
  std::vector<std::int32_t> host_labels;
  for (index_t row = 0; row < w.shrunk(sequences) * length; ++row) {
    const bool is_ignored = row % length < length * percent_ignored / 100;
    host_tokens.push_back(any_token(generator));
    host_positions.push_back(static_cast<std::int32_t>(row % length));
    host_labels.push_back(is_ignored ? ignored_label : any_token(generator));
  }
  const finetune::indices tokens = on_device(w, host_tokens);
  const finetune::indices positions = on_device(w, host_positions);
  const finetune::indices labels = on_device(w, host_labels);

  const std::int64_t memory_before = mebibytes_in_use();
  finetune::model_settings chosen{};
  chosen.shares = lp::nn::sharing::all;
  auto& model = w.keep<finetune::llama<P, finetune::all_trained, lp::gpu>>(config, chosen, w.gpu);
  lp::fill_normal(w.gpu, model.embed_tokens.weight().values(), 0.02F, {.step = 0});
  auto& opt = w.keep<lp::optimizer<P, lp::adamw, lp::gpu>>(lp::adamw{.lr = 1e-6F},
                                                           lp::scaler_settings{}, w.gpu);
  model.add_to(opt);
  require_applied_steps(w, opt);

  const auto step = [=, &model, &opt] {
    constexpr auto phase = lp::nn::phase::training;
    model.lm_head.forward(model.forward(tokens, positions, {length, phase}), labels, phase);
    model.backward(model.lm_head.backward(opt.loss_scale_ptr()));
    opt.step({.clip_norm = 1});
  };
  w.contenders["lowprec eager"] = step;
  w.facts["launches"] = w.enter_replayed("lowprec replayed", step);
  // Layers keep their memory from step to step, so this is also the peak.
  w.facts["MiB"] = mebibytes_in_use() - memory_before;
}

// The peer reads the numbers from the name.
const entry llama_works[] = {{"llama step 8x1024", llama_step, 8, 1024, 0},
                             {"llama step 8x1024, 80% ignored", llama_step, 8, 1024, 80},
                             {"llama step 12x300", llama_step, 12, 300, 0}};

}  // namespace gpu_bench
