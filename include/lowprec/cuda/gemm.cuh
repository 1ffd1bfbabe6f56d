// The matrix product on our own kernel.
#pragma once

#include "lowprec/core/view.hpp"
#include "lowprec/cuda/product/driver.cuh"
#include "lowprec/ops/gemm.hpp"

namespace lowprec::detail::cuda {

template <class View>
matrix<data_of<View>, plain_axis> as_matrix(const View& array, plain_axis batch = {1, 0}) {
  return {
      array.data(), {array.extent(0), array.stride(0)}, {array.extent(1), array.stride(1)}, batch};
}

template <class A, class B, class C, class Stage>
void gemm(context& on, const A& a, const B& b, const array_view<C, 2>& c, const Stage& stage,
          const batch_strides& batch = {}) {
  const bool a_by_line = runs_along_rows(a);
  const bool b_by_line = runs_along_rows(lowprec::transposed(b));
  compute(on, as_matrix(a_by_line ? a : lowprec::transposed(a), {batch.count, batch.a}), a_by_line,
          as_matrix(b_by_line ? lowprec::transposed(b) : b, {batch.count, batch.b}), b_by_line,
          output<matrix<C*, plain_axis>, Stage>{as_matrix(c, {batch.count, batch.c}), stage,
                                                c.extent(0)});
}

}  // namespace lowprec::detail::cuda
