// Estimates the error that integers would give a tile of a product.
//
// Rounding adds noise in proportion to each line's largest value. The result's size depends on
// where along the sum each operand is large: if A's outlier meets a small step of B, the noise
// outweighs it. So each strip and panel gets a profile of its energy along the block.
#pragma once

#include <algorithm>
#include <cfloat>

#include "lowprec/cpu/launch.hpp"

namespace lowprec::detail::cpu {

// So many products of integers up to the largest just fit in 31 bits.
inline constexpr index_t int16_block = 256;
inline constexpr float largest_int16 = 2896;

struct alignas(64) energy_profile {
  // At each step: the lines' squares, and then their share of all. With room for a last register.
  float energy[int16_block + 16];
  float noise;    // the variance that rounding adds to a step, as such a share
  float least;    // share of any step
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
    least = -fold_lanes<Isa>(-minima, maximum{});
    sums = FLT_MIN;
    for_each_register<Isa>(0, lines, [&](index_t i, int count) LOWPREC_INLINE {
      sums = lane::mul_add(load_lanes<Isa>(scales + i, count), load_lanes<Isa>(scales + i, count),
                           sums);
    });
    noise = fold_lanes<Isa>(sums, plus{}) * inverse / 12;  // uniform within a scale
  }
};

// Whether the tile's expected error is within this share of its expected norm.
inline constexpr float int16_tolerance = 0.003F;

template <class Isa>
bool suits_int16(const energy_profile& a, const energy_profile& b) {
  if (!a.is_known || !b.is_known) return a.is_zero || b.is_zero;
  // The signal is the sum of both shares' products, and so at least the least of either.
  const float least_signal = (a.noise + b.noise) / (int16_tolerance * int16_tolerance);
  if (least_signal <= lane::max(a.least, b.least)) return true;
  float signal = 0;
  Isa::run([&]() LOWPREC_INLINE {
    typename Isa::f32 sums = 0.0F;
    for (index_t k = 0; k < int16_block; k += Isa::width)
      sums = lane::mul_add(load_lanes<Isa>(a.energy + k), load_lanes<Isa>(b.energy + k), sums);
    signal = fold_lanes<Isa>(sums, plus{});
  });
  return least_signal <= signal;
}

}  // namespace lowprec::detail::cpu
