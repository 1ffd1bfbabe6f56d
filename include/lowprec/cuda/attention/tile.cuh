// How the fused attention's blocks are cut, and how rows of a head come into shared memory and
// leave it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lowprec/cuda/launch.cuh"
#include "lowprec/cuda/product/tile.cuh"
#include "lowprec/ops/attention/positions.hpp"

namespace lowprec::detail::cuda::attention {

inline constexpr int chunk_elements = chunk_bytes / 2;

// A block owns some rows of one head, and the other side's rows stream past them, `Step` at a time.
// Each warp has `WarpRows` of the owned rows. Where a whole row of sums would not fit a warp's
// registers, `Parts` warps take a part each, and all compute the same scores. A kernel inherits
// its tiling, and so its launch bounds.
template <int Width, int WarpRows, int RowWarps, int Step, int Parts, int Resident, bool KeepsOwn>
struct tiling {
  static constexpr int width = Width;  // a narrower head is padded with zeros
  static constexpr int warp_rows = WarpRows;
  static constexpr int lane_rows = WarpRows / 8;  // in which one lane has sums
  static constexpr int warp_columns = Width / Parts;
  static constexpr int rows = WarpRows * RowWarps;
  static constexpr int step = Step;
  static constexpr int max_threads = warp_size * RowWarps * Parts;
  static constexpr int min_resident_blocks = Resident;
  static constexpr bool keeps_own = KeepsOwn;  // in registers, instead of loading it in each step

  LOWPREC_DETAIL_DEVICE static int warp_row() { return own_warp() % RowWarps * WarpRows; }
  LOWPREC_DETAIL_DEVICE static int warp_column() {
    return Parts == 1 ? 0 : own_warp() / RowWarps * warp_columns;
  }
};

// The rows that a block owns.
struct block_task {
  int sequence;
  int head;
  int first;
  int end;
};

// Under a causal mask the blocks of a head differ in length, so the longest start first. That order
// holds within bands of heads, whose streamed rows stay in L2.
struct block_grid {
  static constexpr int band = 128;

  int sequences;
  int heads;
  int length;
  int tiles;
  bool last_is_longest;

  index_t blocks() const { return index_t{sequences} * heads * tiles; }

  LOWPREC_DETAIL_DEVICE block_task own_task(int rows) const {
    const int first_head = device::block() / tiles / band * band;
    const int in_band = device::block() - first_head * tiles;
    const int count = lane::min(sequences * heads - first_head, int{band});
    const int head = first_head + in_band % count;
    const int first = (last_is_longest ? tiles - 1 - in_band / count : in_band / count) * rows;
    return {head / heads, head % heads, first, lane::min(first + rows, length)};
  }
};

struct alignas(chunk_bytes) chunk {
  std::uint32_t words[4];
};

// The chunk is there after the next wait and barrier. Unless `reads`, it is zeros.
LOWPREC_DETAIL_DEVICE void fetch_chunk(void* target, const void* source, bool reads) {
  if constexpr (device::is_ampere_or_later) {
    device::copy_async<chunk_bytes>(target, source, reads);
  } else {
    *static_cast<chunk*>(target) = reads ? *static_cast<const chunk*>(source) : chunk{};
  }
}

// One head of one sequence. Its rows are whole aligned chunks, and all lie within 4 GiB: in 64
// bits, finding a step's chunks takes as many instructions as its softmax.
struct head_rows {
  const std::byte* data;
  std::uint32_t stride;  // in bytes, like the width
  std::uint32_t width;

  template <class T>
  LOWPREC_DETAIL_DEVICE head_rows(const array_view<const T, 4>& array, int sequence, int head)
      : data(reinterpret_cast<const std::byte*>(&array(sequence, 0, head, 0))),
        stride(2 * static_cast<std::uint32_t>(array.stride(1))),
        width(2 * static_cast<std::uint32_t>(array.extent(3))) {}
};

// `Rows` rows in shared memory, as panels of 64 columns that each lie like a product's tile.
template <class T, class Tiling, int Rows>
struct head_tile {
  static constexpr int panels = Tiling::width / tile_depth<T>;
  static constexpr int panel_bytes = Rows * row_bytes;
  static constexpr int bytes = panels * panel_bytes;
  std::byte* memory;

  LOWPREC_DETAIL_DEVICE T* chunk_of(int row, int number) const {
    return reinterpret_cast<T*>(
        chunk_at(memory + number / row_chunks * panel_bytes, row, number % row_chunks));
  }

  LOWPREC_DETAIL_DEVICE thread_lanes::f32 load(int row, int number) const {
    return load_lanes<thread_lanes>(thread_lanes::aligned(chunk_of(row, number)));
  }

