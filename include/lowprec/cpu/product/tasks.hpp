// What every kind of product shares: its description, its scratch, and how its tasks reach threads.
#pragma once

#include <algorithm>
#include <optional>

#include "lowprec/cpu/product/output.hpp"
#include "lowprec/cpu/product/tiling.hpp"
#include "lowprec/cpu/scratch.hpp"
#include "lowprec/cpu/workers.hpp"

namespace lowprec::detail::cpu {

struct product {
  product_shape shape;
  operand a;
  operand b;
  output c;
  const kernel_set* kernels;
};

// In a block of integers, whose narrowest panels have 8 lines.
inline constexpr std::size_t most_panels = most_words / 8;

// Its size is fixed, whatever the product's.
struct alignas(line_bytes) worker_scratch {
  word b_block[largest_block_bytes / word_bytes];
  float b_scales[most_words];
  float bias[most_words];
  float sums[most_task_sums];
  staging_area staging;
  staging_area a_strip;
  sparse_strip a_nonzeros;

  energy_profile b_profiles[most_panels];
  // A tile that integers do not suit, as floats.
  word wide_panel[int16_block * 64];
  staging_area wide_strip;
  fetched_rows wide_rows;
};

struct alignas(line_bytes) partial_sums {
  float values[most_splits * most_split_sums];
};

// Hands on the sums of all of a task's rows. `partials` is null unless the sum is split.
inline void deliver(const product& work, const tiling& tiles, float* partials, const task& t,
                    range columns, const float* sums, index_t stride) {
  if (partials == nullptr) return work.c.store(t.group, t.rows, columns, sums, stride);
  for (index_t row = 0; row < t.rows.size(); ++row) {
    std::copy_n(sums + row * stride, round_up(columns.size(), work.kernels->width),
                partials + tiles.partial_offset(t.split, t.group, row) + columns.begin);
  }
}

// Adds the pieces of a split sum, in order, and stores it.
inline void merge_splits(const thread_pool& pool, const product& work, const tiling& tiles,
                         float* partials) {
  constexpr index_t task_size = 4096;
  const product_shape& shape = work.shape;
  const index_t per_task = ceil_div(task_size, tiles.sums_stride());
  const index_t per_group = ceil_div(shape.rows, per_task);
  pool.share(shape.groups * per_group, tiles.workers(), [&](task_queue& queue) {
    for (index_t number = 0; queue.take(number);) {
      const index_t group = number / per_group;
      const range rows = range{0, shape.rows}.piece(number % per_group * per_task, per_task);
      float* total = partials + tiles.partial_offset(0, group, rows.begin);
      for (index_t split = 1; split < tiles.splits(); ++split) {
        work.kernels->add(partials + tiles.partial_offset(split, group, rows.begin), total,
                          rows.size() * tiles.sums_stride());
      }
      work.c.store(group, rows, {0, shape.columns}, total, tiles.sums_stride());
    }
  });
}

// Has a `Worker` on each thread perform the tasks.
template <class Worker, class Product>
void perform_tasks(const thread_pool& pool, const Product& work, const tiling& tiles) {
  std::optional<lease<partial_sums>> split_sums;
  float* partials = tiles.splits() > 1 ? split_sums.emplace()->values : nullptr;
  pool.share(tiles.tasks(), tiles.workers(), [&](task_queue& queue) {
    index_t number = 0;
    if (!queue.take(number)) return;  // before it asks for scratch
    Worker worker(work, tiles, partials);
    do worker.perform(tiles[number]);
    while (queue.take(number));
  });
  if (partials != nullptr) merge_splits(pool, work, tiles, partials);
}

}  // namespace lowprec::detail::cpu
