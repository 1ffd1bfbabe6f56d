// The code of `block8`: a byte for each moment, and one more for each block of 32.
//
// A block's header holds its top, a power of four that no magnitude exceeds, and whether any value
// is negative. A byte counts down from the top through the floats: eight to a binade at first, and
// then four. Without a sign that spans 47 binades, and with one 23, so that a gradient's average
// and that of its square reach equally far. A change of the top moves no value off this grid.
#pragma once

#include <cstdint>

#include "lowprec/number/lane.hpp"

namespace lowprec::detail {

// A float's bits with its sign last, which decide its header and are quicker to find.
template <class Bits>
LOWPREC_LANEWISE Bits sign_last(const Bits& value) {
  return (value << 1) | (value >> 31);
}

// Of two of those: the larger magnitude, and whether either is negative.
struct join_ranges {
  template <class Bits>
  LOWPREC_LANEWISE Bits operator()(const Bits& a, const Bits& b) const {
    return lane::max(a, b) | ((a | b) & 1U);
  }
};

template <class Bits>
class block8_code {
 public:
  static constexpr std::uint32_t highest_top = 0x7f000000U;

  // From the joined ranges of a block's values.
  LOWPREC_LANEWISE static Bits header_for(const Bits& range) {
    return ((((range >> 1) + 0xffffffU) >> 24) << 1) | (range & 1U);
  }

  LOWPREC_LANEWISE explicit block8_code(const Bits& header)
      : is_signed_(header & 1U),
        top_((header & 0xfeU) << 23),
        levels_(Bits(0xffU) >> is_signed_),
        fine_span_(Bits(16U << 23U) >> is_signed_) {}

  LOWPREC_LANEWISE Bits decode(const Bits& code) const {
    const Bits level = code & levels_;
    const Bits steps = (levels_ - level) << step_shift;
    const Bits depth = lane::max(steps >> 1, lane::max(steps, fine_span_) - fine_span_);
    const Bits magnitude = lane::select(level == 0U, Bits(0U), top_ - lane::min(depth, top_));
    return magnitude | ((code ^ level) << 24);
  }

  // Rounds stochastically, or a slow decay would stick. In a block without signs only zero becomes
  // zero, because rules divide by second moments.
  LOWPREC_LANEWISE Bits encode(const Bits& value, const Bits& random) const {
    const Bits magnitude = value & 0x7fffffffU;
    const Bits depth = lane::min(top_ - magnitude, 64U << 23U);
    const Bits steps = depth + lane::min(depth, fine_span_) + (random >> (32 - step_shift));
    const Bits level = levels_ - lane::min(steps >> step_shift, levels_ - 1U + is_signed_);
    return lane::select(magnitude == 0U, Bits(0U), level) | ((value >> 24) & 0x80U);
  }

 private:
  static constexpr int step_shift = 21;  // a quarter of a binade, in a float's bits

  Bits is_signed_;
  Bits top_;
  Bits levels_;
  Bits fine_span_;
};

}  // namespace lowprec::detail
