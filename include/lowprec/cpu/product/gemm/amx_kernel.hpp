// The micro-kernel for tile registers. A's rows are evenly spaced, and each segment is whole tiles.
#pragma once

#include <concepts>
#include <cstddef>

#include "lowprec/cpu/isa/amx.hpp"
#include "lowprec/cpu/product/gemm/micro_kernel.hpp"

namespace lowprec::detail::cpu {

template <class Unit, int Down, int Across>
LOWPREC_INLINE inline void add_tile_product() {
  if constexpr (std::same_as<accumulator<Unit>, typename Unit::u32>) {
    Unit::tiles::template tdpbssd<2 * Down + Across, 4 + Down, 6 + Across>();
  } else {
    Unit::tiles::template tdpbf16ps<2 * Down + Across, 4 + Down, 6 + Across>();
  }
}

// Up to 2 by 2 tiles of sums, so that each tile that is loaded is multiplied twice.
template <class Unit>
LOWPREC_INLINE inline void multiply_tiles(const panel_job& job, index_t row, index_t column,
                                          std::byte* sums, index_t sums_stride) {
  using tiles = typename Unit::tiles;
  const bool is_tall = job.rows - row > tile_rows;
  const bool is_wide = job.sums.lines.size() - column > Unit::width;

  tiles::template zero<0>(), tiles::template zero<1>(), tiles::template zero<2>(),
      tiles::template zero<3>();
  const index_t a_stride = job.a[1] - job.a[0];
  const index_t b_stride = job.b_stride * dword_bytes;
  constexpr int kr = Unit::spec.kr;
  for (const segment& part : job.segments) {
    for (index_t step = 0; step < part.length / kr; step += tile_rows) {
      const std::byte* const a = job.a[row] + part.byte_offset + step * dword_bytes;
      const dword* const b = job.b + (part.column / kr + step) * job.b_stride + column;
      tiles::template load<4>(a, a_stride);
      tiles::template load<6>(b, b_stride);
      add_tile_product<Unit, 0, 0>();
      if (is_wide) {
        tiles::template load<7>(b + Unit::width, b_stride);
        add_tile_product<Unit, 0, 1>();
      }
      if (!is_tall) continue;
      tiles::template load<5>(a + tile_rows * a_stride, a_stride);
      add_tile_product<Unit, 1, 0>();
      if (is_wide) add_tile_product<Unit, 1, 1>();
    }
  }

  constexpr index_t right = Unit::width * dword_bytes;
  const index_t below = tile_rows * sums_stride;
  sums += row * sums_stride + column * dword_bytes;
  tiles::template store<0>(sums, sums_stride);
  if (is_wide) tiles::template store<1>(sums + right, sums_stride);
  if (is_tall) tiles::template store<2>(sums + below, sums_stride);
  if (is_tall && is_wide) tiles::template store<3>(sums + below + right, sums_stride);
}

// It configures the tiles in each call, because an epilogue may run other code that uses them.
template <class Unit, int Registers>
void amx_kernel(const panel_job& shared_job) {
  Unit::run([&]() LOWPREC_INLINE {
    static constexpr tile_config config = tile_config::for_columns(Unit::width);
    constexpr int stored_rows = 4;
    const panel_job job = shared_job;
    accumulator<Unit> sums[a_panel_rows / stored_rows][stored_rows][Registers];
    static_assert(sizeof(accumulator<Unit>) == Unit::width * dword_bytes);

    Unit::tiles::configure(config);
    for (index_t row = 0; row < job.rows; row += 2 * tile_rows) {
      for (index_t column = 0; column < Registers * Unit::width; column += 2 * Unit::width)
        multiply_tiles<Unit>(job, row, column, reinterpret_cast<std::byte*>(sums),
                             sizeof sums[0][0]);
    }
    Unit::tiles::release();
    for (index_t row = 0; row < job.rows; row += stored_rows) {
      job.ahead->advance(stored_rows * Registers);
      job.sums.store_tile<Unit>(sums[row / stored_rows], row, job.rows - row);
    }
  });
}

}  // namespace lowprec::detail::cpu
