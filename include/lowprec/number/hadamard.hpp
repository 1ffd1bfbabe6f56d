// The Hadamard transform across registers, lane by lane.
#pragma once

#include "lowprec/core/config.hpp"
#include "lowprec/core/unroll.hpp"

namespace lowprec::detail {

// Signs for the inputs: the Rudin-Shapiro sequence, whose transform is flat, so that their mean
// does not gather in one result.
LOWPREC_HOST_DEVICE constexpr float scrambling_sign(unsigned i) {
  float sign = 1;
  for (unsigned pairs = i & i >> 1U; pairs != 0; pairs &= pairs - 1) sign = -sign;
  return sign;
}

template <class Lanes>
LOWPREC_LANEWISE void butterfly(Lanes& a, Lanes& b) {
  const Lanes sum = a + b;
  b = a - b;
  a = sum;
}

// Not normalised. `Count` is a power of two.
template <int Distance = 1, class Lanes, int Count>
LOWPREC_LANEWISE void hadamard_transform(Lanes (&x)[Count]) {
  if constexpr (Distance < Count) {
    unroll<Count>([&](int i) LOWPREC_INLINE {
      if ((i & Distance) == 0) butterfly(x[i], x[i | Distance]);
    });
    hadamard_transform<2 * Distance>(x);
  }
}

}  // namespace lowprec::detail
