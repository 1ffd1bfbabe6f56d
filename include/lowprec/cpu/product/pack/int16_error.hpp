// Estimates the error that integers would give a tile of a product.
//
// Rounding adds noise in proportion to each line's largest value. The result's size depends on
// where along the sum each operand is large: if A's outlier meets a small step of B, the noise
// outweighs it. So each panel of A and of B gets a profile of its energy along the block.
#pragma once

#include <algorithm>
#include <cfloat>

#include "lowprec/cpu/launch.hpp"

namespace lowprec::detail::cpu {

// So many products of integers up to the largest just fit in 31 bits.
inline constexpr index_t int16_block = 256;
inline constexpr int largest_int16 = 2896;

// A tile's expected error may be this share of its expected norm.
inline constexpr float int16_tolerance = 0.003F;

struct alignas(64) energy_profile {
  // At each step: the lines' squares, and then their share of all. With room for a last register.
  float energy[int16_block + 16];
  float needed;   // the least signal that keeps its rounding noise within half of the error budget
  bool is_even;   // every step has that much, so it suits any other operand
  bool is_zero;   // so that its products are exact
  bool is_known;  // the squares were within float's range

  // From a floor, because subnormal sums would be slow.
  void clear() { std::fill(std::begin(energy), std::end(energy), FLT_MIN); }

  // `scales` are those of its `lines`.
  template <class Isa>
  LOWPREC_INLINE void normalize(const float* scales, index_t lines, index_t depth) {
    typename Isa::f32 sums = 0.0F;
    for (index_t k = 0; k < int16_block; k += Isa::width) sums = sums + load_lanes<Isa>(energy + k);
    const float total = fold_lanes<Isa>(sums, plus{});
    is_known = lane::is_finite(total) && total > 0x1p-90F && total < 0x1p120F;
    is_zero = !is_known && std::all_of(scales, scales + lines,
                                       [](float scale) { return lane::to_bits(scale) == 0; });
    if (!is_known) return;

    const float inverse = 1 / total;
    for (index_t k = 0; k < int16_block; k += Isa::width)
      store_lanes<Isa>(energy + k, lane::mul_add(load_lanes<Isa>(energy + k), inverse, 0x1p-60F));
    typename Isa::f32 minima = 1.0F;
    for_each_register<Isa>(0, depth, [&](index_t k, int count) LOWPREC_INLINE {
      minima = lane::select(cursor<Isa>{k, count}.active(),
                            lane::min(minima, load_lanes<Isa>(energy + k)), minima);
    });
    sums = FLT_MIN;
    for_each_register<Isa>(0, lines, [&](index_t i, int count) LOWPREC_INLINE {
      sums = lane::mul_add(load_lanes<Isa>(scales + i, count), load_lanes<Isa>(scales + i, count),
                           sums);
    });
    const float noise = fold_lanes<Isa>(sums, plus{}) * inverse / 12;  // uniform within a scale
    needed = noise * (2 / (int16_tolerance * int16_tolerance));
    is_even = !(minima < needed).any();
  }
};

// Whether the signal-to-noise ratio is enough for the rounding of `own`. One step counts for at
// most 16 times what is needed: an outlier makes the tile's norm large only in the rows or columns
// that meet it.
template <class Isa>
bool meets_snr(const energy_profile& own, const energy_profile& other) {
  if (own.is_even) return true;
  float signal = 0;
  Isa::run([&]() LOWPREC_INLINE {
    typename Isa::f32 sums = 0.0F;
    for (index_t k = 0; k < int16_block; k += Isa::width)
      sums = lane::mul_add(lane::min(load_lanes<Isa>(own.energy + k), 16 * own.needed),
                           load_lanes<Isa>(other.energy + k), sums);
    signal = fold_lanes<Isa>(sums, plus{});
  });
  return signal >= own.needed;
}

template <class Isa>
bool suits_int16(const energy_profile& a, const energy_profile& b) {
  if (!a.is_known || !b.is_known) return a.is_zero || b.is_zero;
  return meets_snr<Isa>(a, b) && meets_snr<Isa>(b, a);
}

}  // namespace lowprec::detail::cpu
