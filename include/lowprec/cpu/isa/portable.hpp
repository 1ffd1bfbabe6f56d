// Any CPU: lanes are the compiler's own vectors, which it maps to the baseline's 128-bit registers.
#pragma once

#include <cstdint>
#include <cstring>

#include "lowprec/core/config.hpp"
#include "lowprec/core/integer.hpp"

// The device pass of a CUDA compiler has no such vectors.
#if !defined(__CUDA_ARCH__)

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace lowprec::detail::cpu {

struct portable {
  static constexpr int width = 4;
  static constexpr bool converts_half = false;
  // Loads and stores branch on their count, so a loop needs no second body for its end.
  static constexpr bool has_cheap_ends = true;

  using floats = float __attribute__((vector_size(16)));
  using words = std::uint32_t __attribute__((vector_size(16)));
  using integers = std::int32_t __attribute__((vector_size(16)));

  struct mask {
    integers v;
    friend mask operator&&(mask a, mask b) { return {a.v & b.v}; }
    friend mask operator||(mask a, mask b) { return {a.v | b.v}; }
    bool any() const { return (v[0] | v[1] | v[2] | v[3]) != 0; }
    mask operator!() const { return {~v}; }

    // nvcc and the host's compiler disagree on the type of a comparison.
    template <class Comparison>
    static mask of(Comparison all) {
      return {__builtin_bit_cast(integers, all)};
    }
  };

  // What lanes of floats and of bits share.
  template <class Lanes, class Vector>
  struct operators {
    Vector v;

    friend Lanes operator+(Lanes a, Lanes b) { return a.v + b.v; }
    friend Lanes operator-(Lanes a, Lanes b) { return a.v - b.v; }
    friend Lanes operator*(Lanes a, Lanes b) { return a.v * b.v; }
    friend mask operator==(Lanes a, Lanes b) { return mask::of(a.v == b.v); }
    friend mask operator!=(Lanes a, Lanes b) { return mask::of(a.v != b.v); }
    friend mask operator<(Lanes a, Lanes b) { return mask::of(a.v < b.v); }
    friend mask operator<=(Lanes a, Lanes b) { return mask::of(a.v <= b.v); }
    friend mask operator>(Lanes a, Lanes b) { return mask::of(a.v > b.v); }
    friend mask operator>=(Lanes a, Lanes b) { return mask::of(a.v >= b.v); }

    // By bits, because nvcc fails on a conditional between vectors.
    static Lanes select(mask m, Lanes a, Lanes b) {
      return __builtin_bit_cast(Vector, (m.v & __builtin_bit_cast(integers, a.v)) |
                                            (~m.v & __builtin_bit_cast(integers, b.v)));
    }
    static Lanes min(Lanes a, Lanes b) { return select(a < b, a, b); }
    static Lanes max(Lanes a, Lanes b) { return select(a > b, a, b); }
  };

  struct f32;

  struct u32 : operators<u32, words> {
    u32() = default;
    u32(words x) : operators{x} {}
    u32(std::uint32_t x) : operators{words{x, x, x, x}} {}

    friend u32 operator&(u32 a, u32 b) { return a.v & b.v; }
    friend u32 operator|(u32 a, u32 b) { return a.v | b.v; }
    friend u32 operator^(u32 a, u32 b) { return a.v ^ b.v; }
    friend u32 operator>>(u32 a, u32 b) { return a.v >> b.v; }
    friend u32 operator<<(u32 a, u32 b) { return a.v << b.v; }
    friend u32 operator>>(u32 a, int n) { return a.v >> n; }
    friend u32 operator<<(u32 a, int n) { return a.v << n; }

    static mask signed_greater(u32 a, u32 b) {
      return {__builtin_bit_cast(integers, a.v) > __builtin_bit_cast(integers, b.v)};
    }
    static u32 iota() { return words{0, 1, 2, 3}; }
    static f32 from_bits(u32 x) { return __builtin_bit_cast(floats, x.v); }
    static f32 to_float(u32 x) {
      return __builtin_convertvector(__builtin_bit_cast(integers, x.v), floats);
    }
  };

  struct f32 : operators<f32, floats> {
    f32() = default;
    f32(floats x) : operators{x} {}
    f32(float x) : operators{floats{x, x, x, x}} {}

    friend f32 operator/(f32 a, f32 b) { return a.v / b.v; }
    friend f32 operator-(f32 a) { return -a.v; }
    static u32 to_bits(f32 x) { return __builtin_bit_cast(words, x.v); }

#if defined(__aarch64__)
    static f32 mul_add(f32 a, f32 b, f32 c) { return floats(vfmaq_f32(c.v, a.v, b.v)); }
    static f32 sqrt(f32 x) { return floats(vsqrtq_f32(x.v)); }
#else
    static f32 mul_add(f32 a, f32 b, f32 c) { return a.v * b.v + c.v; }
    // Not inlined, because each root has a path that sets errno.
    [[gnu::noinline]] static f32 sqrt(f32 x) {
      for (int i = 0; i < width; ++i) x.v[i] = __builtin_sqrtf(x.v[i]);
      return x;
    }
#endif
  };

  template <class Word>
  static u32 load(const void* source, int count) {
    if (count != width) return load_some<Word>(source, count);
    typename vector_of<Word>::type stored;
    std::memcpy(&stored, source, sizeof stored);
    return __builtin_convertvector(stored, words);
  }

  template <class Word>
  static void store(void* target, u32 lanes, int count) {
    if (count != width) return store_some<Word>(target, lanes, count);
    const auto stored = __builtin_convertvector(lanes.v, typename vector_of<Word>::type);
    std::memcpy(target, &stored, sizeof stored);
  }

  static f32 look_up(u32 index, const float* sixteen) {
    const words i = index.v & 15U;
    return floats{sixteen[i[0]], sixteen[i[1]], sixteen[i[2]], sixteen[i[3]]};
  }

  // Each lane takes the one that `order` names.
  static u32 permute(u32 values, u32 order) {
    const words i = order.v & 3U;
    return words{values.v[i[0]], values.v[i[1]], values.v[i[2]], values.v[i[3]]};
  }

  static void zip(u32 a, u32 b, u32& low, u32& high) {
    low = words{a.v[0], b.v[0], a.v[1], b.v[1]};
    high = words{a.v[2], b.v[2], a.v[3], b.v[3]};
  }

  template <class Kernel>
  [[gnu::flatten, gnu::noinline]] static void run(Kernel kernel) {
    kernel();
  }

 private:
  template <class Word>
  struct vector_of {
    // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
    typedef Word type __attribute__((vector_size(width * sizeof(Word))));
  };

  template <class Word>
  [[gnu::noinline, gnu::cold]] static u32 load_some(const void* source, int count) {
    Word stored[width]{};
    std::memcpy(stored, source, static_cast<std::size_t>(count) * sizeof(Word));
    return load<Word>(stored, width);
  }

  template <class Word>
  [[gnu::noinline, gnu::cold]] static void store_some(void* target, u32 lanes, int count) {
    Word stored[width];
    store<Word>(stored, lanes, width);
    std::memcpy(target, stored, static_cast<std::size_t>(count) * sizeof(Word));
  }
};

}  // namespace lowprec::detail::cpu

#endif
