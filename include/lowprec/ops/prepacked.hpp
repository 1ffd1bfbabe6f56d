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

namespace detail {

// The shape of a contiguous array, over memory that is in a back end's own order.
template <class T, std::size_t Rank>
struct panel_view : array_view<const T, Rank> {};

template <class T>
inline constexpr bool is_in_panels = false;
template <class T, std::size_t Rank>
inline constexpr bool is_in_panels<panel_view<T, Rank>> = true;

struct prepacked_access;

}  // namespace detail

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
    const array_view<const T, Rank> lines = along_the_sum(weights);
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

 private:
  friend detail::prepacked_access;

  static auto along_the_sum(const array_view<const T, Rank>& weights) {
    if constexpr (Rank == 2) {
      return lowprec::transposed(weights);
    } else {
      return weights;
    }
  }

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

struct prepacked_access {
  // Calls `f` with what the back end reads: lines along the sum, or its own panels.
  template <class Given, class Caller, class Input, class T, std::size_t Rank, class Exec, class F>
  static void visit(std::string_view operation, const prepacked<Input, T, Rank, Exec>& weights,
                    index_t groups, const F& f) {
    static_assert(std::is_same_v<Given, Input>,
                  "lowprec: these weights were prepacked for inputs of another type");
    static_assert(std::is_same_v<Caller, Exec>,
                  "lowprec: these weights were prepacked for another type of executor");
    if (groups != weights.groups_)
      fail(operation, "the weights were prepacked for ", weights.groups_, " group(s), not ",
           groups);
    const array_view<const T, Rank> lines(weights.memory_.data(), weights.shape_);
    if constexpr (backend<Exec>::is_host_memory) {
      if (weights.is_in_panels_) return f(lines, panel_view<T, Rank>{lines});
    }
    if constexpr (Rank == 2) {
      f(lines, lowprec::transposed(lines));
    } else {
      f(lines, lines);
    }
  }
};

}  // namespace detail

template <class Exec, class A, class Input, class T, class Owner, class C, class Epilogue = axpby,
          class Rounding = nearest_even, class Overflow = no_saturate>
void gemm(const Exec& exec, const array_view<A, 2>& a, const prepacked<Input, T, 2, Owner>& b,
          const array_view<C, 2>& c, const Epilogue& epilogue = {}, const Rounding& rounding = {},
          Overflow overflow = {}) {
  detail::prepacked_access::visit<std::remove_const_t<A>, Exec>(
      "gemm", b, 1, [&](const auto& lines, const auto& stored) {
        const auto stage =
            detail::checked_gemm(exec, a, transposed(lines), c, epilogue, rounding, overflow);
        if (c.size() > 0) detail::backend<Exec>::gemm(exec, detail::readable(a), stored, c, stage);
      });
}

template <class Exec, class X, class Input, class T, class Owner, class Y, class Epilogue = axpby,
          class Rounding = nearest_even, class Overflow = no_saturate>
void conv2d(const Exec& exec, const array_view<X, 4>& x, const prepacked<Input, T, 4, Owner>& w,
            const array_view<Y, 4>& y, const conv2d_options& options = {},
            const Epilogue& epilogue = {}, const Rounding& rounding = {}, Overflow overflow = {}) {
  detail::prepacked_access::visit<std::remove_const_t<X>, Exec>(
      "conv2d", w, options.groups, [&](const auto& filters, const auto& stored) {
        const auto [geometry, stage] =
            detail::checked_conv2d(exec, x, filters, y, options, epilogue, rounding, overflow);
        if (y.size() > 0)
          detail::backend<Exec>::conv2d(exec, geometry, detail::readable(x), stored, y, stage);
      });
}

}  // namespace lowprec
