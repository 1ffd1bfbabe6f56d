// CUDA's own number types, which have the same bits as ours, and Thrust's vectors.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#if __has_include(<cuda_fp4.h>)  // from CUDA 12.8 on
#include <cuda_fp4.h>
#include <cuda_fp6.h>
#endif

#include "lowprec/core/view.hpp"
#include "lowprec/number/basic_float.hpp"

// Without its traits, CUB would start a minimum or a maximum from zero, and say nothing.
#if defined(__CUDACC__)
#include "lowprec/interop/cub.cuh"
#endif

namespace lowprec {

template <>
struct native_type<__half> : std::type_identity<half> {};
template <>
struct native_type<__nv_bfloat16> : std::type_identity<bfloat16> {};
template <>
struct native_type<__nv_fp8_e4m3> : std::type_identity<float8_e4m3fn> {};
template <>
struct native_type<__nv_fp8_e5m2> : std::type_identity<float8_e5m2> {};

/// The same bits in CUDA's type.
LOWPREC_HOST_DEVICE inline __half to_cuda(half x) { return __ushort_as_half(x.bits()); }
LOWPREC_HOST_DEVICE inline __nv_bfloat16 to_cuda(bfloat16 x) {
  return __ushort_as_bfloat16(x.bits());
}
LOWPREC_HOST_DEVICE inline __nv_fp8_e4m3 to_cuda(float8_e4m3fn x) {
  return __builtin_bit_cast(__nv_fp8_e4m3, x);
}
LOWPREC_HOST_DEVICE inline __nv_fp8_e5m2 to_cuda(float8_e5m2 x) {
  return __builtin_bit_cast(__nv_fp8_e5m2, x);
}

#if __has_include(<cuda_fp4.h>)
template <>
struct native_type<__nv_fp8_e8m0> : std::type_identity<float8_e8m0fnu> {};
template <>
struct native_type<__nv_fp6_e2m3> : std::type_identity<float6_e2m3fn> {};
template <>
struct native_type<__nv_fp6_e3m2> : std::type_identity<float6_e3m2fn> {};
template <>
struct native_type<__nv_fp4_e2m1> : std::type_identity<float4_e2m1fn> {};

LOWPREC_HOST_DEVICE inline __nv_fp8_e8m0 to_cuda(float8_e8m0fnu x) {
  return __builtin_bit_cast(__nv_fp8_e8m0, x);
}
LOWPREC_HOST_DEVICE inline __nv_fp6_e2m3 to_cuda(float6_e2m3fn x) {
  return __builtin_bit_cast(__nv_fp6_e2m3, x);
}
LOWPREC_HOST_DEVICE inline __nv_fp6_e3m2 to_cuda(float6_e3m2fn x) {
  return __builtin_bit_cast(__nv_fp6_e3m2, x);
}
LOWPREC_HOST_DEVICE inline __nv_fp4_e2m1 to_cuda(float4_e2m1fn x) {
  return __builtin_bit_cast(__nv_fp4_e2m1, x);
}
#endif

namespace detail {

template <class T>
T* raw_pointer(T* pointer) {
  return pointer;
}

template <class Wrapped>
auto raw_pointer(const Wrapped& pointer) -> decltype(pointer.get()) {
  return pointer.get();
}

}  // namespace detail

/// A whole vector of Thrust's, with rank 1 or under a shape. They are known by their members, which
/// spares other programs the time of including Thrust.
template <class Vector, detail::extent_like... Extents>
auto view(Vector& vector,
          Extents... extents) requires(!detail::viewable_range<Vector&> && requires {
  vector.capacity();
  detail::raw_pointer(vector.data());
}) {
  const auto whole = view(detail::raw_pointer(vector.data()), vector.size());
  if constexpr (sizeof...(Extents) == 0) {
    return whole;
  } else {
    return reshaped(whole, extents...);
  }
}

}  // namespace lowprec
