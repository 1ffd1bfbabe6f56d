// The sum down each column of a matrix, which is the gradient of a bias.
#pragma once

#include <cstddef>

#include "lowprec/ops/gemm.hpp"
#include "lowprec/ops/machinery/band_sums.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"

namespace lowprec {
namespace detail {

// An item is one register of columns in a slab of rows, and its sums are one row of the result. The
// members of a team divide the rows, because a GPU's thread waits for each load in turn.
template <class T, class Sum>
struct slab_sums_kernel {
  static constexpr index_t width = 8;  // a GPU's register

  const T* terms;
  row_shape shape;
  index_t slab_rows;
  gradient_target<Sum> sums;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    static_assert(Team::isa::width == width);
    const index_t across = ceil_div(shape.columns, width);
    const index_t slab = item / across;
    const index_t column = item % across * width;
    const typename Team::cursor at{column,
                                   static_cast<int>(smaller(shape.columns - column, width))};
    const T* const top = terms + slab * slab_rows * shape.columns;
    typename Team::lanes share = 0.0F;
    team.each_index(smaller(shape.rows - slab * slab_rows, slab_rows),
                    [&](index_t row)
                        LOWPREC_INLINE { share = share + at.load(top + row * shape.columns); });
    const auto total = team.reduce(share, plus{});
    if (team.leads()) sums.from(slab * shape.columns).put(at, total);
  }
};

template <class Exec, class T, class Sum>
void sum_slabs(const Exec& exec, const T* terms, row_shape shape, index_t slabs,
               gradient_target<Sum> sums) {
  using kernel = slab_sums_kernel<T, Sum>;
  const index_t slab_rows = ceil_div(shape.rows, slabs);
  launch(exec, slabs * ceil_div(shape.columns, kernel::width), slab_rows * kernel::width,
         kernel{terms, shape, slab_rows, sums});
}

// A CPU multiplies by a row of ones, because its GEMV streams the matrix from end to
// end. On a GPU that row would fill 1/64 of a tile.
template <class Exec, class T, class Sum>
void run_column_sums(const Exec& exec, row_shape shape, const T* matrix, gradient_target<Sum> sums,
                     buffer<std::byte, Exec>& workspace) {
  const auto [rows, columns] = shape;
  if constexpr (backend<Exec>::is_host_memory) {
    const T one(1);
    gemm(exec, strided(&one, {1, rows}, {0, 0}), view(matrix, rows, columns),
         view(sums.data, 1, columns), axpby{.beta = sums.adds ? 1.0F : 0.0F});
  } else {
    constexpr index_t most_slab_rows = 1024;
    const index_t slabs = ceil_div(rows, most_slab_rows);
    if (slabs <= 1) return sum_slabs(exec, matrix, shape, 1, sums);
    auto* const parts = array_in<float>(workspace, slabs * columns);
    sum_slabs(exec, matrix, shape, slabs, gradient_target<float>{parts, false});
    sum_slabs(exec, parts, {slabs, columns}, 1, sums);
  }
}

}  // namespace detail

/// `sums(j)` is the sum of `matrix(i, j)` over all `i`, taken in float. `sums` is a view or a
/// `gradient_view`, of any element type. Both arrays are contiguous.
template <class Exec, class T, class Sums = gradient_view<float, 1>>
void column_sums(const Exec& exec, const array_view<T, 2>& matrix, const Sums& sums,
                 buffer<std::byte, Exec>& workspace) {
  detail::check_element_types<typename Sums::element_type, T>();
  detail::dense_arguments call("column_sums", exec);
  call.reads("the matrix", matrix);
  const gradient_view output(sums);
  if (call.writes("the array of sums", output, {matrix.extent(1)}))
    detail::run_column_sums(exec, {matrix.extent(0), matrix.extent(1)}, matrix.data(),
                            output.target(), workspace);
}

}  // namespace lowprec
