// The weights of a BERT encoder, in plain arrays, under the names that transformers gives them.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "lowprec/lowprec.hpp"

namespace embed {

namespace lp = lowprec;

struct bert_config {
  lp::index_t vocabulary;
  lp::index_t max_positions;
  lp::index_t token_types;
  lp::index_t width;
  lp::index_t mlp_width;
  lp::index_t heads;
  int blocks;
  float eps;
  float dropout;
  float attention_dropout;
};

template <class P, std::size_t Rank>
class tensor {
  lp::buffer<typename P::weight> value_memory_;
  lp::buffer<typename P::gradient> gradient_memory_;

 public:
  tensor(std::string its_name, const lp::index_t (&shape)[Rank])
      : name(std::move(its_name)),
        values(value_memory_.shaped(shape)),
        gradient(gradient_memory_.shaped(shape)) {}

  // The second of two backward passes adds to what the first has written.
  auto gradient_for(bool is_second) const {
    return is_second ? lp::accumulate_into(gradient) : gradient;
  }

  std::string name;
  lp::array_view<typename P::weight, Rank> values;
  lp::array_view<typename P::gradient, Rank> gradient;
};

template <class P>
struct linear_weights {
  tensor<P, 2> weight;
  tensor<P, 1> bias;
  lp::product_guard guard;  // It keeps a product in 16 bits if int8 would spoil it.

  linear_weights(const std::string& name, lp::index_t inputs, lp::index_t outputs)
      : weight(name + ".weight", {outputs, inputs}), bias(name + ".bias", {outputs}) {}
};

// These are floats under every policy, because a gain near 1 would lose small updates.
struct norm_weights {
  tensor<lp::fp32, 1> weight;
  tensor<lp::fp32, 1> bias;

  norm_weights(const std::string& name, lp::index_t width)
      : weight(name + ".weight", {width}), bias(name + ".bias", {width}) {}
};

template <class P>
struct block_weights {
  linear_weights<P> qkv;
  linear_weights<P> attention_out;
  norm_weights attention_norm;
  linear_weights<P> up;
  linear_weights<P> down;
  norm_weights mlp_norm;

  block_weights(const std::string& name, const bert_config& c)
      : qkv(name + ".attention.self.qkv", c.width, 3 * c.width),
        attention_out(name + ".attention.output.dense", c.width, c.width),
        attention_norm(name + ".attention.output.LayerNorm", c.width),
        up(name + ".intermediate.dense", c.width, c.mlp_width),
        down(name + ".output.dense", c.mlp_width, c.width),
        mlp_norm(name + ".output.LayerNorm", c.width) {}
};

template <class P>
struct bert_weights {
  tensor<P, 2> words;
  tensor<P, 2> positions;
  tensor<P, 2> types;
  norm_weights norm;
  std::vector<block_weights<P>> blocks;

  explicit bert_weights(const bert_config& c)
      : words("embeddings.word_embeddings.weight", {c.vocabulary, c.width}),
        positions("embeddings.position_embeddings.weight", {c.max_positions, c.width}),
        types("embeddings.token_type_embeddings.weight", {c.token_types, c.width}),
        norm("embeddings.LayerNorm", c.width) {
    for (int i = 0; i < c.blocks; ++i) blocks.emplace_back("encoder.layer." + std::to_string(i), c);
  }

  template <class F>
  void for_each_tensor(const F& f) const {
    const auto of = [&](const auto&... pairs) { ((f(pairs.weight), f(pairs.bias)), ...); };
    f(words), f(positions), f(types), of(norm);
    for (const block_weights<P>& b : blocks)
      of(b.qkv, b.attention_out, b.attention_norm, b.up, b.down, b.mlp_norm);
  }
};

// transformers stores the three projections that we join as three tensors.
struct hub_layout {
  lp::index_t width;

  lp::stored_as operator()(const std::string& name) const {
    const std::size_t place = name.find("qkv");
    if (place == std::string::npos) return {};
    const auto part = [&](const char* theirs) {
      return lp::stored_part{std::string(name).replace(place, 3, theirs), width};
    };
    return {.parts = {part("query"), part("key"), part("value")}};
  }
};

}  // namespace embed
