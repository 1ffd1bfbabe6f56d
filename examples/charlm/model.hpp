// A small transformer that predicts the next character, under any precision policy `P`.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include "common/classifier.hpp"

namespace examples {

struct transformer_shape {
  static constexpr int blocks = 4;
  static constexpr int heads = 4;
  static constexpr int width = 128;
  static constexpr int context = 64;
  static constexpr float deviation = 0.02F;  // of every matrix, at the start
};

// A row for each position of each sequence.
template <class P>
using activations = lp::array_view<const typename P::activation, 2>;

template <class P, class Exec>
struct transformer_block : transformer_shape, nn::module<transformer_block<P, Exec>> {
  nn::layer_norm<P, Exec> ln1;
  nn::linear<P, Exec> qkv;
  nn::causal_attention<P, Exec> attention;
  nn::linear<P, Exec> attproj;
  nn::layer_norm<P, Exec> ln2;
  nn::linear<P, Exec> fc;
  nn::gelu<P, Exec> gelu;
  nn::linear<P, Exec> fcproj;

  transformer_block(const std::string& name, const Exec& exec)
      : ln1(name + ".ln1", width, {}, exec),
        qkv(name + ".qkv", width, 3 * width, {}, exec),
        attention(name + ".attention", heads, exec),
        attproj(name + ".attproj", width, width, {}, exec),
        ln2(name + ".ln2", width, {}, exec),
        fc(name + ".fc", width, 4 * width, {}, exec),
        gelu(name + ".gelu", exec),
        fcproj(name + ".fcproj", 4 * width, width, {}, exec) {}

  auto parts() { return std::tie(ln1, qkv, attproj, ln2, fc, fcproj); }

  nn::residual_stream<P> forward(nn::residual_stream<P> x, lp::index_t length, nn::phase phase) {
    const auto attended = attention.forward(qkv.forward(ln1.forward(x), phase), length);
    x += attproj.forward(attended, phase);
    const auto hidden = gelu.forward(fc.forward(ln2.forward(x), phase));
    return x + fcproj.forward(hidden, phase);
  }

  activations<P> backward(activations<P> dy) {
    dy = ln2.backward_and_add(fc.backward(gelu.backward(fcproj.backward(dy))), dy);
    return ln1.backward_and_add(qkv.backward(attention.backward(attproj.backward(dy))), dy);
  }
};

template <class P, class Exec>
class transformer : public transformer_shape, public nn::module<transformer<P, Exec>> {
 public:
  using indices = lp::array_view<const std::int32_t, 1>;

  transformer(lp::index_t vocabulary, lp::counter seed, nn::sharing shares, const Exec& exec)
      : wte_("wte", vocabulary, width, {deviation, seed}, exec),
        wpe_("wpe", context, width, {deviation, seed}, exec),
        encoder_("encoder", exec),
        blocks_({.shares = shares}, exec),
        lnf_("lnf", width, {}, exec),
        head_("head", width, vocabulary, {}, exec) {
    for (int i = 0; i < blocks; ++i) blocks_.emplace_back("block" + std::to_string(i), exec);
    for_each_fp8_layer(*this, [&](auto& layer) {
      layer.weight().fill_normal(deviation, seed);
      layer.bias().fill(0);
    });
  }

  auto parts() { return std::tie(wte_, wpe_, blocks_, lnf_, head_); }

  void show_to(lp::diagnostics& watcher) const {
    const auto& [first, last] = std::tie(blocks_[0], blocks_[blocks - 1]);
    watcher.observe_layers(first.qkv, first.attention, first.fcproj, last.qkv, last.attention,
                           last.fcproj, head_);
    watcher.observe_products(*this);
  }

  // From sequences of `length` tokens, and their positions, to the next tokens' logits.
  activations<P> forward(const indices& tokens, const indices& positions, lp::index_t length,
                         nn::phase phase) {
    const activations<P> x = encoder_.forward(wte_.forward(tokens), wpe_.forward(positions));
    return head_.forward(lnf_.forward(blocks_.forward(x, length, phase)), phase);
  }

  void backward(const activations<P>& d_logits) {
    const activations<P> dx = blocks_.backward(lnf_.backward(head_.backward(d_logits)));
    wte_.backward(dx);
    wpe_.backward(dx);
  }

 private:
  nn::embedding<P, Exec> wte_;  // of tokens
  nn::embedding<P, Exec> wpe_;  // of positions
  nn::residual<P, Exec> encoder_;
  nn::stack<transformer_block<P, Exec>, P, Exec> blocks_;
  nn::layer_norm<P, Exec> lnf_;
  nn::linear<P, Exec> head_;
};

// An array's name in a checkpoint of release 0.1.
inline std::string name_in_0_1(const std::string& name) {
  constexpr std::pair<std::string_view, std::string_view> layers[] = {
      {"wte", "letters"}, {"wpe", "places"}, {"lnf", "norm"},
      {"ln1", "norm1"},   {"ln2", "norm2"},  {"qkv", "ask"},
      {"attproj", "mix"}, {"fc", "widen"},   {"fcproj", "narrow"}};
  const std::size_t start = name.starts_with("block") ? name.find('.') + 1 : 0;
  const std::size_t length = name.find_first_of(".@", start) - start;
  for (const auto& [now, then] : layers) {
    if (name.compare(start, length, now) == 0)
      return std::string(name).replace(start, length, then);
  }
  return name;
}

}  // namespace examples
