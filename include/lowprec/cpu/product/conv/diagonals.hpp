// How a grouped convolution fills its registers. Each holds several whole groups, and each group's
// filters are a small square matrix for each tap. That matrix is kept by its wrapped diagonals: a
// diagonal times the input, lane by lane, gives terms that all belong the same number of lanes
// away. So the inner loop shuffles nothing, and the sums are rotated into place once, at the end.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "lowprec/cpu/product/plan/plan.hpp"

namespace lowprec::detail::cpu {

// A kernel takes this many diagonals in one round. Zeros make up the last few.
inline constexpr int round_diagonals = 4;

// The filters of one register of channels lie round after round, then tap after tap, with a
// register for each diagonal of the round.
struct group_lanes {
  index_t size;      // channels in a group
  index_t channels;  // in a register
  index_t rounds;
  index_t tap_dwords;
  index_t round_dwords;
  // For each distance and lane, the lane of the same group that lies so far after it.
  dword rotations[max_direct_group][max_direct_group];

  // `kr` channels share a lane. Each distance then has `kr` diagonals, one for each output of a
  // lane.
  group_lanes(const product_plan& plan, index_t kr, index_t taps)
      : size(plan.group_size),
        channels(plan.nr),
        rounds(ceil_div(size, round_diagonals)),
        tap_dwords(round_diagonals * plan.unit->lanes),
        round_dwords(taps * tap_dwords),
        taps_(taps),
        lanes_(plan.unit->lanes) {
    const index_t span = size / kr;
    for (index_t lane = 0, within = 0; lane < lanes_; ++lane) {
      const bool is_used = lane * kr < channels;
      rotations[0][lane] = static_cast<dword>(lane);
      within = within + 1 == span ? 0 : within + 1;
      rotations[1][lane] =
          static_cast<dword>(!is_used ? lane : lane + 1 - (within == 0 ? span : 0));
    }
    for (index_t distance = 2; distance < rounds * round_diagonals; ++distance) {
      for (index_t lane = 0; lane < lanes_; ++lane)
        rotations[distance][lane] = rotations[1][rotations[distance - 1][lane]];
    }
  }

  index_t register_dwords() const { return rounds * round_dwords; }

  // Packs the filters of `count` channels, at most a register's. They come as rows of
  // `Word`. The input's gradient takes each matrix transposed, and the taps last first.
  template <class Word>
  void pack(const std::byte* filters, index_t stride, index_t count, bool is_dgrad,
            dword* target) const {
    constexpr index_t bytes = sizeof(Word);
    constexpr index_t kr = dword_bytes / bytes;
    if (count < lanes_ * kr || size % round_diagonals != 0)
      std::fill_n(target, register_dwords(), 0);
    const index_t last_tap = (taps_ - 1) * size;
    const index_t tap_step = (is_dgrad ? -size : size) * bytes;
    const index_t pair_step = (is_dgrad ? stride : 1) * bytes;
    for (index_t first = 0; first < count; first += size) {
      for (index_t diagonal = 0; diagonal < size; ++diagonal) {
        for (index_t lane = first / kr; lane < (first + size) / kr; ++lane) {
          const index_t input = rotations[diagonal / kr][lane];
          const index_t output = lane * kr + diagonal % kr;
          const std::byte* source =
              filters + bytes * (is_dgrad ? input * kr * stride + last_tap + output - first
                                          : output * stride + input * kr - first);
          dword* own = target + place_of(diagonal) + input;
          for (index_t tap = 0; tap < taps_; ++tap, source += tap_step, own += tap_dwords) {
            Word words[kr];
            for (index_t i = 0; i < kr; ++i) std::memcpy(words + i, source + i * pair_step, bytes);
            std::memcpy(own, words, sizeof words);
          }
        }
      }
    }
  }

  // From the sums of the weights' gradient, to a row for each tap and input of a group, and a
  // column for each filter.
  void unpack(const float* sums, index_t count, float* target, index_t stride) const {
    for (index_t first = 0; first < count; first += size) {
      for (index_t diagonal = 0; diagonal < size; ++diagonal) {
        for (index_t input = first; input < first + size; ++input) {
          const float* source = sums + place_of(diagonal) + input;
          float* own = target + (input - first) * stride + rotations[diagonal][input];
          for (index_t tap = 0; tap < taps_; ++tap, source += tap_dwords, own += size * stride)
            *own = *source;
        }
      }
    }
  }

 private:
  index_t place_of(index_t diagonal) const {
    return diagonal / round_diagonals * round_dwords + diagonal % round_diagonals * lanes_;
  }

  index_t taps_;
  index_t lanes_;
};

}  // namespace lowprec::detail::cpu
