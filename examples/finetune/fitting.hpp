// Makes a run fit in memory, or says which flags would.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

#include "finetune/memory.hpp"

namespace finetune {

// The same training in less memory, if it needs that. Recomputing comes first, because it changes
// no bit. Micro-batches take memory for the sum of their gradients, so they may not help.
inline run_size fitted(const model_config& config, const run_size& asked, double budget) {
  if (bytes_needed(config, asked) <= budget) return asked;
  run_size trial = asked;
  trial.recompute = true;
  run_size least = trial;
  int& parts = trial.batches.micro_batches;
  const int most_parts = static_cast<int>(trial.batches.batch_size) / trial.batches.ranks;
  while (bytes_needed(config, least) > budget && parts < most_parts) {
    parts = std::min(2 * parts, most_parts);
    if (bytes_needed(config, trial) < bytes_needed(config, least)) least = trial;
  }
  return least;
}

inline double least_bytes(const model_config& config, const run_size& asked, double budget) {
  return bytes_needed(config, fitted(config, asked, budget));
}

// These remedies change the training, so the user must choose. Those that cost least come first.
inline run_size shrunk_to_fit(const model_config& config, const run_size& asked, double budget) {
  run_size run = asked;
  const auto fits = [&] { return least_bytes(config, run, budget) <= budget; };
  if (!fits()) run.batches.ranks = 1;
  const policy_choice leanest{"bfloat16", "block_int8", "stochastic_update", "block8"};
  if (!fits() && run.lora_rank == 0) run.policy = leanest;
  if (!fits()) {
    run.policy = asked.policy.storage == "float" ? leanest : asked.policy;
    run.lora_rank = run.lora_rank > 0 ? run.lora_rank : 8;
    if (!fits()) run.base = "int8";
    if (!fits()) run.base = "nvfp4";
  }
  if (!fits()) run.batches.micro_batches = 1;
  while (!fits() && run.batches.batch_size > 1) run.batches.batch_size /= 2;
  while (!fits() && run.context > 32) {
    run.context /= 2;
    for (auto* lengths : {&run.batches.training, &run.batches.validation}) {
      for (auto& each : *lengths) each = std::min<std::int64_t>(each, run.context);
    }
  }
  return run;
}

[[noreturn]] inline void refuse_for_memory(const model_config& config, const run_size& asked,
                                           double budget) {
  const run_size run = shrunk_to_fit(config, asked, budget);
  const double least = least_bytes(config, run, budget);
  const auto mib = [](double bytes) {
    return std::to_string(std::llround(bytes / (1 << 20))) + " MiB";
  };
  std::string flags;
  if (run.policy.name() != asked.policy.name()) {
    flags += " --precision pure_bf16 --matmul block_int8 --state block8";
    if (asked.has_update_flag) flags += " --update stochastic_update";
  }
  if (run.lora_rank != asked.lora_rank) flags += " --lora 8";
  if (run.base != asked.base) flags += " --base " + run.base;
  if (run.batches.ranks != asked.batches.ranks) flags += " --ranks 1";
  if (run.batches.batch_size != asked.batches.batch_size ||
      run.batches.micro_batches != asked.batches.micro_batches)
    flags += " --batch-size " + std::to_string(run.batches.batch_size) +
             (asked.batches.micro_batches > 1 ? " --gradient-accumulation 1" : "");
  if (run.context != asked.context) flags += " --context " + std::to_string(run.context);
  throw std::runtime_error("this run needs about " + mib(least_bytes(config, asked, budget)) +
                           " of memory, and has " + mib(budget) +
                           (least <= budget ? ". It fits with" : ". It is too large even with") +
                           flags + ", in " + mib(least));
}

}  // namespace finetune
