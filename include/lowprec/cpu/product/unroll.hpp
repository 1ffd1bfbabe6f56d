// Loops that are unrolled whatever the optimiser thinks, so that arrays of registers stay
// registers.
#pragma once

#include <utility>

#include "lowprec/core/config.hpp"

namespace lowprec::detail::cpu {

template <class F, int... I>
LOWPREC_INLINE inline void unroll_over([[maybe_unused]] const F& f,
                                       std::integer_sequence<int, I...> /*indices*/) {
  (f(I), ...);
}

// f(0), ..., f(Count - 1)
template <int Count, class F>
LOWPREC_INLINE inline void unroll(const F& f) {
  unroll_over(f, std::make_integer_sequence<int, Count>{});
}

}  // namespace lowprec::detail::cpu
