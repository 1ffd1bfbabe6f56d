// How much memory a run will take, and what would make it fit.
#pragma once

#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "finetune/config.hpp"

namespace finetune {

struct run_size {
  std::string precision;
  bool recompute;
  std::int64_t batch_size;
  std::int64_t context;
  std::int64_t ranks;
};

// Of all ranks together.
inline double bytes_needed(const model_config& c, const run_size& run) {
  const auto real = [](std::int64_t count) { return static_cast<double>(count); };
  const bool is_gpt2 = c.type == model_config::family::gpt2;
  const std::int64_t mlp = (is_gpt2 ? 2 : 3) * c.mlp_width;  // the widths that it passes through
  const double block_weights = real(c.width) * real(c.qkv_width() + c.query_width() + mlp);
  const double weights =
      real(c.blocks) * block_weights +
      real(c.width) * real((c.ties_head ? 1 : 2) * c.vocabulary + (is_gpt2 ? c.max_positions : 0));

  const double number = run.precision == "fp32" ? 4 : 2;
  // A weight, its gradient, any master and two moments.
  const double with_state =
      run.precision == "lean" ? 6.07 : (run.precision == "pure_bf16" ? 8 : 16);
  const double exchanged = run.ranks > 1 ? number : 0;

  // The outputs of a block's layers. Their gradients take as much, for one block at a time.
  const double tokens = std::ceil(real(run.batch_size) / real(run.ranks)) * real(run.context);
  const std::int64_t per_token =
      (is_gpt2 ? 8 : 6) * c.width + (is_gpt2 ? 1 : 2) * c.qkv_width() + c.query_width() + mlp;
  double block = tokens * (real(per_token) * number + real(c.heads) * 8);
  if (run.precision == "mixed_fp8")
    block += block_weights + tokens * real(2 * c.width + c.query_width() + c.mlp_width);
  const double stream = tokens * real(c.width) * number;
  const double blocks =
      run.recompute ? 2 * block + real(c.blocks) * stream : real(c.blocks + 1) * block;

  // A chunk of logits with their gradient, and the arrays before and after the blocks.
  const double head = tokens * 768 * (4 + number) + 10 * stream;
  constexpr double program = 48 << 20;
  constexpr double slack = 1.02;  // what malloc keeps when a batch outgrows the earlier ones
  return slack * real(run.ranks) * (weights * (with_state + exchanged) + blocks + head + program);
}

// The remedies that cost least come first.
inline void check_fits(const model_config& config, const run_size& asked, double budget) {
  run_size run = asked;
  const auto fits = [&] { return bytes_needed(config, run) <= budget; };
  if (fits()) return;
  run.recompute = true;
  if (!fits()) run.ranks = 1;
  if (!fits()) run.precision = "lean";
  while (!fits() && run.batch_size > 1) run.batch_size /= 2;
  while (!fits() && run.context > 32) run.context /= 2;

  const auto mib = [](double bytes) {
    return std::to_string(std::llround(bytes / (1 << 20))) + " MiB";
  };
  std::string flags;
  if (run.precision != asked.precision) flags += " --precision lean";
  if (!asked.recompute) flags += " --recompute";
  if (run.ranks != asked.ranks) flags += " --ranks 1";
  if (run.batch_size != asked.batch_size)
    flags += " --batch-size " + std::to_string(run.batch_size);
  if (run.context != asked.context) flags += " --context " + std::to_string(run.context);
  throw std::runtime_error("this run needs about " + mib(bytes_needed(config, asked)) +
                           " of memory, and has " + mib(budget) +
                           (fits() ? ". It fits with" : ". It is too large even with") + flags +
                           ", in " + mib(bytes_needed(config, run)));
}

}  // namespace finetune
