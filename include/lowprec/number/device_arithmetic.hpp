// Division and square roots of a CUDA thread's lanes, correctly rounded.
//
// These are the steps that nvcc emits for one value. It follows each with a test for the ends of
// the range, which keeps the lanes from overlapping, and it counts zero among those ends. An
// optimizer meets whole rows of zeros. So here all lanes share one test, which zero passes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lowprec/number/lane.hpp"

#if defined(__CUDA_ARCH__)

namespace lowprec::detail::device_arithmetic {

// The range of some floats' bits, but for those that are zero. A negative float is above any limit.
struct bits_range {
  std::uint32_t below_least = ~0U;
  std::uint32_t most = 0;

  __device__ void include(std::uint32_t bits) {
    below_least = lane::min(below_least, bits - 1);
    most = lane::max(most, bits);
  }
  __device__ bool is_within(float low, float high) const {
    return below_least >= lane::to_bits(low) && most <= lane::to_bits(high);
  }
};

inline __device__ __noinline__ float any_quotient(float a, float b) { return __fdiv_rn(a, b); }
inline __device__ __noinline__ float any_root(float x) { return __fsqrt_rn(x); }

template <std::size_t Width>
__device__ void divide(float (&a)[Width], const float (&b)[Width]) {
  bits_range operands;
  std::uint32_t least = ~0U;
  for (std::size_t i = 0; i < Width; ++i) {
    operands.include(lane::to_bits(lane::abs(a[i])));
    operands.most = lane::max(operands.most, lane::to_bits(b[i]));
    least = lane::min(least, lane::to_bits(b[i]));
  }
  // Within these limits the quotient and the remainder are normal floats.
  if (!operands.is_within(0x1p-75F, 0x1p45F) || least < lane::to_bits(0x1p-75F)) [[unlikely]] {
#pragma unroll
    for (std::size_t i = 0; i < Width; ++i) a[i] = any_quotient(a[i], b[i]);
    return;
  }
#pragma unroll
  for (std::size_t i = 0; i < Width; ++i) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b[i]));
    inverse = __fmaf_rn(inverse, __fmaf_rn(-b[i], inverse, 1), inverse);
    const float rough = __fmul_rn(a[i], inverse);
    a[i] = __fmaf_rn(-inverse, __fmaf_rn(b[i], rough, -a[i]), rough);
  }
}

template <std::size_t Width>
__device__ void take_roots(float (&x)[Width]) {
  constexpr float least = 0x1p-100F;
  bits_range range;
  for (const float each : x) range.include(lane::to_bits(each));
  if (!range.is_within(least, 0x1p127F)) [[unlikely]] {
#pragma unroll
    for (float& each : x) each = any_root(each);
    return;
  }
#pragma unroll
  for (float& each : x) {
    float inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(fmaxf(each, least)));
    const float rough = __fmul_rn(each, inverse);
    each = __fmaf_rn(__fmaf_rn(-rough, rough, each), __fmul_rn(inverse, 0.5F), rough);
  }
}

}  // namespace lowprec::detail::device_arithmetic

#endif
