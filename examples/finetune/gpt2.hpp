// GPT-2 (Radford et al., 2019). The names are transformers'.
#pragma once

#include <string>

#include "finetune/model.hpp"

namespace finetune {

template <class P, class Base, class Exec>
struct gpt2_block : nn::module<gpt2_block<P, Base, Exec>> {
  nn::layer_norm<P, Exec> ln_1;
  linear<P, Base, Exec> c_attn;
  self_attention<P, Exec> attention;
  linear<P, Base, Exec> attn_proj;
  nn::dropout<P, Exec> attn_drop;

  nn::layer_norm<P, Exec> ln_2;
  linear<P, Base, Exec> c_fc;
  nn::gelu_tanh<P, Exec> gelu;
  linear<P, Base, Exec> mlp_proj;
  nn::dropout<P, Exec> mlp_drop;

  gpt2_block(const std::string& name, const model_config& c, const model_settings& chosen,
             const Exec& exec)
      : ln_1(name + ".ln_1", c.width, {c.eps}, exec),
        c_attn(
            projection<P, Base>(name + ".attn.c_attn", c.width, {3 * c.width}, true, chosen, exec)),
        attention(name + ".attn", c, chosen, exec),
        attn_proj(
            projection<P, Base>(name + ".attn.c_proj", c.width, {c.width}, true, chosen, exec)),
        attn_drop(name + ".attn.dropout", c.residual_dropout, {.seed = chosen.seed}, exec),
        ln_2(name + ".ln_2", c.width, {c.eps}, exec),
        c_fc(projection<P, Base>(name + ".mlp.c_fc", c.width, {c.mlp_width}, true, chosen, exec)),
        gelu(name + ".mlp.gelu", exec),
        mlp_proj(
            projection<P, Base>(name + ".mlp.c_proj", c.mlp_width, {c.width}, true, chosen, exec)),
        mlp_drop(name + ".mlp.dropout", c.residual_dropout, {.seed = chosen.seed}, exec) {}

  auto parts() {
    return std::tie(ln_1, c_attn, attention, attn_proj, attn_drop, ln_2, c_fc, mlp_proj, mlp_drop);
  }

  stream<P> forward(stream<P> x, const pass& now) {
    activations<P> h = attention.forward(c_attn.forward(ln_1.forward(x), now.phase), now);
    x += attn_drop.forward(attn_proj.forward(h, now.phase), now.phase);

    h = gelu.forward(c_fc.forward(ln_2.forward(x), now.phase));
    return x + mlp_drop.forward(mlp_proj.forward(h, now.phase), now.phase);
  }

  activations<P> backward(activations<P> dy) {
    activations<P> dh = gelu.backward(mlp_proj.backward(mlp_drop.backward(dy)));
    dy = ln_2.backward_and_add(c_fc.backward(dh), dy);

    dh = attention.backward(attn_proj.backward(attn_drop.backward(dy)));
    return ln_1.backward_and_add(c_attn.backward(dh), dy);
  }
};

template <class P, class Base, class Exec>
struct gpt2 : nn::module<gpt2<P, Base, Exec>> {
  static constexpr const char* block_prefix = "transformer.h.";

  nn::embedding<P, Exec> wte;  // of tokens
  nn::embedding<P, Exec> wpe;  // of positions
  nn::residual<P, Exec> sum;
  nn::dropout<P, Exec> drop;
  nn::stack<gpt2_block<P, Base, Exec>, P, Exec> h;
  nn::layer_norm<P, Exec> ln_f;
  nn::linear_cross_entropy<P, Exec> lm_head;

  gpt2(const model_config& c, const model_settings& chosen, const Exec& exec)
      : wte("transformer.wte", c.vocabulary, c.width, {}, exec),
        wpe("transformer.wpe", c.max_positions, c.width, {}, exec),
        sum("transformer.sum", exec),
        drop("transformer.drop", c.embedding_dropout, {.seed = chosen.seed}, exec),
        h({.shares = chosen.shares}, exec),
        ln_f("transformer.ln_f", c.width, {c.eps}, exec),
        lm_head(language_model_head(c, chosen, wte)) {
    for (int i = 0; i < c.blocks; ++i)
      h.emplace_back(block_prefix + std::to_string(i), c, chosen, exec);
  }

  auto parts() { return std::tie(wte, wpe, drop, h, ln_f, lm_head); }
  auto& blocks() { return h; }
  auto& embedding() { return wte; }

  // Up to the head's input.
  activations<P> forward(const indices& tokens, const indices& positions, const pass& now) {
    const activations<P> x = sum.forward(wte.forward(tokens), wpe.forward(positions));
    return ln_f.forward(h.forward(drop.forward(x, now.phase), now));
  }

  void backward(const activations<P>& dy) {
    const activations<P> dx = drop.backward(h.backward(ln_f.backward(dy)));
    wte.backward(dx);
    wpe.backward(dx);
  }
};

}  // namespace finetune
