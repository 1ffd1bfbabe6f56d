// Converts a piece of a tensor from one of the file's types to another.
#pragma once

#include <concepts>
#include <cstddef>
#include <vector>

#include "lowprec/cpu/backend.hpp"
#include "lowprec/interop/safetensors/types.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/ops/reductions.hpp"

namespace lowprec::detail::safetensors {

// Whole models are converted among these types, so they take the SIMD kernels.
template <class F>
void if_model_type(const dtype& type, const F& f) {
  if (type.kind == kind_of<float>()) f(float{});
  if (type.kind == kind_of<half>()) f(half{});
  if (type.kind == kind_of<bfloat16>()) f(bfloat16{});
}

// A finite sum shows that no value overflowed. The public functions would also compile kernels for
// strided arrays.
template <class From, class To>
bool converts_to_finite(const From* source, To* target, index_t count) {
  convert_arrays<From, To>(serial{}, count, nearest_even{}, no_saturate{}, target, source);
  return class_of(reduce<float>(serial{}, count, plain_terms<const To*>{target})) == 0;
}

// Both pieces are aligned for their types. Returns false if a value is out of range.
inline bool convert_piece(const dtype& from, const void* source, const dtype& to, void* target,
                          index_t count, std::vector<any_number>& scratch) {
  bool is_done = false;
  if_model_type(from, [&]<class From>(From) {
    if_model_type(to, [&]<class To>(To) {
      if constexpr (!std::same_as<From, To>)
        is_done =
            converts_to_finite(static_cast<const From*>(source), static_cast<To*>(target), count);
    });
  });
  if (is_done) return true;
  scratch.resize(static_cast<std::size_t>(count));
  from.widen(static_cast<const std::byte*>(source), scratch);
  return to.narrow(scratch, static_cast<std::byte*>(target));
}

}  // namespace lowprec::detail::safetensors
