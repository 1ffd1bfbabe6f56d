// What every algorithm shares: a product's description, a thread's scratch, and how the tasks of a
// plan reach threads.
#pragma once

#include <algorithm>
#include <optional>

#include "lowprec/cpu/product/output.hpp"
#include "lowprec/cpu/product/plan/planner.hpp"
#include "lowprec/cpu/scratch.hpp"
#include "lowprec/cpu/workers.hpp"

namespace lowprec::detail::cpu {

struct int8_algorithms;

// A product's arguments, without their types.
struct product_data {
  operand_data a;
  operand_data b;
  output_data c;
  kernel_finder kernels_for;
  const int8_algorithms* int8 = nullptr;  // so that only their users compile them

  template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
  static product_data of(const A& a, const B& b, C* c, const Stage& stage) {
    constexpr allowed_units allowed =
        allowed_units::of<Matmul, typename A::value_type, typename B::value_type>();
    return {operand_data::of<Dispatch>(a.data()), operand_data::of<Dispatch>(b.data()),
            output_data::of<Dispatch>(c, stage), cpu::kernels_for<Dispatch, allowed>};
  }
};

struct product {
  const product_plan& plan;
  const unit_kernels& kernels;
  const unit_kernels* fallback;
  operand a;
  operand b;
  output c;

  static product of(const product_plan& plan, const product_data& data, const layout& a,
                    const layout& b, const layout& c, bool c_is_transposed) {
    const unit& chosen = *plan.unit;
    const unit_kernels& kernels = data.kernels_for(chosen);
    return {plan,
            kernels,
            plan.fallback != nullptr ? &data.kernels_for(*plan.fallback) : nullptr,
            operand::of(data.a, chosen, chosen.element, a, plan.a_is_k_major),
            operand::of(data.b, chosen, chosen.element, b, plan.b_is_k_major),
            output::of(data.c, kernels, c, c_is_transposed)};
  }

  index_t lanes() const { return plan.unit->lanes; }

  // The number of accumulator registers in a block, over which prefetches are paced.
  index_t accumulator_count(range rows, range columns) const {
    return rows.size() * ceil_div(columns.size(), lanes());
  }

  // The layout of split-K's partial sums.
  index_t partial_stride() const { return round_up(plan.n, lanes()); }
  index_t partial_offset(index_t split, index_t group, index_t row) const {
    return ((split * plan.groups + group) * plan.m + row) * partial_stride();
  }
};

struct task {
  index_t group;
  index_t split;
  range rows;
  range columns;
  range depth;

  static task of(const product_plan& plan, index_t number) {
    if (plan.splits == 1 && plan.m <= plan.mc && plan.n <= plan.nc)
      return {number, 0, {0, plan.m}, {0, plan.n}, {0, plan.k}};
    const index_t row = number % plan.row_blocks();
    const index_t column = number / plan.row_blocks() % plan.column_blocks();
    const index_t rest = number / plan.row_blocks() / plan.column_blocks();
    const index_t split = rest % plan.splits;
    return {rest / plan.splits, split, range{0, plan.m}.piece(row * plan.mc, plan.mc),
            range{0, plan.n}.piece(column * plan.nc, plan.nc),
            range{0, plan.k}.piece(split * plan.k_per_split, plan.k_per_split)};
  }
};

// The most panels of B in an int16 block, whose nr is at least 8.
inline constexpr std::size_t max_panels = max_nc / 8;

// Its size is fixed, whatever the product's.
struct alignas(line_bytes) worker_scratch {
  dword b_block[max_b_block_bytes / dword_bytes];
  float b_scales[max_nc];
  float bias[max_nc];
  float sums[max_task_sums];
  staging_area staging;
  staging_area a_panel;
  sparse_panel a_nonzeros;
  energy_profile b_profiles[max_panels];
  // For a tile that falls back from integers to floats.
  dword f32_b_panel[int16_block * max_nr];
  staging_area f32_a_panel;
  fetched_rows f32_a_rows;
};

struct alignas(line_bytes) partial_sums {
  float values[max_splits * max_split_sums];
};

// Stores the sums of all of a task's rows, or under split-K leaves them in `partials`.
inline void store_sums(const product& work, float* partials, const task& t, range columns,
                       const float* sums, index_t stride) {
  if (partials == nullptr) return work.c.store(t.group, t.rows, columns, sums, stride);
  for (index_t row = 0; row < t.rows.size(); ++row) {
    std::memcpy(partials + work.partial_offset(t.split, t.group, row) + columns.begin,
                sums + row * stride,
                static_cast<std::size_t>(round_up(columns.size(), work.lanes())) * sizeof(float));
  }
}

// Adds up split-K's partial sums, in order, and stores the result.
inline void reduce_splits(const thread_pool& pool, const product& work, float* partials) {
  constexpr index_t task_size = 4096;
  const product_plan& plan = work.plan;
  const index_t stride = work.partial_stride();
  const index_t per_task = ceil_div(task_size, stride);
  const index_t per_group = ceil_div(plan.m, per_task);
  pool.share(plan.groups * per_group, plan.threads, [&](task_queue& queue) {
    for (index_t number = 0; queue.take(number);) {
      const index_t group = number / per_group;
      const range rows = range{0, plan.m}.piece(number % per_group * per_task, per_task);
      float* total = partials + work.partial_offset(0, group, rows.begin);
      for (index_t split = 1; split < plan.splits; ++split)
        work.kernels.add(partials + work.partial_offset(split, group, rows.begin), total,
                         rows.size() * stride);
      work.c.store(group, rows, {0, plan.n}, total, stride);
    }
  });
}

// Has a `Worker(work, partials, more...)` on each thread perform the plan's tasks.
template <class Worker, class... More>
void perform_tasks(const thread_pool& pool, const product& work, const More&... more) {
  std::optional<thread_scratch<partial_sums>> split_sums;
  float* partials = work.plan.splits > 1 ? split_sums.emplace()->values : nullptr;
  pool.share(work.plan.tasks(), work.plan.threads, [&](task_queue& queue) {
    index_t number = 0;
    if (!queue.take(number)) return;  // before it asks for scratch
    Worker worker(work, partials, more...);
    do worker.perform(task::of(work.plan, number));
    while (queue.take(number));
  });
  if (partials != nullptr) reduce_splits(pool, work, partials);
}

}  // namespace lowprec::detail::cpu
