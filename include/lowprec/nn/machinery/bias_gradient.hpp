// A bias's gradient: the sum of dy down each column.
#pragma once

#include "lowprec/ops/column_sums.hpp"

namespace lowprec::detail {

template <class T, class Gradient, class Exec>
void find_bias_gradient(buffer<float, Exec>& scratch, const array_view<const T, 2>& dy,
                        gradient_target<Gradient> db) {
  find_column_sums(scratch.executor(), dy, db, scratch);
}

}  // namespace lowprec::detail
