// The codec for lanes of doubles. A register holds half as many of those, so it does what it can
// on their upper words alone.
#pragma once

#include <concepts>
#include <cstdint>

#include "lowprec/number/codec.hpp"
#include "lowprec/number/wide_lanes.hpp"

namespace lowprec::detail {

// A rounding that was drawn for lanes of floats.
template <class Isa, class Drawn>
LOWPREC_LANEWISE auto for_doubles(const Drawn& rounding) {
  if constexpr (std::same_as<Drawn, drawn_noise<typename Isa::u32>>) {
    using wide = wide_lanes<Isa>;
    return drawn_noise<typename wide::u64>{wide::widen(rounding.fraction) << 32};
  } else {
    return rounding;
  }
}

// The same bits as `encode`.
template <class Isa, class To, class Overflow, class Drawn>
LOWPREC_LANEWISE typename Isa::u32 encode_doubles(const double_lanes<Isa>& values,
                                                  const Drawn& drawn) {
  using wide = wide_lanes<Isa>;
  using bits = typename Isa::u32;
  using to = codes<To>;
  using upper_format = float_format<binary64::exponent_bits, binary64::mantissa_bits - 32>;
  using from = codes<upper_format>;
  constexpr int dropped_bits = from::mantissa_bits - to::mantissa_bits;

  const auto whole = wide::to_bits(values);
  const bits upper = wide::upper_words(whole);
  const bits lower = wide::lower_words(whole);
  if constexpr (dropped_bits >= 2 && rounding_policy<Drawn>) {
    // Without noise, the lower word matters only as a sticky bit.
    return encode<To, upper_format, Overflow>(upper | lane::min(lower, 1U), drawn);
  } else {
    if constexpr (dropped_bits >= 2 && !to::is_scale) {
      // Where all are zero, or normal and under the top binade, it matters only as a carry.
      constexpr std::uint32_t rebias = (from::bias - to::bias) << from::mantissa_bits;
      constexpr std::uint32_t top_binade = (from::bias + to::max_exponent) << from::mantissa_bits;
      const bits magnitude = upper & from::magnitude;
      const auto is_subnormal = magnitude - 1U < rebias + from::per_binade - 1;
      if (!(is_subnormal || exceeds(magnitude, top_binade - 1)).any()) {
        const bits rebiased = lane::max(magnitude, rebias) - rebias;
        const auto carries = lower + (drawn.fraction << dropped_bits) < lower;
        const bits code = round_off<std::uint32_t>(
            lane::select(carries && magnitude != 0U, rebiased + 1U, rebiased), dropped_bits, drawn);
        return with_sign<To, upper_format, within_range>(code, upper) << to::padding_bits;
      }
    }
    return wide::lower_words(encode<To, binary64, Overflow>(whole, for_doubles<Isa>(drawn)));
  }
}

}  // namespace lowprec::detail
