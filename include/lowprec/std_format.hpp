// std::format for the number types, where the standard library has it.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include <version>

#include "lowprec/numbers.hpp"

#if defined(__cpp_lib_format)
#include <format>
#include <string_view>

namespace lowprec::detail {

// With neither a precision nor a type, the shortest text that reads back. Otherwise as a double.
template <class T, class Char>
class number_formatter {
 public:
  constexpr auto parse(std::basic_format_parse_context<Char>& context) {
    const auto first = context.begin();
    const auto last = as_double_.parse(context);
    const bool has_fill =
        last - first >= 2 && (first[1] == '<' || first[1] == '>' || first[1] == '^');
    for (const Char each : std::basic_string_view<Char>(first + (has_fill ? 2 : 0), last)) {
      for (const char mark : std::string_view(".aAeEfFgG")) is_plain_ = is_plain_ && each != mark;
    }
    return last;
  }

  template <class Context>
  auto format(T x, Context& context) const {
    return as_double_.format(is_plain_ ? shortest_decimal(stored(x)) : static_cast<double>(x),
                             context);
  }

 private:
  std::formatter<double, Char> as_double_;
  bool is_plain_ = true;
};

}  // namespace lowprec::detail

template <class Format, class Char>
struct std::formatter<lowprec::basic_float<Format>, Char>
    : lowprec::detail::number_formatter<lowprec::basic_float<Format>, Char> {};

template <class T, class Rounding, class Overflow, class Char>
struct std::formatter<lowprec::rounded<T, Rounding, Overflow>, Char>
    : lowprec::detail::number_formatter<lowprec::rounded<T, Rounding, Overflow>, Char> {};

#endif

#include "lowprec/core/restore_macros.hpp"
