// All that kernels ask of the hardware. The tests replace this one file with a model of a GPU.
#pragma once

#if !defined(__CUDACC__)
#error "lowprec: compile <lowprec/cuda.cuh> with nvcc"
#endif

#include <cuda_runtime.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cub/device/device_radix_sort.cuh>
#include <cub/warp/warp_reduce.cuh>

#include "lowprec/number/basic_float.hpp"

#define LOWPREC_DETAIL_DEVICE __device__ __forceinline__
#define LOWPREC_DETAIL_OUT_OF_LINE __device__ __noinline__
#define LOWPREC_DETAIL_UNROLL(times) _Pragma(LOWPREC_DETAIL_TEXT(unroll times))
#define LOWPREC_DETAIL_TEXT(words) #words

namespace lowprec::detail::cuda::device {

// Asynchronous copies and mma.m16n8k16 came together, with sm_80.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool is_ampere_or_later = false;
#else
inline constexpr bool is_ampere_or_later = true;
#endif

// wgmma exists only in code for sm_90a.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr bool has_warpgroups = true;
#else
inline constexpr bool has_warpgroups = false;
#endif

LOWPREC_DETAIL_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
LOWPREC_DETAIL_DEVICE int threads() { return static_cast<int>(blockDim.x); }
LOWPREC_DETAIL_DEVICE int block() { return static_cast<int>(blockIdx.x); }
LOWPREC_DETAIL_DEVICE void barrier() { __syncthreads(); }

LOWPREC_DETAIL_DEVICE std::byte* shared_memory() {
  // wgmma finds a row's swizzle in the bits of its address, so eight rows must be aligned.
  extern __shared__ __align__(1024) std::byte lowprec_shared_memory[];
  return lowprec_shared_memory;
}

LOWPREC_DETAIL_DEVICE std::uint32_t shuffle(std::uint32_t value, int from_lane) {
  return __shfl_sync(0xffffffffU, value, from_lane);
}

// From the lane whose number differs from this one's in the bits of `mask`.
LOWPREC_DETAIL_DEVICE float shuffle_xor(float value, int mask) {
  return __shfl_xor_sync(0xffffffffU, value, mask);
}

// 2^x in one instruction, to within two units in the last place. A subnormal result is zero.
LOWPREC_DETAIL_DEVICE float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Two floats rounded to nearest, as one register of 16-bit elements. It needs sm_80.
template <class T>
LOWPREC_DETAIL_DEVICE std::uint32_t pack(float low, float high) {
  std::uint32_t pair;
  if constexpr (std::same_as<T, half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

LOWPREC_DETAIL_DEVICE void atomic_max(std::uint32_t* target, std::uint32_t value) {
  atomicMax(target, value);
}

LOWPREC_DETAIL_DEVICE void atomic_add(std::int64_t* target, std::int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(target), static_cast<unsigned long long>(value));
}

// The result is valid in the warp's first lane.
template <class T, class Combine>
LOWPREC_DETAIL_DEVICE T warp_reduce(const T& value, Combine combine) {
  typename cub::WarpReduce<T>::TempStorage unused;  // a whole warp reduces by shuffles
  return cub::WarpReduce<T>(unused).Reduce(value, combine);
}

// Makes the compiler keep a value in a register. It would compute it anew in each turn of a loop.
LOWPREC_DETAIL_DEVICE void hold(std::uint32_t& value) { asm volatile("" : "+r"(value)); }

// A hint that brings the memory at an address into the L2 cache.
LOWPREC_DETAIL_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

LOWPREC_DETAIL_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy to shared memory. Unless `reads`, it writes zeros and leaves `source` alone.
template <int Bytes>
LOWPREC_DETAIL_DEVICE void copy_async(void* target, const void* source, bool reads) {
  const std::uint32_t to = shared_address(target);
  const std::size_t from = __cvta_generic_to_global(source);
#define LOWPREC_DETAIL_COPY(cache)                                                 \
  asm volatile("{ .reg .pred ignores; setp.eq.s32 ignores, %3, 0; cp.async." cache \
               ".shared.global [%0], [%1], %2, ignores; }" ::"r"(to),              \
               "l"(from), "n"(Bytes), "r"(int{reads}))
  if constexpr (Bytes == 16) {
    LOWPREC_DETAIL_COPY("cg");
  } else {
    static_assert(Bytes == 4);
    LOWPREC_DETAIL_COPY("ca");
  }
#undef LOWPREC_DETAIL_COPY
}

// Closes a group: the copies that this thread has started since the last one.
LOWPREC_DETAIL_DEVICE void commit_copies() {
  if constexpr (is_ampere_or_later) asm volatile("cp.async.commit_group;");
}

// Waits for all of this thread's groups but the latest `Pending`.
template <int Pending>
LOWPREC_DETAIL_DEVICE void wait_for_copies() {
  if constexpr (is_ampere_or_later)
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// ldmatrix: four 8 x 8 matrices of 16-bit elements. Lane i names row i % 8 of matrix i / 8.
template <bool Transposed>
LOWPREC_DETAIL_DEVICE void load_matrices(std::uint32_t (&m)[4], const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row)));
  }
}

