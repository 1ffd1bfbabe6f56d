// A thread's lanes: neighbouring elements in its registers, moved by vector loads and stores.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lowprec/cuda/device.cuh"
#include "lowprec/number/pack.hpp"

namespace lowprec::detail::cuda {

inline constexpr int warp_size = 32;

LOWPREC_DETAIL_DEVICE int own_warp() { return device::thread() / warp_size; }
LOWPREC_DETAIL_DEVICE int own_lane() { return device::thread() % warp_size; }

// Combines the values of each `threads` neighbours, a power of two, and gives the result to all of
// them. The whole warp calls it.
template <class Combine>
LOWPREC_DETAIL_DEVICE float across_neighbours(int threads, float value, Combine combine) {
  for (int distance = 1; distance < threads; distance *= 2)
    value = combine(value, device::shuffle_xor(value, distance));
  return value;
}

// With `IsAligned`, the caller has seen that every whole register that it moves is aligned.
template <int Width, bool IsAligned>
struct vector_lanes : pack_lanes<Width> {
  using base = pack_lanes<Width>;
  using u32 = typename base::u32;

  static constexpr int warp_elements = warp_size * Width;

  // Of a register's elements in memory, in bytes.
  template <class T>
  static constexpr std::size_t alignment = Width * sizeof(T) < 16 ? Width * sizeof(T) : 16;

  template <class T>
  LOWPREC_LANEWISE static bool is_aligned(const T* address) {
    return reinterpret_cast<std::uintptr_t>(address) % alignment<T> == 0;
  }

  // Promises that a register is aligned here, which takes the branches out of one whole access.
  template <class T>
  LOWPREC_LANEWISE static T* aligned(T* address) {
    return static_cast<T*>(__builtin_assume_aligned(address, alignment<T>));
  }

  template <class Word>
  LOWPREC_LANEWISE static u32 load(const void* source, int count) {
    if (!is_whole<Word>(source, count)) return base::template load<Word>(source, count);
    const vector<Word> packed = *static_cast<const vector<Word>*>(source);
    u32 lanes;
    for (int i = 0; i < Width; ++i) {
      lanes.v[i] = static_cast<Word>(packed.words[i / per_word<Word>] >> shift<Word>(i));
    }
    return lanes;
  }

  template <class Word>
  LOWPREC_LANEWISE static void store(void* target, const u32& lanes, int count) {
    if (!is_whole<Word>(target, count)) return base::template store<Word>(target, lanes, count);
    vector<Word> packed{};
    for (int i = 0; i < Width; ++i)
      packed.words[i / per_word<Word>] |= lanes.v[i] << shift<Word>(i);
    // As wide integers, because nvcc sometimes stores a structure word by word.
    *static_cast<wide_vector<Word>*>(target) = __builtin_bit_cast(wide_vector<Word>, packed);
  }

  // Four bytes, in one store if they are aligned.
  LOWPREC_LANEWISE static void store_word(std::uint8_t* target, std::uint32_t word) {
    using four = vector_lanes<4, false>;
    using bytes = typename four::u32;
    four::template store<std::uint8_t>(target, (bytes(word) >> (bytes::iota() * 8U)) & 0xffU, 4);
  }

  // For kernels that are written for both back ends.
  template <int Threads, class Combine>
  LOWPREC_DETAIL_DEVICE static std::uint32_t join_neighbours(std::uint32_t value, Combine combine) {
    return lane::to_bits(across_neighbours(Threads, lane::from_bits(value), [=](float a, float b) {
      return lane::from_bits(combine(lane::to_bits(a), lane::to_bits(b)));
    }));
  }

 private:
  template <class Word>
  static constexpr int per_word = 4 / sizeof(Word);

  template <class Word>
  struct __attribute__((may_alias)) vector {
    alignas(alignment<Word>) std::uint32_t words[Width / per_word<Word>];
  };

  template <class Word>
  struct __attribute__((may_alias)) wide_vector {
    std::conditional_t<alignment<Word> == 16, __uint128_t,
                       std::conditional_t<alignment<Word> == 8, std::uint64_t, std::uint32_t>>
        parts[sizeof(vector<Word>) / alignment<Word>];
  };

  template <class Word>
  LOWPREC_LANEWISE static int shift(int lane) {
    return lane % per_word<Word> * (32 / per_word<Word>);
  }

  template <class Word>
  LOWPREC_LANEWISE static bool is_whole(const void* address, int count) {
    return count == Width && (IsAligned || is_aligned(static_cast<const Word*>(address)));
  }
};

// Eight lanes make one 16-byte access of a 16-bit type.
using thread_lanes = vector_lanes<8, false>;

}  // namespace lowprec::detail::cuda
