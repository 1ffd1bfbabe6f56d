// The library's device.cuh, on the model. MODEL_BEFORE_AMPERE takes away what sm_75 lacks, and
// MODEL_HOPPER adds what only sm_90a has.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include "cuda/model/model.hpp"
#include "cuda/model/warpgroup.hpp"
#include "lowprec/number/basic_float.hpp"

#define LOWPREC_DETAIL_DEVICE inline
#define LOWPREC_DETAIL_OUT_OF_LINE
#define LOWPREC_DETAIL_UNROLL(times)

namespace lowprec::detail::cuda::device {

#if defined(MODEL_BEFORE_AMPERE)
inline constexpr bool is_ampere_or_later = false;
#else
inline constexpr bool is_ampere_or_later = true;
#endif

#if defined(MODEL_HOPPER)
inline constexpr bool has_warpgroups = true;
#else
inline constexpr bool has_warpgroups = false;
#endif

inline int thread() { return model::thread(); }
inline int threads() { return model::threads(); }
inline int block() { return model::block(); }
inline void barrier(int line = __builtin_LINE()) { model::barrier(line); }
inline std::byte* shared_memory() { return model::shared_memory(); }
inline std::uint32_t shuffle(std::uint32_t value, int from_lane) {
  return model::shuffle(value, from_lane);
}

inline float shuffle_xor(float value, int mask) {
  return lane::from_bits(shuffle(lane::to_bits(value), thread() % model::warp_size ^ mask));
}

inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

template <class T>
std::uint32_t pack(float low, float high) {
  static_assert(is_ampere_or_later || sizeof(T) == 0);
  return std::uint32_t{T(low).bits()} | std::uint32_t{T(high).bits()} << 16U;
}

inline void atomic_max(void* target, std::uint32_t value) {
  std::uint32_t old = 0;
  __builtin_memcpy(&old, target, sizeof old);
  if (value > old) __builtin_memcpy(target, &value, sizeof value);
}

inline void atomic_add(std::int64_t* target, std::int64_t value) { *target += value; }

// In CUB's order. The other lanes are left with partial results, as they are there.
template <class T, class Combine>
T warp_reduce(T value, Combine /*combine*/) {
  const model::warp_operation reduce = [](void* const* lanes) {
    for (int distance = 1; distance < model::warp_size; distance *= 2) {
      for (int lane = 0; lane + distance < model::warp_size; ++lane) {
        T& own = *static_cast<T*>(lanes[lane]);
        own = Combine{}(own, *static_cast<T*>(lanes[lane + distance]));
      }
    }
  };
  model::meet_warp(reduce, &value);
  return value;
}

inline void hold(std::uint32_t& /*value*/) {}

// It reads the byte, so that a sanitizer sees an address outside the array.
inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }

template <int Bytes>
void copy_async(void* target, const void* source, bool reads) {
  static_assert(is_ampere_or_later || Bytes == 0);
  model::copy_async(target, source, Bytes, reads);
}

inline void commit_copies() { model::commit_copies(); }

template <int Pending>
void wait_for_copies() {
  model::wait_for_copies(Pending);
}

template <bool Transposed>
void load_matrices(std::uint32_t (&m)[4], const void* row) {
  model::load_matrices(m, row, Transposed);
}

template <class T>
void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  static_assert(is_ampere_or_later || sizeof(T) == 0);
  const std::uint32_t b[] = {b0, b1};
  model::mma(c, a, b, std::same_as<T, half>);
}

inline std::uint32_t shared_address(const std::byte* pointer) {
  return static_cast<std::uint32_t>(pointer - shared_memory());
}

inline void publish_to_warpgroup() {}
inline void open_products() {}
inline void commit_products() {}

template <class T, bool TransposesA, bool TransposesB>
void warpgroup_mma(float (&c)[64], std::uint64_t a, std::uint64_t b) {
  static_assert(has_warpgroups || sizeof(T) == 0);
  model::start_product({c, {a, TransposesA}, {b, TransposesB}, std::same_as<T, half>});
}

template <int Count>
void wait_for_products(float (&/*sums*/)[Count][64]) {
  model::wait_for_products();
}

inline cudaError_t context_id(int current_device, unsigned long long& id) {
  id = static_cast<unsigned>(model::machine().resets * model::devices + current_device);
  return cudaSuccess;
}

template <class Key>
cudaError_t sort_keys(void* scratch, std::size_t& bytes, const Key* keys, Key* sorted,
                      std::int64_t count, int bits, cudaStream_t stream) {
  if (scratch == nullptr) return bytes = 1, cudaSuccess;
  const auto sort = [=] {
    std::sort(sorted, std::copy_n(keys, count, sorted));
    if (sorted[count - 1] >> bits != 0) model::fault("a key has more bits than were sorted");
  };
  // CUB clears two arrays, counts and scans the digits, and then clears and sweeps for each byte.
  model::enqueue(stream, sort, "CUB", 4 + 2 * ((bits + 7) / 8));
  return cudaSuccess;
}

template <class Kernel>
const void* entry_point() {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4096);
  static model::function entry{Kernel::max_threads, sizeof(Kernel),
                               [](void** arguments) -> std::function<void()> {
                                 return *static_cast<const Kernel*>(arguments[0]);
                               }};
  return &entry;
}

}  // namespace lowprec::detail::cuda::device
