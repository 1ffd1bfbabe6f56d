// A small transformer that predicts the next character, under any precision policy `P`.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "lowprec/lowprec.hpp"

namespace examples {

namespace lp = lowprec;
namespace nn = lowprec::nn;

struct transformer_shape {
  static constexpr int blocks = 4;
  static constexpr int heads = 4;
  static constexpr int width = 128;
  static constexpr int context = 64;
  static constexpr float deviation = 0.02F;  // of every matrix, at the start
};

// A row for each position of each sequence.
template <class P>
using positions = lp::array_view<const typename P::activation, 2>;

template <class P, class Exec>
struct transformer_block : transformer_shape {
  nn::layer_norm<P, Exec> norm1;
  nn::linear<P, Exec> ask;  // makes the queries, the keys and the values
  nn::causal_attention<P, Exec> attention;
  nn::linear<P, Exec> mix;
  nn::residual<P, Exec> join1;
  nn::layer_norm<P, Exec> norm2;
  nn::linear<P, Exec> widen;
  nn::gelu<P, Exec> gelu;
  nn::linear<P, Exec> narrow;
  nn::residual<P, Exec> join2;

  transformer_block(const std::string& name, const Exec& exec)
      : norm1(name + ".norm1", width, {}, exec),
        ask(name + ".ask", width, 3 * width, {}, exec),
        attention(name + ".attention", heads, exec),
        mix(name + ".mix", width, width, {}, exec),
        join1(name + ".join1", exec),
        norm2(name + ".norm2", width, {}, exec),
        widen(name + ".widen", width, 4 * width, {}, exec),
        gelu(name + ".gelu", exec),
        narrow(name + ".narrow", 4 * width, width, {}, exec),
        join2(name + ".join2", exec) {}

  positions<P> forward(positions<P> x, lp::index_t length, nn::phase phase) {
    const auto heard = attention.forward(ask.forward(norm1.forward(x), phase), length);
    x = join1.forward(x, mix.forward(heard, phase));
    const auto features = gelu.forward(widen.forward(norm2.forward(x), phase));
    return join2.forward(x, narrow.forward(features, phase));
  }

  positions<P> backward(positions<P> dy) {
    dy = join2.backward(dy, norm2.backward(widen.backward(gelu.backward(narrow.backward(dy)))));
    return join1.backward(dy, norm1.backward(ask.backward(attention.backward(mix.backward(dy)))));
  }
};

template <class P, class Exec>
class transformer : public transformer_shape {
 public:
  using indices = lp::array_view<const std::int32_t, 1>;

  transformer(lp::index_t letters, lp::counter seed, const Exec& exec)
      : of_letter_("letters", letters, width, {deviation, seed}, exec),
        of_place_("places", context, width, {deviation, seed}, exec),
        join_("join", exec),
        norm_("norm", width, {}, exec),
        head_("head", width, letters, {}, exec) {
    for (int i = 0; i < blocks; ++i) blocks_.emplace_back("block" + std::to_string(i), exec);
    for_each_linear([&](auto& layer) {
      layer.weight().fill_normal(deviation, seed);
      layer.bias().fill(0);
    });
  }

  // f(layer) for each layer that has weights, in forward order.
  void for_each_weighted(const auto& f) {
    const auto each = [&](auto&... layers) { (f(layers), ...); };
    each(of_letter_, of_place_);
    for (auto& b : blocks_) each(b.norm1, b.ask, b.mix, b.norm2, b.widen, b.narrow);
    each(norm_, head_);
  }

  void for_each_linear(const auto& f) {
    for_each_weighted([&](auto& layer) {
      if constexpr (requires { layer.thaw(); }) f(layer);
    });
  }

  void show_to(lp::diagnostics& watcher) const {
    const auto& [first, last] = std::tie(blocks_.front(), blocks_.back());
    watcher.observe_layers(first.ask, first.attention, first.narrow, last.ask, last.attention,
                           last.narrow, head_);
  }

  void list_state(lp::state_list& state) {
    for_each_weighted([&](auto& layer) { state.add(layer); });
  }

  // From sequences of `length` letters, and each one's place in its own, to the next letters'
  // logits.
  positions<P> forward(const indices& letters, const indices& places, lp::index_t length,
                       nn::phase phase) {
    positions<P> x = join_.forward(of_letter_.forward(letters), of_place_.forward(places));
    for (auto& block : blocks_) x = block.forward(x, length, phase);
    return head_.forward(norm_.forward(x), phase);
  }

  void backward(const positions<P>& d_logits) {
    positions<P> dx = norm_.backward(head_.backward(d_logits));
    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) dx = block->backward(dx);
    of_letter_.backward(dx);
    of_place_.backward(dx);
  }

 private:
  nn::embedding<P, Exec> of_letter_;
  nn::embedding<P, Exec> of_place_;
  nn::residual<P, Exec> join_;
  std::vector<transformer_block<P, Exec>> blocks_;
  nn::layer_norm<P, Exec> norm_;
  nn::linear<P, Exec> head_;
};

}  // namespace examples
