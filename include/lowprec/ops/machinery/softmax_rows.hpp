// The two sums over a row that a softmax needs.
#pragma once

#include <cfloat>

#include "lowprec/number/lane_math.hpp"
#include "lowprec/ops/machinery/rows.hpp"

namespace lowprec::detail {

template <class Team, class T>
LOWPREC_LANEWISE float largest_in(const Team& team, const T* x, index_t size) {
  typename Team::lanes largest = -FLT_MAX;
  each_in_row(team, size, are_aligned(x), [&](const auto& at) LOWPREC_INLINE {
    largest = lane::select(at.active(), lane::max(at.load(x), largest), largest);
  });
  return team_max(team, largest);
}

// Of e^(x - largest).
template <class Team, class T>
LOWPREC_LANEWISE float sum_of_exponentials(const Team& team, const T* x, index_t size,
                                           float largest) {
  typename Team::lanes sums = 0.0F;
  each_in_row(team, size, are_aligned(x), [&](const auto& at) LOWPREC_INLINE {
    sums = sums + lane::select(at.active(), exp_of_nonpositive(at.load(x) - largest), 0.0F);
  });
  return team_sum(team, sums);
}

}  // namespace lowprec::detail
