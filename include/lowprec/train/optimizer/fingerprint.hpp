// A hash of a stretch of an array, for noticing that it changed. It is a sum over the elements, so
// it is the same on any team, and it is zero for zeros.
#pragma once

#include <cstdint>

#include "lowprec/ops/launch.hpp"

namespace lowprec::detail {

template <class Team>
class fingerprint {
  using bits = typename Team::bits;

 public:
  LOWPREC_LANEWISE void add(const typename Team::cursor& at, const typename Team::lanes& values) {
    const bits odd_place = ((bits::iota() + static_cast<std::uint32_t>(at.index)) << 1) | 1U;
    const bits placed = folded(lane::to_bits(values)) * odd_place;
    sums_ = sums_ + folded(folded(placed) * 0x85ebca6bU);
  }

  LOWPREC_LANEWISE std::uint32_t total(const Team& team) const {
    return team.reduce(fold_lanes<typename Team::isa>(sums_, plus{}), plus{});
  }

 private:
  LOWPREC_LANEWISE static bits folded(const bits& x) { return x ^ (x >> 15); }

  bits sums_ = 0U;
};

}  // namespace lowprec::detail
