// Gemma 3's text model (Gemma Team, 2025). It has Llama's attention, and a norm at each end of each
// branch. Most blocks attend only within a sliding window. The names are transformers'.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>

#include "finetune/geglu.hpp"
#include "finetune/llama.hpp"

namespace finetune {

inline nn::rms_norm_settings gemma_norm(const model_config& c) {
  return {.eps = c.eps, .zero_centered = true};
}

template <class P, class Base, class Exec>
struct gemma_block : nn::module<gemma_block<P, Base, Exec>> {
  nn::rms_norm<P, Exec> before_attention;
  llama_attention<P, Base, Exec> self_attn;
  nn::rms_norm<P, Exec> after_attention;

  nn::rms_norm<P, Exec> before_mlp;
  linear<P, Base, Exec> gate_up_proj;
  geglu<P, Exec> gate;
  linear<P, Base, Exec> down_proj;
  nn::rms_norm<P, Exec> after_mlp;

  gemma_block(const std::string& name, const model_config& c, const model_settings& chosen,
              const nn::rotary_table<Exec>& angles, lp::index_t window, const Exec& exec)
      : before_attention(name + ".input_layernorm", c.width, gemma_norm(c), exec),
        self_attn(name + ".self_attn", c, chosen, angles, window),
        after_attention(name + ".post_attention_layernorm", c.width, gemma_norm(c), exec),
        before_mlp(name + ".pre_feedforward_layernorm", c.width, gemma_norm(c), exec),
        gate_up_proj(projection<P, Base>(name + ".mlp.gate_up_proj", c.width,
                                         {c.mlp_width, c.mlp_width}, false, chosen, exec)),
        gate(name + ".geglu", exec),
        down_proj(projection<P, Base>(name + ".mlp.down_proj", c.mlp_width, {c.width}, false,
                                      chosen, exec)),
        after_mlp(name + ".post_feedforward_layernorm", c.width, gemma_norm(c), exec) {}

  auto parts() {
    return std::tie(before_attention, self_attn, after_attention, before_mlp, gate_up_proj,
                    down_proj, after_mlp);
  }

  stream<P> forward(stream<P> x, const pass& now) {
    x += after_attention.forward(self_attn.forward(before_attention.forward(x), now));

    const auto h = gate.forward(gate_up_proj.forward(before_mlp.forward(x), now.phase));
    return x + after_mlp.forward(down_proj.forward(h, now.phase));
  }

  activations<P> backward(activations<P> dy) {
    activations<P> dh = gate.backward(down_proj.backward(after_mlp.backward(dy)));
    dy = before_mlp.backward_and_add(gate_up_proj.backward(dh), dy);

    dh = self_attn.backward(after_attention.backward(dy));
    return before_attention.backward_and_add(dh, dy);
  }
};

struct times {
  static constexpr bool lanewise = true;
  static constexpr const char* name = "times";
  float factor;

  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& x) const {
    return x * factor;
  }
  template <class Lane>
  LOWPREC_LANEWISE Lane slope(const Lane& /*x*/) const {
    return factor;
  }
};

template <class P, class Base, class Exec>
struct gemma : nn::module<gemma<P, Base, Exec>> {
  static constexpr const char* block_prefix = "model.layers.";

  nn::embedding<P, Exec> embed_tokens;
  nn::activation_layer<times, P, Exec> embed_scale;
  nn::stack<gemma_block<P, Base, Exec>, P, Exec> layers;
  nn::rms_norm<P, Exec> norm;
  nn::linear_cross_entropy<P, Exec> lm_head;

  gemma(const model_config& c, const model_settings& chosen, const Exec& exec)
      : embed_tokens("model.embed_tokens", c.vocabulary, c.width, {.padding_idx = c.padding_token},
                     exec),
        // transformers also rounds this factor to the type of the weights.
        embed_scale("model.embed_scale",
                    times{typename P::weight(std::sqrt(static_cast<float>(c.width)))}, exec),
        layers({.shares = chosen.shares}, exec),
        norm("model.norm", c.width, gemma_norm(c), exec),
        lm_head(language_model_head(c, chosen, embed_tokens)) {
    const nn::rotary_table<Exec> global(c.frequencies, exec);
    const nn::rotary_table<Exec> local(c.local_frequencies, exec);
    for (int i = 0; i < c.blocks; ++i) {
      const bool is_local = std::ranges::binary_search(c.local_blocks, i);
      layers.emplace_back(block_prefix + std::to_string(i), c, chosen, is_local ? local : global,
                          is_local ? c.window : 0, exec);
    }
  }

  auto parts() { return std::tie(embed_tokens, layers, norm, lm_head); }
  auto& blocks() { return layers; }
  auto& embedding() { return embed_tokens; }

  // Up to the head's input.
  activations<P> forward(const indices& tokens, const indices& /*positions*/, const pass& now) {
    return norm.forward(layers.forward(embed_scale.forward(embed_tokens.forward(tokens)), now));
  }

  void backward(const activations<P>& dy) {
    embed_tokens.backward(embed_scale.backward(layers.backward(norm.backward(dy))));
  }
};

}  // namespace finetune
