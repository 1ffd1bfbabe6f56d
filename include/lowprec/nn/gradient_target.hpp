// What a backward pass does with each gradient, and how its kernels obey.
#pragma once

#include "lowprec/ops/cursor.hpp"

namespace lowprec::nn {

/// What a backward pass does with a gradient.
enum class write { overwrite, add, skip };

struct backward_options {
  write input = write::overwrite;
  write weight = write::overwrite;
  write bias = write::overwrite;
};

/// Where a kernel puts a gradient. `data` is null for one that is skipped, which only `put_one`
/// allows.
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

}  // namespace lowprec::nn
