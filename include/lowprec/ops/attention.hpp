// Scaled dot-product attention, in memory that is linear in the length.
#pragma once

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/attention_tiles.hpp"
#include "lowprec/ops/checks.hpp"

namespace lowprec {

namespace detail {

template <class Exec, class T>
void check_heads(std::string_view operation, const Exec& exec, std::string_view name,
                 const array_view<T, 4>& array, const index_t (&shape)[4]) {
  check_shape(operation, name, array, shape);
  if (array.extent(3) > 1 && array.stride(3) != 1)
    fail(operation, "the last axis of ", name, " must be contiguous, but has stride ",
         array.stride(3));
  check_reach(operation, exec, name, array);
}

template <class Exec, class T>
void check_attention(std::string_view operation, const Exec& exec, const qkv<const T>& x,
                     const attention_options& options) {
  const auto [sequences, queries, heads, width] = x.q.shape();
  const index_t keys = x.k.extent(1);
  const index_t key_heads = x.k.extent(2);
  check_heads(operation, exec, "q", x.q, x.q.shape());
  check_heads(operation, exec, "k", x.k, {sequences, keys, key_heads, width});
  check_heads(operation, exec, "v", x.v, {sequences, keys, key_heads, x.v.extent(3)});
  check_at_least(operation, "the number of keys", keys, 1);
  check_at_least(operation, "a head's width", smaller(width, x.v.extent(3)), 1);
  if (key_heads < 1 || heads < 1 || heads % key_heads != 0)
    fail(operation, heads, " query heads do not make ", key_heads,
         " equal groups, one for each key head");
  check_at_least(operation, "first_query", options.first_query, 0);
  check_range(operation, "the scale", options.scale.value_or(1), true, "a number");
  check_range(operation, "dropout", options.dropout, options.dropout >= 0 && options.dropout <= 1,
              "from 0 to 1");
  check_reach(operation, exec, "the noise's step", options.noise.step.source());
  if (options.dropout > 0 && wants_fresh_noise(options.noise)) {
    fail(operation,
         "dropout's noise needs a step or an index, so that the backward finds the "
         "forward's mask; pass .noise = {.seed = seed, .step = step} to both");
  }
  if (options.key_mask.data() == nullptr) return;
  check_shape(operation, "the key mask", options.key_mask, {sequences, keys});
  check_contiguous(operation, "the key mask", options.key_mask);
  check_reach(operation, exec, "the key mask", options.key_mask);
}

template <class Exec, class T>
void check_attention_results(std::string_view operation, const Exec& exec, const qkv<const T>& x,
                             const array_view<const T, 4>& y,
                             const array_view<const float, 4>& statistics) {
  const auto [sequences, queries, heads, width] = x.q.shape();
  check_heads(operation, exec, "y", y, {sequences, queries, heads, x.v.extent(3)});
  check_heads(operation, exec, "the statistics", statistics, {sequences, queries, heads, 2});
}

template <class Output, class... Others>
void check_written(std::string_view operation, std::string_view name, const Output& output,
                   const Others&... others) {
  detail::check_distinct_elements(operation, name, output);
  (detail::check_apart(operation, name, output, "another argument", others), ...);
}

}  // namespace detail

/// `y = softmax(scale * q * transposed(k)) * v` for each head. Neighbouring query heads may share a
/// key head. `statistics`, {sequences, queries, heads, 2}, gets each row's largest score and the
/// sum of its exponentials. `workspace` grows to what is needed.
template <class Exec, class T>
void attention(const Exec& exec, const qkv<const std::type_identity_t<T>>& x,
               const array_view<T, 4>& y, const array_view<float, 4>& statistics,
               buffer<std::byte, Exec>& workspace, const attention_options& options = {}) {
  constexpr std::string_view name = "attention";
  detail::check_element_types<T>();
  detail::check_attention(name, exec, x, options);
  detail::check_attention_results<Exec, T>(name, exec, x, y, statistics);
  detail::check_written(name, "y", y, x.q, x.k, x.v, statistics);
  detail::check_written(name, "the statistics", statistics, x.q, x.k, x.v);
  detail::attention_tiles<T, Exec>(exec, x, options, workspace).forward(y, statistics);
}

/// The gradients of `x`, from `dy` and the arguments and results of `attention`.
template <class Exec, class T>
void attention_backward(const Exec& exec, const qkv<const std::type_identity_t<T>>& x,
                        const std::type_identity_t<array_view<const T, 4>>& y,
                        const array_view<const float, 4>& statistics,
                        const std::type_identity_t<array_view<const T, 4>>& dy, const qkv<T>& dx,
                        buffer<std::byte, Exec>& workspace, const attention_options& options = {}) {
  constexpr std::string_view name = "attention_backward";
  detail::check_element_types<T>();
  detail::check_attention(name, exec, x, options);
  detail::check_attention_results(name, exec, x, y, statistics);
  detail::check_heads(name, exec, "dy", dy, y.shape());
  detail::check_heads(name, exec, "dq", dx.q, x.q.shape());
  detail::check_heads(name, exec, "dk", dx.k, x.k.shape());
  detail::check_heads(name, exec, "dv", dx.v, x.v.shape());
  detail::check_written(name, "dq", dx.q, x.q, x.k, x.v, y, statistics, dy, dx.k, dx.v);
  detail::check_written(name, "dk", dx.k, x.q, x.k, x.v, y, statistics, dy, dx.v);
  detail::check_written(name, "dv", dx.v, x.q, x.k, x.v, y, statistics, dy);
  detail::attention_tiles<T, Exec>(exec, x, options, workspace)
      .backward(y, statistics, dy, dx, false);
}

}  // namespace lowprec
