// Reading and writing a model as transformers stores it.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/position.hpp"
#include "finetune/learner.hpp"
#include "lowprec/checkpoint.hpp"

namespace finetune {

// GPT-2's matrices are transposed there, and the projections that we join in Llama are apart.
struct hub_layout {
  const model_config& config;
  lp::index_t lora_rank;  // or 0

  lp::stored_as operator()(const std::string& name) const {
    const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
    const auto part = [&](const std::string& ours, const char* theirs, lp::index_t outputs) {
      return lp::stored_part{std::string(name).replace(name.find(ours), ours.size(), theirs),
                             has("lora_A") ? lora_rank : outputs};
    };
    if (has("qkv_proj")) {
      return {.parts = {part("qkv", "q", config.query_width()),
                        part("qkv", "k", config.key_width()),
                        part("qkv", "v", config.key_width())}};
    }
    if (has("gate_up_proj"))
      return {.parts = {part("gate_up", "gate", config.mlp_width),
                        part("gate_up", "up", config.mlp_width)}};
    return {.transposed = has(".c_") && !has("lora_") && name.ends_with(".weight")};
  }

  std::vector<lp::extent> splits_of(const std::string& name) const {
    std::vector<lp::extent> rows;
    for (const lp::stored_part& part : (*this)(name).parts) rows.push_back(part.rows);
    return rows;
  }
};

inline auto as_on_hub(const hub_layout& layout, examples::contents objects) {
  return lp::rearranged(layout, std::move(objects));
}

// `part` is "model", with any adapters merged, or "base", without them, or "adapter", as peft
// stores one.
inline void export_part(const std::string& part, const std::string& folder,
                        const std::string& dtype, const hub_layout& layout, learner& tuned) {
  const auto listed_by = [&](void (learner::*list)(lp::state_list&)) {
    return as_on_hub(layout, {[&tuned, list](lp::state_list& state) { (tuned.*list)(state); }});
  };
  const lp::export_options options{.dtype = dtype};
  if (part == "adapter") {
    lp::export_weights(folder + "/adapter_model.safetensors", options,
                       lp::named("base_model.model", listed_by(&learner::list_adapters)));
  } else {
    lp::export_weights(folder, options,
                       listed_by(part == "base" ? &learner::list_base : &learner::list_model));
  }
}

// Older transformers stored its causal mask and its frequencies.
inline void refuse_unused_weights(const std::string& path, const lp::load_report& report) {
  for (const std::string& name : report.unused) {
    const bool is_constant = name.ends_with(".attn.bias") || name.ends_with(".masked_bias") ||
                             name.ends_with(".inv_freq");
    if (!is_constant && name.find('@') == std::string::npos)
      throw std::runtime_error(std::string(path).append(" has '").append(name).append(
          "', for which config.json has no place"));
  }
}

inline void load_pretrained(const std::string& folder, const hub_layout& layout, learner& tuned) {
  const auto stored = lp::list_tensors(folder);
  const bool is_gpt2 = layout.config.type == model_config::family::gpt2;
  // A model that was saved without its head lacks the first word of each name.
  const std::string prefix = is_gpt2 ? "transformer." : "model.";
  const bool has_prefix =
      std::ranges::any_of(stored, [&](const auto& each) { return each.first.starts_with(prefix); });
  const auto stored_name = [&](const std::string& name) {
    return has_prefix || !name.starts_with(prefix) ? name : name.substr(prefix.size());
  };

  // Master weights keep the digits of a model in fp32 or fp16.
  const auto table =
      stored.find(stored_name(prefix + (is_gpt2 ? "wte.weight" : "embed_tokens.weight")));
  const bool fills_masters = tuned.has_masters() && layout.lora_rank == 0 &&
                             table != stored.end() && table->second.dtype != "BF16";
  auto objects = as_on_hub(layout, {[&](lp::state_list& state) {
                             tuned.list_model(state);
                             if (fills_masters) tuned.list_optimizer(state);
                           }});
  refuse_unused_weights(folder, lp::load(folder, lp::renamed(stored_name, objects)));
  if (!fills_masters) tuned.reload_weights();
}

}  // namespace finetune
