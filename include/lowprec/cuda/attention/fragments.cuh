// A warp's matrices in registers, and the two products of the fused attention.
//
// Rounded to 16 bits, two neighbouring blocks of mma's sums are one square of its left operand,
// with each element in the same lane. That is why scores never leave the registers.
#pragma once

#include <cmath>
#include <cstdint>

#include "lowprec/cuda/attention/tile.cuh"
#include "lowprec/cuda/product/warp_tile.cuh"

namespace lowprec::detail::cuda::attention {

LOWPREC_DETAIL_DEVICE float quad_max(float x) {
  return across_neighbours(4, x, [](float a, float b) { return std::fmax(a, b); });
}

LOWPREC_DETAIL_DEVICE float quad_sum(float x) { return across_neighbours(4, x, plus{}); }

// Each eight lanes name the rows of one quarter. ldmatrix lays a quarter out as a left operand, or
// as the transpose of a right one, so a right operand that is stored as it is needs `Transposes`.
template <bool IsTranspose, bool Transposes, class Tile>
LOWPREC_DETAIL_DEVICE void load_square(std::uint32_t (&fragments)[4], const Tile& tile, int row,
                                       int column) {
  const auto [down, across] = quarter_of(own_lane() / 8, IsTranspose);
  // The chunks' order is an exclusive or, so all squares follow from the first with constants.
  const int in_first =
      (8 * down + own_lane() % 8) * row_bytes + (across ^ own_lane() % 8) * chunk_bytes;
  device::load_matrices<Transposes>(
      fragments, tile.memory + (in_first ^ 2 * column % row_bytes) +
                     (row * row_bytes + 2 * column / row_bytes * Tile::panel_bytes));
}

// A warp's share of the rows that its block owns: the left operand of the scores.
template <class T, class Tiling>
class own_rows {
 public:
  using tile = head_tile<T, Tiling, Tiling::rows>;
  using scores = warp_sums<Tiling::warp_rows, Tiling::step>;

  LOWPREC_DETAIL_DEVICE explicit own_rows(const tile& source)
      : tile_{source.memory + Tiling::warp_row() * row_bytes} {
    if constexpr (Tiling::keeps_own) unroll<depths>([&](int d) { kept_[d] = loaded(d); });
  }

  // Each own row's dot product with each row of `streamed`.
  LOWPREC_DETAIL_DEVICE scores times(const head_tile<T, Tiling, Tiling::step>& streamed) const {
    scores sums;
    unroll<depths>([&](int d) {
      const fragments a = Tiling::keeps_own ? kept_[d % kept_depths] : loaded(d);
      unroll<Tiling::step / 16>([&](int n) {
        std::uint32_t b[4];
        load_square<true, false>(b, streamed, 16 * n, 16 * d);
        unroll<Tiling::warp_rows / 16>([&](int m) {
          mma<T>(sums.blocks[m][2 * n], a.squares[m], b[0], b[1]);
          mma<T>(sums.blocks[m][2 * n + 1], a.squares[m], b[2], b[3]);
        });
      });
    });
    return sums;
  }

 private:
  static constexpr int depths = Tiling::width / 16;
  static constexpr int kept_depths = Tiling::keeps_own ? depths : 1;

  // Of 16 columns.
  struct fragments {
    std::uint32_t squares[Tiling::warp_rows / 16][4];
  };

  LOWPREC_DETAIL_DEVICE fragments loaded(int d) const {
    fragments a;
    unroll<Tiling::warp_rows / 16>(
        [&](int m) { load_square<false, false>(a.squares[m], tile_, 16 * m, 16 * d); });
    return a;
  }

  tile tile_;  // from the warp's first row
  fragments kept_[kept_depths];
};

// Scores in 16 bits: the weights of the streamed rows, in a sum for each own row.
template <class T, class Tiling>
class row_weights {
 public:
  static constexpr int squares_down = Tiling::warp_rows / 16;
  static constexpr int squares_across = Tiling::step / 16;

  LOWPREC_DETAIL_DEVICE explicit row_weights(const warp_sums<Tiling::warp_rows, Tiling::step>& x) {
    unroll<squares_down>([&](int m) {
      unroll<squares_across>([&](int k) {
        unroll<4>([&](int number) {
          const int i = 2 * m + quarter_of(number).down;
          const int j = 4 * k + 2 * quarter_of(number).across;
          squares_[m][k][number] = rounded(x(i, j), x(i, j + 1));
        });
      });
    });
  }

  // With one square of the right operand, as `each_square` gives it.
  LOWPREC_DETAIL_DEVICE void add_to(warp_sums<Tiling::warp_rows, Tiling::warp_columns>& sums, int k,
                                    int n, const std::uint32_t (&b)[4]) const {
    unroll<squares_down>([&](int m) {
      mma<T>(sums.blocks[m][2 * n], squares_[m][k], b[0], b[1]);
      mma<T>(sums.blocks[m][2 * n + 1], squares_[m][k], b[2], b[3]);
    });
  }

  // Adds each row's sum of the rounded weights to `totals(i, j)`, for a `j` of 0 or 1. It is a
  // product with ones in every other column.
  LOWPREC_DETAIL_DEVICE void add_totals_to(warp_sums<Tiling::warp_rows, 8>& totals, int j) const {
    const std::uint32_t ones = own_lane() / 4 % 2 == j ? rounded(1, 1) : 0;
    unroll<squares_across>([&](int k) {
      unroll<squares_down>([&](int m) { mma<T>(totals.blocks[m][0], squares_[m][k], ones, ones); });
    });
  }

  // f(k, n, square) for the squares of `streamed` that lie in this warp's columns.
  template <class F>
  LOWPREC_DETAIL_DEVICE static void each_square(const head_tile<T, Tiling, Tiling::step>& streamed,
                                                const F& f) {
    // A part is whole panels, so that the chunks' numbers are constants.
    static_assert(Tiling::warp_columns % tile_depth<T> == 0);
    const head_tile<T, Tiling, Tiling::step> part{streamed.memory +
                                                  Tiling::warp_column() * Tiling::step * 2};
    unroll<squares_across>([&](int k) {
      unroll<Tiling::warp_columns / 16>([&](int n) {
        std::uint32_t b[4];
        load_square<false, true>(b, part, 16 * k, 16 * n);
        f(k, n, b);
      });
    });
  }

  LOWPREC_DETAIL_DEVICE void add_product_to(
      warp_sums<Tiling::warp_rows, Tiling::warp_columns>& sums,
      const head_tile<T, Tiling, Tiling::step>& streamed) const {
    each_square(streamed, [&](int k, int n, const std::uint32_t(&b)[4]) { add_to(sums, k, n, b); });
  }

 private:
  LOWPREC_DETAIL_DEVICE static std::uint32_t rounded(float low, float high) {
    if constexpr (device::is_ampere_or_later) {
      return device::pack<T>(low, high);
    } else {
      return std::uint32_t{T(low).bits()} | std::uint32_t{T(high).bits()} << 16U;
    }
  }

  std::uint32_t squares_[squares_down][squares_across][4];
};

}  // namespace lowprec::detail::cuda::attention
