// Where a backward pass puts each gradient, and how its kernels obey.
#pragma once

#include <cstddef>
#include <type_traits>

#include "lowprec/core/view.hpp"
#include "lowprec/ops/machinery/cursor.hpp"

namespace lowprec {
namespace detail {

// Users know these two as `nn::write` and `nn::gradient_target`.
enum class write { overwrite, add, skip };

// `data` is null for a gradient that is skipped, which only `put_one` allows.
template <class T>
struct gradient_target {
  T* data;
  bool adds;

  static gradient_target of(T* data, write mode) {
    return {mode == write::skip ? nullptr : data, mode == write::add};
  }

  LOWPREC_HOST_DEVICE bool is_skipped() const { return data == nullptr; }
  LOWPREC_HOST_DEVICE gradient_target from(index_t offset) const { return {data + offset, adds}; }

  LOWPREC_HOST_DEVICE void put_one(index_t index, float value) const {
    if (data != nullptr) data[index] = T(adds ? float{data[index]} + value : value);
  }

  template <class Cursor, class Rounding = nearest_even>
  LOWPREC_LANEWISE void put(const Cursor& at, const typename Cursor::lanes& values,
                            const Rounding& rounding = {}) const {
    if (adds) {
      at.store(data, values + at.load(data));
    } else {
      at.store(data, values, rounding);
    }
  }
};

}  // namespace detail

/// An output of a backward function. Pass a view to overwrite it, `accumulate_into(view)` to add to
/// it, or `{}` to skip that gradient.
template <class T, std::size_t Rank>
struct gradient_view : array_view<T, Rank> {
  bool accumulates = false;

  gradient_view() = default;
  gradient_view(const array_view<T, Rank>& array, bool adds = false)
      : array_view<T, Rank>(array), accumulates(adds) {}

  detail::gradient_target<T> target() const { return {this->data(), accumulates}; }
};

template <class T, std::size_t Rank>
gradient_view<T, Rank> accumulate_into(const array_view<T, Rank>& gradient) {
  return {gradient, true};
}

namespace detail {

// A gradient whose element type and rank another argument decides.
template <class T, std::size_t Rank = 2>
using gradient_of = std::type_identity_t<gradient_view<T, Rank>>;

}  // namespace detail
}  // namespace lowprec
