// Function annotations shared by the CPU and CUDA compilers.
#pragma once

#include "lowprec/core/version.hpp"

#if defined(__CUDACC__)
#define LOWPREC_HOST_DEVICE __host__ __device__
#else
#define LOWPREC_HOST_DEVICE
#endif

// Lane code reaches vector speed only when it is inlined into an instruction set's entry point.
// GCC's `flatten` does that at any depth, and always_inline defeats it. Clang's goes one call deep.
// Without optimisation it would gain nothing, and take the compiler gigabytes.
#if defined(__clang__) && defined(__OPTIMIZE__)
#define LOWPREC_INLINE __attribute__((always_inline))
#else
#define LOWPREC_INLINE
#endif

/// Marks a template over the lane type: it runs in SIMD registers on a CPU, and in CUDA kernels.
#define LOWPREC_LANEWISE LOWPREC_HOST_DEVICE LOWPREC_INLINE

// Marks scalar arithmetic. A compiler vectorises a user's loop only if it has inlined every call.
#if defined(__OPTIMIZE__)
#define LOWPREC_DETAIL_SCALAR LOWPREC_HOST_DEVICE __attribute__((always_inline)) inline
#else
#define LOWPREC_DETAIL_SCALAR LOWPREC_HOST_DEVICE inline
#endif

// Compilers instantiate all that an inline function uses, in every file that includes it. This
// makes a function or a class a template, so that only the files that use it pay.
#define LOWPREC_DETAIL_ON_DEMAND template <class = void>

// Marks what runs once, not in each step. Compilers spend far less time on it.
#define LOWPREC_DETAIL_SETUP [[gnu::cold, gnu::noinline]]

// Lets a host-device template call a user's functor that exists on one side only.
#if defined(__NVCC__)
#define LOWPREC_DETAIL_CALLS_USER_CODE _Pragma("nv_exec_check_disable")
#else
#define LOWPREC_DETAIL_CALLS_USER_CODE
#endif
