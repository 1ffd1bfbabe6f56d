// The arithmetic: a warp's square of sums, and how a pair of tiles adds to it.
#pragma once

#include <concepts>
#include <cstdint>

#include "lowprec/cuda/launch.cuh"
#include "lowprec/cuda/product/fragment_layout.hpp"
#include "lowprec/cuda/product/tile.cuh"

namespace lowprec::detail::cuda {

struct block_sums {
  float values[4];
};

// What device::mma does, for a program that was compiled for a GPU before sm_80.
template <class T>
LOWPREC_DETAIL_OUT_OF_LINE block_sums mma_by_shuffles(block_sums c, std::uint32_t a0,
                                                      std::uint32_t a1, std::uint32_t b) {
  const auto widened = [](std::uint32_t pair, int which) -> float {
    return T::from_bits(static_cast<std::uint16_t>(pair >> (16 * which)));
  };
  const int lane = own_lane();
  for (int t = 0; t < 4; ++t) {
    const std::uint32_t rows[] = {device::shuffle(a0, lane / 4 * 4 + t),
                                  device::shuffle(a1, lane / 4 * 4 + t)};
    const std::uint32_t columns[] = {device::shuffle(b, lane % 4 * 8 + t),
                                     device::shuffle(b, lane % 4 * 8 + 4 + t)};
    for (int i = 0; i < 8; ++i)
      c.values[i / 2] += widened(rows[i / 4], i % 2) * widened(columns[i / 2 % 2], i % 2);
  }
  return c;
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

// A warp's sums, each in the lane and the register that fragment_layout.hpp gives it.
template <int Rows, int Columns>
struct warp_sums {
  static constexpr int own_rows = Rows / 8;
  static constexpr int own_columns = Columns / 4;

  block_sums blocks[Rows / 16][Columns / 8] = {};

  LOWPREC_DETAIL_DEVICE float& operator()(int i, int j) {
    return blocks[i / 2][j / 2].values[register_of(i, j)];
  }
  LOWPREC_DETAIL_DEVICE float operator()(int i, int j) const {
    return blocks[i / 2][j / 2].values[register_of(i, j)];
  }

  // f(j, sum) along one of this lane's rows.
  template <class F>
  LOWPREC_DETAIL_DEVICE void each_in_row(int i, const F& f) {
    unroll<own_columns>([&](int j) { f(j, (*this)(i, j)); });
  }

  LOWPREC_DETAIL_DEVICE void write(float* sums, int stride) const {
    unroll<own_rows>([&](int i) {
      unroll<own_columns / 2>([&](int j) {
        write_pair(sums + (row_of(own_lane(), i) * stride + column_of(own_lane(), 2 * j)),
                   (*this)(i, 2 * j), (*this)(i, 2 * j + 1));
      });
    });
  }
};

template <class Packed, int Size>
class warp_tile {
 public:
  // A quarter of the block's square. The output has so many rows and columns from that one's
  // corner.
  LOWPREC_DETAIL_DEVICE warp_tile(index_t rows, index_t columns)
      : row_(device::thread() / warp_size / 2 * Size),
        column_(device::thread() / warp_size % 2 * Size),
        has_work_(row_ < rows && column_ < columns) {}

  // Only warpgroup_tile has work that goes on in the background.
  LOWPREC_DETAIL_DEVICE static void publish() {}
  LOWPREC_DETAIL_DEVICE static void start_product(stored_tile /*a*/, stored_tile /*b*/) {}

  LOWPREC_DETAIL_DEVICE void finish_product(stored_tile a, stored_tile b, bool has_started) {
    if (!has_started || !has_work_) return;
    if constexpr (std::same_as<Packed, float>) {
      add_in_fp32(a.bytes, b.bytes);
    } else {
      add_on_tensor_cores(a, b);
    }
  }

  LOWPREC_DETAIL_DEVICE void write(float* sums, int stride) const {
    unroll<Size / 8>([&](int i) {
      unroll<Size / 8>([&](int j) {
        write_pair(sums + (own_row(i) * stride + own_column(2 * j)), sums_(i, 2 * j),
                   sums_(i, 2 * j + 1));
      });
    });
  }

 private:
  LOWPREC_DETAIL_DEVICE int own_row(int i) const { return row_ + row_of(own_lane(), i); }
  LOWPREC_DETAIL_DEVICE int own_column(int j) const { return column_ + column_of(own_lane(), j); }

  // 16 lines by 16 steps. This lane names a row of the quarter that starts at `line` and `step`.
  LOWPREC_DETAIL_DEVICE static void load_fragments(std::uint32_t (&fragments)[4], stored_tile tile,
                                                   int line, int step) {
    constexpr int side = tile_depth<Packed>;
    if (tile.by_line) {
      device::load_matrices<false>(fragments,
                                   chunk_at(tile.bytes, line + own_lane() % 8, step / 8));
    } else {
      device::load_matrices<true>(
          fragments,
          chunk_at(tile.bytes, line / side * side + step + own_lane() % 8, line % side / 8));
    }
  }

  LOWPREC_DETAIL_DEVICE void add_on_tensor_cores(stored_tile a, stored_tile b) {
    // mma takes the quarters of A down and then across, and those of B in pairs along the depth.
    const int fast = own_lane() / 8 % 2 * 8;
    const int slow = own_lane() / 16 * 8;
    LOWPREC_DETAIL_UNROLL()
    for (int step = 0; step < tile_depth<Packed>; step += 16) {
      std::uint32_t of_a[Size / 16][4];
      std::uint32_t of_b[Size / 16][4];
      LOWPREC_DETAIL_UNROLL()
      for (int i = 0; i < Size / 16; ++i) {
        load_fragments(of_a[i], a, row_ + 16 * i + fast, step + slow);
        load_fragments(of_b[i], b, column_ + 16 * i + slow, step + fast);
      }
      LOWPREC_DETAIL_UNROLL()
      for (int i = 0; i < Size / 16; ++i) {
        LOWPREC_DETAIL_UNROLL()
        for (int j = 0; j < Size / 8; ++j)
          mma<Packed>(sums_.blocks[i][j], of_a[i], of_b[j / 2][j % 2 * 2],
                      of_b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  LOWPREC_DETAIL_DEVICE void add_in_fp32(std::byte* a, std::byte* b) {
    struct alignas(chunk_bytes) steps {
      float values[chunk_length<float>];
    };
    LOWPREC_DETAIL_UNROLL(2)
    for (int chunk = 0; chunk < row_chunks; ++chunk) {
      steps of_a[Size / 8];
      LOWPREC_DETAIL_UNROLL()
      for (int i = 0; i < Size / 8; ++i)
        of_a[i] = *reinterpret_cast<const steps*>(chunk_at(a, own_row(i), chunk));
      LOWPREC_DETAIL_UNROLL()
      for (int j = 0; j < Size / 4; ++j) {
        const steps of_b = *reinterpret_cast<const steps*>(chunk_at(b, own_column(j), chunk));
        LOWPREC_DETAIL_UNROLL()
        for (int i = 0; i < Size / 8; ++i) {
          float& sum = sums_(i, j);
          for (int k = 0; k < chunk_length<float>; ++k) sum += of_a[i].values[k] * of_b.values[k];
        }
      }
    }
  }

  int row_;
  int column_;
  bool has_work_;
  warp_sums<Size, Size> sums_;
};

}  // namespace lowprec::detail::cuda
