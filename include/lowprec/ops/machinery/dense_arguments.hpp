// The checks of a call whose arrays are all contiguous.
//
// A function `name` of ops/ checks its arguments, and then calls `run_name`, which checks nothing.
// A layer has checks of its own, whose errors name the layer, and then calls the same `run_name`.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/gradient.hpp"
#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec::detail {

// An array to read, and a gradient to write, whose element type and rank another argument decides.
template <class T, std::size_t Rank = 2>
using input = std::type_identity_t<array_view<const T, Rank>>;
template <class T, std::size_t Rank = 2>
using gradient_of = std::type_identity_t<gradient_view<T, Rank>>;

// An optional array is left out as `{}`.
template <class T, std::size_t Rank>
bool is_given(const array_view<T, Rank>& array) {
  return array.data() != nullptr;
}

using argument_names = std::initializer_list<const char*>;

// List the inputs first, because each output is checked against all arrays before it.
template <class Exec>
class dense_arguments {
 public:
  dense_arguments(std::string_view operation, const Exec& exec)
      : operation_(operation), exec_(exec) {}

  template <class T, std::size_t Rank>
  void reads(const char* name, const array_view<T, Rank>& array) {
    reads(name, array, array.shape());
  }

  template <class T, std::size_t Rank>
  [[gnu::noinline]] void reads(const char* name, const array_view<T, Rank>& array,
                               const index_t (&shape)[Rank]) {
    check_shape(operation_, name, array, shape);
    check_contiguous(operation_, name, array);
    check_reach(operation_, exec_, name, array);
    arguments_.at(count_++) = {name, {placement(array).address, array.size() * index_t{sizeof(T)}}};
  }

  // The output may be the very same array as the inputs that `in_place_of` names. These return
  // false for a gradient that is skipped.
  template <class T, std::size_t Rank>
  bool writes(const char* name, const array_view<T, Rank>& array, const index_t (&shape)[Rank],
              argument_names in_place_of = {}) {
    reads(name, array, shape);
    check_last_is_apart(in_place_of);
    return true;
  }
  template <class T, std::size_t Rank>
  bool writes(const char* name, const gradient_view<T, Rank>& gradient,
              const index_t (&shape)[Rank], argument_names in_place_of = {}) {
    return !gradient.is_skipped() && writes(name, gradient.values, shape, in_place_of);
  }

 private:
  struct argument {
    const char* name;
    byte_range bytes;
  };

  [[gnu::noinline]] void check_last_is_apart(argument_names in_place_of) const {
    const auto& [name, bytes] = arguments_[count_ - 1];
    for (const argument& other : std::span(arguments_.data(), count_ - 1)) {
      if (!bytes.meets(other.bytes)) continue;
      const std::string_view other_name = other.name;
      if (bytes != other.bytes ||
          std::count(in_place_of.begin(), in_place_of.end(), other_name) == 0)
        fail(operation_, name, " overlaps ", other_name, " in memory");
    }
  }

  std::string_view operation_;
  const Exec& exec_;
  std::array<argument, 16> arguments_;  // not cleared, which would take as long as the checks
  std::size_t count_ = 0;
};

// For arrays of one shape, whose output may be any of the inputs. It returns what `writes` does.
template <class Exec, class Output, class First, class... Others>
bool check_one_shape(std::string_view operation, const Exec& exec, const char* output_name,
                     const Output& output, argument_names input_names, const First& first,
                     const Others&... others) {
  check_element_types<typename Output::element_type>();
  dense_arguments call(operation, exec);
  const char* const* name = input_names.begin();
  call.reads(*name, first);
  (call.reads(*++name, others, first.shape()), ...);
  return call.writes(output_name, output, first.shape(), input_names);
}

}  // namespace lowprec::detail
