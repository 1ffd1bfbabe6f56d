// Rounding and overflow policies, and what each does to the bits.
#pragma once

#include <concepts>
#include <cstdint>

#include "lowprec/number/format.hpp"
#include "lowprec/number/lane.hpp"
#include "lowprec/number/random.hpp"

namespace lowprec {

/// Rounds to the nearer neighbour, and a tie to the one whose last bit is zero.
struct nearest_even {};
/// Rounds to the nearer neighbour, and a tie away from zero.
struct nearest_away {};
struct toward_zero {};
struct upward {};
struct downward {};
/// Takes the neighbour whose last bit is one, so that rounding again to fewer bits does no harm.
struct to_odd {};

/// As IEEE 754, with NaN where a format has no infinity.
struct no_saturate {};
/// Overflow and infinity give the largest finite value, as in CUDA and OCP.
struct saturate {};
/// Finite values clamp. Infinity stays infinite, or becomes NaN in a format without it.
struct saturate_keep_inf {};

template <class T>
concept rounding_policy = std::same_as<T, nearest_even> || std::same_as<T, nearest_away> ||
    std::same_as<T, toward_zero> || std::same_as<T, upward> || std::same_as<T, downward> ||
    std::same_as<T, to_odd> || std::same_as<T, stochastic>;

template <class T>
concept overflow_policy =
    std::same_as<T, no_saturate> || std::same_as<T, saturate> || std::same_as<T, saturate_keep_inf>;

namespace detail {

// A rounding for values that the target is known to hold, such as copies of its own.
struct exact {};
// To nearest even, but what lies below fp32's normal range may become zero, as a product's may.
struct nearest_or_flushed {};
// To nearest even, for a processor that is known to be in that mode.
struct nearest_in_hardware {};
// An overflow policy for values that are known to be finite and in range. Others give any code.
struct within_range {};

template <class Rounding, class Overflow>
LOWPREC_HOST_DEVICE constexpr void check_policies() {
  static_assert(rounding_policy<Rounding>,
                "lowprec: the rounding must be lp::nearest_even, lp::nearest_away, "
                "lp::toward_zero, lp::upward, lp::downward, lp::to_odd or lp::stochastic");
  static_assert(overflow_policy<Overflow>,
                "lowprec: the overflow policy must be lp::no_saturate, lp::saturate or "
                "lp::saturate_keep_inf");
}

// A rounding takes three forms: the user's policy; `prepare`d, once per kernel; and `draw`n for
// particular elements. Only stochastic rounding differs between them.

template <class Rounding>
LOWPREC_HOST_DEVICE constexpr Rounding prepare(const Rounding& rounding) {
  return rounding;
}
LOWPREC_HOST_DEVICE constexpr noise prepare(const stochastic& rounding) { return noise(rounding); }

template <class Bits>
struct drawn_noise {
  Bits fraction;  // of the distance between the neighbours, with the point above the top bit
};

// The same from a thread's stream, whose results no array operation has to match.
template <class Bits>
struct stream_noise {
  Bits fraction;
};

template <class Bits, class Rounding>
LOWPREC_LANEWISE constexpr Rounding draw(const Rounding& rounding, index_t /*offset*/) {
  return rounding;
}

template <class Bits>
LOWPREC_LANEWISE constexpr drawn_noise<Bits> draw(const noise& source, index_t offset) {
  if constexpr (std::same_as<Bits, std::uint64_t>) {
    return {Bits{source.at<std::uint32_t>(offset)} << 32U};
  } else {
    return {source.at<Bits>(offset)};
  }
}

// What `upward` and `downward` do to a magnitude.
template <class Bits>
struct directed {
  Bits outward;  // all ones where it grows, and zero where it shrinks
};

// `negative` is 1 or 0.
template <class Bits, class Drawn>
LOWPREC_LANEWISE constexpr auto for_magnitude(const Drawn& rounding, const Bits& negative) {
  if constexpr (std::same_as<Drawn, upward>) {
    return directed<Bits>{negative - 1U};
  } else if constexpr (std::same_as<Drawn, downward>) {
    return directed<Bits>{Bits(0U) - negative};
  } else {
    return rounding;
  }
}

// `value`, moved so that dropping its last `shift` bits rounds it. `Shift` is an int below the
// width of `Word`, or lanes of any amounts. Where a lane's amount passes the width, its value has
// at least two leading zero bits, and all but the top bit are to be dropped.
template <class Word, class Bits, class Shift, class Drawn>
LOWPREC_LANEWISE constexpr Bits add_rounding_bias(const Bits& value, const Shift& shift,
                                                  const Drawn& rounding) {
  constexpr int top = 8 * sizeof(Word) - 1;
  const Shift within = lane::min(shift, Shift(top));
  const Shift kept = Shift(top + 1) - within;
  [[maybe_unused]] const Bits under_half = Bits(~Word{0} >> 1U) >> kept;
  [[maybe_unused]] const Bits under_one = Bits(~Word{0}) >> kept;

  if constexpr (std::same_as<Drawn, nearest_even>) {
    return value + under_half + ((value >> within) & Word{1});
  } else if constexpr (std::same_as<Drawn, nearest_away>) {
    return value + under_half + Word{1};
  } else if constexpr (std::same_as<Drawn, toward_zero>) {
    return value;
  } else if constexpr (std::same_as<Drawn, directed<Bits>>) {
    return value + (under_one & rounding.outward);
  } else if constexpr (std::same_as<Drawn, to_odd>) {
    return value | ((value & under_one) + under_one);
  } else {
    const Bits aligned = value >> lane::min(Shift(shift - within), Shift(top));
    return aligned + (rounding.fraction >> kept);
  }
}

// value / 2^shift, rounded.
template <class Word, class Bits, class Shift, class Drawn>
LOWPREC_LANEWISE constexpr Bits round_off(const Bits& value, const Shift& shift,
                                          const Drawn& rounding) {
  return add_rounding_bias<Word>(value, shift, rounding) >>
         lane::min(shift, Shift(8 * sizeof(Word) - 1));
}

// The code for a magnitude that was rounded as if the exponent had no upper limit.
template <class Format, class Overflow, class Bits, class Mask, class Drawn>
LOWPREC_LANEWISE constexpr Bits limit_range(const Bits& code, const Mask& was_infinite,
                                            const Drawn& rounding) {
  using to = codes<Format>;
  constexpr bool stays_finite = std::same_as<Drawn, toward_zero> || std::same_as<Drawn, to_odd>;
  if constexpr (std::same_as<Overflow, saturate> || !to::has_nan) {
    return lane::min(code, Bits(to::largest));
  } else if constexpr (std::same_as<Overflow, saturate_keep_inf> || stays_finite) {
    return lane::select(was_infinite, Bits(to::overflow), lane::min(code, Bits(to::largest)));
  } else if constexpr (std::same_as<Drawn, directed<Bits>>) {
    return lane::select(was_infinite, Bits(to::overflow),
                        lane::min(code, Bits(to::largest) - rounding.outward));
  } else {
    return lane::min(code, Bits(to::overflow));
  }
}

}  // namespace detail
}  // namespace lowprec
