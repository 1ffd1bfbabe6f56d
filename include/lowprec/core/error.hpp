// The library's one exception, and how its messages are put together.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "lowprec/core/integer.hpp"

namespace lowprec {

/// Thrown for a wrong shape, stride, overlap or setting, before anything is written.
class error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

// Text, a number or a list of numbers, in a message. It is formatted only if the message is made,
// and by one function, so that a check compiles to little more than its test.
class text_part {
 public:
  text_part(const char* text) : kind_(kind::c_string), data_(text), integer_(0) {}
  text_part(std::string_view text)
      : kind_(kind::text), data_(text.data()), integer_(std::ssize(text)) {}
  text_part(const std::string& text) : text_part(std::string_view(text)) {}
  text_part(double number) : kind_(kind::real), data_(nullptr), real_(number) {}
  text_part(float number) : text_part(double{number}) {}
  text_part(const index_t* list, std::size_t count)
      : kind_(kind::list), data_(list), integer_(static_cast<index_t>(count)) {}

  template <class Integer>
  requires(std::is_convertible_v<Integer, extent> || std::is_enum_v<Integer>)
      text_part(Integer number)
      : kind_(kind::integer), data_(nullptr), integer_(static_cast<index_t>(number)) {}

  LOWPREC_DETAIL_SETUP void append_to(std::string& text) const {
    char digits[32] = "";
    if (kind_ == kind::real) (void)std::snprintf(digits, sizeof digits, "%g", real_);
    if (kind_ == kind::integer)
      (void)std::snprintf(digits, sizeof digits, "%lld", static_cast<long long>(integer_));
    const auto* const letters = static_cast<const char*>(data_);
    if (kind_ == kind::text) text.append(letters, static_cast<std::size_t>(integer_));
    text += kind_ == kind::c_string ? letters : digits;
    if (kind_ != kind::list) return;
    text += '[';
    for (index_t i = 0; i < integer_; ++i)
      text_part(static_cast<const index_t*>(data_)[i]).append_to(text.append(i > 0 ? ", " : ""));
    text += ']';
  }

 private:
  enum class kind { c_string, text, integer, real, list };

  kind kind_;
  const void* data_;
  union {
    index_t integer_;  // or the length of a text or a list
    double real_;
  };
};

[[gnu::cold, gnu::noinline]] inline std::string join_text(std::initializer_list<text_part> parts) {
  std::string text;
  for (const text_part& part : parts) part.append_to(text);
  return text;
}

// How a part is handed to the functions below. Literals of any length share one instantiation.
template <class Part>
using passed_part = std::conditional_t<std::is_scalar_v<std::decay_t<const Part>>,
                                       std::decay_t<const Part>, const Part&>;

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string join_parts(Parts... parts) {
  return join_text({parts...});
}

template <class... Parts>
std::string text_of(const Parts&... parts) {
  return join_parts<passed_part<Parts>...>(parts...);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void raise(std::string_view operation,
                                                         std::initializer_list<text_part> parts) {
  const std::string message = join_text({operation, ": ", join_text(parts)});
#if defined(__cpp_exceptions)
  throw error(message);
#else
  (void)std::fprintf(stderr, "%s\n", message.c_str());
  std::abort();
#endif
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void raise_parts(std::string_view operation,
                                                        Parts... parts) {
  raise(operation, {parts...});
}

// Throws "operation: parts...".
template <class... Parts>
[[noreturn, gnu::always_inline]] inline void fail(std::string_view operation,
                                                  const Parts&... parts) {
  raise_parts<passed_part<Parts>...>(operation, parts...);
}

}  // namespace detail
}  // namespace lowprec
