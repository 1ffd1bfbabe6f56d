// What attention is given, by its caller and then by the back end.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "lowprec/core/view.hpp"
#include "lowprec/number/random.hpp"

namespace lowprec {

/// Queries, keys and values, or their gradients. Each is {sequences, positions, heads, width}.
template <class T>
struct qkv {
  array_view<T, 4> q;
  array_view<T, 4> k;
  array_view<T, 4> v;
};

/// What `attention_backward` writes. A `qkv` is overwritten, and `accumulate_into` one is added to.
template <class T>
struct qkv_gradients {
  qkv<T> values;
  bool accumulates;

  qkv_gradients(const qkv<T>& arrays, bool adds = false) : values(arrays), accumulates(adds) {}
};

template <class T>
qkv_gradients<T> accumulate_into(const qkv<T>& gradients) {
  return {gradients, true};
}

struct attention_options {
  bool causal = false;              ///< A query sees the keys up to its own position.
  extent first_query = 0;           ///< The first query's position: a KV cache's length.
  std::optional<float> scale = {};  ///< Of the scores. By default `1 / sqrt(width)`.
  array_view<const std::uint8_t, 2> key_mask = {};  ///< {sequences, keys}, with 0 for padding.
  float dropout = 0;                                ///< Of the probabilities.
  stochastic noise = {};  ///< Fixes dropout's mask. It needs a step or an index.
  extent window = 0;      ///< A query sees only keys nearer than this. 0 means no limit.
  /// Where packed sequences start, in ascending order, counting the keys through the whole batch.
  array_view<const std::int32_t, 1> offsets = {};
  /// {positions, width}: each position's cosines and then its sines, by which `q` and `k` turn.
  array_view<const float, 2> rotary = {};
};

namespace detail {

// The arguments of both passes, after their checks.
template <class T>
struct attention_inputs {
  qkv<const T> x;
  attention_options options;

  index_t sequences() const { return x.q.extent(0); }
  index_t queries() const { return x.q.extent(1); }
  index_t keys() const { return x.k.extent(1); }
  index_t heads() const { return x.q.extent(2); }
  index_t key_heads() const { return x.k.extent(2); }
  index_t group_heads() const { return heads() / key_heads(); }
  index_t width() const { return x.q.extent(3); }
  index_t value_width() const { return x.v.extent(3); }
  float scale() const { return options.scale.value_or(1 / std::sqrt(static_cast<float>(width()))); }
};

template <class T>
struct attention_forward_pass : attention_inputs<T> {
  array_view<T, 4> y;
  array_view<float, 4> statistics;
};

template <class T>
struct attention_backward_pass : attention_inputs<T> {
  array_view<const T, 4> y;
  array_view<const float, 4> statistics;
  array_view<const T, 4> dy;
  qkv<T> dx;
  bool adds;  // to what `dx` holds
};

}  // namespace detail
}  // namespace lowprec
