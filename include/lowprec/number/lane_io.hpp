// Moves lanes between registers and arrays of any element type: widening in, rounding out.
//
// An instruction set `Isa` has lane types `f32` and `u32` of `width` lanes, and
//   load<Word>(source, count)          `count` unsigned words, zero-extended, and then zeros
//   store<Word>(target, lanes, count)  the inverse; each lane's value fits a `Word`
//   load_half, load_e4m3, load_e5m2    in hardware, where `converts_half`
//   store_half                         optional; in hardware, to nearest even
//   load_nibbles(source, sixteen)      optional; the floats that a register's 4-bit codes choose
//   load_int8(source, count)           optional; signed bytes, as floats
//   load_upper_halves                  optional; 16-bit words, in the upper half of each lane
//   store_upper_halves                 optional; the reverse
//   narrow(registers)                  optional; the words of two, or the bytes of four, in one
//   store_flushed_bfloat16             optional; in hardware, with subnormals as zero
//   store_word(target, word)           optional; four bytes at any address
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>

#include "lowprec/core/unroll.hpp"
#include "lowprec/number/basic_float.hpp"
#include "lowprec/number/codec.hpp"
#include "lowprec/number/double_codec.hpp"
#include "lowprec/number/lane.hpp"

namespace lowprec::detail {

// `values` with zeros after the first `count`.
template <class Isa>
LOWPREC_LANEWISE typename Isa::f32 only_first(int count, const typename Isa::f32& values) {
  return lane::select(Isa::u32::iota() < static_cast<std::uint32_t>(count), values, 0.0F);
}

template <class Isa, element T>
LOWPREC_LANEWISE typename Isa::f32 load_lanes(const T* source, int count = Isa::width) {
  if constexpr (std::same_as<T, half> && Isa::converts_half) {
    return Isa::load_half(source, count);
  } else if constexpr (std::same_as<T, float8_e5m2> && Isa::converts_half) {
    return Isa::load_e5m2(source, count);
  } else if constexpr (std::same_as<T, float8_e4m3fn> && Isa::converts_half) {
    return Isa::load_e4m3(source, count);
  } else if constexpr (std::same_as<T, bfloat16> && requires { &Isa::load_upper_halves; }) {
    return lane::from_bits(Isa::load_upper_halves(source, count));
  } else {
    using word = typename codes<format_of<T>>::storage;
    const auto values = decode<format_of<T>>(Isa::template load<word>(source, count));
    return codes<format_of<T>>::is_scale ? only_first<Isa>(count, values) : values;
  }
}

template <class Isa>
LOWPREC_LANEWISE void store_upper_halves(bfloat16* target, const typename Isa::u32& bits,
                                         int count) {
  if constexpr (requires { &Isa::store_upper_halves; }) {
    Isa::store_upper_halves(target, bits, count);
  } else {
    Isa::template store<std::uint16_t>(target, bits >> 16, count);
  }
}

template <class Isa, element T, class Drawn = nearest_even, class Overflow = no_saturate>
LOWPREC_LANEWISE void store_lanes(T* target, const typename Isa::f32& values,
                                  int count = Isa::width, const Drawn& rounding = {},
                                  Overflow /*overflow*/ = {}) {
  using word = typename codes<format_of<T>>::storage;
  constexpr bool overflows =
      std::same_as<Overflow, no_saturate> || std::same_as<Overflow, within_range>;
  if constexpr (std::same_as<T, float> && overflows) {
    Isa::template store<word>(target, lane::to_bits(values), count);
  } else if constexpr (std::same_as<Drawn, exact> && std::same_as<T, bfloat16>) {
    store_upper_halves<Isa>(target, lane::to_bits(values), count);
  } else if constexpr (std::same_as<Drawn, exact>) {
    store_lanes<Isa>(target, values, count);
  } else if constexpr (std::same_as<Drawn, nearest_or_flushed>) {
    if constexpr (std::same_as<T, bfloat16> && overflows &&
                  requires { &Isa::store_flushed_bfloat16; }) {
      Isa::store_flushed_bfloat16(target, values, count);
    } else {
      store_lanes<Isa>(target, values, count, nearest_even{}, Overflow{});
    }
  } else if constexpr (std::same_as<T, half> && requires { &Isa::store_half; } && overflows &&
                       std::same_as<Drawn, nearest_even>) {
    Isa::store_half(target, values, count);
  } else if constexpr (std::same_as<T, bfloat16> && overflows &&
                       requires { &Isa::store_upper_halves; }) {
    store_upper_halves<Isa>(
        target, round_unshifted<format_of<T>, binary32, Overflow>(lane::to_bits(values), rounding),
        count);
  } else {
    Isa::template store<word>(
        target, encode<format_of<T>, binary32, Overflow>(lane::to_bits(values), rounding), count);
  }
}

// Doubles stay doubles in their lanes, and are rounded once on their way to any other type.

template <class Isa>
LOWPREC_LANEWISE double_lanes<Isa> load_lanes(const double* source, int count = Isa::width) {
  return wide_lanes<Isa>::load(source, count);
}

template <class Isa, class Lanes, class Drawn = nearest_even, class Overflow = no_saturate>
LOWPREC_LANEWISE void store_lanes(double* target, const Lanes& values, int count = Isa::width,
                                  const Drawn& /*rounding*/ = {}, Overflow /*overflow*/ = {}) {
  using wide = wide_lanes<Isa>;
  auto doubles = as_doubles<Isa>(values);
  if constexpr (std::same_as<Overflow, saturate>) {
    doubles = wide::from_bits(
        encode<binary64, binary64, saturate>(wide::to_bits(doubles), toward_zero{}));
  }
  wide::store(target, doubles, count);
}

template <class Isa, element T, doubles_of<Isa> Lanes, class Drawn = nearest_even,
          class Overflow = no_saturate>
LOWPREC_LANEWISE void store_lanes(T* target, const Lanes& values, int count = Isa::width,
                                  const Drawn& rounding = {}, Overflow /*overflow*/ = {}) {
  Isa::template store<typename codes<format_of<T>>::storage>(
      target, encode_doubles<Isa, format_of<T>, Overflow>(values, rounding), count);
}

template <class Isa>
LOWPREC_LANEWISE void store_lanes(float* target, const double_lanes<Isa>& values, int count,
                                  nearest_in_hardware /*rounding*/, no_saturate /*overflow*/) {
  store_lanes<Isa>(target, wide_lanes<Isa>::narrow(values), count);
}

// Integers are elements only within blocks.
template <class Isa>
LOWPREC_LANEWISE typename Isa::f32 load_lanes(const std::int8_t* source, int count = Isa::width) {
  if constexpr (requires { &Isa::load_int8; }) {
    return Isa::load_int8(source, count);
  } else {
    return lane::to_float((Isa::template load<std::uint8_t>(source, count) ^ 0x80U) - 0x80U);
  }
}

template <class Isa, class Drawn>
LOWPREC_LANEWISE void store_lanes(std::int8_t* target, const typename Isa::f32& values, int count,
                                  const Drawn& rounding, within_range /*overflow*/) {
  using bits = typename Isa::u32;
  const bits negative = lane::to_bits(values) >> 31;
  const bits magnitude = lane::to_bits(lane::abs(values));
  const bits significand = (magnitude & 0x7fffffU) | lane::min(magnitude >> 23, 1U) << 23;
  const bits whole = round_off<std::uint32_t>(significand, bits(150U) - (magnitude >> 23),
                                              for_magnitude(rounding, negative));
  Isa::template store<std::uint8_t>(target, ((whole ^ (bits(0U) - negative)) + negative) & 0xffU,
                                    count);
}

// Room for a register's lanes. With this alignment, and loops of a constant length over it, a CUDA
// compiler keeps it in registers.
template <class Isa, class T>
struct alignas(16) lane_array {
  T lane[Isa::width];

