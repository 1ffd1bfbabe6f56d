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
  std::int64_t lora_rank;  // or 0
  std::string base;
  bool uses_muon;
  bool has_report;
};

// Of all ranks together.
inline double bytes_needed(const model_config& c, const run_size& run) {
  const auto real = [](std::int64_t count) { return static_cast<double>(count); };
  const bool is_gpt2 = c.type == model_config::family::gpt2;
  const std::int64_t mlp = (is_gpt2 ? 2 : 3) * c.mlp_width;  // the widths that it passes through
  const double block_weights = real(c.width) * real(c.qkv_width() + c.query_width() + mlp);
  const double in_blocks = real(c.blocks) * block_weights;
  const double in_tables =
      real(c.width) * real((c.ties_head ? 1 : 2) * c.vocabulary + (is_gpt2 ? c.max_positions : 0));
  const double in_adapters =
      real(c.blocks * run.lora_rank) *
      real((is_gpt2 ? 4 : 7) * c.width + c.qkv_width() + c.query_width() + mlp);

  const double number = run.precision == "fp32" ? 4 : 2;
  // A trained weight, its gradient, any master, what ranks exchange, and its rule's state.
  const bool is_pure = run.precision == "lean" || run.precision == "pure_bf16";
  const double stateless = (is_pure ? 4 : 8) + (run.ranks > 1 ? number : 0);
  const double under_adamw = stateless + (run.precision == "lean" ? 2.07 : (is_pure ? 4 : 8));
  const double of_matrix = run.uses_muon ? stateless + 6 : under_adamw;
  const double frozen = run.base == "nvfp4" ? 4.5 / 8 : (run.base == "int8" ? 8.5 / 8 : number);
  const double weights = run.lora_rank > 0
                             ? in_blocks * frozen + in_tables * number + in_adapters * of_matrix
                             : in_blocks * of_matrix + in_tables * under_adamw;

  // The outputs of a block's layers. Their gradients take as much, for one block at a time.
  const double tokens = std::ceil(real(run.batch_size) / real(run.ranks)) * real(run.context);
  const std::int64_t per_token =
      (is_gpt2 ? 8 : 6) * c.width + c.qkv_width() + c.query_width() + mlp;
  const double block = tokens * (real(per_token + 7 * run.lora_rank) * number + real(c.heads) * 8);
  const double stream = tokens * real(c.width) * number;
  // No backward reads the ends of the branches.
  const double unsaved = run.has_report ? 0 : (is_gpt2 ? 4 : 2) * stream;
  const double blocks = block + (run.recompute ? block + real(c.blocks) * stream
                                               : real(c.blocks) * (block - unsaved));

  // A chunk of logits with their gradient, and the arrays before and after the blocks.
  const double head = tokens * 768 * (4 + number) + 10 * stream;
  constexpr double program = 48 << 20;
  constexpr double slack = 1.02;  // what malloc keeps when a batch outgrows the earlier ones
  return slack * real(run.ranks) * (weights + blocks + head + program);
}

// The remedies that cost least come first.
inline void check_fits(const model_config& config, const run_size& asked, double budget) {
  run_size run = asked;
  const auto fits = [&] { return bytes_needed(config, run) <= budget; };
  if (fits()) return;
  run.recompute = true;
  if (!fits()) run.ranks = 1;
  if (!fits() && run.lora_rank == 0) run.precision = "lean";
  if (!fits()) {
    run.precision = asked.precision == "fp32" ? "lean" : asked.precision;
    run.lora_rank = run.lora_rank > 0 ? run.lora_rank : 8;
    if (!fits()) run.base = "int8";
    if (!fits()) run.base = "nvfp4";
  }
  while (!fits() && run.batch_size > 1) run.batch_size /= 2;
  while (!fits() && run.context > 32) run.context /= 2;

  const auto mib = [](double bytes) {
    return std::to_string(std::llround(bytes / (1 << 20))) + " MiB";
  };
  std::string flags;
  if (run.precision != asked.precision) flags += " --precision lean";
  if (!asked.recompute) flags += " --recompute";
  if (run.lora_rank != asked.lora_rank) flags += " --lora 8";
  if (run.base != asked.base) flags += " --base " + run.base;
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
