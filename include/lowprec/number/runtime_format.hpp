// A format that is chosen at run time, and how floats and doubles are rounded to its values.
#pragma once

#include <concepts>
#include <optional>
#include <string_view>

#include "lowprec/core/error.hpp"
#include "lowprec/number/basic_float.hpp"

namespace lowprec {

/// A sign bit, an exponent and a mantissa, as in `float_format`. `round_to` takes it.
struct runtime_format {
  int exponent_bits = 0;
  int mantissa_bits = 0;  ///< Without the leading one: 10 for half.
  /// Without them, a value below the smallest normal one is rounded to that or to zero.
  bool subnormals = true;
  special_values specials = special_values::ieee;
  std::optional<int> bias = {};  ///< By default IEEE 754's, 2^(exponent_bits - 1) - 1.

  /// The format of `float` or of one of our types.
  template <element T>
  static constexpr runtime_format of() {
    using format = detail::format_of<T>;
    static_assert(!detail::codes<format>::is_scale,
                  "lowprec: a runtime_format has a sign and a zero, which e8m0 lacks");
    return {format::exponent_bits, format::mantissa_bits, true, format::specials, format::bias};
  }
};

namespace detail {

// Rounds the bits of a float or a double (`Wide`) to those of another that the format holds.
template <class Wide>
class format_rounder {
  using from = codes<binary_format<Wide>>;
  using word = word_of<Wide>;
  static constexpr int fraction_bits = from::mantissa_bits;

 public:
  template <class Overflow>
  format_rounder(std::string_view operation, const runtime_format& format, Overflow /*overflow*/) {
    check_bits(operation, "exponent_bits", format.exponent_bits, 2, from::exponent_bits);
    check_bits(operation, "mantissa_bits", format.mantissa_bits, 1, from::mantissa_bits);
    const bool has_infinity = format.specials == special_values::ieee;
    const index_t bias = format.bias.value_or((1 << (format.exponent_bits - 1)) - 1);
    const index_t least = 1 - bias;
    const index_t most = (1 << format.exponent_bits) - (has_infinity ? 2 : 1) - bias;
    if (least < from::min_exponent || most > from::max_exponent) {
      fail(operation, "the format's exponents go from ", least, " to ", most, ", but those of ",
           wide_name, " only from ", from::min_exponent, " to ", from::max_exponent);
    }

    const auto lowest_normal = static_cast<word>(least + from::bias);
    dropped_bits_ = static_cast<word>(fraction_bits - format.mantissa_bits);
    smallest_normal_ = lowest_normal << fraction_bits;
    steps_exponent_ = lowest_normal + (format.subnormals ? dropped_bits_ : word{fraction_bits});
    least_exponent_ = lane::max(steps_exponent_, word{fraction_bits + 2}) - (fraction_bits + 1);
    largest_ = (static_cast<word>(most + from::bias + 1) << fraction_bits) -
               (word{format.specials == special_values::nan_only ? 2U : 1U} << dropped_bits_);
    sign_of_zero_ = format.specials == special_values::nan_for_negative_zero ? 0 : from::sign;

    const bool has_nan = format.specials != special_values::none;
    const word beyond = has_infinity ? from::overflow : (has_nan ? from::nan : largest_);
    for_nan_ = has_nan ? from::nan : largest_;
    for_infinity_ = std::same_as<Overflow, saturate> ? largest_ : beyond;
    for_too_large_ = std::same_as<Overflow, no_saturate> ? beyond : largest_;
  }

  template <class Bits, class Drawn>
  LOWPREC_LANEWISE Bits operator()(const Bits& source, const Drawn& drawn) const {
    const Bits magnitude = source & from::magnitude;
    const Bits sign = source & from::sign;
    const auto rounding = for_magnitude(drawn, source >> from::magnitude_bits);
    const auto is_too_large = exceeds(magnitude, largest_);
    // Zeros and normal values all drop the same bits, and a carry moves into the exponent.
    if (!(is_too_large || magnitude - 1U < smallest_normal_ - 1).any() && dropped_bits_ > 0 &&
        sign_of_zero_ != 0) {
      const Bits moved = add_rounding_bias<word>(magnitude, Bits(dropped_bits_), rounding);
      return (moved & (~word{0} << dropped_bits_)) | sign;
    }

    const Bits finite = round_unlimited(magnitude, rounding);
    Bits result = lane::select(finite == 0U, sign & sign_of_zero_, finite | sign);
    if (!is_too_large.any()) return result;

    const Bits beyond =
        lane::select(magnitude == from::overflow, Bits(for_infinity_), too_large<Bits>(rounding));
    return lane::select(exceeds(magnitude, from::overflow), Bits(for_nan_),
                        lane::select(exceeds(finite, largest_), beyond | sign, result));
  }

 private:
  static constexpr const char* wide_name = std::same_as<Wide, float> ? "floats" : "doubles";

  static void check_bits(std::string_view operation, std::string_view name, int bits, int least,
                         int most) {
    if (bits < least || bits > most) {
      fail(operation, name, " must be from ", least, " to ", most, " for an array of ", wide_name,
           ", not ", bits);
    }
  }

  // As if the exponent had no upper limit. It counts the format's steps in the significand, which
  // gets two more bits so that there is always one to drop.
  template <class Bits, class Rounding>
  LOWPREC_LANEWISE Bits round_unlimited(const Bits& magnitude, const Rounding& rounding) const {
    const Bits exponent = lane::max(magnitude >> fraction_bits, word{1});
    const Bits significand = magnitude + from::per_binade - (exponent << fraction_bits);
    const Bits dropped = lane::select(exceeds(magnitude, smallest_normal_ - 1), Bits(dropped_bits_),
                                      Bits(steps_exponent_) - exponent);
    const Bits steps = round_off<word>(significand << 2, dropped + 2U, rounding);
    const Bits value = (steps << lane::min(dropped, word{fraction_bits + 1})) +
                       ((lane::max(exponent, least_exponent_) - 1U) << fraction_bits);
    return lane::select(steps == 0U, steps, value);
  }

  template <class Bits, class Rounding>
  LOWPREC_LANEWISE Bits too_large(const Rounding& rounding) const {
    if constexpr (std::same_as<Rounding, toward_zero> || std::same_as<Rounding, to_odd>) {
      return largest_;
    } else if constexpr (std::same_as<Rounding, directed<Bits>>) {
      return (rounding.outward & (for_too_large_ - largest_)) + largest_;
    } else {
      return for_too_large_;
    }
  }

  word dropped_bits_;    // of a normal value
  word steps_exponent_;  // at which a last bit is the format's smallest step
  word least_exponent_;  // that of half of that step, to which all smaller values are raised
  // These are bits of a `Wide`.
  word smallest_normal_;
  word largest_;
  word sign_of_zero_;
  word for_too_large_;
  word for_infinity_;
  word for_nan_;
};

}  // namespace detail
}  // namespace lowprec
