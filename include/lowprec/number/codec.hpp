// The one conversion to a narrow format and the one back, for every format and lane type.
// Neither depends on the caller's rounding mode, on flush-to-zero or on -ffast-math.
#pragma once

#include <concepts>
#include <cstdint>

#include "lowprec/number/format.hpp"
#include "lowprec/number/hardware_codec.hpp"
#include "lowprec/number/lane.hpp"
#include "lowprec/number/rounding.hpp"

namespace lowprec::detail {

// The exponent and mantissa of the nearest codes, rounded as one integer so that a carry
// moves into the exponent. That has no upper limit yet.
template <class To, class From, class Bits, class Drawn>
LOWPREC_LANEWISE constexpr Bits round_magnitude(const Bits& magnitude, const Drawn& rounding) {
  using to = codes<To>;
  using from = codes<From>;
  using word = typename from::word;
  constexpr int dropped_bits = from::mantissa_bits - to::mantissa_bits;
  constexpr word lowest_normal = from::bias + to::min_exponent;

  if constexpr (dropped_bits == 0) {
    return magnitude;
  } else if constexpr (to::is_scale) {
    // Its one significant bit is always odd, and its least value is a subnormal float.
    constexpr word least = lowest_normal > 0 ? lowest_normal << dropped_bits : from::per_binade / 2;
    Bits above = lane::max(magnitude, least) - least;
    if constexpr (lowest_normal == 0) above = above + lane::min(above, least);
    if constexpr (std::same_as<Drawn, nearest_even>) {
      return round_off<word>(above, dropped_bits, nearest_away{});
    } else if constexpr (std::same_as<Drawn, to_odd>) {
      return above >> dropped_bits;
    } else {
      return round_off<word>(above, dropped_bits, rounding);
    }
  } else if constexpr (to::bias == from::bias) {
    return round_off<word>(magnitude, dropped_bits, rounding);
  } else if constexpr (std::same_as<From, binary32> && std::same_as<Drawn, nearest_even> &&
                       requires { &Bits::nearest_integer; }) {
    // Counted in the steps of its binade, a value needs only rounding to an integer.
    constexpr word lowest = lowest_normal << from::mantissa_bits;
    const Bits binade = lane::max(magnitude & from::overflow, lowest);
    const Bits steps =
        magnitude - binade + (word{from::bias + to::mantissa_bits} << from::mantissa_bits);
    return Bits::nearest_integer(lane::from_bits(steps)) + ((binade - lowest) >> dropped_bits);
  } else {
    // From the target's smallest normal exponent up, only the bias changes. Below it the leading
    // one becomes explicit, and each missing binade drops one more bit.
    const Bits exponent =
        lane::min(lane::max(magnitude >> from::mantissa_bits, word{1}), lowest_normal);
    const Bits rebiased = magnitude + from::per_binade - (exponent << from::mantissa_bits);
    return round_off<word>(rebiased, Bits(lowest_normal + dropped_bits) - exponent, rounding);
  }
}

// Joins the code of a magnitude with the sign of its source, or replaces it if that was NaN.
template <class To, class From, class Overflow, class Bits>
LOWPREC_LANEWISE constexpr Bits with_sign(Bits code, const Bits& source) {
  using to = codes<To>;
  using from = codes<From>;
  using word = typename from::word;
  if constexpr (to::is_scale) {
    const auto is_positive = source - 1U < from::overflow;
    return lane::select(is_positive, code, Bits(to::nan));
  } else {
    Bits sign = (source >> (from::total_bits - to::total_bits)) & word{to::sign};
    if constexpr (to::has_one_zero) sign = lane::select(code == 0U, code, sign);
    if constexpr (std::same_as<Overflow, within_range>) return code | sign;
    return lane::select(exceeds(source & from::magnitude, from::overflow), Bits(to::nan),
                        code | sign);
  }
}

// Whether a `To` is the upper bits of a `From`. A carry then ends in infinity at the
// latest, so the sign can stay where it is.
template <class To, class From, class Overflow>
concept only_drops_bits = codes<To>::bias == codes<From>::bias&& codes<To>::has_infinity &&
                          (codes<To>::mantissa_bits < codes<From>::mantissa_bits) &&
                          (std::same_as<Overflow, within_range> ||
                           std::same_as<Overflow, no_saturate>);

// Leaves its code in those upper bits, above what is to be dropped.
template <class To, class From, class Overflow, class Bits, class Drawn>
LOWPREC_LANEWISE constexpr Bits round_unshifted(const Bits& source, const Drawn& drawn) {
  using from = codes<From>;
  using word = typename from::word;
  constexpr int dropped_bits = from::mantissa_bits - codes<To>::mantissa_bits;
  Bits code = add_rounding_bias<word>(source, dropped_bits,
                                      for_magnitude(drawn, source >> from::magnitude_bits));
  if constexpr (std::same_as<Overflow, within_range>) return code;
  return lane::select(exceeds(source & from::magnitude, from::overflow),
                      Bits(word{codes<To>::nan} << dropped_bits), code);
}

// Rounds the bits of a float or a double (`From`) to those of a `To`.
template <class To, class From, class Overflow, class Bits, class Drawn>
LOWPREC_LANEWISE constexpr Bits encode(const Bits& source, const Drawn& drawn) {
  using to = codes<To>;
  using from = codes<From>;
  using word = typename from::word;
  constexpr int dropped_bits = from::mantissa_bits - to::mantissa_bits;

  if constexpr (std::same_as<From, binary32> && std::same_as<Drawn, nearest_even> &&
                hardware_encodes<To, Overflow, Bits>) {
    if (!__builtin_is_constant_evaluated()) return encode_in_hardware<To, Overflow>(source);
  }

  if constexpr (only_drops_bits<To, From, Overflow>) {
    return round_unshifted<To, From, Overflow>(source, drawn) >> dropped_bits << to::padding_bits;
  } else {
    const Bits magnitude = source & from::magnitude;
    const auto rounding = for_magnitude(drawn, source >> from::magnitude_bits);
    Bits code = round_magnitude<To, From>(magnitude, rounding);
    if constexpr (std::same_as<Overflow, within_range>) {
      code = code & word{to::magnitude};
    } else {
      code = limit_range<To, Overflow>(code, magnitude == from::overflow, rounding);
    }
    return with_sign<To, From, Overflow>(code, source) << to::padding_bits;
  }
}

// Joins a float's magnitude with the sign of its code, or replaces it if that is not finite.
template <class Format, class Bits>
LOWPREC_LANEWISE constexpr Bits with_specials(Bits bits, const Bits& code) {
  using from = codes<Format>;
  using to = codes<binary32>;
  if constexpr (from::has_one_zero) {
    bits = lane::select((code & (from::sign | from::magnitude)) == from::nan, Bits(to::nan), bits);
  } else if constexpr (from::has_nan) {
    const Bits magnitude = code & from::magnitude;
    const Bits shifted = magnitude << (to::mantissa_bits - from::mantissa_bits);
    const Bits special = from::has_infinity ? shifted | to::overflow : Bits(to::nan);
    bits = lane::select(exceeds(magnitude, from::largest), special, bits);
  }
  return bits | ((code >> from::magnitude_bits) << to::magnitude_bits);
}

// The float that a format's bits stand for.
template <class Format, class Bits>
LOWPREC_LANEWISE constexpr auto decode(const Bits& stored) {
  using from = codes<Format>;
  using to = codes<binary32>;
  constexpr int added_bits = to::mantissa_bits - from::mantissa_bits;

  if constexpr (hardware_decodes<Format, Bits>) {
    if (!__builtin_is_constant_evaluated())
      return lane::from_bits(decode_in_hardware<Format>(stored));
  }

  const Bits code = stored >> from::padding_bits;
  if constexpr (from::is_scale) {
    return lane::from_bits(lane::select(code == from::nan, Bits(to::nan),
                                        lane::max(code << added_bits, to::per_binade / 2)));
  } else if constexpr (from::bias == to::bias) {
    return lane::from_bits(code << added_bits);
  } else {
    constexpr std::uint32_t rebias = (to::bias - from::bias) << to::mantissa_bits;
    constexpr std::uint32_t step = (to::bias + from::step_exponent) << to::mantissa_bits;
    const Bits magnitude = code & from::magnitude;

    const Bits subnormal = lane::to_bits(lane::to_float(magnitude) * lane::from_bits(step));
    const Bits finite = lane::select(exceeds(magnitude, from::smallest_normal - 1),
                                     (magnitude << added_bits) + rebias, subnormal);
    return lane::from_bits(with_specials<Format>(finite, code));
  }
}

}  // namespace lowprec::detail
