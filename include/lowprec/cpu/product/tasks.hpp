// What the loop nests share: a product's description, its tasks, and what a thread keeps while it
// performs them.
#pragma once

#include <cstring>
#include <optional>

#include "lowprec/cpu/product/gemm/block_scales.hpp"
#include "lowprec/cpu/product/output.hpp"
#include "lowprec/cpu/product/plan/planner.hpp"
#include "lowprec/cpu/scratch.hpp"
#include "lowprec/cpu/workers.hpp"
#include "lowprec/ops/linear/fused_stage.hpp"

namespace lowprec::detail::cpu {

// A thread keeps these between calls, for their memory.
struct product_layouts {
  layout a;
  layout b;
  layout c;
};

// A product without its types.
struct product {
  operand a;
  operand b;
  output c;
  const unit_kernels& (*kernels_for)(const unit&);

  fused_stage* then = nullptr;  // which only an int8 GEMM may take
  block_scales b_scales{};      // for a packed GEMM over B's codes

  // `bind` sets these.
  const unit_kernels* kernels = nullptr;
  const unit_kernels* fallback = nullptr;
  product_plan plan{};
  float* partials = nullptr;  // the sums of each split, or null without split-K

  template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
  static product of(const A& left, const B& right, C* result, const Stage& stage) {
    constexpr allowed_units allowed =
        allowed_units::of<Matmul, typename A::value_type, typename B::value_type>();
    return {operand::of<Dispatch>(left.data()), operand::of<Dispatch>(right.data()),
            output::of<Dispatch>(result, stage), cpu::kernels_for<Dispatch, allowed>};
  }

  // Finds the code that `plan` calls for.
  void bind(const product_layouts& layouts) {
    const unit& chosen = *plan.unit;
    kernels = &kernels_for(chosen);
    if (plan.fallback != nullptr) fallback = &kernels_for(*plan.fallback);
    a.bind(chosen, plan.widens_a ? packed_type::f32 : chosen.element, layouts.a, plan.a_is_k_major);
    b.bind(chosen, chosen.element, layouts.b, plan.b_is_k_major);
    c.bind(*kernels, layouts.c, plan.transposes_sums);
  }

  bool is_fused() const { return then != nullptr && then->is_taken; }

  // For a profiler, if the kernels read operands with elements of these sizes.
  memory_traffic traffic(index_t a_size, index_t b_size) const {
    const index_t fused =
        is_fused() ? plan.n / then->parts * (then->others[0].parts + then->others[1].parts) : 0;
    return {plan.groups * plan.m * (plan.n + fused) * c.stored_size,
            plan.groups * plan.k * (plan.m * a_size + plan.n * b_size)};
  }

  index_t lanes() const { return plan.unit->lanes; }

  // The number of accumulator registers in a block, over which prefetches are paced.
  index_t accumulator_count(range rows, range columns) const {
    return rows.size() * ceil_div(columns.size(), lanes());
  }

  index_t partial_stride() const { return round_up(plan.n, lanes()); }
  float* partial_row(index_t split, index_t group, index_t row) const {
    return partials + ((split * plan.groups + group) * plan.m + row) * partial_stride();
  }
};

// A block of C, and its share of the sum.
struct task {
  index_t group;
  index_t split;
  range rows;
  range columns;
  range depth;

  static task at(index_t number, const product_plan& plan) {
    const task all{number, 0, {0, plan.m}, {0, plan.part_width()}, {0, plan.k}};
    if (plan.splits == 1 && plan.m <= plan.mc && plan.n <= plan.nc) return all;
    const index_t down = plan.row_blocks();
    const index_t across = plan.column_blocks();
    const index_t block = number % (down * across);
    const index_t rest = number / (down * across);
    const index_t row = plan.goes_along_rows ? block / across : block % down;
    const index_t column = plan.goes_along_rows ? block % across : block / down;
    const index_t split = rest % plan.splits;
    return {rest / plan.splits, split, all.rows.piece(row * plan.mc, plan.mc),
            all.columns.piece(column * plan.nc, plan.nc),
            all.depth.piece(split * plan.k_per_split, plan.k_per_split)};
  }

  task shifted(index_t by_columns) const {
    return {group, split, rows, {columns.begin + by_columns, columns.end + by_columns}, depth};
  }