  // f(row, bytes before its panel, bytes within that, place) for each chunk that this thread moves.
  template <class F>
  LOWPREC_DETAIL_DEVICE void each_own_chunk(const F& f) const {
    constexpr int rows_at_once = Tiling::max_threads / row_chunks;
    static_assert(Rows % rows_at_once == 0);
    const int row = device::thread() / row_chunks;
    const int number = device::thread() % row_chunks;
    std::byte* const first = chunk_at(memory, row, number);
    unroll<Rows / rows_at_once>([&](int i) {
      unroll<panels>([&](int panel) {
        f(row + i * rows_at_once, panel * row_bytes,
          static_cast<std::uint32_t>(number * chunk_bytes),
          first + (i * rows_at_once * row_bytes + panel * panel_bytes));
      });
    });
  }

  // Zeros stand for the rows from `end` on.
  LOWPREC_DETAIL_DEVICE void fetch(const head_rows& source, int first, int end) const {
    each_own_chunk([&](int row, int panel_start, std::uint32_t in_panel, std::byte* place) {
      const std::uint32_t offset =
          static_cast<std::uint32_t>(first + row) * source.stride + in_panel;
      fetch_chunk(
          place, source.data + offset + panel_start,
          first + row < end && in_panel + static_cast<std::uint32_t>(panel_start) < source.width);
    });
  }

  // Applies the rotary embedding in place, and hands each chunk to `keep(row, column, lanes)` as
  // well. Half a head is whole chunks.
  template <class Keep>
  LOWPREC_DETAIL_DEVICE void rotate(const head_rotations& rotations, const block_task& task,
                                    const Keep& keep) const {
    constexpr int pairs = Tiling::width / 2 / chunk_elements;
    LOWPREC_DETAIL_UNROLL(2)
    for (int i = device::thread(); i < Rows * pairs; i += Tiling::max_threads) {
      const int row = i / pairs;
      const int column = i % pairs * chunk_elements;
      if (task.first + row >= task.end || column >= rotations.half) continue;
      const auto place = [&](index_t offset) {
        return chunk_of(row, (column + static_cast<int>(offset)) / chunk_elements);
      };
      rotations.at(task.sequence, task.first + row)
          .apply(
              one_block::cursor{column, chunk_elements},
              [&](index_t offset) { return load_lanes<thread_lanes>(place(offset)); },
              [&](index_t offset, const thread_lanes::f32& values) {
                store_lanes<thread_lanes>(place(offset), values);
                keep(task.first + row, column + offset, values);
              });
    }
    device::barrier();  // before the rotated rows are read
  }
};

// Where a block's sums go. It may have any alignment.
template <class T>
struct head_target {
  array_view<T, 4> array = {};
  head_rotations rotations = {};
  bool adds = false;
  array_view<float, 4> partial = {};  // takes them instead, if other blocks have more of each sum
};

// The sums leave through shared memory, so that each thread stores neighbouring columns.
template <class Tiling>
struct staged_sums {
  static constexpr int stride = Tiling::width + 8;  // which spreads a warp's writes over all banks
  static constexpr int bytes = Tiling::rows * stride * int{sizeof(float)};

  // No warp may be reading shared memory any more.
  template <class Sums, class T>
  LOWPREC_DETAIL_DEVICE static void store(const Sums& sums, float* staged,
                                          const head_target<T>& target, const block_task& task) {
    sums.write(staged + Tiling::warp_row() * stride + Tiling::warp_column(), stride);
    device::barrier();  // before the sums are read

    constexpr int chunks = Tiling::width / chunk_elements;
    constexpr int rows_at_once = Tiling::max_threads / chunks;
    const int column = device::thread() % chunks * chunk_elements;
    const auto copy_rows = [&](const auto& array, const auto& copy) {
      const auto left = static_cast<int>(target.rotations.columns(array.extent(3))) - column;
      if (left <= 0) return;
      const one_block::cursor at{column, lane::min(left, int{chunk_elements})};
      int row = device::thread() / chunks;
      auto* to = &array(task.sequence, task.first + row, task.head, 0);
      LOWPREC_DETAIL_UNROLL(1)
      for (; row < task.end - task.first; row += rows_at_once, to += rows_at_once * array.stride(1))
        copy(task.first + row, at, staged + row * stride, to);
    };
    if (target.partial.data() != nullptr) {
      copy_rows(target.partial, [](int /*position*/, const auto& at, const float* from, float* to) {
        at.store(to, at.load(from));
      });
    } else {
      copy_rows(target.array, [&](int position, const auto& at, const float* from, T* to) {
        target.rotations.at(task.sequence, position).copy(at, from, to, target.adds);
      });
    }
  }
};

}  // namespace lowprec::detail::cuda::attention
