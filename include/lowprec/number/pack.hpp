// Lanes as a plain array, for a CUDA thread to keep in registers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "lowprec/core/config.hpp"
#include "lowprec/number/device_arithmetic.hpp"
#include "lowprec/number/lane.hpp"

namespace lowprec::detail {

// `I` is 0 ... width - 1. Pack expansions leave no loop for the compiler to decide about.
template <class T, std::size_t... I>
struct pack {
  using mask = pack<bool, I...>;
  using floats = pack<float, I...>;
  using bits = pack<std::uint32_t, I...>;

  T v[sizeof...(I)];

  pack() = default;
  LOWPREC_LANEWISE pack(T x) : v{((void)I, x)...} {}
  LOWPREC_LANEWISE pack(decltype((void)I, T{})... x) : v{x...} {}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a type and an operator
#define LOWPREC_DETAIL_LANEWISE_OPERATOR(result, op)                         \
  LOWPREC_LANEWISE friend result operator op(const pack& a, const pack& b) { \
    return {(a.v[I] op b.v[I])...};                                          \
  }
  // NOLINTEND(bugprone-macro-parentheses)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(pack, +)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(pack, -)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(pack, &)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(pack, |)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(pack, ^)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(pack, >>)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(pack, <<)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(mask, <)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(mask, >)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(mask, <=)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(mask, >=)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(mask, ==)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(mask, !=)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(mask, &&)
  LOWPREC_DETAIL_LANEWISE_OPERATOR(mask, ||)
#undef LOWPREC_DETAIL_LANEWISE_OPERATOR

  // nvcc would fuse a product with a later sum in some forms of a kernel only, and its bits would
  // then depend on the alignment of its arrays.
  LOWPREC_LANEWISE friend pack operator*(const pack& a, const pack& b) {
#if defined(__CUDA_ARCH__)
    if constexpr (std::is_same_v<T, float>) {
      return {__fmul_rn(a.v[I], b.v[I])...};
    } else
#endif
      return {(a.v[I] * b.v[I])...};
  }

  LOWPREC_LANEWISE friend pack operator/(const pack& a, const pack& b) {
#if defined(__CUDA_ARCH__)
    if constexpr (std::is_same_v<T, float>) {
      pack quotients = a;
      device_arithmetic::divide(quotients.v, b.v);
      return quotients;
    } else
#endif
      return {(a.v[I] / b.v[I])...};
  }

  LOWPREC_LANEWISE pack operator-() const { return {(-v[I])...}; }
  LOWPREC_LANEWISE bool any() const { return (v[I] || ...); }
  LOWPREC_LANEWISE pack operator!() const { return {(!v[I])...}; }
  LOWPREC_LANEWISE pack operator<<(int n) const { return {(v[I] << n)...}; }
  LOWPREC_LANEWISE pack operator>>(int n) const { return {(v[I] >> n)...}; }

  LOWPREC_LANEWISE static pack iota() { return {T{I}...}; }
  LOWPREC_LANEWISE static pack select(const mask& m, const pack& a, const pack& b) {
    return {lane::select(m.v[I], a.v[I], b.v[I])...};
  }
  LOWPREC_LANEWISE static pack min(const pack& a, const pack& b) {
    return {lane::min(a.v[I], b.v[I])...};
  }
  LOWPREC_LANEWISE static pack max(const pack& a, const pack& b) {
    return {lane::max(a.v[I], b.v[I])...};
  }
  LOWPREC_LANEWISE static pack mul_add(const pack& a, const pack& b, const pack& c) {
#if defined(__CUDA_ARCH__)
    if constexpr (std::is_same_v<T, double>) {
      return {__fma_rn(a.v[I], b.v[I], c.v[I])...};
    } else {
      return {__fmaf_rn(a.v[I], b.v[I], c.v[I])...};
    }
#else
    return {lane::mul_add(a.v[I], b.v[I], c.v[I])...};
#endif
  }
#if defined(__CUDA_ARCH__)
  // The lesser magnitude, which NaN never is, with the sign of `x`.
  LOWPREC_LANEWISE static pack min_magnitude(pack x, float limit) {
    for (float& each : x.v) {
#if __CUDA_ARCH__ >= 860
      asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(each) : "f"(limit));
#else
      each = copysignf(fminf(fabsf(each), limit), each);
#endif
    }
    return x;
  }
#endif
  LOWPREC_LANEWISE static pack sqrt(const pack& x) {
#if defined(__CUDA_ARCH__)
    pack roots = x;
    device_arithmetic::take_roots(roots.v);
    return roots;
#else
    return {lane::sqrt(x.v[I])...};
#endif
  }
  LOWPREC_LANEWISE static bits to_bits(const pack& x) { return {lane::to_bits(x.v[I])...}; }
  LOWPREC_LANEWISE static floats from_bits(const pack& x) { return {lane::from_bits(x.v[I])...}; }
  LOWPREC_LANEWISE static floats to_float(const pack& x) { return {lane::to_float(x.v[I])...}; }
};

template <class Indices>
struct pack_lanes_of;

// The part of an instruction set (see lane_io.hpp) that needs no special instruction.
template <std::size_t... I>
struct pack_lanes_of<std::index_sequence<I...>> {
  using f32 = pack<float, I...>;
  using u32 = pack<std::uint32_t, I...>;
  static constexpr int width = sizeof...(I);
  static constexpr bool converts_half = false;

  template <class Word>
  LOWPREC_LANEWISE static u32 load(const void* source, int count) {
    return {(int{I} < count ? static_cast<const word<Word>*>(source)[I].bits : Word{0})...};
  }

  template <class Word>
  LOWPREC_LANEWISE static void store(void* target, const u32& lanes, int count) {
    auto* const words = static_cast<word<Word>*>(target);
    ((int{I} < count ? void(words[I].bits = static_cast<Word>(lanes.v[I])) : void()), ...);
  }

 private:
  // nvcc would move a memcpy byte by byte, even if it is told the alignment.
  template <class Word>
  struct __attribute__((may_alias)) word {
    Word bits;
  };
};

template <std::size_t Width>
using pack_lanes = pack_lanes_of<std::make_index_sequence<Width>>;

}  // namespace lowprec::detail
