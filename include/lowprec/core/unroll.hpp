// A loop that is unrolled whatever the optimiser thinks, so that arrays of registers stay
// registers.
#pragma once

#include "lowprec/core/config.hpp"

// nvcc warns of a pragma that it does not know, and then hands it to the host's compiler.
#if defined(__NVCC__)
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1675
#endif

namespace lowprec::detail {

// f(0), ..., f(Count - 1). A fold over the indices runs as fast, but compiles `f` once for each.
template <int Count, class F>
LOWPREC_LANEWISE inline void unroll(const F& f) {
#if defined(__CUDA_ARCH__)
#pragma unroll
#else
#pragma GCC unroll 64
#endif
  for (int i = 0; i < Count; ++i) f(i);
}

}  // namespace lowprec::detail

#if defined(__NVCC__)
#pragma nv_diagnostic pop
#endif
