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
  text_part(const char* text) : kind_(kind::text), text_(text) {}
  text_part(std::string_view text) : kind_(kind::text), text_(text) {}
  text_part(const std::string& text) : kind_(kind::text), text_(text) {}
  text_part(double number) : kind_(kind::real), real_(number) {}
  text_part(float number) : text_part(double{number}) {}
  text_part(const index_t* list, std::size_t count)
      : kind_(kind::list), list_(list), integer_(static_cast<index_t>(count)) {}

  template <class Integer>
  requires(std::is_convertible_v<Integer, extent> || std::is_enum_v<Integer>)
      text_part(Integer number)
      : kind_(kind::integer), integer_(static_cast<index_t>(number)) {}

  void append_to(std::string& text) const {
    char digits[32] = "";
    if (kind_ == kind::real) (void)std::snprintf(digits, sizeof digits, "%g", real_);
    if (kind_ == kind::integer)
      (void)std::snprintf(digits, sizeof digits, "%lld", static_cast<long long>(integer_));
    text.append(text_).append(digits);
    if (kind_ != kind::list) return;
    text += '[';
    for (index_t i = 0; i < integer_; ++i)
      text_part(list_[i]).append_to(text.append(i > 0 ? ", " : ""));
    text += ']';
  }

 private:
  enum class kind { text, integer, real, list };

  kind kind_;
  std::string_view text_{};
  const index_t* list_ = nullptr;
  index_t integer_ = 0;
  double real_ = 0;
};

[[gnu::cold, gnu::noinline]] inline std::string join_text(std::initializer_list<text_part> parts) {
  std::string text;
  for (const text_part& part : parts) part.append_to(text);
  return text;
}

template <class... Parts>
std::string text_of(const Parts&... parts) {
  return join_text({parts...});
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

// Throws "operation: parts...".
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view operation,
                                                 const Parts&... parts) {
  raise(operation, {parts...});
}

}  // namespace detail
}  // namespace lowprec
