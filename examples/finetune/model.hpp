// What the families of models share.
#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "finetune/config.hpp"
#include "lowprec/lowprec.hpp"

namespace finetune {

namespace lp = lowprec;
namespace nn = lowprec::nn;

// A row for each position of each sequence.
template <class P>
using activations = lp::array_view<const typename P::activation, 2>;
template <class P>
using stream = nn::residual_stream<P>;
using indices = lp::array_view<const std::int32_t, 1>;

struct model_settings {
  lp::counter seed;
  lp::index_t cache_capacity;
  nn::sharing shares;
  lp::index_t lora_rank;  // or 0
  float lora_alpha;
  bool saves_logits;
  // The rows of the hub's tensors that a tensor of ours joins, or none.
  std::function<std::vector<lp::extent>(const std::string&)> splits_of;
  std::vector<lp::index_t> trained_tokens;  // whose embeddings are trained beside the adapters
};

// A model's `Base` is this, or the format of the frozen weights under its adapters.
struct all_trained {};

// A linear layer within a block. `splits` are the outputs of the projections that it joins.
template <class P, class Base, class Exec>
auto projection(const std::string& name, lp::index_t inputs, const std::vector<lp::extent>& splits,
                bool bias, const model_settings& chosen, const Exec& exec) {
  const lp::index_t outputs = std::accumulate(splits.begin(), splits.end(), lp::index_t{0});
  if constexpr (std::same_as<Base, all_trained>) {
    return nn::linear<P, Exec>(name, inputs, outputs, {bias}, exec);
  } else {
    return nn::lora_linear<P, Base, Exec>(name, inputs, outputs,
                                          {.r = chosen.lora_rank,
                                           .alpha = chosen.lora_alpha,
                                           .bias = bias,
                                           .splits = splits,
                                           .seed = chosen.seed},
                                          exec);
  }
}

template <class P, class Base, class Exec>
using linear = decltype(projection<P, Base>("", 0, {}, false, {}, std::declval<Exec>()));

// One forward pass over sequences that start at `offsets`, or else all have one `length`. In
// generation, they follow `cached` positions.
struct pass {
  lp::index_t length;
  indices offsets;
  nn::phase phase;
  bool generates = false;
  lp::index_t cached = 0;
};

// Causal attention, with its cache for generation.
template <class P, class Exec>
struct self_attention : nn::module<self_attention<P, Exec>> {
  nn::causal_attention<P, Exec> attention;
  nn::kv_cache<P, Exec> cache;

  self_attention(const std::string& name, const model_config& config, const model_settings& chosen,
                 const Exec& exec)
      : attention(name, settings(config, chosen), exec), cache(chosen.cache_capacity, exec) {}

  // With rotary positions, and within a sliding window unless that is 0.
  self_attention(const std::string& name, const model_config& config, const model_settings& chosen,
                 const nn::rotary_table<Exec>& angles, lp::index_t window)
      : attention(name, settings(config, chosen, window), angles),
        cache(chosen.cache_capacity, angles.executor()) {}

  static nn::attention_settings settings(const model_config& config, const model_settings& chosen,
                                         lp::index_t window = 0) {
    return {.heads = config.heads,
            .key_heads = config.key_heads,
            .scale = config.attention_scale,
            .dropout = config.attention_dropout,
            .seed = chosen.seed,
            .window = window};
  }

  auto parts() { return std::tie(attention); }

  activations<P> forward(activations<P> qkv, const pass& now) {
    if (now.offsets.size() > 0) return attention.forward(qkv, now.offsets, now.phase);
    if (!now.generates) return attention.forward(qkv, now.length, now.phase);
    if (now.cached == 0) cache.clear();
    return attention.forward(qkv, now.length, cache);
  }

  activations<P> backward(activations<P> dy) { return attention.backward(dy); }
};

template <class P, class Exec>
nn::linear_cross_entropy<P, Exec> language_model_head(const model_config& config,
                                                      const model_settings& chosen,
                                                      nn::embedding<P, Exec>& tokens) {
  const nn::linear_cross_entropy_settings settings{.seed = chosen.seed,
                                                   .recompute_logits = !chosen.saves_logits};
  if (config.ties_head) return {"lm_head", tokens.weight(), settings};
  return {"lm_head", config.width, config.vocabulary, settings, tokens.executor()};
}

}  // namespace finetune
