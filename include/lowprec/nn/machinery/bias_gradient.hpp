// A bias's gradient: the sum of dy down each column.
#pragma once

#include "lowprec/nn/backward_options.hpp"
#include "lowprec/nn/machinery/column_sums.hpp"
#include "lowprec/ops/gemm.hpp"

namespace lowprec::detail {

// An item is one register of columns in a slab of rows, and its sums are one row of the result. The
// members of a team divide the rows, because a GPU's thread waits for each load in turn.
template <class T, class Sum>
struct slab_sums_kernel {
  static constexpr index_t width = 8;  // a GPU's register

  const T* terms;
  row_shape shape;
  index_t slab_rows;
  nn::gradient_target<Sum> sums;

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
               nn::gradient_target<Sum> sums) {
  using kernel = slab_sums_kernel<T, Sum>;
  const index_t slab_rows = ceil_div(shape.rows, slabs);
  launch(exec, slabs * ceil_div(shape.columns, kernel::width), slab_rows * kernel::width,
         kernel{terms, shape, slab_rows, sums});
}

// A CPU's GEMV streams dy from end to end. On a GPU one row of ones would fill 1/64 of a tile.
template <class T, class Gradient, class Exec>
void find_bias_gradient(buffer<float, Exec>& scratch, const array_view<const T, 2>& dy,
                        nn::gradient_target<Gradient> db) {
  if constexpr (backend<Exec>::is_host_memory) {
    const T one(1);
    gemm(scratch.executor(), strided(&one, {1, dy.extent(0)}, {0, 0}), dy,
         view(db.data, 1, dy.extent(1)), axpby{.beta = db.adds ? 1.0F : 0.0F});
  } else {
    constexpr index_t most_slab_rows = 1024;
    const row_shape shape{dy.extent(0), dy.extent(1)};
    const index_t slabs = ceil_div(shape.rows, most_slab_rows);
    if (slabs <= 1) return sum_slabs(scratch.executor(), dy.data(), shape, 1, db);
    float* const parts = scratch.shaped({slabs, shape.columns}).data();
    sum_slabs(scratch.executor(), dy.data(), shape, slabs,
              nn::gradient_target<float>{parts, false});
    sum_slabs(scratch.executor(), parts, {slabs, shape.columns}, 1, db);
  }
}

}  // namespace lowprec::detail
