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
  static_assert(Rank == 2 || Rank == 4,
                "lowprec: prepack takes a matrix or a convolution's weights");
  static_assert(!detail::codes<detail::format_of<T>>::is_scale,
                "lowprec: prepacked weights need a type that has a zero");

 public:
  prepacked(const Exec& exec, const array_view<const T, Rank>& weights,
            const prepack_options& options = {})
      : memory_(0, exec), groups_(options.groups) {
    detail::check_element_types<T, Input>();
    array_view<const T, Rank> lines = weights;  // each runs along the sum
    if constexpr (Rank == 2) lines = lowprec::transposed(weights);
    detail::check_reach("prepack", exec, "the weights", weights);
    detail::check_at_least("prepack", "groups", groups_, 1);
    if (lines.extent(0) % groups_ != 0 || (Rank == 2 && groups_ != 1)) {
      detail::fail("prepack", "weights ", detail::shape_text(weights), " do not make ", groups_,
                   " group(s) of filters");
    }
    std::copy_n(lines.shape(), Rank, shape_);
    if constexpr (detail::backend<Exec>::is_host_memory) {
      is_in_panels_ =
          detail::backend<Exec>::template prepack<Input>(as_filters(lines), options, memory_);
    }
    if (!is_in_panels_) convert(exec, lines, memory_.shaped(shape_));
  }

  std::size_t bytes() const { return memory_.bytes(); }

  // For the library: the weights as they were given. In panels, only their shape and address count.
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

// `gemm` where the back end may have laid out a side beforehand: in int8 under `block_int8`, and
// otherwise for `prepack`.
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
  using backend = detail::backend<Exec>;
  const auto filters = w.template as_operand<X, Exec>("conv2d", options.groups);
  const auto [geometry, stage] =
      detail::checked_conv2d(exec, x, filters, y, options, epilogue, rounding, overflow);
  if (y.size() == 0) return;
  if constexpr (backend::is_host_memory) {
    backend::conv2d(exec, geometry, detail::readable(x), filters, y, stage, w.is_in_panels());
  } else {
    backend::conv2d(exec, geometry, detail::readable(x), filters, y, stage);
  }
}

}  // namespace lowprec
