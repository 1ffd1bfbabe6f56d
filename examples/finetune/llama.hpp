// Llama (Touvron et al., 2023), which is also SmolLM2, Qwen2 and Qwen3. The names are
// transformers'.
#pragma once

#include <optional>
#include <string>

#include "finetune/model.hpp"
#include "finetune/qk_norm.hpp"

namespace finetune {

// Grouped-query attention with rotary positions, between its projections.
template <class P, class Base, class Exec>
struct llama_attention : nn::module<llama_attention<P, Base, Exec>> {
  linear<P, Base, Exec> qkv_proj;
  std::optional<qk_norm<P, Exec>> norm;
  self_attention<P, Exec> attention;
  linear<P, Base, Exec> o_proj;

  llama_attention(const std::string& name, const model_config& c, const model_settings& chosen,
                  const nn::rotary_table<Exec>& angles, lp::index_t window = 0)
      : qkv_proj(projection<P, Base>(name + ".qkv_proj", c.width,
                                     {c.query_width(), c.key_width(), c.key_width()}, c.qkv_bias,
                                     chosen, angles.executor())),
        attention(name, c, chosen, angles, window),
        o_proj(projection<P, Base>(name + ".o_proj", c.query_width(), {c.width}, c.output_bias,
                                   chosen, angles.executor())) {
    if (c.has_qk_norm) norm.emplace(name, c, angles.executor());
  }

  auto parts() { return std::tie(qkv_proj, norm, attention, o_proj); }

  activations<P> forward(activations<P> x, const pass& now) {
    activations<P> qkv = qkv_proj.forward(x, now.phase);
    if (norm) qkv = norm->forward(qkv);
    return o_proj.forward(attention.forward(qkv, now), now.phase);
  }

  activations<P> backward(activations<P> dy) {
    activations<P> d_qkv = attention.backward(o_proj.backward(dy));
    if (norm) d_qkv = norm->backward(d_qkv);
    return qkv_proj.backward(d_qkv);
  }
};

template <class P, class Base, class Exec>
struct llama_block : nn::module<llama_block<P, Base, Exec>> {
  nn::rms_norm<P, Exec> input_layernorm;
  llama_attention<P, Base, Exec> self_attn;

  nn::rms_norm<P, Exec> post_attention_layernorm;
  linear<P, Base, Exec> gate_up_proj;
  nn::swiglu<P, Exec> swiglu;
  linear<P, Base, Exec> down_proj;

  llama_block(const std::string& name, const model_config& c, const model_settings& chosen,
              const nn::rotary_table<Exec>& angles, const Exec& exec)
      : input_layernorm(name + ".input_layernorm", c.width, {c.eps}, exec),
        self_attn(name + ".self_attn", c, chosen, angles),
        post_attention_layernorm(name + ".post_attention_layernorm", c.width, {c.eps}, exec),
        gate_up_proj(projection<P, Base>(name + ".mlp.gate_up_proj", c.width,
                                         {c.mlp_width, c.mlp_width}, c.mlp_bias, chosen, exec)),
        swiglu(name + ".swiglu", exec),
        down_proj(projection<P, Base>(name + ".mlp.down_proj", c.mlp_width, {c.width}, c.mlp_bias,
                                      chosen, exec)) {}

  auto parts() {
    return std::tie(input_layernorm, self_attn, post_attention_layernorm, gate_up_proj, down_proj);
  }

  // Only the next block reads its output, so a recomputation can leave it out.
  auto& last_layer() { return down_proj; }

  stream<P> forward(stream<P> x, const pass& now) {
    x += self_attn.forward(input_layernorm.forward(x), now);

    const auto h = swiglu.forward(gate_up_proj, post_attention_layernorm.forward(x), now.phase);
    return x + down_proj.forward(h, now.phase);
  }

  activations<P> backward(activations<P> dy) {
    const auto dh = gate_up_proj.backward(swiglu.backward(down_proj, dy));
    dy = post_attention_layernorm.backward_and_add(dh, dy);

    return input_layernorm.backward_and_add(self_attn.backward(dy), dy);
  }
};

template <class P, class Base, class Exec>
struct llama : nn::module<llama<P, Base, Exec>> {
  static constexpr const char* block_prefix = "model.layers.";

  nn::embedding<P, Exec> embed_tokens;
  nn::stack<llama_block<P, Base, Exec>, P, Exec> layers;
  nn::rms_norm<P, Exec> norm;
  nn::linear_cross_entropy<P, Exec> lm_head;

  llama(const model_config& c, const model_settings& chosen, const Exec& exec)
      : embed_tokens("model.embed_tokens", c.vocabulary, c.width, {.padding_idx = c.padding_token},
                     exec),
        layers({.shares = chosen.shares}, exec),
        norm("model.norm", c.width, {c.eps}, exec),
        lm_head(language_model_head(c, chosen, embed_tokens)) {
    const nn::rotary_table<Exec> angles(c.frequencies, exec);
    for (int i = 0; i < c.blocks; ++i)
      layers.emplace_back(block_prefix + std::to_string(i), c, chosen, angles, exec);
  }

  auto parts() { return std::tie(embed_tokens, layers, norm, lm_head); }
  auto& blocks() { return layers; }
  auto& embedding() { return embed_tokens; }

  // Up to the head's input.
  activations<P> forward(const indices& tokens, const indices& /*positions*/, const pass& now) {
    return norm.forward(layers.forward(embed_tokens.forward(tokens), now));
  }

  void backward(const activations<P>& dy) {
    embed_tokens.backward(layers.backward(norm.backward(dy)));
  }
};

}  // namespace finetune
