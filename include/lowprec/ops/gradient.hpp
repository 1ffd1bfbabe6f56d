// The arguments that backward functions share: where each gradient goes, and the loss scale.
#pragma once

#include <cstddef>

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
struct gradient_view {
  using element_type = T;

  // As a base class, this would make `adds ? accumulate_into(v) : v` a view that always overwrites.
  array_view<T, Rank> values;
  bool accumulates = false;

  gradient_view() = default;
  gradient_view(const array_view<T, Rank>& array, bool adds = false)
      : values(array), accumulates(adds) {}

  bool is_skipped() const { return values.data() == nullptr; }
  detail::gradient_target<T> target() const { return {values.data(), accumulates}; }
};

template <class T, std::size_t Rank>
gradient_view<T, Rank> accumulate_into(const array_view<T, Rank>& gradient) {
  return {gradient, true};
}

/// The factor on a loss's gradient: a float, or a pointer to one in the executor's memory, such as
/// an optimizer's `loss_scale_ptr()`. A weight on the loss may follow it: `{pointer, 0.5F}`.
struct gradient_scale {
  float factor;
  const float* pointer = nullptr;

  gradient_scale(float scale) : factor(scale) {}
  gradient_scale(const float* scale, float weight = 1) : factor(weight), pointer(scale) {
    if (scale == nullptr) detail::fail("gradient_scale", "the pointer to the scale is null");
  }

  // The scale of a mean over `count` terms, for a kernel.
  LOWPREC_HOST_DEVICE float share_of(index_t count) const {
    const float share = factor / static_cast<float>(detail::larger(count, 1));
    return pointer == nullptr ? share : share * *pointer;
  }
};

}  // namespace lowprec
