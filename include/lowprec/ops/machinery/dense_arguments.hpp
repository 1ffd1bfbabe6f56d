// The checks of a call whose arrays are all contiguous.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec::detail {

// An array to read, whose element type and rank another argument decides.
template <class T, std::size_t Rank = 2>
using input = std::type_identity_t<array_view<const T, Rank>>;

// An optional array is left out as `{}`.
template <class T, std::size_t Rank>
bool is_given(const array_view<T, Rank>& array) {
  return array.data() != nullptr;
}

// List the inputs first, because each output is checked against all arrays before it.
template <class Exec>
class dense_arguments {
 public:
  dense_arguments(std::string_view operation, const Exec& exec)
      : operation_(operation), exec_(exec) {}

  void reads(std::string_view name, const placement& array) { reads(name, array, array.shape); }

  template <std::size_t Rank>
  void reads(std::string_view name, const placement& array, const index_t (&shape)[Rank]) {
    reads(name, array, std::span<const index_t>(shape));
  }

  // The output may be the very same array as the inputs that `in_place_of` names.
  template <std::size_t Rank>
  void writes(std::string_view name, const placement& array, const index_t (&shape)[Rank],
              std::initializer_list<std::string_view> in_place_of = {}) {
    reads(name, array, shape);
    check_last_is_apart(in_place_of);
  }

 private:
  struct argument {
    std::string_view name;
    const std::byte* begin;
    const std::byte* end;
  };

  [[gnu::noinline]] void reads(std::string_view name, const placement& array,
                               std::span<const index_t> shape) {
    if (!std::equal(shape.begin(), shape.end(), array.shape.begin(), array.shape.end()))
      fail(operation_, name, " has shape ", list_text(array.shape), " but must have ",
           list_text(shape));
    index_t size = 1;
    for (std::size_t axis = shape.size(); axis-- > 0; size *= shape[axis]) {
      if (shape[axis] > 1 && array.strides[axis] != size && !array.is_empty())
        fail(operation_, name, " must be contiguous, but has shape ", list_text(shape),
             " and strides ", list_text(array.strides));
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared and asked about
    const auto* const begin = reinterpret_cast<const std::byte*>(array.address);
    const index_t bytes = size * array.element_bytes;
    arguments_.at(count_++) = {name, begin, begin + bytes};
    if (bytes == 0) return;
    for (const void* each : {begin, begin + bytes - 1}) check_reach(operation_, exec_, name, each);
  }

  [[gnu::noinline]] void check_last_is_apart(
      std::initializer_list<std::string_view> in_place_of) const {
    const auto& [name, begin, end] = arguments_[count_ - 1];
    for (const argument& other : std::span(arguments_.data(), count_ - 1)) {
      const bool is_in_place = other.begin == begin && other.end == end &&
                               std::count(in_place_of.begin(), in_place_of.end(), other.name) > 0;
      if (std::max(begin, other.begin) < std::min(end, other.end) && !is_in_place)
        fail(operation_, name, " overlaps ", other.name, " in memory");
    }
  }

  std::string_view operation_;
  const Exec& exec_;
  std::array<argument, 16> arguments_{};
  std::size_t count_ = 0;
};

}  // namespace lowprec::detail