// c += a * b on the tensor cores, for fragments of a 16 x 16 `a` and a 16 x 8 `b`.
template <class T>
LOWPREC_DETAIL_DEVICE void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                               std::uint32_t b1) {
#define LOWPREC_DETAIL_MMA(type)                                                      \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::same_as<T, half>) {
    LOWPREC_DETAIL_MMA("f16");
  } else {
    LOWPREC_DETAIL_MMA("bf16");
  }
#undef LOWPREC_DETAIL_MMA
}

// Lets wgmma see what this thread has written to shared memory, once a barrier has followed.
LOWPREC_DETAIL_DEVICE void publish_to_warpgroup() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// These two surround a group of `warpgroup_mma`.
LOWPREC_DETAIL_DEVICE void open_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
LOWPREC_DETAIL_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts c += a * b in four warps, for the descriptors of a 64 x 16 `a` and a 16 x 128 `b`.
template <class T, bool TransposesA, bool TransposesB>
LOWPREC_DETAIL_DEVICE void warpgroup_mma(float (&c)[64], std::uint64_t a, std::uint64_t b) {
#define LOWPREC_DETAIL_FOUR(i) "+f"(c[i]), "+f"(c[(i) + 1]), "+f"(c[(i) + 2]), "+f"(c[(i) + 3])
#define LOWPREC_DETAIL_SIXTEEN(i)                                                     \
  LOWPREC_DETAIL_FOUR(i), LOWPREC_DETAIL_FOUR((i) + 4), LOWPREC_DETAIL_FOUR((i) + 8), \
      LOWPREC_DETAIL_FOUR((i) + 12)
#define LOWPREC_DETAIL_MMA(type)                                                              \
  asm volatile(                                                                               \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                            \
      " "                                                                                     \
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "     \
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, " \
      "%35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, " \
      "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "                         \
      "%64, %65, 1, 1, 1, %66, %67;"                                                          \
      : LOWPREC_DETAIL_SIXTEEN(0), LOWPREC_DETAIL_SIXTEEN(16), LOWPREC_DETAIL_SIXTEEN(32),    \
        LOWPREC_DETAIL_SIXTEEN(48)                                                            \
      : "l"(a), "l"(b), "n"(int{TransposesA}), "n"(int{TransposesB}))
  if constexpr (std::same_as<T, half>) {
    LOWPREC_DETAIL_MMA("f16");
  } else {
    LOWPREC_DETAIL_MMA("bf16");
  }
#undef LOWPREC_DETAIL_MMA
#undef LOWPREC_DETAIL_SIXTEEN
#undef LOWPREC_DETAIL_FOUR
}

// Waits for every group. The sums are named so that the compiler reads none of them earlier.
template <int Count>
LOWPREC_DETAIL_DEVICE void wait_for_products(float (&sums)[Count][64]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  LOWPREC_DETAIL_UNROLL()
  for (int i = 0; i < Count * 64; ++i) asm volatile("" : "+f"(sums[i / 64][i % 64]));
}

// From the host: a number for the calling thread's context on its current device, which it makes if
// there is none. No other context ever has that number. Only the driver knows it.
inline cudaError_t context_id(int current_device, unsigned long long& id) {
  using getter = int (*)(void* context, unsigned long long* id);
  static const auto get = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    (void)cudaGetDriverEntryPointByVersion("cuCtxGetId", &found, 12000, cudaEnableDefault);
#else
    (void)cudaGetDriverEntryPoint("cuCtxGetId", &found, cudaEnableDefault);
#endif
    return reinterpret_cast<getter>(found);
  }();
  if (get == nullptr) return cudaErrorInsufficientDriver;
  if (get(nullptr, &id) == 0) return cudaSuccess;
  const cudaError_t status = cudaSetDevice(current_device);
  return status != cudaSuccess || get(nullptr, &id) == 0 ? status : cudaErrorDeviceUninitialized;
}

// From the host. With no scratch, it sets `bytes` to what it needs.
template <class Key>
cudaError_t sort_keys(void* scratch, std::size_t& bytes, const Key* keys, Key* sorted,
                      std::int64_t count, int bits, cudaStream_t stream) {
  return cub::DeviceRadixSort::SortKeys(scratch, bytes, keys, sorted, count, 0, bits, stream);
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::max_threads, Kernel::min_resident_blocks)
    entry(const __grid_constant__ Kernel kernel) {
  kernel();
}

// What the runtime knows a kernel by. Its one argument is the `Kernel`.
template <class Kernel>
const void* entry_point() {
  return reinterpret_cast<const void*>(&entry<Kernel>);
}

}  // namespace lowprec::detail::cuda::device
