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

  // The hub's name for one of the projections that a layer of ours joins.
  std::string projection_in(const std::string& layer, std::size_t place) const {
    const std::vector<lp::stored_part> parts = (*this)(layer).parts;
    return parts.empty() ? layer : parts[place].name;
  }

  std::vector<lp::extent> splits_of(const std::string& name) const {
    std::vector<lp::extent> rows;
    for (const lp::stored_part& part : (*this)(name).parts) rows.push_back(part.rows);
    return rows;
  }
};

struct hub_projection {
  std::string name;
  std::int64_t inputs;
  std::int64_t outputs;
};

// A block's linear layers, as transformers has them.
inline std::vector<hub_projection> projections_in(const model_config& c, std::int64_t block) {
  if (c.type == model_config::family::gpt2) {
    const std::string name = "transformer.h." + std::to_string(block);
    return {{name + ".attn.c_attn", c.width, 3 * c.width},
            {name + ".attn.c_proj", c.width, c.width},
            {name + ".mlp.c_fc", c.width, c.mlp_width},
            {name + ".mlp.c_proj", c.mlp_width, c.width}};
  }
  const std::string name = "model.layers." + std::to_string(block);
  return {{name + ".self_attn.q_proj", c.width, c.query_width()},
          {name + ".self_attn.k_proj", c.width, c.key_width()},
          {name + ".self_attn.v_proj", c.width, c.key_width()},
          {name + ".self_attn.o_proj", c.query_width(), c.width},
          {name + ".mlp.gate_proj", c.width, c.mlp_width},
          {name + ".mlp.up_proj", c.width, c.mlp_width},
          {name + ".mlp.down_proj", c.mlp_width, c.width}};
}

inline auto as_on_hub(const hub_layout& layout, examples::contents objects) {
  return lp::rearranged(layout, std::move(objects));
}

// peft's names are those of the model within its own wrapper.
inline auto as_in_peft(const hub_layout& layout, examples::contents objects) {
  const auto wrapped = [&layout](const std::string& ours) {
    const std::string name = "base_model.model." + ours;
    lp::stored_as stored = layout(name);
    if (stored.parts.empty()) stored.name = name;
    return stored;
  };
  return lp::rearranged(wrapped, std::move(objects));
}

// `part` is "model", with any adapters merged, or "base", without them, or "adapter", as peft
// stores one. `path` is a folder or a safetensors file.
inline void export_part(const std::string& part, const std::string& path, const std::string& dtype,
                        const hub_layout& layout, learner& tuned) {
  const auto listed_by = [&](void (learner::*list)(lp::state_list&)) {
    return examples::contents{[&tuned, list](lp::state_list& state) { (tuned.*list)(state); }};
  };
  const lp::export_options options{.dtype = dtype};
  if (part == "adapter")
    return lp::export_weights(path, options,
                              as_in_peft(layout, listed_by(&learner::list_adapters)));
  const auto list = part == "base" ? &learner::list_base : &learner::list_model;
  lp::export_weights(path, options, as_on_hub(layout, listed_by(list)));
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
  tuned.read_tokens_from_tables();
  if (!fills_masters) tuned.reload_weights();
}

// The optimizer loads too, so that its master weights keep the digits of an adapter in fp32.
inline void load_adapter(const std::string& path, const hub_layout& layout, learner& tuned) {
  auto objects = as_in_peft(layout, {[&](lp::state_list& state) {
                              tuned.list_adapters(state);
                              if (tuned.has_masters()) tuned.list_optimizer(state);
                            }});
  refuse_unused_weights(path, lp::load(path, objects));
  tuned.write_tokens_to_tables();
  if (!tuned.has_masters()) tuned.reload_weights();
}

}  // namespace finetune
