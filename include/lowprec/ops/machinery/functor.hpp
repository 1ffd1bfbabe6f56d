// Calling users' functors, which may take plain floats or whole registers of lanes.
#pragma once

#include "lowprec/number/lane_io.hpp"

namespace lowprec {

/// A functor that is a template over the lane type says so with a member
/// `static constexpr bool lanewise = true`. Any other is called with one `float` at a time.
template <class F>
concept lanewise_functor = F::lanewise;

namespace detail {

#if defined(__CUDA_ARCH__)
// nvcc lets a host-device template call a functor that exists only on the host, and then emits a
// kernel that does nothing. The same call from a device function fails to compile.
template <class F, class... Arguments>
__device__ auto call_on_device(const F& f, const Arguments&... arguments) {
  return f(arguments...);
}
#endif

LOWPREC_DETAIL_CALLS_USER_CODE
template <class F, class... Arguments>
LOWPREC_LANEWISE auto call_functor(const F& f, const Arguments&... arguments) {
#if defined(__CUDA_ARCH__)
  return call_on_device(f, arguments...);
#else
  return f(arguments...);
#endif
}

template <class F, class... Arguments>
LOWPREC_LANEWISE float call_scalar(const F& f, Arguments... arguments) {
  return static_cast<float>(call_functor(f, arguments...));
}

template <class Isa, class F, class... Spilled>
LOWPREC_LANEWISE typename Isa::f32 call_per_lane(const F& f, int count, const Spilled&... inputs) {
  return lane_array<Isa, float>::of(
             count, [&](int i) LOWPREC_INLINE { return call_scalar(f, inputs.lane[i]...); })
      .widened();
}

template <class Isa, class F, class... Lanes>
LOWPREC_LANEWISE typename Isa::f32 call_on_lanes(const F& f, int count, const Lanes&... inputs) {
  if constexpr (lanewise_functor<F>) {
    return call_functor(f, inputs...);
  } else {
    return call_per_lane<Isa>(f, count, lane_array<Isa, float>::rounded(inputs)...);
  }
}

}  // namespace detail
}  // namespace lowprec
