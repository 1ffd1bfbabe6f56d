// A training step of the finetune example's Llama, in SmolLM2-135M's shape, with random weights.
#include <random>

#include "common/on_gpu.cuh"
#include "finetune/llama.hpp"
#include "finetune/trainer.hpp"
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

// The ignored labels come first in each sequence, as those of a prompt do.
finetune::batch random_batch(index_t vocabulary, index_t sequences, index_t length,
                             index_t percent_ignored) {
  std::mt19937 generator(0);
  std::uniform_int_distribution<std::int32_t> any_token(0,
                                                        static_cast<std::int32_t>(vocabulary - 1));
  finetune::batch made{{}, {}, length};
  for (index_t row = 0; row < sequences * length; ++row) {
    const bool is_ignored = row % length < length * percent_ignored / 100;
    made.tokens.push_back(any_token(generator));
    made.labels.push_back(is_ignored ? finetune::ignored_label : any_token(generator));
  }
  return made;
}

// By all programs.
std::int64_t mebibytes_in_use() {
  std::size_t unused = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&unused, &total));
  return static_cast<std::int64_t>((total - unused) >> 20U);
}

// As in the example, each step sends its batch and waits for its loss.
void llama_step(device_work& w, index_t sequences, index_t length, index_t percent_ignored) {
  using P = lp::mixed_bf16;
  using trainer = finetune::trainer<finetune::llama<P, finetune::all_trained, lp::gpu>, P, lp::gpu>;
  const finetune::model_config config = smollm2(w);
  const finetune::batch batch =
      random_batch(config.vocabulary, w.shrunk(sequences), w.shrunk(length), percent_ignored);

  const std::int64_t memory_before = mebibytes_in_use();
  finetune::model_settings chosen{};
  chosen.shares = lp::nn::sharing::all;
  auto& training = w.keep<trainer>(config, chosen, 1e-6F, w.gpu);
  lp::fill_normal(w.gpu, training.model.embed_tokens.weight().values(), 0.02F, {.step = 0});
  training.model.add_to(training.optimizer);
  require_applied_steps(w, training.optimizer.primary);

  const std::function<void()> launch = [&training] { training.launch_step(); };
  const auto step_by = [&](const std::function<void()>& launching) {
    return [=, &training] {
      training.stage(batch);
      launching();
      (void)training.outcome();
    };
  };
  training.stage(batch);
  auto& graph = w.keep<captured>(launch);
  w.wait();  // before the batch is staged again
  w.contenders["lowprec eager"] = step_by(launch);
  w.contenders["lowprec replayed"] = step_by([&graph] { graph.replay(); });
  w.facts["launches"] = graph.nodes();
  // Layers keep their memory from step to step, so this is also the peak.
  w.facts["MiB"] = mebibytes_in_use() - memory_before;
}

// The peer reads the numbers from the name.
const entry llama_works[] = {{"llama step 8x1024", llama_step, 8, 1024, 0},
                             {"llama step 8x1024, 80% ignored", llama_step, 8, 1024, 80},
                             {"llama step 12x300", llama_step, 12, 300, 0}};

}  // namespace gpu_bench
