// Whether arrays share memory. Types and ranks are erased first, so this is compiled once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "lowprec/core/error.hpp"
#include "lowprec/core/view.hpp"

namespace lowprec::detail {

// Where the elements of a view lie. It must not outlive that view. Qualify the calls that convert
// to it: a function of the same name beside a user's format would be the better match.
struct placement {
  index_t address;
  index_t element_bytes;
  std::span<const index_t> shape;
  std::span<const index_t> strides;

  template <class T, std::size_t Rank>
  placement(const array_view<T, Rank>& array)
      : address(static_cast<index_t>(reinterpret_cast<std::intptr_t>(array.data()))),
        element_bytes(sizeof(T)),
        shape(array.shape()),
        strides(array.strides()) {}

  bool is_empty() const {
    bool has_zero = false;
    for (const index_t length : shape) has_zero = has_zero || length == 0;
    return has_zero;
  }
};

struct byte_range {
  index_t first;
  index_t length;

  bool operator==(const byte_range&) const = default;
  bool meets(const byte_range& other) const {
    return larger(first, other.first) < smaller(first + length, other.first + other.length);
  }
};

// The bytes that a view touches, leaving out the axes whose stride is a multiple of `period`.
inline byte_range footprint(const placement& array, index_t period = 0) {
  byte_range range{array.address, array.element_bytes};
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
    const index_t stride = array.strides[axis] * array.element_bytes;
    if (period != 0 && stride % period == 0) continue;
    const index_t reach = stride * (array.shape[axis] - 1);
    range.first += smaller(reach, 0);
    range.length += magnitude(reach);
  }
  return range;
}

inline byte_range bytes_of(const placement& array) {
  return array.is_empty() ? byte_range{0, 0} : footprint(array);
}

// Views that interleave, such as two blocks of columns of one matrix, are told apart by where they
// fall within a stride of the first.
inline bool may_overlap(const placement& a, const placement& b) {
  if (!footprint(a).meets(footprint(b)) || a.is_empty() || b.is_empty()) return false;
  const auto apart_within = [&](index_t stride) {
    const index_t period = magnitude(stride) * a.element_bytes;
    if (period == 0) return false;
    const byte_range part_a = footprint(a, period);
    const byte_range part_b = footprint(b, period);
    const index_t gap = ((part_b.first - part_a.first) % period + period) % period;
    return gap >= part_a.length && gap + part_b.length <= period;
  };
  bool is_apart = false;
  for (const index_t stride : a.strides) is_apart = is_apart || apart_within(stride);
  return !is_apart;
}

[[gnu::noinline]] inline void check_apart(std::string_view operation, std::string_view name_a,
                                          const placement& a, std::string_view name_b,
                                          const placement& b) {
  if (may_overlap(a, b) && may_overlap(b, a)) {
    fail(operation, name_a, " ", list_text(a.shape), " overlaps ", name_b, " ", list_text(b.shape),
         " in memory");
  }
}

// No two elements of an output may share an address, so each stride must exceed the reach of all
// axes that have shorter strides.
[[gnu::noinline]] inline void check_distinct_elements(std::string_view operation,
                                                      std::string_view name,
                                                      const placement& output) {
  if (output.is_empty()) return;
  for (std::size_t axis = 0; axis < output.shape.size(); ++axis) {
    const index_t stride = magnitude(output.strides[axis]);
    index_t reach = 0;
    for (std::size_t inner = 0; inner < output.shape.size(); ++inner) {
      const index_t step = magnitude(output.strides[inner]);
      if (inner != axis && step <= stride) reach += step * (output.shape[inner] - 1);
    }
    if (output.shape[axis] > 1 && reach >= stride) {
      fail(operation, name, " overlaps itself: it has shape ", list_text(output.shape),
           " and strides ", list_text(output.strides));
    }
  }
}

// Usual matrices pass these in a few instructions, which a small product would otherwise notice.

template <class T>
[[gnu::always_inline]] inline bool ends_before(const array_view<T, 2>& matrix, const void* other) {
  const index_t last =
      (matrix.extent(0) - 1) * matrix.stride(0) + (matrix.extent(1) - 1) * matrix.stride(1);
  return reinterpret_cast<std::intptr_t>(matrix.data()) + (last + 1) * index_t{sizeof(T)} <=
         reinterpret_cast<std::intptr_t>(other);
}

template <class A, class B>
[[gnu::always_inline]] inline void check_apart(std::string_view operation, std::string_view name_a,
                                               const array_view<A, 2>& a, std::string_view name_b,
                                               const array_view<B, 2>& b) {
  const bool ascend = (a.stride(0) | a.stride(1) | b.stride(0) | b.stride(1)) >= 0;
  if (!ascend || !(ends_before(a, b.data()) || ends_before(b, a.data()))) [[unlikely]]
    detail::check_apart(operation, name_a, placement(a), name_b, placement(b));
}

template <class T>
[[gnu::always_inline]] inline void check_distinct_elements(std::string_view operation,
                                                           std::string_view name,
                                                           const array_view<T, 2>& output) {
  if (output.stride(1) != 1 || output.stride(0) < output.extent(1)) [[unlikely]]
    detail::check_distinct_elements(operation, name, placement(output));
}

}  // namespace lowprec::detail