  // Becomes the plan's next task, or returns false if none is left.
  bool take(task_queue& queue, const product_plan& plan) {
    index_t number = 0;
    if (!queue.take(number)) return false;
    *this = at(number, plan);
    return true;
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

// One thread's part in a GEMM. It gives the micro-kernels a place for their sums, and takes the
// finished ones to C.
class gemm_worker {
 public:
  explicit gemm_worker(const product& work)
      : work_(work), is_direct_(work.partials == nullptr && work.c.direct.applies) {}

  thread_scratch<worker_scratch> scratch;
  prefetchers ahead;

  // Starts a task's next block of k. Returns whether B has to be packed for it: a task that differs
  // from the last only in its rows finds that block still there.
  bool begin_block(const task& t, range depth) {
    if (is_direct_ && depth.begin == t.depth.begin)
      bias_ = work_.c.widen_bias(t.group, t.columns, work_.lanes(), scratch->bias);
    is_last_ = work_.partials == nullptr && depth.end == t.depth.end;
    const bool is_new = t.group != task_.group || t.columns != task_.columns || depth != depth_;
    task_ = t, depth_ = depth;
    return is_new;
  }

  // The panel has `sums` registers of sums to compute. `next` is the worker's likely next task.
  void begin_panel(range rows, const task& next, index_t sums) {
    rows_ = rows;
    if (!is_last_ || !is_direct_) return;
    work_.c.list_rows(task_.group, rows, task_.columns.begin, bias_, direct_);
    if (!work_.plan.prefetches_c) return;
    // A store that misses the cache holds up the multiply-adds behind it.
    const task& t = rows.end < task_.rows.end ? task_ : next;
    work_.c.prefetch(t.group, t.rows.piece(&t == &next ? t.rows.begin : rows.end, a_panel_rows),
                     t.columns, sums, ahead.c);
  }

  // Where the panel's sums go, for some of the task's columns.
  accumulator_target sums_for(range columns) {
    accumulator_target sums{
        .first = scratch->sums,
        .stride = round_up(columns.size(), work_.lanes()),
        .adds = depth_.begin > task_.depth.begin,
        .lines = {columns.begin - task_.columns.begin, columns.end - task_.columns.begin},
        .output = is_last_ && is_direct_ ? &direct_ : nullptr};
    if (work_.partials != nullptr) {
      sums.first = work_.partial_row(task_.split, task_.group, rows_.begin) + columns.begin;
      sums.stride = work_.partial_stride();
    } else if (depth_.size() < task_.depth.size()) {
      // Panel after panel, in the order of their use.
      sums.first +=
          (rows_.begin - task_.rows.begin) * round_up(task_.columns.size(), work_.lanes()) +
          sums.lines.begin * rows_.size();
    }
    if (is_last_ && !is_direct_)
      work_.c.prefetch(task_.group, rows_, columns, work_.accumulator_count(rows_, columns),
                       ahead.c);
    return sums;
  }

  // Takes complete sums through the epilogue, unless the micro-kernels have stored them.
  void finish(range columns, const accumulator_target& sums) const {
    if (is_last_ && !is_direct_)
      work_.c.store(task_.group, rows_, columns, sums.first, sums.stride);
  }

 private:
  const product& work_;
  bool is_direct_;        // the micro-kernels store C themselves
  bool is_last_ = false;  // this block of k completes the sums
  task task_{};
  range depth_{};
  range rows_{};
  const float* bias_ = nullptr;
  direct_rows direct_;
};

// Stores the sums of all of a task's rows, or under split-K leaves them among the partial sums.
inline void store_sums(const product& work, const task& t, range columns, const float* sums,
                       index_t stride) {
  if (work.partials == nullptr) return work.c.store(t.group, t.rows, columns, sums, stride);
  // The last task fills the last register. Another may end within one, where its neighbour starts.
  const index_t end = columns.end == work.plan.n ? work.partial_stride() : columns.end;
  for (index_t row = 0; row < t.rows.size(); ++row) {
    std::memcpy(work.partial_row(t.split, t.group, row) + columns.begin, sums + row * stride,
                static_cast<std::size_t>(end - columns.begin) * sizeof(float));
  }
}

// Under split-K, it gives a product the memory for its partial sums.
class split_sums {
 public:
  explicit split_sums(product& work) : work_(work) {
    if (work.plan.splits > 1) work.partials = memory_.emplace()->values;
  }

  // Adds them up in a fixed order, and stores the result.
  void reduce(const thread_pool& pool) const {
    if (!memory_) return;
    constexpr index_t task_size = 4096;
    const product_plan& plan = work_.plan;
    const index_t stride = work_.partial_stride();
    const index_t per_task = ceil_div(task_size, stride);
    const index_t per_group = ceil_div(plan.m, per_task);
    pool.share(plan.groups * per_group, plan.threads, [&](task_queue& queue) {
      for (index_t number = 0; queue.take(number);) {
        const index_t group = number / per_group;
        const range rows = range{0, plan.m}.piece(number % per_group * per_task, per_task);
        float* const total = work_.partial_row(0, group, rows.begin);
        for (index_t split = 1; split < plan.splits; ++split)
          work_.kernels->add(work_.partial_row(split, group, rows.begin), total,
                             rows.size() * stride);
        work_.c.store(group, rows, {0, plan.n}, total, stride);
      }
    });
  }

 private:
  struct alignas(line_bytes) memory {
    float values[max_splits * max_split_sums];
  };

  const product& work_;
  std::optional<thread_scratch<memory>> memory_;
};

}  // namespace lowprec::detail::cpu
