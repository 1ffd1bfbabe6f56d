// The one kernel behind GEMM and all three convolutions: a square of the output for each block.
#pragma once

#include <cstddef>

#include "lowprec/cuda/product/loader.cuh"
#include "lowprec/cuda/product/output.cuh"
#include "lowprec/cuda/product/warp_tile.cuh"
#include "lowprec/cuda/product/warpgroup_tile.cuh"

namespace lowprec::detail::cuda {

// How a product is cut into blocks.
struct block_grid {
  int row_tiles;
  int column_tiles;
  int groups;
  index_t depth_tiles;
  index_t tiles_per_split;

  struct task {
    int row_tile;
    int column_tile;
    int group;
    int split;
  };

  // Blocks that run together cover a band of 8 rows of tiles, so that their operands stay in L2.
  LOWPREC_DETAIL_DEVICE task task_of(int block) const {
    const int tiles = row_tiles * column_tiles;
    const int first_row = block % tiles / column_tiles / 8 * 8;
    const int in_band = block % tiles - first_row * column_tiles;
    const int height = lane::min(row_tiles - first_row, 8);
    return {first_row + in_band % height, in_band / height, block / tiles % groups,
            block / tiles / groups};
  }
};

// Two tiles are on their way while a third is multiplied.
inline constexpr int pipeline_stages = 3;

constexpr int product_shared_bytes(int size) { return pipeline_stages * 2 * size * row_bytes; }

template <int Size, class Packed, class A, class B, class Output>
struct product_kernel {
  static constexpr int max_threads = product_threads;
  // So that one's store overlaps another's sums. The small tile has less to hide its loads behind.
  static constexpr int min_resident_blocks = Size == large_tile ? 2 : 3;

  A a;
  B b;
  Output c;
  block_grid grid;
  partial_sums partials;

  LOWPREC_DETAIL_DEVICE void operator()() const {
    const block_grid::task task = grid.task_of(device::block());
    const index_t row = index_t{task.row_tile} * Size;
    const index_t column = index_t{task.column_tile} * Size;
    auto sums = no_sums(a.lines() - row, b.lines() - column);

    const index_t first_tile = task.split * grid.tiles_per_split;
    const index_t turns = smaller(grid.tiles_per_split, grid.depth_tiles - first_tile) * pieces;

    const auto lines_of_a = a.template find_lines<Size>(task.group, row);
    const auto lines_of_b = b.template find_lines<Size>(task.group, column);

    int filled = 0;
    LOWPREC_DETAIL_UNROLL(1)
    for (index_t turn = 0; turn < turns + pipeline_stages - 1; ++turn) {
      // After these, the oldest tile has arrived, and all have left the stage that is filled next.
      device::wait_for_copies<pipeline_stages - 2>();
      sums.publish();
      device::barrier();  // between the stages

      const int oldest = filled + 1 == pipeline_stages ? 0 : filled + 1;
      const stored_tile of_a{tile_of_a(oldest), a.is_stored_by_line()};
      const stored_tile of_b{tile_of_b(oldest), b.is_stored_by_line()};
      const bool has_arrived = turn >= pipeline_stages - 1;
      if (has_arrived) sums.start_product(of_a, of_b);
      if (turn < turns) {
        const index_t depth = (first_tile + turn / pieces) * tile_depth<Packed>;
        const auto piece = static_cast<int>(turn % pieces);
        a.template load<Size>(tile_of_a(filled), {task.group, row, depth, piece % A::pieces},
                              lines_of_a);
        b.template load<Size>(tile_of_b(filled), {task.group, column, depth, piece / A::pieces},
                              lines_of_b);
      }
      device::commit_copies();
      sums.finish_product(of_a, of_b, has_arrived);
      filled = oldest;
    }

    // Through shared memory, so that each thread stores neighbouring columns.
    device::barrier();  // before the sums replace the tiles
    sums.write(staged_sums(), sums_stride);
    device::barrier();  // before the sums are read
    store(task, row, column);
  }

 private:
  static constexpr int pieces = A::pieces * B::pieces;
  static constexpr int sums_stride = Size + 8;  // which spreads a warp's writes over all banks
  static_assert(Size * sums_stride * int{sizeof(float)} <= product_shared_bytes(Size));

  LOWPREC_DETAIL_DEVICE static auto no_sums(index_t rows, index_t columns) {
    if constexpr (device::has_warpgroups && Size == large_tile) {
      return warpgroup_tile<Packed, decltype(A::rows_are_lines){}, decltype(B::rows_are_lines){}>(
          rows, columns);
    } else {
      return warp_tile<Packed, Size / 2>(rows, columns);
    }
  }

  LOWPREC_DETAIL_DEVICE static std::byte* tile_of_a(int stage) {
    return device::shared_memory() + stage * 2 * Size * row_bytes;
  }
  LOWPREC_DETAIL_DEVICE static std::byte* tile_of_b(int stage) {
    return tile_of_a(stage) + Size * row_bytes;
  }
  LOWPREC_DETAIL_DEVICE static float* staged_sums() {
    return reinterpret_cast<float*>(device::shared_memory());
  }

  LOWPREC_DETAIL_DEVICE void store(const block_grid::task& task, index_t first_row,
                                   index_t first_column) const {
    constexpr int threads_per_row = Size / thread_lanes::width;
    const int in_tile = device::thread() % threads_per_row * thread_lanes::width;
    const index_t column = first_column + in_tile;
    if (column >= b.lines()) return;
    const auto rows = static_cast<int>(smaller(a.lines() - first_row, Size));
    // f(row, sums). Each case has a loop of its own, which leaves the usual one short.
    const auto each_row = [&](const auto& f) {
      LOWPREC_DETAIL_UNROLL(1)
      for (int i = device::thread() / threads_per_row; i < rows;
           i += product_threads / threads_per_row) {
        const float* const sums = staged_sums() + (i * sums_stride + in_tile);
        f(first_row + i, load_lanes<thread_lanes>(thread_lanes::aligned(sums)));
      }
    };

    if (partials.values != nullptr) {
      return each_row([&](index_t row, const thread_lanes::f32& sums) {
        float* const piece = partials.row(task.split, task.group, row) + column;
        store_lanes<thread_lanes>(thread_lanes::aligned(piece), sums);
      });
    }
    const auto rounding = prepare(c.stage.rounding);
    if (c.in_chunks) {
      auto* const top = c.top_of(task.group, column);
      return each_row([&](index_t row, const thread_lanes::f32& sums) {
        c.store_chunk(top, task.group, row, column, rounding, sums);
      });
    }
    const auto count = static_cast<int>(smaller(b.lines() - column, thread_lanes::width));
    each_row([&](index_t row, const thread_lanes::f32& sums) {
      c.store(task.group, row, column, count, rounding, sums);
    });
  }
};

}  // namespace lowprec::detail::cuda
