// How a tile of an operand lies in shared memory. "Lines" are the rows of A or the columns of B,
// and "depth" is summed over.
//
// A tile is rows of 128 bytes, each 8 chunks of 16 bytes. Stored by line, a row is one line's
// depth. Otherwise each square of rows is transposed, and a row is one step of depth for many
// lines. Either way the source's rows are copied as they are, and ldmatrix transposes if it must.
#pragma once

#include <cstddef>

#include "lowprec/cuda/device.cuh"

namespace lowprec::detail::cuda {

// The large tile is compiled for each orientation and copies only whole chunks. The small one takes
// anything, and decides as it runs, so that one call does not cost a dozen kernels to compile.
inline constexpr int small_tile = 64;
inline constexpr int large_tile = 128;

inline constexpr int product_threads = 128;
inline constexpr int row_bytes = 128;
inline constexpr int chunk_bytes = 16;
inline constexpr int row_chunks = row_bytes / chunk_bytes;

template <class Packed>
inline constexpr int tile_depth = row_bytes / sizeof(Packed);
template <class Packed>
inline constexpr int chunk_length = chunk_bytes / sizeof(Packed);

// Each of eight rows has its chunks in another order, so that a column of chunks meets every bank.
LOWPREC_DETAIL_DEVICE std::byte* chunk_at(std::byte* tile, int row, int chunk) {
  return tile + (row * row_bytes + (chunk ^ (row & 7)) * chunk_bytes);
}

// A tile as the arithmetic sees it.
struct stored_tile {
  std::byte* bytes;
  bool by_line;
};

// Two neighbouring sums, in one store.
LOWPREC_DETAIL_DEVICE void write_pair(float* target, float first, float second) {
  struct alignas(8) pair {
    float first;
    float second;
  };
  *reinterpret_cast<pair*>(target) = {first, second};
}

}  // namespace lowprec::detail::cuda
