// Lanes of 64 bits: an instruction set's `width` doubles, or their bits.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "lowprec/number/pack.hpp"

namespace lowprec::detail {

// As plain arrays, which suit a CUDA thread and any CPU. cpu/isa/x86_wide.hpp has faster ones.
//
// `f64` has + * and `mul_add`. `u64` has the operators of lane.hpp but for * and ^, and its `min`
// and `max` are only for values whose top bit is clear.
template <class Isa, class Indices = std::make_index_sequence<Isa::width>>
struct wide_lanes;

template <class Isa, std::size_t... I>
struct wide_lanes<Isa, std::index_sequence<I...>> {
  using f64 = pack<double, I...>;
  using u64 = pack<std::uint64_t, I...>;

  // `count` doubles, and then zeros.
  LOWPREC_LANEWISE static f64 load(const double* source, int count) {
    if (count == Isa::width) return {source[I]...};
    return {(int{I} < count ? source[I] : 0.0)...};
  }
  LOWPREC_LANEWISE static void store(double* target, const f64& values, int count) {
    ((int{I} < count ? void(target[I] = values.v[I]) : void()), ...);
  }

  LOWPREC_LANEWISE static u64 to_bits(const f64& x) {
    return {__builtin_bit_cast(std::uint64_t, x.v[I])...};
  }
  LOWPREC_LANEWISE static f64 from_bits(const u64& x) {
    return {__builtin_bit_cast(double, x.v[I])...};
  }

  LOWPREC_LANEWISE static f64 widen(const typename Isa::f32& x) { return {double{x.v[I]}...}; }
  LOWPREC_LANEWISE static u64 widen(const typename Isa::u32& x) {
    return {std::uint64_t{x.v[I]}...};
  }
  // In the processor's own rounding mode.
  LOWPREC_LANEWISE static typename Isa::f32 narrow(const f64& x) {
    typename Isa::f32 floats = 0.0F;
    ((floats.v[I] = static_cast<float>(x.v[I])), ...);
    return floats;
  }
  LOWPREC_LANEWISE static typename Isa::u32 lower_words(const u64& x) { return words_at<0>(x); }
  LOWPREC_LANEWISE static typename Isa::u32 upper_words(const u64& x) { return words_at<32>(x); }

 private:
  template <unsigned Shift>
  LOWPREC_LANEWISE static typename Isa::u32 words_at(const u64& x) {
    typename Isa::u32 words = 0U;
    ((words.v[I] = static_cast<std::uint32_t>(x.v[I] >> Shift)), ...);
    return words;
  }
};

template <class Isa>
using double_lanes = typename wide_lanes<Isa>::f64;

template <class Lanes, class Isa>
concept doubles_of = std::same_as<Lanes, double_lanes<Isa>>;

template <class Isa, class Lanes>
LOWPREC_LANEWISE double_lanes<Isa> as_doubles(const Lanes& values) {
  if constexpr (doubles_of<Lanes, Isa> || std::same_as<Lanes, double>) {
    return values;
  } else {
    return wide_lanes<Isa>::widen(typename Isa::f32(values));
  }
}

}  // namespace lowprec::detail
