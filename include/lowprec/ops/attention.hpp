// Scaled dot-product attention, in memory that is linear in the length.
#pragma once

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/attention/checks.hpp"

namespace lowprec {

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
  detail::check_written(name, x, options, {}, {{"y", y}, {"the statistics", statistics}});
  detail::run_attention(exec, detail::attention_forward_pass<T>{{x, options}, y, statistics},
                        workspace);
}

/// The gradients of `x`, from `dy` and the arguments and results of `attention`. `gradients` is a
/// `qkv<T>`, or `accumulate_into` one.
template <class Exec, class T, template <class> class Gradients = qkv>
void attention_backward(const Exec& exec, const qkv<const std::type_identity_t<T>>& x,
                        const std::type_identity_t<array_view<const T, 4>>& y,
                        const array_view<const float, 4>& statistics,
                        const std::type_identity_t<array_view<const T, 4>>& dy,
                        const Gradients<T>& gradients, buffer<std::byte, Exec>& workspace,
                        const attention_options& options = {}) {
  constexpr std::string_view name = "attention_backward";
  const auto [dx, adds] = qkv_gradients<T>(gradients);
  detail::check_element_types<T>();
  detail::check_attention(name, exec, x, options);
  detail::check_attention_results(name, exec, x, y, statistics);
  detail::check_heads(name, exec, "dy", dy, y.shape());
  detail::check_heads(name, exec, "dq", dx.q, x.q.shape());
  detail::check_heads(name, exec, "dk", dx.k, x.k.shape());
  detail::check_heads(name, exec, "dv", dx.v, x.v.shape());
  detail::check_written(name, x, options, {{"y", y}, {"the statistics", statistics}, {"dy", dy}},
                        {{"dq", dx.q}, {"dk", dx.k}, {"dv", dx.v}});
  detail::backend<Exec>::attention(
      exec, detail::attention_backward_pass<T>{{x, options}, y, statistics, dy, dx, adds},
      workspace);
}

}  // namespace lowprec
