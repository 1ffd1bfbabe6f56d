// The large tile's arithmetic on Hopper, where the four warps multiply as one with wgmma. It reads
// shared memory by itself, while the threads ask for the next tile. tile.cuh's layout is the one
// that NVIDIA calls the 128-byte swizzle, K-major if stored by line and otherwise MN-major.
//
// Each 64 rows of sums are one instruction's. A warp has 16 of them, laid out as for mma.
#pragma once

#include <cstdint>

#include "lowprec/cuda/lanes.cuh"
#include "lowprec/cuda/product/fragment_layout.hpp"
#include "lowprec/cuda/product/tile.cuh"

namespace lowprec::detail::cuda {

template <class Packed, bool AByLine, bool BByLine>
class warpgroup_tile {
 public:
  LOWPREC_DETAIL_DEVICE warpgroup_tile(index_t /*rows*/, index_t /*columns*/) {}

  // Each thread calls it between writing its part of a tile and the barrier.
  LOWPREC_DETAIL_DEVICE static void publish() { device::publish_to_warpgroup(); }

  LOWPREC_DETAIL_DEVICE void start_product(stored_tile a, stored_tile b) {
    const std::uint64_t of_a = describe(a);
    const std::uint64_t of_b = describe(b);
    device::open_products();
    LOWPREC_DETAIL_UNROLL()
    for (int step = 0; step < tile_depth<Packed>; step += 16) {
      LOWPREC_DETAIL_UNROLL()
      for (int i = 0; i < size / side; ++i) {
        device::warpgroup_mma<Packed, !AByLine, !BByLine>(
            sums_[i], of_a + in_units(i * square_bytes + step * step_bytes(AByLine)),
            of_b + in_units(step * step_bytes(BByLine)));
      }
    }
    device::commit_products();
  }

  // It waits in any case, or ptxas sees a path without a wait and adds its own.
  LOWPREC_DETAIL_DEVICE void finish_product(stored_tile /*a*/, stored_tile /*b*/,
                                            bool /*has_started*/) {
    device::wait_for_products(sums_);
  }

  LOWPREC_DETAIL_DEVICE void write(float* sums, int stride) const {
    sums += (own_warp() * 16 + row_of(own_lane(), 0)) * stride + column_of(own_lane(), 0);
    LOWPREC_DETAIL_UNROLL()
    for (int i = 0; i < size / side; ++i) {
      LOWPREC_DETAIL_UNROLL()
      for (int j = 0; j < size / 2; j += 2)
        write_pair(sums + ((i * side + j % 4 * 4) * stride + j / 4 * 8), sums_[i][j],
                   sums_[i][j + 1]);
    }
  }

 private:
  static constexpr int size = large_tile;
  static constexpr int side = tile_depth<Packed>;
  static constexpr int square_bytes = side * row_bytes;

  LOWPREC_DETAIL_DEVICE static constexpr int step_bytes(bool by_line) {
    return by_line ? int{sizeof(Packed)} : row_bytes;
  }
  LOWPREC_DETAIL_DEVICE static constexpr std::uint64_t in_units(int bytes) {
    return static_cast<std::uint64_t>(bytes) / chunk_bytes;
  }

  // PTX's matrix descriptor: the start, the distance between squares if it is MN-major, that
  // between groups of eight rows, and the swizzle.
  LOWPREC_DETAIL_DEVICE static std::uint64_t describe(stored_tile tile) {
    return in_units(static_cast<int>(device::shared_address(tile.bytes) & 0x3ffffU)) |
           (tile.by_line ? 1 : in_units(square_bytes)) << 16U | in_units(8 * row_bytes) << 32U |
           std::uint64_t{1} << 62U;
  }

  float sums_[size / side][size / 2] = {};
};

}  // namespace lowprec::detail::cuda
