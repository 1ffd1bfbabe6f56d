// Text: the shortest that reads back, and parsing that rounds once.
#pragma once

#include <charconv>
#include <cstdint>
#include <limits>
#include <string_view>
#include <system_error>

#include "lowprec/number/classify.hpp"
#include "lowprec/number/exact.hpp"
#include "lowprec/number/limits.hpp"
#include "lowprec/number/parse.hpp"

namespace lowprec {
namespace detail {

// The digits of a number's text from its first that is not zero, and then zeros for ever.
class significant_digits {
 public:
  significant_digits(std::string_view text, std::string_view exponent_marks)
      : rest_(text.substr(0, text.find_first_of(exponent_marks))) {
    skip("-0.");
  }

  char next() {
    skip(".");
    if (rest_.empty()) return '0';
    const char digit = rest_.front();
    rest_.remove_prefix(1);
    return digit;
  }

  bool only_zeros_remain() const { return rest_.find_first_not_of("0.") == std::string_view::npos; }

 private:
  void skip(std::string_view these) {
    rest_.remove_prefix(lane::min(rest_.find_first_not_of(these), rest_.size()));
  }

  std::string_view rest_;
};

// The sign of |text| - |nearest|, where `nearest` is the short double that the text rounds to.
inline int compare_with_nearest(std::string_view text, double nearest, bool is_hex) {
  significant_digits given(text, is_hex ? "pP" : "eE");
  if (is_hex) {
    // Past the eight digits of a short double, text just below it goes on with f's.
    for (int i = 0; i < 8; ++i) given.next();
    if (given.only_zeros_remain()) return 0;
    return given.next() == '0' ? 1 : -1;
  }

  constexpr int all_digits = 160;  // of 25 bits times 2^-160
  char buffer[all_digits + 16];
  const char* const end = std::to_chars(buffer, buffer + sizeof buffer, nearest,
                                        std::chars_format::scientific, all_digits)
                              .ptr;
  significant_digits exact({buffer, end}, "e");
  for (bool leads = true; !exact.only_zeros_remain(); leads = false) {
    const int difference = given.next() - exact.next();
    if (leads && difference == '9' - '1') return -1;  // 9.99... is just below 10
    if (difference != 0) return difference;
  }
  return given.only_zeros_remain() ? 0 : 1;
}

// As std::from_chars, to a sticky double.
inline std::from_chars_result parse_sticky(const char* first, const char* last, double& x,
                                           std::chars_format style) {
  const std::from_chars_result result = double_parser::parse(first, last, x, style);
  const std::uint64_t size = sticky::magnitude_of(x);
  if (result.ec == std::errc{} && sticky::is_short(x) && size > sticky::bits_of(0x1p-160) &&
      size < sticky::bits_of(0x1p160)) {
    x = sticky::of(
        x, x * compare_with_nearest({first, result.ptr}, x, style == std::chars_format::hex));
  }
  return result;
}

// Whether `x` is neither too large nor too small for `T`, if rounded to nearest.
template <element T>
bool is_in_range(double x) {
  using format = codes<format_of<T>>;
  if (!sticky::is_finite(x)) {
    return sticky::magnitude_of(x) == codes<binary64>::overflow ? format::has_infinity
                                                                : format::has_nan;
  }
  if (format::is_scale) return x >= 0x1.8p-128 && x < 0x1.8p127;
  const auto code =
      round_magnitude<format_of<T>, binary64>(sticky::magnitude_of(x), nearest_even{});
  return code <= format::largest && (code != 0 || sticky::magnitude_of(x) == 0);
}

template <element T>
bool reads_back(std::string_view text, T x, double& decimal) {
  parse_sticky(text.data(), text.data() + text.size(), decimal, std::chars_format::general);
  const bool same = is_in_range<T>(decimal) && code_of(cast<T>(decimal)) == code_of(x);
  double_parser::parse(text.data(), text.data() + text.size(), decimal, std::chars_format::general);
  return same;
}

// A double whose own shortest text is the shortest that reads back as `x`, and of those the
// nearest. `style` is what std::to_chars gets: nothing, or a std::chars_format.
template <element T, class... Style>
double shortest_decimal(T x, Style... style) {
  const double exact = float{x};
  if (!sticky::is_finite(exact) || ((style == std::chars_format::hex) || ...)) return exact;
  const T size = with_sign_bit(x, false);
  const auto length_of = [&](double decimal) {
    char text[200];
    return std::to_chars(text, text + sizeof text, decimal, style...).ptr - text;
  };

  double best = float{size};
  for (int digits = 1; digits <= std::numeric_limits<T>::max_digits10; ++digits) {
    char text[32];
    char* const end = std::to_chars(text, text + sizeof text, double{float{size}},
                                    std::chars_format::scientific, digits - 1)
                          .ptr;
    char& last_digit = text[digits == 1 ? 0 : digits];
    // The values that round to a power of two reach twice as far above it, so the decimal above
    // may serve where the nearest does not. One that ends in 0 was tried with fewer digits.
    for (int tries = 0; tries < 2 && last_digit <= '9'; ++tries, ++last_digit) {
      double decimal = 0;
      if (reads_back({text, end}, size, decimal)) {
        if (length_of(decimal) < length_of(best)) best = decimal;
        return sign_bit(x) ? -best : best;
      }
    }
  }
  return exact;
}

}  // namespace detail

/// The shortest text that reads back as `x`.
template <detail::own_number T>
std::to_chars_result to_chars(char* first, char* last, T x) {
  return std::to_chars(first, last, detail::shortest_decimal(detail::stored(x)));
}

template <detail::own_number T>
std::to_chars_result to_chars(char* first, char* last, T x, std::chars_format style) {
  return std::to_chars(first, last, detail::shortest_decimal(detail::stored(x), style), style);
}

/// The exact value, rounded to `precision` digits.
template <detail::own_number T>
std::to_chars_result to_chars(char* first, char* last, T x, std::chars_format style,
                              int precision) {
  return std::to_chars(first, last, static_cast<double>(x), style, precision);
}

/// Rounds once and to nearest, however many digits there are. What overflows, vanishes or does not
/// exist in the format is `result_out_of_range`, and leaves `x` as it was.
template <detail::own_number T>
std::from_chars_result from_chars(const char* first, const char* last, T& x,
                                  std::chars_format style = std::chars_format::general) {
  double parsed = 0;
  std::from_chars_result result = detail::parse_sticky(first, last, parsed, style);
  if (result.ec != std::errc{}) return result;
  if (detail::is_in_range<detail::stored_type<T>>(parsed)) {
    x = cast<detail::stored_type<T>>(parsed);
  } else {
    result.ec = std::errc::result_out_of_range;
  }
  return result;
}

}  // namespace lowprec
