// A bias's gradient: the sum of dy down each column.
#pragma once

#include "lowprec/nn/column_sums.hpp"
#include "lowprec/nn/gradient_target.hpp"
#include "lowprec/ops/gemm.hpp"

namespace lowprec::detail {

template <class T, class Gradient>
struct bias_sums {
  const T* dy;
  index_t columns;
  nn::gradient_target<Gradient> db;

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, index_t row, Lane& sum) const {
    sum = sum + at.load(dy + row * columns);
  }
  LOWPREC_HOST_DEVICE void finish(index_t column, double total) const {
    db.put_one(column, static_cast<float>(total));
  }
};

// A CPU's GEMV streams dy from end to end. On a GPU one row of ones would fill 1/64 of a tile.
template <class T, class Gradient, class Exec>
void find_bias_gradient(buffer<float, Exec>& scratch, const array_view<const T, 2>& dy,
                        nn::gradient_target<Gradient> db) {
  if constexpr (backend<Exec>::is_host_memory) {
    const T one(1);
    gemm(scratch.executor(), strided(&one, {1, dy.extent(0)}, {0, 0}), dy,
         view(db.data, 1, dy.extent(1)), axpby{.beta = db.adds ? 1.0F : 0.0F});
  } else {
    sum_columns(scratch, {dy.extent(0), dy.extent(1)},
                bias_sums<T, Gradient>{dy.data(), dy.extent(1), db});
  }
}

}  // namespace lowprec::detail