  // The first `count` are `f(0)`, `f(1)`, ..., and the rest zero.
  template <class F>
  LOWPREC_LANEWISE static lane_array of(int count, const F& f) {
    lane_array made{};
    for (int i = 0; i < Isa::width; ++i) {
      if (i < count) made.lane[i] = f(i);
    }
    return made;
  }

  template <class Lanes, class Drawn = nearest_even, class Overflow = no_saturate>
  LOWPREC_LANEWISE static lane_array rounded(const Lanes& values, const Drawn& rounding = {},
                                             Overflow overflow = {}) {
    lane_array made;
    store_lanes<Isa>(made.lane, values, Isa::width, rounding, overflow);
    return made;
  }

  LOWPREC_LANEWISE auto widened(int count = Isa::width) const {
    // Only where clear bits are not a zero.
    constexpr bool lacks_zero = std::same_as<T, float8_e8m0fnu>;
    return load_lanes<Isa>(lane, lacks_zero ? count : Isa::width);
  }

  // Writes the first `count` to `*place(0)`, `*place(1)`, ...
  template <class Place>
  LOWPREC_LANEWISE void scatter(int count, const Place& place) const {
    for (int i = 0; i < Isa::width; ++i) {
      if (i < count) *place(i) = lane[i];
    }
  }
};

// Combines the lanes of a register in a fixed order, and gives the result to each of them.
template <class Isa, class Lanes, class Combine>
LOWPREC_LANEWISE Lanes fold_into_each(Lanes values, Combine combine) {
  using bits = typename Isa::u32;
  constexpr bool are_floats = std::same_as<Lanes, typename Isa::f32>;
  if constexpr (requires { &Isa::zip; }) {
    unroll<std::countr_zero(unsigned{Isa::width})>([&](int /*round*/) LOWPREC_INLINE {
      bits low;
      bits high;
      if constexpr (are_floats) {
        Isa::zip(lane::to_bits(values), lane::to_bits(values), low, high);
        values = combine(lane::from_bits(low), lane::from_bits(high));
      } else {
        Isa::zip(values, values, low, high);
        values = combine(low, high);
      }
    });
    return values;
  } else {
    for (int live = Isa::width / 2; live > 0; live /= 2) {
      for (int i = 0; i < Isa::width / 2; ++i) {
        if (i < live) values.v[i] = combine(values.v[i], values.v[i + live]);
      }
    }
    return values.v[0];
  }
}

// Folds each of `Count` registers, a power of two up to the width, and leaves their results in its
// first lanes. Zipping one register with another folds both at once.
template <class Isa, int Count, class Combine>
LOWPREC_LANEWISE typename Isa::u32 fold_each(typename Isa::u32 (&values)[Count], Combine combine) {
  if constexpr (Count == 1) {
    return fold_into_each<Isa>(values[0], combine);
  } else {
    const auto zipped = [&](const auto& a, const auto& b) LOWPREC_INLINE {
      typename Isa::u32 low;
      typename Isa::u32 high;
      Isa::zip(a, b, low, high);
      return combine(low, high);
    };
    unroll<std::countr_zero(unsigned{Isa::width})>([&](int round) LOWPREC_INLINE {
      const int half = Isa::width / 2 >> round;
      unroll<Count>([&](int i) LOWPREC_INLINE {
        if (i < half) values[i] = zipped(values[i], values[i + half < Count ? i + half : i]);
      });
    });
    return values[0];
  }
}

// The same as one number.
template <class Isa, class Lanes, class Combine>
LOWPREC_LANEWISE auto fold_lanes(const Lanes& values, Combine combine) {
  alignas(16) std::uint32_t each[Isa::width];
  const Lanes folded = fold_into_each<Isa>(values, combine);
  if constexpr (std::same_as<Lanes, typename Isa::f32>) {
    Isa::template store<std::uint32_t>(each, lane::to_bits(folded), Isa::width);
    return lane::from_bits(each[0]);
  } else {
    Isa::template store<std::uint32_t>(each, folded, Isa::width);
    return each[0];
  }
}

template <class Isa>
LOWPREC_LANEWISE double sum_of_lanes(const double_lanes<Isa>& values) {
  auto each = lane_array<Isa, double>::rounded(values);
  // As in a heap, each lane is added to its parent, so the additions form a tree.
  unroll<Isa::width - 1>([&](int step) LOWPREC_INLINE {
    const int i = Isa::width - 1 - step;
    each.lane[(i - 1) / 2] += each.lane[i];
  });
  return each.lane[0];
}

struct plus {
  template <class T>
  LOWPREC_LANEWISE T operator()(const T& a, const T& b) const {
    return a + b;
  }
};

struct maximum {
  template <class T>
  LOWPREC_LANEWISE T operator()(const T& a, const T& b) const {
    return lane::max(a, b);
  }
};

}  // namespace lowprec::detail
