// Descriptions of floating-point formats, and all that follows from one.
#pragma once

#include <cstdint>
#include <type_traits>

namespace lowprec {

/// Which codes of a format are not finite numbers.
enum class special_values {
  ieee,      ///< The largest exponent holds infinity and NaN.
  nan_only,  ///< No infinity; the code with every exponent and mantissa bit set is NaN.
  nan_for_negative_zero,  ///< No infinity, and one zero.
  none,                   ///< Every code is a finite number.
};

/// A sign bit, then an exponent, then a mantissa; with subnormals.
template <int ExponentBits, int MantissaBits, special_values Specials = special_values::ieee,
          int Bias = (1 << (ExponentBits - 1)) - 1>
struct float_format {
  static constexpr int exponent_bits = ExponentBits;
  static constexpr int mantissa_bits = MantissaBits;
  static constexpr special_values specials = Specials;
  static constexpr int bias = Bias;
};

namespace formats {

struct half : float_format<5, 10> {};
struct bfloat16 : float_format<8, 7> {};
struct tfloat32 : float_format<8, 10> {};
struct float8_e4m3fn : float_format<4, 3, special_values::nan_only> {};
struct float8_e5m2 : float_format<5, 2> {};
struct float8_e4m3fnuz : float_format<4, 3, special_values::nan_for_negative_zero, 8> {};
struct float8_e5m2fnuz : float_format<5, 2, special_values::nan_for_negative_zero, 16> {};
struct float6_e2m3fn : float_format<2, 3, special_values::none> {};
struct float6_e3m2fn : float_format<3, 2, special_values::none> {};
struct float4_e2m1fn : float_format<2, 1, special_values::none> {};
/// Powers of two, for scales. Unlike all others it has no sign, no zero and no subnormals.
struct float8_e8m0fnu : float_format<8, 0, special_values::nan_only> {};

}  // namespace formats

namespace detail {

struct binary32 : float_format<8, 23> {};
struct binary64 : float_format<11, 52> {};

// A format's codes. `word` is the type that they are computed in.
template <class Format>
struct codes : Format {
  static constexpr bool is_scale = std::is_same_v<Format, formats::float8_e8m0fnu>;
  static constexpr bool has_infinity = Format::specials == special_values::ieee;
  static constexpr bool has_nan = Format::specials != special_values::none;
  static constexpr bool has_one_zero = Format::specials == special_values::nan_for_negative_zero;

  static constexpr int magnitude_bits = Format::exponent_bits + Format::mantissa_bits;
  static constexpr int total_bits = magnitude_bits + (is_scale ? 0 : 1);
  using word = std::conditional_t<(total_bits > 32), std::uint64_t, std::uint32_t>;
  using storage =
      std::conditional_t<(total_bits > 16), word,
                         std::conditional_t<(total_bits > 8), std::uint16_t, std::uint8_t>>;
  // Zeros below a code in four bytes, so that a tfloat32 has the bits of the equal float.
  static constexpr int padding_bits = sizeof(storage) == 4 ? 32 - total_bits : 0;

  static constexpr word magnitude = (word{1} << magnitude_bits) - 1;
  static constexpr word sign = is_scale ? 0 : magnitude + 1;
  static constexpr word per_binade = word{1} << Format::mantissa_bits;
  static constexpr word smallest_normal = is_scale ? 0 : per_binade;

  static constexpr word largest =
      magnitude -
      (has_infinity ? per_binade : (Format::specials == special_values::nan_only ? 1 : 0));
  // What too large a value becomes: infinity, or else NaN, or else the largest value.
  static constexpr word overflow = largest + (has_nan ? 1 : 0);
  // What NaN becomes.
  static constexpr word nan = overflow | (has_infinity ? per_binade / 2 : 0);

  // Exponents of the leading bit of the smallest and the largest normal value, and of the smallest
  // value of all.
  static constexpr int min_exponent = (is_scale ? 0 : 1) - Format::bias;
  static constexpr int max_exponent = int{largest >> Format::mantissa_bits} - Format::bias;
  static constexpr int step_exponent = min_exponent - Format::mantissa_bits;
};

// Whether every finite value of `Narrow` is also one of `Wide`.
template <class Narrow, class Wide>
inline constexpr bool fits_in = (Narrow::mantissa_bits <= Wide::mantissa_bits) &&
                                (codes<Narrow>::step_exponent >= codes<Wide>::step_exponent) &&
                                (codes<Narrow>::max_exponent <= codes<Wide>::max_exponent);

template <class Format>
constexpr bool check_format() {
  using described = codes<Format>;
  static_assert(described::is_scale || (Format::exponent_bits >= 2 && Format::exponent_bits <= 8 &&
                                        Format::mantissa_bits >= 1 && Format::mantissa_bits <= 22),
                "lowprec: a format must have 2 to 8 exponent bits and 1 to 22 mantissa bits");
  static_assert(described::max_exponent <= 127,
                "lowprec: a format's largest value must fit in a float");
  static_assert(Format::bias == 127 ? Format::exponent_bits == 8 : described::step_exponent >= -126,
                "lowprec: a format needs either the exponent bits and bias of a float, or a "
                "smallest value of at least 2^-126");
  return true;
}

}  // namespace detail
}  // namespace lowprec
