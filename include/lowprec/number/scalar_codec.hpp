// The codec for one value at a time, written for the compiler of a user's plain loop.
//
// In a scalar loop, a normal value should take a short path behind a predictable branch. In a
// vectorised loop, that branch must become a select, and compilers refuse this if a side holds a
// floating-point operation, which might trap. So the one such operation that subnormals need comes
// before the branch, and decides it, which keeps the optimiser from moving it inside. No shift has
// a variable amount, because SSE2 has none.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "lowprec/number/codec.hpp"

namespace lowprec::detail {

template <class Wide>
using binary_format = std::conditional_t<std::same_as<Wide, float>, binary32, binary64>;

template <class Wide>
using word_of = typename codes<binary_format<Wide>>::word;

template <class Wide>
LOWPREC_DETAIL_SCALAR constexpr bool is_nan_one(Wide x) {
#if __FINITE_MATH_ONLY__
  using from = codes<binary_format<Wide>>;
  return (__builtin_bit_cast(word_of<Wide>, x) & from::magnitude) > from::overflow;
#else
  return __builtin_isnan(x);
#endif
}

template <class Wide>
LOWPREC_DETAIL_SCALAR Wide magnitude_of_one(Wide x) {
  if constexpr (std::same_as<Wide, float>) {
    return __builtin_fabsf(x);
  } else {
    return __builtin_fabs(x);
  }
}

// Whether a `To` has normal values that differ from a `From` in their bias, and few enough bits for
// `encode_rebiased`.
template <class To, class From>
concept is_rebiased = To::bias != From::bias && !codes<To>::is_scale &&
                      2 * To::mantissa_bits + 3 <= From::mantissa_bits;

// Adding the smallest normal value moves a subnormal one into the binade that has the same steps,
// where its bits are a fixed-point number.
template <class To, class Overflow, class Wide, class Drawn>
LOWPREC_DETAIL_SCALAR word_of<Wide> encode_rebiased(Wide x, const Drawn& drawn) {
  using to = codes<To>;
  using from = codes<binary_format<Wide>>;
  using word = word_of<Wide>;
  constexpr int dropped_bits = from::mantissa_bits - to::mantissa_bits;
  constexpr word rebias = word{from::bias - to::bias} << from::mantissa_bits;
  constexpr word smallest_normal = rebias + from::per_binade;
  constexpr word top_binade = word{from::bias + to::max_exponent} << from::mantissa_bits;
  constexpr bool is_noisy = std::same_as<Drawn, stream_noise<word>>;

  const word source = __builtin_bit_cast(word, x);
  const word magnitude = source & from::magnitude;
  const word sign = (source >> (from::total_bits - to::total_bits)) & to::sign;
  const auto rounding = for_magnitude(drawn, source >> from::magnitude_bits);
  const word as_normal = round_off<word>(magnitude - rebias, dropped_bits, rounding);
  constexpr auto lift = __builtin_bit_cast(Wide, smallest_normal);
  const Wide lifted = magnitude_of_one(x) + lift;
  if (lifted > 2 * lift && magnitude < top_binade) [[likely]]
    return as_normal | sign;
  // Cancellation makes zeros common.
  if (magnitude == 0 && !to::has_one_zero) return source >> (from::total_bits - to::total_bits);

  word subnormal = __builtin_bit_cast(word, lifted) - smallest_normal;
  if constexpr (!is_noisy) {
    // In any rounding mode, the sum can have been rounded up to a tie or a step only if this bit is
    // set, and it is then safe to go back by one. The bits below it are sticky.
    constexpr int watched_bit = dropped_bits - 1;
    subnormal = lane::max(subnormal, word{1}) - (magnitude >> watched_bit & 1U);
    subnormal |= magnitude & ((word{1} << watched_bit) - 1);
  }
  if constexpr (!is_noisy && !std::same_as<Drawn, nearest_even> &&
                !std::same_as<Drawn, nearest_away>) {
    constexpr word quarter_step = word{from::bias + to::step_exponent - 2} << from::mantissa_bits;
    subnormal = lane::select(magnitude <= quarter_step, lane::min(magnitude, word{1}), subnormal);
  }
  const word limited = limit_range<To, Overflow>(as_normal, magnitude == from::overflow, rounding);
  const word small = round_off<word>(subnormal, dropped_bits, rounding);
  return with_sign<To, binary_format<Wide>, Overflow>(
      lane::select(magnitude < smallest_normal, small, limited), source);
}

// The same bits as `encode`.
template <class To, class Overflow, class Wide, class Drawn>
LOWPREC_DETAIL_SCALAR constexpr word_of<Wide> encode_one(Wide x, const Drawn& drawn) {
  using from = binary_format<Wide>;
  using word = word_of<Wide>;
  constexpr bool is_in_hardware = std::same_as<from, binary32> &&
                                  std::same_as<Drawn, nearest_even> &&
                                  hardware_encodes<To, Overflow, word>;
  // A sum would drop some of the bits that `cast` lets its noise meet.
  if constexpr (is_rebiased<To, from> && !is_in_hardware &&
                !std::same_as<Drawn, drawn_noise<word>>) {
    if (!__builtin_is_constant_evaluated())
      return encode_rebiased<To, Overflow>(x, drawn) << codes<To>::padding_bits;
  }
  const word source = __builtin_bit_cast(word, x);
  if constexpr (only_drops_bits<To, from, Overflow> && !is_in_hardware) {
    constexpr int dropped_bits = from::mantissa_bits - To::mantissa_bits;
    word rounded = round_unshifted<To, from, within_range>(source, drawn);
    rounded = rounded >> dropped_bits << dropped_bits;
    // A NaN's own exponent makes the usual NaN, and is not a constant for GCC to copy code for.
    if (is_nan_one(x)) [[unlikely]]
      rounded = (source | codes<from>::per_binade / 2) & codes<from>::nan;
    return rounded >> (dropped_bits - codes<To>::padding_bits);
  } else {
    return encode<To, from, Overflow>(source, drawn);
  }
}

// The same bits as `decode`.
template <class Format>
LOWPREC_DETAIL_SCALAR constexpr float decode_one(std::uint32_t stored) {
  using from = codes<Format>;
  using to = codes<binary32>;
  if constexpr (from::bias == to::bias || from::magnitude_bits > to::mantissa_bits ||
                hardware_decodes<Format, std::uint32_t>) {
    return decode<Format>(stored);
  } else {
    constexpr int added_bits = to::mantissa_bits - from::mantissa_bits;
    constexpr int unused_bits = to::total_bits - from::total_bits;
    constexpr std::uint32_t rebias = (to::bias - from::bias) << to::mantissa_bits;
    const std::uint32_t code = stored >> from::padding_bits;
    const std::uint32_t magnitude = code & from::magnitude;
    const std::uint32_t steps = lane::to_bits(lane::to_float(magnitude));

    constexpr std::uint32_t least = lane::to_bits(float{from::smallest_normal});
    constexpr std::uint32_t most = lane::to_bits(float{from::largest});
    if (steps - least <= most - least) [[likely]] {
      // Shifted as a signed number, the sign stays on top.
      const auto spread = static_cast<std::uint32_t>(
          static_cast<std::int32_t>(code << unused_bits) >> (unused_bits - added_bits));
      return lane::from_bits((spread & (to::sign | from::magnitude << added_bits)) + rebias);
    }
    constexpr std::uint32_t scaling = -from::step_exponent << to::mantissa_bits;
    return lane::from_bits(with_specials<Format>(lane::max(steps, scaling) - scaling, code));
  }
}

}  // namespace lowprec::detail
