// The products of a low-rank adapter. Each has one wide matrix, such as a layer's input, and one
// `hidden` matrix with the same rows and only a few columns.
//
//   project_down      hidden = wide * transposed(factor)
//   project_up        wide   = hidden * factor
//   factor_gradient   factor = transposed(hidden) * wide
#pragma once

#include <concepts>
#include <cstddef>
#include <span>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/ops/machinery/rows.hpp"

namespace lowprec::detail {

// A block-diagonal matrix, stored as its blocks side by side. Each block joins its own columns of
// the wide matrix with its own columns of the hidden one.
template <class T>
struct low_rank_factor {
  array_view<T, 2> blocks;
  std::span<const index_t> widths;

  struct block {
    array_view<T, 2> values;
    index_t first_column;
    index_t first_hidden;

    index_t rank() const { return values.extent(0); }
    index_t width() const { return values.extent(1); }
    auto of_wide(const auto& wide) const { return sliced(wide, 1, first_column, width()); }
    auto of_hidden(const auto& hidden) const { return sliced(hidden, 1, first_hidden, rank()); }
  };

  index_t rank() const { return blocks.extent(0); }

  void for_each(const auto& f) const {
    index_t first = 0;
    index_t hidden = 0;
    for (const index_t width : widths) {
      f(block{sliced(blocks, 1, first, width), first, hidden});
      first += width, hidden += rank();
    }
  }
};

// A CPU has kernels of its own for these products, because GEMM's would spend most of their time
// on packing and storing. They take contiguous rows, and return false where GEMM is better.
template <class Exec, class... T>
concept has_low_rank_kernels = backend<Exec>::is_host_memory &&(std::same_as<T, bfloat16>&&...);

template <class Exec, class T, class W>
void project_down(const Exec& exec, const array_view<const T, 2>& wide,
                  const low_rank_factor<const W>& factor, const array_view<T, 2>& hidden,
                  float alpha, buffer<std::byte, Exec>& workspace) {
  if constexpr (has_low_rank_kernels<Exec, T, W>) {
    if (backend<Exec>::low_rank::down(exec, wide, factor, hidden, alpha, workspace)) return;
  }
  factor.for_each([&](const auto& own) {
    gemm(exec, own.of_wide(wide), transposed(own.values), own.of_hidden(hidden), axpby{alpha});
  });
}

template <class Exec, class T, class W>
void project_up(const Exec& exec, const array_view<const T, 2>& hidden,
                const low_rank_factor<const W>& factor, const array_view<T, 2>& wide,
                axpby epilogue, buffer<std::byte, Exec>& workspace) {
  if constexpr (has_low_rank_kernels<Exec, T, W>) {
    if (backend<Exec>::low_rank::up(exec, hidden, factor, wide, float_factors::of(epilogue),
                                    workspace))
      return;
  }
  factor.for_each([&](const auto& own) {
    gemm(exec, own.of_hidden(hidden), own.values, own.of_wide(wide), epilogue);
  });
}

template <class Exec, class T, class G>
void factor_gradient(const Exec& exec, const array_view<const T, 2>& hidden,
                     const array_view<const T, 2>& wide, const low_rank_factor<G>& gradient,
                     axpby epilogue, buffer<std::byte, Exec>& workspace) {
  if constexpr (has_low_rank_kernels<Exec, T, G>) {
    if (backend<Exec>::low_rank::gradient(exec, hidden, wide, gradient, float_factors::of(epilogue),
                                          workspace))
      return;
  }
  gradient.for_each([&](const auto& own) {
    // A product is stored fastest along its rows.
    if (runs_along_rows(own.values))
      return gemm(exec, transposed(own.of_hidden(hidden)), own.of_wide(wide), own.values, epilogue);
    gemm(exec, transposed(own.of_wide(wide)), own.of_hidden(hidden), transposed(own.values),
         epilogue);
  });
}

}  // namespace lowprec::detail
