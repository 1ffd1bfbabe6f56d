// A matrix product that accumulates in double, for both back ends.
#pragma once

#include <cstddef>

#include "lowprec/ops/doubles/output.hpp"

namespace lowprec::detail::doubles {

// The most rows, columns and terms of the sum that are in scratch memory at once.
struct blocking {
  index_t rows;
  index_t columns;
  index_t depth;
};

template <class T>
array_view<T, 2> part_of(const array_view<T, 2>& matrix, index_t row, index_t column, index_t rows,
                         index_t columns) {
  return {matrix.size() == 0 ? matrix.data() : &matrix(row, column),
          {smaller(matrix.extent(0) - row, rows), smaller(matrix.extent(1) - column, columns)},
          matrix.strides()};
}

// An odd number of cache lines, so that the rows of a block do not meet in one set of the cache.
inline index_t padded(index_t columns) { return (ceil_div(columns, 8) | 1) * 8; }

template <class Exec, class T>
block widened(const Exec& exec, const array_view<const T, 2>& matrix,
              double* memory) {  // NOLINT(readability-non-const-parameter): the kernel writes it
  const block copy{memory, matrix.extent(0), matrix.extent(1), padded(matrix.extent(1))};
  launch(exec, copy.rows, copy.columns, widen_kernel<T>{matrix, copy});
  return copy;
}

// A GEMV, whose `a` is one row, streams `b` from where it is.
enum class algorithm { tiles, dots, slabs };

template <class A, class B>
algorithm algorithm_for(const A& a, const B& b) {
  if (a.extent(0) > 1 || a.extent(1) == 0) return algorithm::tiles;
  if (b.stride(1) == 1 && b.extent(1) > 1) return algorithm::slabs;
  return b.stride(0) == 1 ? algorithm::dots : algorithm::tiles;
}

template <class Exec, class B>
void add_gemv(const Exec& exec, algorithm chosen, const double* x, const array_view<const B, 2>& b,
              const block& sums, bool adds) {
  if (chosen == algorithm::slabs) {
    const slabs_kernel<B> kernel{x, b, sums, adds};
    launch(exec, sums.rows * kernel.strips(),
           kernel.slab_rows() * smaller(sums.columns, kernel.strip_columns), kernel);
  } else {
    using kernel = dots_kernel<B>;
    launch(exec, ceil_div(sums.columns, kernel::together), kernel::together * b.extent(0),
           kernel{x, b, sums.data, adds});
  }
}

// f(row, column, slabs, sums) for each block of a * b. Scratch memory holds
//   sums   rows x columns, which gather all blocks of the depth
//   left   rows x depth, widened from `a`
//   right  depth x columns, widened from `b`
// A GEMV has no `right`, and has a row of sums for each slab of its depth.
template <class Exec, class A, class B, class F>
void each_block_of_sums(const Exec& exec, const array_view<const A, 2>& a,
                        const array_view<const B, 2>& b, const F& f) {
  constexpr blocking for_gemv{1, 8192, 32768};
  constexpr blocking for_tiles =
      backend<Exec>::is_host_memory ? blocking{576, 240, 192} : blocking{1536, 1024, 512};
  constexpr index_t least_slab_rows = 128;
  constexpr index_t most_slabs = 32;

  const algorithm chosen = algorithm_for(a, b);
  const bool streams = chosen != algorithm::tiles;
  const blocking& most = streams ? for_gemv : for_tiles;
  const blocking size{smaller(a.extent(0), most.rows), smaller(b.extent(1), most.columns),
                      smaller(a.extent(1), most.depth)};
  const index_t slabs =
      chosen == algorithm::slabs ? larger(smaller(size.depth / least_slab_rows, most_slabs), 1) : 1;
  const index_t sums_size = slabs * size.rows * padded(size.columns);
  const index_t left_size = size.rows * padded(size.depth);
  const index_t right_size = streams ? 0 : size.depth * padded(size.columns);
  const auto bytes = static_cast<std::size_t>(sums_size + left_size + right_size) * sizeof(double);

  const auto sum_block = [&](index_t row, index_t column, double* memory) {
    const index_t columns = smaller(b.extent(1) - column, size.columns);
    const block sums{memory, slabs * smaller(a.extent(0) - row, size.rows), columns,
                     padded(columns)};
    // Without any terms, one empty block clears the sums.
    for (index_t k = 0; k < larger(a.extent(1), 1); k += most.depth) {
      const block left =
          widened(exec, part_of(a, row, k, size.rows, size.depth), memory + sums_size);
      const auto of_b = part_of(b, k, column, size.depth, size.columns);
      if (streams) {
        add_gemv(exec, chosen, left.data, of_b, sums, k > 0);
      } else {
        const block right = widened(exec, of_b, memory + sums_size + left_size);
        launch(exec, ceil_div(sums.rows, tile_kernel::tile_rows), right.rows * right.columns,
               tile_kernel{left, right, sums, k > 0});
      }
    }
    return sums;
  };
  backend<Exec>::with_scratch(exec, bytes, [&](void* memory) {
    for (index_t row = 0; row < a.extent(0); row += size.rows) {
      for (index_t column = 0; column < b.extent(1); column += size.columns)
        f(row, column, slabs, sum_block(row, column, static_cast<double*>(memory)));
    }
  });
}

// Unchecked, and `c` is not empty. Epilogues and noise count its rows from `first_row`.
template <class Exec, class A, class B, class C, class... Policies>
void gemm(const Exec& exec, const array_view<const A, 2>& a, const array_view<const B, 2>& b,
          const array_view<C, 2>& c, const output_stage<Policies...>& stage,
          index_t first_row = 0) {
  const auto store_in = [&](const array_view<C, 2>& output, bool is_column) {
    return [=, &exec, &stage](index_t row, index_t column, index_t slabs, const block& sums) {
      const auto part = part_of(output, row, column, sums.rows / slabs, sums.columns);
      launch(exec, part.extent(0), slabs * part.extent(1),
             output_kernel<C, Policies...>{stage, part, first_row + row, column, is_column, sums});
    };
  };
  if (c.extent(1) == 1 && c.extent(0) > 1) {
    each_block_of_sums(exec, transposed(b), transposed(a), store_in(transposed(c), true));
  } else {
    each_block_of_sums(exec, a, b, store_in(c, false));
  }
}

}  // namespace lowprec::detail::doubles
