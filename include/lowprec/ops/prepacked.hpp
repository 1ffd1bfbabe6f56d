// Weights that are laid out once for many products, as in inference.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/conv.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/ops/gemm.hpp"

namespace lowprec {

struct prepack_options {
  extent rows = 64;   ///< About how many rows, or pixels, each product will have. Any number works.
  extent groups = 1;  ///< Of a convolution.
};

/// A copy of a product's second operand, in the order that suits inputs of type `Input` on this
/// machine. Made by `prepack`. Threads may share it.
template <class Input, class T, std::size_t Rank, class Exec>
class prepacked {
  using backend = detail::backend<Exec>;
  static_assert(Rank == 2 || Rank == 4,
                "lowprec: prepack takes a matrix or a convolution's weights");
  static_assert(
      !detail::codes<detail::format_of<T>>::is_scale,
      "lowprec: prepack pads the weights with zeros, which a scale type such as e8m0 cannot hold");

 public:
  prepacked(const Exec& exec, const array_view<const T, Rank>& weights,
            const prepack_options& options = {})
      : memory_(0, exec), groups_(options.groups) {
    detail::check_element_types<T, Input>();
    array_view<const T, Rank> lines = weights;  // with the axis that is summed over last
    if constexpr (Rank == 2) lines = lowprec::transposed(weights);
    detail::check_reach("prepack", exec, "the weights", weights);
    detail::check_at_least("prepack", "groups", groups_, 1);
    if (lines.extent(0) % groups_ != 0 || (Rank == 2 && groups_ != 1)) {
      detail::fail(
          "prepack", "weights of shape ", detail::shape_text(weights), " cannot form ", groups_,
          " groups; only a convolution has groups, and their number must divide its filters");
    }
    std::copy_n(lines.shape(), Rank, shape_);
    if constexpr (backend::is_host_memory)
      is_in_panels_ =
          backend::prepacking::template pack<Input>(as_filters(lines), options, memory_);
    if (!is_in_panels_) convert(exec, lines, memory_.shaped(shape_));
  }

  std::size_t bytes() const { return memory_.bytes(); }

  // For the library: the weights as `gemm` or `conv2d` takes them. If they are in panels, the view
  // only tells their shape and their address.
  template <class Given, class Caller>
  array_view<const T, Rank> as_operand(std::string_view operation, index_t groups) const {
    static_assert(std::is_same_v<const Given, const Input>,
                  "lowprec: these weights were prepacked for inputs of another type");
    static_assert(std::is_same_v<Caller, Exec>,
                  "lowprec: these weights were prepacked for another type of executor");
    if (groups != groups_)
      detail::fail(operation, "the weights were prepacked for ", groups_, " group(s), not ",
                   groups);
    array_view<const T, Rank> weights(memory_.data(), shape_);
    if constexpr (Rank == 2) weights = lowprec::transposed(weights);
    return weights;
  }
  bool is_in_panels() const { return is_in_panels_; }

 private:
  static array_view<const T, 4> as_filters(const array_view<const T, Rank>& lines) {
    if constexpr (Rank == 2) {
      return {lines.data(),
              {lines.extent(0), 1, 1, lines.extent(1)},
              {lines.stride(0), 0, 0, lines.stride(1)}};
    } else {
      return lines;
    }
  }

  buffer<T, Exec> memory_;
  index_t shape_[Rank];
  index_t groups_;
  bool is_in_panels_ = false;
};

/// `prepack<Input>(exec, b)` for `gemm`, or `prepack<Input>(exec, w, {.groups})` for `conv2d`.
template <class Input, class Exec, class T, std::size_t Rank>
auto prepack(const Exec& exec, const array_view<T, Rank>& weights,
             const prepack_options& options = {}) {
  return prepacked<Input, std::remove_const_t<T>, Rank, Exec>(exec, weights, options);
}

namespace detail {

// `gemm` for operands that may be in the back end's own panels. Those come from an `int8_operand`
// under `block_int8`, and otherwise from `prepack`.
template <class Matmul, class Exec, class A, class B, class C, class... Policies>
void gemm_in_panels(const Exec& exec, const A& a, bool a_in_panels, const B& b, bool b_in_panels,
                    const array_view<C, 2>& c, const Policies&... policies) {
  using backend = backend_for<Matmul, Exec>;
  const auto stage = detail::checked_gemm(exec, a, b, c, policies...);
  if (c.size() == 0) return;
  if constexpr (backend::is_host_memory) {
    backend::gemm(exec, a, b, c, stage, {}, a_in_panels, b_in_panels);
  } else {
    backend::gemm(exec, a, b, c, stage);
  }
}

}  // namespace detail

template <class Exec, class A, class Input, class T, class Owner, class C, class Epilogue = axpby,
          class Rounding = nearest_even, class Overflow = no_saturate>
void gemm(const Exec& exec, const array_view<A, 2>& a, const prepacked<Input, T, 2, Owner>& b,
          const array_view<C, 2>& c, const Epilogue& epilogue = {}, const Rounding& rounding = {},
          Overflow overflow = {}) {
  detail::gemm_in_panels<as_stored>(exec, detail::readable(a), false,
                                    b.template as_operand<A, Exec>("gemm", 1), b.is_in_panels(), c,
                                    epilogue, rounding, overflow);
}

template <class Exec, class X, class Input, class T, class Owner, class Y, class Epilogue = axpby,
          class Rounding = nearest_even, class Overflow = no_saturate>
void conv2d(const Exec& exec, const array_view<X, 4>& x, const prepacked<Input, T, 4, Owner>& w,
            const array_view<Y, 4>& y, const conv2d_options& options = {},
            const Epilogue& epilogue = {}, const Rounding& rounding = {}, Overflow overflow = {}) {
  detail::convolve<detail::conv_pass::forward, as_stored>(
      exec, x, w.template as_operand<X, Exec>("conv2d", options.groups), w.is_in_panels(), y,
      options, epilogue, rounding, overflow);
}

}  // namespace lowprec
