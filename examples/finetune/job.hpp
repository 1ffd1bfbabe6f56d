// What a job of the Python front end asks for: the size of its run, its model, and its samples.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "finetune/hub_layout.hpp"
#include "finetune/memory.hpp"
#include "finetune/samples.hpp"

namespace finetune {

using json = nlohmann::json;

inline policy_choice policy_of(const json& job) {
  const json& policy = job["policy"];
  return {policy["storage"], policy["matmul"], policy["update"], policy["state"]};
}

inline run_size size_of(const json& job, const samples& training, const samples& validation) {
  return {.policy = policy_of(job),
          .batches = {training.lengths(), validation.lengths(), job["samples_in_step"],
                      job["ranks"], job["micro_batches"], job["seed"], job["steps"]},
          .context = job["context"],
          .recompute = job["recompute"],
          .lora_rank = job["lora"],
          .base = job["base"],
          .trains_tokens = !job["trained_tokens"].empty(),
          .has_update_flag = !job["update"].is_null(),
          .uses_muon = job["optimizer"] == "muon",
          .has_report = !job["report"].is_null(),
          .is_on_gpu = job["device"] == "gpu"};
}

inline learner_maker maker_for(const json& job) {
  const std::string device = job["device"];
  const std::string policy = policy_of(job).name();
  const std::string base = job["base"];
  if (device == "gpu" && free_gpu_bytes == nullptr)
    throw std::runtime_error(
        "--device gpu: this build is for the CPU; in a clone of lowprec, with nvcc, scripts/demo "
        "finetune makes one for a GPU");
  const auto found = learners().find({device, policy, base});
  if (found != learners().end()) return found->second;
  throw std::runtime_error(
      "this build lacks " + policy + (base == "none" ? "" : " with adapters over " + base) +
      " on the " + device + "; in a clone of lowprec, scripts/demo finetune compiles any choice");
}

// Its weights are not loaded yet.
inline std::unique_ptr<learner> make_learner(const json& job, const hub_layout& layout,
                                             bool saves_logits, const examples::ranks& team) {
  const model_settings for_model{
      job["seed"].get<std::uint64_t>(),
      job["cache_capacity"],
      job["report"].is_null() ? nn::sharing::all : nn::sharing::gradients,
      job["lora"],
      job["lora_alpha"],
      saves_logits,
      [&layout](const std::string& name) { return layout.splits_of(name); },
      job["trained_tokens"]};
  auto made = maker_for(job)(layout.config, for_model, {.threads = job["threads"]}, team);

  const std::set<std::string> adapted = job["adapted"];
  made->restrict_adapters([&](const std::string& layer, std::size_t place) {
    return adapted.contains(layout.projection_in(layer, place));
  });
  for (const json& name : job["keep_as_stored"]) {
    if (!made->keep_as_stored(name))
      throw std::runtime_error("--keep-as-stored: there is no linear layer " + name.dump() +
                               "; --report lists them");
  }
  return made;
}

inline void load_given_model(const json& job, const hub_layout& layout, learner& model) {
  load_pretrained(job["model"], layout, model);
  if (!job["adapter"].is_null()) load_adapter(job["adapter"], layout, model);
}

// The tokens that follow each prompt. It picks them greedily, so that the samples before and after
// differ only by the training.
inline json generate(const json& job, learner& model) {
  const std::vector<std::int32_t> ends = job["end_tokens"];
  json all = json::array();
  for (const json& prompt : job["prompts"]) {
    std::vector<std::int32_t> fresh = prompt["tokens"];
    std::vector<std::int32_t> written;
    for (lp::index_t cached = 0; std::ssize(written) < prompt["most_written"];) {
      const std::vector<float> logits = model.next_logits(fresh, cached);
      cached += std::ssize(fresh);
      fresh = {static_cast<std::int32_t>(std::ranges::max_element(logits) - logits.begin())};
      if (std::ranges::count(ends, fresh[0]) > 0) break;
      written.push_back(fresh[0]);
    }
    all.push_back(written);
  }
  return all;
}

}  // namespace finetune
