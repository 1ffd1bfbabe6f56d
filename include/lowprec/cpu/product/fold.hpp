// Folds the lanes of several registers at once, in little more time than those of one.
#pragma once

#include <concepts>

#include "lowprec/number/lane.hpp"

namespace lowprec::detail::cpu {

// The result for register `i` fills the `i`th of `Count` equal shares of the lanes.
template <class Isa, int Count, class Lanes, class Combine>
LOWPREC_INLINE inline Lanes fold_together(const Lanes* registers, Combine combine, int stride = 1) {
  const auto halve_both = [combine](const Lanes& a, const Lanes& b) LOWPREC_INLINE {
    typename Isa::u32 low;
    typename Isa::u32 high;
    if constexpr (std::same_as<Lanes, typename Isa::u32>) {
      Isa::zip(a, b, low, high);
      return combine(low, high);
    } else {
      Isa::zip(lane::to_bits(a), lane::to_bits(b), low, high);
      return combine(lane::from_bits(low), lane::from_bits(high));
    }
  };
  if constexpr (Count == 1) {
    return registers[0];
  } else {
    Lanes all = halve_both(fold_together<Isa, Count / 2>(registers, combine, 2 * stride),
                           fold_together<Isa, Count / 2>(registers + stride, combine, 2 * stride));
    for (int live = Isa::width / Count; stride == 1 && live > 1; live /= 2)
      all = halve_both(all, all);
    return all;
  }
}

}  // namespace lowprec::detail::cpu
