// std::from_chars for doubles, which libc++ has only from version 20 on. strtod does the
// arithmetic, on digits without a point, so that no locale matters.
#pragma once

#include <cerrno>
#include <cfenv>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <system_error>

#include "lowprec/core/integer.hpp"
#include "lowprec/number/format.hpp"

namespace lowprec::detail {

class double_parser {
 public:
  // It reads 40 digits, so text that close to a tie may round to the other neighbour.
  static std::from_chars_result parse(const char* first, const char* last, double& x,
                                      std::chars_format style) {
    double_parser text(first, last, style == std::chars_format::hex);
    const std::uint64_t sign = text.take("-") ? codes<binary64>::sign : 0;
    std::uint64_t magnitude = 0;
    if (text.take("infinity") || text.take("inf")) {
      magnitude = codes<binary64>::overflow;
    } else if (text.take("nan")) {
      text.take_payload();
      magnitude = codes<binary64>::nan;
    } else {
      if (!text.take_digits()) return {first, std::errc::invalid_argument};
      const bool has_exponent = style != std::chars_format::fixed && text.take_exponent();
      if (style == std::chars_format::scientific && !has_exponent)
        return {first, std::errc::invalid_argument};
      magnitude = text.count_ == 0 ? 0 : text.nearest_bits();
      if (text.count_ > 0 && (magnitude == 0 || magnitude == codes<binary64>::overflow))
        return {text.next_, std::errc::result_out_of_range};
    }
    x = __builtin_bit_cast(double, sign | magnitude);
    return {text.next_, std::errc{}};
  }

 private:
  static constexpr int most_digits = 40;

  double_parser(const char* first, const char* last, bool is_hex)
      : next_(first), last_(last), is_hex_(is_hex) {}

  static char lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; }
  bool is_at(std::string_view these) const {
    return next_ != last_ && these.find(lower(*next_)) != std::string_view::npos;
  }

  // In either case.
  bool take(std::string_view word) {
    const char* at = next_;
    for (const char letter : word) {
      if (at == last_ || lower(*at++) != letter) return false;
    }
    next_ = at;
    return true;
  }

  void take_payload() {
    const char* const before = next_;
    if (!take("(")) return;
    while (is_at("0123456789abcdefghijklmnopqrstuvwxyz_")) ++next_;
    if (!take(")")) next_ = before;
  }

  bool take_digits() {
    const int per_digit = is_hex_ ? 4 : 1;
    bool has_any = false;
    for (bool is_fraction = false;; is_fraction = true) {
      for (; is_at(is_hex_ ? "0123456789abcdef" : "0123456789"); ++next_, has_any = true) {
        if (count_ == most_digits) {
          exponent_ += per_digit;
        } else if (count_ > 0 || *next_ != '0') {
          text_[2 + count_++] = *next_;
        }
        if (is_fraction) exponent_ -= per_digit;
      }
      if (is_fraction || !take(".")) return has_any;
    }
  }

  bool take_exponent() {
    const char* const before = next_;
    if (!take(is_hex_ ? "p" : "e")) return false;
    const bool is_negative = !take("+") && take("-");
    if (!is_at("0123456789")) return next_ = before, false;
    constexpr std::int64_t beyond_any_text = std::int64_t{1} << 59;
    std::int64_t size = 0;
    for (; is_at("0123456789"); ++next_)
      size = smaller(10 * size + (*next_ - '0'), beyond_any_text);
    exponent_ += is_negative ? -size : size;
    return true;
  }

  std::uint64_t nearest_bits() {
    char* const mark = text_ + 2 + count_;
    *mark = is_hex_ ? 'p' : 'e';
    std::to_chars(mark + 1, text_ + sizeof text_ - 1, larger(smaller(exponent_, 9999), -9999));
    const int callers_error = errno;
    const int callers_rounding = std::fegetround();
    std::fesetround(FE_TONEAREST);
    const double value = std::strtod(text_ + (is_hex_ ? 0 : 2), nullptr);
    std::fesetround(callers_rounding);
    errno = callers_error;
    return __builtin_bit_cast(std::uint64_t, value);
  }

  const char* next_;
  const char* last_;
  bool is_hex_;
  char text_[most_digits + 16] = "0x";
  int count_ = 0;
  std::int64_t exponent_ = 0;
};

}  // namespace lowprec::detail
