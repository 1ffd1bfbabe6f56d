// A warp's matrices in registers, and the two products of the fused attention.
//
// Sums lie as mma.m16n8k16 has them, so each row is spread over a quad: four neighbouring lanes.
// Rounded to 16 bits, two neighbouring blocks of sums are one block of mma's left operand. That is
// why scores never leave the registers.
#pragma once

#include <cmath>
#include <cstdint>

#include "lowprec/cuda/attention/tile.cuh"
#include "lowprec/cuda/product/warp_tile.cuh"

namespace lowprec::detail::cuda::attention {

LOWPREC_DETAIL_DEVICE int own_lane() { return device::thread() % warp_size; }

// Where a lane's `i`th row and `j`th column lie in its warp's matrix.
LOWPREC_HOST_DEVICE constexpr int row_of(int lane, int i) { return 8 * i + lane / 4; }
LOWPREC_HOST_DEVICE constexpr int column_of(int lane, int j) {
  return j / 2 * 8 + lane % 4 * 2 + j % 2;
}

LOWPREC_DETAIL_DEVICE float quad_max(float x) {
  x = std::fmax(x, device::shuffle_xor(x, 1));
  return std::fmax(x, device::shuffle_xor(x, 2));
}

LOWPREC_DETAIL_DEVICE float quad_sum(float x) {
  x += device::shuffle_xor(x, 1);
  return x + device::shuffle_xor(x, 2);
}

template <class T>
LOWPREC_DETAIL_DEVICE void mma(block_sums& c, const std::uint32_t (&a)[4], std::uint32_t b0,
                               std::uint32_t b1) {
  if constexpr (device::is_ampere_or_later) {
    device::mma<T>(c.values, a, b0, b1);
  } else {
    c = mma_by_shuffles<T>(mma_by_shuffles<T>(c, a[0], a[1], b0), a[2], a[3], b1);
  }
}

template <int Rows, int Columns>
struct warp_sums {
  static constexpr int own_rows = Rows / 8;
  static constexpr int own_columns = Columns / 4;

  block_sums blocks[Rows / 16][Columns / 8] = {};

  LOWPREC_DETAIL_DEVICE float& operator()(int i, int j) {
    return blocks[i / 2][j / 2].values[i % 2 * 2 + j % 2];
  }
  LOWPREC_DETAIL_DEVICE float operator()(int i, int j) const {
    return blocks[i / 2][j / 2].values[i % 2 * 2 + j % 2];
  }

  // f(j, sum) along one of this lane's rows.
  template <class F>
  LOWPREC_DETAIL_DEVICE void each_in_row(int i, const F& f) {
    unroll<own_columns>([&](int j) { f(j, (*this)(i, j)); });
  }

  LOWPREC_DETAIL_DEVICE void write(float* sums, int stride) const {
    struct alignas(8) pair {
      float first;
      float second;
    };
    unroll<own_rows>([&](int i) {
      unroll<own_columns / 2>([&](int j) {
        float* const place = sums + (row_of(own_lane(), i) * stride + column_of(own_lane(), 2 * j));
        *reinterpret_cast<pair*>(place) = {(*this)(i, 2 * j), (*this)(i, 2 * j + 1)};
      });
    });
  }
};

// ldmatrix takes 16 x 16 elements as four quarters. A left operand has them down and then across,
// and a right one, which is stored transposed, across and then down.
template <bool IsDownFirst, bool Transposed, class Tile>
LOWPREC_DETAIL_DEVICE void load_square(std::uint32_t (&fragments)[4], const Tile& tile, int row,
                                       int column) {
  const int fast = own_lane() / 8 % 2;
  const int slow = own_lane() / 16;
  device::load_matrices<Transposed>(
      fragments, tile.chunk_of(row + 8 * (IsDownFirst ? fast : slow) + own_lane() % 8,
                               column / chunk_elements + (IsDownFirst ? slow : fast)));
}

// A warp's share of the rows that its block owns: the left operand of the scores.
template <class T, class Tiling>
class own_rows {
 public:
  using tile = head_tile<T, Tiling, Tiling::rows>;
  using scores = warp_sums<Tiling::warp_rows, Tiling::step>;

  LOWPREC_DETAIL_DEVICE explicit own_rows(const tile& source) : tile_(source) {
    if constexpr (Tiling::keeps_own) unroll<depths>([&](int d) { load(kept_[d], d); });
  }

  // Each own row's dot product with each row of `streamed`.
  LOWPREC_DETAIL_DEVICE scores times(const head_tile<T, Tiling, Tiling::step>& streamed) const {
    scores sums;
    unroll<depths>([&](int d) {
      fragments loaded;
      if constexpr (!Tiling::keeps_own) load(loaded, d);
      const fragments& a = Tiling::keeps_own ? kept_[Tiling::keeps_own ? d : 0] : loaded;
      unroll<Tiling::step / 16>([&](int n) {
        std::uint32_t b[4];
        load_square<false, false>(b, streamed, 16 * n, 16 * d);
        unroll<Tiling::warp_rows / 16>([&](int m) {
          mma<T>(sums.blocks[m][2 * n], a[m], b[0], b[1]);
          mma<T>(sums.blocks[m][2 * n + 1], a[m], b[2], b[3]);
        });
      });
    });
    return sums;
  }

 private:
  static constexpr int depths = Tiling::width / 16;
  using fragments = std::uint32_t[Tiling::warp_rows / 16][4];

  LOWPREC_DETAIL_DEVICE void load(fragments& a, int d) const {
    unroll<Tiling::warp_rows / 16>(
        [&](int m) { load_square<true, false>(a[m], tile_, Tiling::warp_row() + 16 * m, 16 * d); });
  }

  tile tile_;
  fragments kept_[Tiling::keeps_own ? depths : 1];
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
        unroll<4>([&](int quarter) {
          const int i = 2 * m + quarter % 2;
          const int j = 4 * k + quarter / 2 * 2;
          squares_[m][k][quarter] = rounded(x(i, j), x(i, j + 1));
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

  // Every column of `totals` gets its row's sum of the rounded weights: a product with ones.
  LOWPREC_DETAIL_DEVICE void add_totals_to(warp_sums<Tiling::warp_rows, 8>& totals) const {
    const std::uint32_t ones = rounded(1, 1);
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
        load_square<true, true>(b, part, 16 * k, 16 * n);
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
