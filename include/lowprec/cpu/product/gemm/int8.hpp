// The int8 GEMM. Both operands are rotated along k, and each block of a line is scaled to int8.
#pragma once

#include <cstddef>
#include <span>

#include "lowprec/cpu/product/gemm/fused_tiles.hpp"
#include "lowprec/cpu/product/pack/int8_matrix.hpp"
#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

inline constexpr index_t max_int8_kc = max_kc_dwords * dword_bytes;

// A panel of A. No segment crosses from one block into the next.
struct int8_panel {
  const std::byte* rows[a_panel_rows];
  std::span<const segment> segments;
  const float* scales;
  index_t scales_stride;  // from block to block
};

struct int8_worker : gemm_worker {
  using gemm_worker::gemm_worker;

  thread_scratch<int8_staging> staging;
  thread_scratch<int8_memory<max_b_block_bytes>> b_memory;
};

// The panels of a matrix A. Unless the plan shares A, each is quantised when it is needed. If the
// tasks go along rows, the worker then keeps it for those that follow.
class int8_rows {
 public:
  int8_rows(const product& work, const int8_matrix& all_of_a, int8_worker& own)
      : work_(work), a_(all_of_a), own_(own) {}

  void begin_task(const task& t) {
    is_new_ = !has_rows_of(t);
    task_ = t;
    if (is_new_ && work_.plan.goes_along_rows) a_ = a_.part(t.rows, t.depth, memory_->bytes);
  }

  int8_panel panel_of(const task& t, range rows, range depth) {
    if (is_new_) {
      if (!work_.plan.goes_along_rows) a_ = a_.part(rows, depth, memory_->bytes);
      a_.fill(work_.a, t.group, rows, depth, *own_.staging);
    }
    const index_t blocks = ceil_div(depth.size(), int8_block);
    const index_t stride = a_.micro_panel_bytes();
    for (index_t i = 0; i < blocks; ++i) {
      const index_t length = smaller(depth.size() - i * int8_block, int8_block);
      segments_[i] = {i * int8_block, round_up(length, rotation_size), i * stride};
    }
    const int8_matrix::micro_panel first = a_.at(rows.begin, depth.begin);
    int8_panel panel{{}, {segments_, segments_ + blocks}, first.scales, stride / dword_bytes};
    list_evenly<const std::byte>(first.integers, int8_block, a_panel_rows, 0, panel.rows);
    return panel;
  }

  // For the next panel, which belongs to `t`.
  void prefetch(const task& t, range rows, range depth, index_t sums) const {
    const bool is_this_task = t.rows == task_.rows && t.columns == task_.columns;
    if (is_this_task ? is_new_ : !has_rows_of(t)) {
      work_.a.prefetch(t.group, rows, depth, sums, own_.ahead.a);
    } else if (work_.plan.shares_a) {
      a_.prefetch(rows, depth, sums, own_.ahead.a);
    }
  }

 private:
  bool has_rows_of(const task& t) const {
    return work_.plan.shares_a || (work_.plan.goes_along_rows && t.group == task_.group &&
                                   t.rows == task_.rows && t.depth == task_.depth);
  }

  const product& work_;
  int8_matrix a_;
  int8_worker& own_;
  task task_{};
  bool is_new_ = false;
  thread_scratch<int8_memory<max_kept_int8>> memory_;
  segment segments_[max_int8_kc / int8_block]{};
};

// One task. `Source` has the panels of A: it is `int8_rows`, or a slice of an image. Unless the
// plan shares B, `all_of_b` only says how to lay it out. pack/int8_matrix.hpp has both layouts.
//
//   for each kc steps                  B is quantised into L2, unless all of it already is
//     for each panel of 48 rows        A's panel is quantised, likewise
//       for each few columns           their sums go through the epilogue together
//         for each panel of B
//           for each block of k        the micro-kernel sums it in integers and scales the sums,
//                                      while B's micro-panel stays in L1 for all 48 rows
//       after the last steps             a fused stage works on the panel's results
//
// Meanwhile the micro-kernel prefetches for the next turn of the two outer loops, which may belong
// to `next`, the task that this worker is likely to get.
template <class Source>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a loop nest is best read in one piece
void multiply_int8(const product& work, const task& t, const task& next, Source& source,
                   const int8_matrix& all_of_b, int8_worker& own) {
  const product_plan& plan = work.plan;
  for (index_t k = t.depth.begin; k < t.depth.end; k += plan.kc) {
    const range depth = t.depth.piece(k, plan.kc);
    const int8_matrix b =
        plan.shares_b ? all_of_b : all_of_b.part(t.columns, depth, own.b_memory->bytes);
    if (own.begin_block(t, depth) && !plan.shares_b)
      b.fill(work.b, t.group, t.columns, depth, *own.staging);
    const fused_tiles fused(work, t, depth);

    const task& later = depth.end < t.depth.end ? t : next;
    const range later_depth =
        later.depth.piece(&later == &t ? depth.end : later.depth.begin, plan.kc);
    const index_t block_sums =
        work.accumulator_count(t.rows, t.columns) * ceil_div(depth.size(), b.block);
    if (later.columns != t.columns || later_depth != depth) {
      plan.shares_b
          ? b.prefetch(later.columns, later_depth, block_sums, own.ahead.b)
          : work.b.prefetch(later.group, later.columns, later_depth, block_sums, own.ahead.b);
    }

    for (index_t row = t.rows.begin; row < t.rows.end; row += a_panel_rows) {
      const range rows = t.rows.piece(row, a_panel_rows);
      const int8_panel a = source.panel_of(t, rows, depth);
      const index_t panel_sums = block_sums / t.rows.size() * rows.size();
      if (rows.end < t.rows.end) {
        source.prefetch(t, t.rows.piece(rows.end, a_panel_rows), depth, panel_sums);
      } else {
        source.prefetch(later, later.rows.piece(later.rows.begin, a_panel_rows), later_depth,
                        panel_sums);
      }
      own.begin_panel(rows, next, panel_sums);
      fused.prefetch(rows, panel_sums, own.ahead);

      for (index_t column = t.columns.begin; column < t.columns.end;
           column += plan.stored_columns) {
        const range columns = t.columns.piece(column, plan.stored_columns);
        const accumulator_target sums = own.sums_for(columns);
        {
          const flushed_subnormals mode(true);  // but not for the epilogue
          for (index_t line = sums.lines.begin; line < sums.lines.end; line += plan.nr) {
            accumulator_target part = sums.part(line, plan.nr);
            auto end = a.segments.begin();
            for (index_t block = 0; end != a.segments.end(); ++block, part.adds = true) {
              const auto first = end;
              while (end != a.segments.end() && end->column < first->column + b.block) ++end;
              const auto own_b = b.at(t.columns.begin + line, k + block * b.block);
              part.output = end == a.segments.end() ? sums.output : nullptr;
              part.row_scales = a.scales + block * a.scales_stride;
              part.column_scales = own_b.scales;
              part.compensation = own_b.compensation;
              // The kernel counts a segment's steps from the start of the first block.
              const std::byte* const origin = own_b.integers - block * b.block * plan.nr;
              work.kernels->multiply({a.rows,
                                      {first, end},
                                      rows.size(),
                                      reinterpret_cast<const dword*>(origin),
                                      plan.nr,
                                      part,
                                      &own.ahead});
            }
          }
        }
        own.finish(columns, sums);
      }
      fused.run(rows);
    }
  }
}

// A product, and where the operands lie that its threads share.
struct int8_product {
  const product& work;
  thread_scratch<int8_memory<max_shared_int8>> memory[2]{};  // whose unused pages cost nothing
  int8_matrix a = matrix_of(false, work.plan.a_is_prepacked ? work.a.data : memory[0]->bytes);
  int8_matrix b = matrix_of(true, work.plan.b_is_prepacked ? work.b.data : memory[1]->bytes);

  int8_matrix matrix_of(bool is_b, const std::byte* bytes) const {
    const product_plan& plan = work.plan;
    auto* const first = const_cast<std::byte*>(bytes);  // a caller's operand is only read
    return {&work.kernels->int8,
            is_b,
            is_b ? plan.nr : a_panel_rows,
            int8_block,
            {0, is_b ? plan.n : plan.m},
            {0, plan.k},
            first,
            true};
  }
};

// The tasks of a few jobs in one parallel region. Each worker has a share of neighbouring tasks in
// each job.
class joined_tasks {
 public:
  static constexpr std::size_t max_jobs = 4;

  struct place {
    std::size_t job;
    index_t task;
  };

  void add(index_t tasks) { counts_[jobs_++] = tasks, total_ += tasks; }
  std::size_t jobs() const { return jobs_; }
  index_t total() const { return total_; }

  // Of a task that is dealt by worker.
  place locate(index_t number, index_t workers) const {
    std::size_t job = 0;
    for (; number >= counts_[job]; ++job) number -= counts_[job];
    return {job, even_share(counts_[job], workers, number % workers).begin + number / workers};
  }

 private:
  index_t counts_[max_jobs]{};
  std::size_t jobs_ = 0;
  index_t total_ = 0;
};

// Quantises each operand that a plan shares, unless the caller has. A task is a micro-panel or a
// few.
inline void quantize_shared(const thread_pool& pool, std::span<const int8_product> products,
                            index_t threads) {
  struct {
    const int8_matrix* target;
    const operand* source;
    index_t per_task;
  } jobs[joined_tasks::max_jobs];
  joined_tasks tasks;
  index_t bytes = 0;
  const auto add = [&](const int8_matrix& target, const operand& source) {
    const index_t per_task = ceil_div(target.micro_panels(), 16 * threads);
    jobs[tasks.jobs()] = {&target, &source, per_task};
    tasks.add(ceil_div(target.micro_panels(), per_task));
    bytes += target.lines.size() * target.depth.size() * (source.stored_size + 1);
  };
  for (const auto& [work, memory, a, b] : products) {
    if (work.plan.shares_a && !work.plan.a_is_prepacked) add(a, work.a);
    if (work.plan.shares_b && !work.plan.b_is_prepacked) add(b, work.b);
  }
  if (tasks.total() == 0) return;

  const profile_part part("quantising", {bytes});
  const auto quantize = [&](task_queue& queue) {
    const thread_scratch<int8_staging> staging;
    for (index_t number = 0; queue.take(number);) {
      const auto [job, place] = tasks.locate(number, threads);
      const auto [target, source, per_task] = jobs[job];
      target->fill(*source, 0, target->lines, target->depth, *staging,
                   {place * per_task, (place + 1) * per_task});
    }
  };
  pool.share(tasks.total(), threads, quantize, dealing::by_worker);
}

// The task at a place, which has the same columns in each part that a fused stage reads together.
inline void multiply_parts(const int8_product& own, index_t place, int8_rows& source,
                           int8_worker& worker) {
  const product_plan& plan = own.work.plan;
  const task following = place + 1 < plan.tasks() ? task::at(place + 1, plan) : task{};
  task t = task::at(place, plan);
  for (index_t part = 1; part <= plan.fused_parts; ++part) {
    const task next = part < plan.fused_parts ? t.shifted(plan.part_width()) : following;
    source.begin_task(t);
    multiply_int8(own.work, t, next, source, own.b, worker);
    t = next;
  }
}

// One product, or two that are independent. Those then share their two parallel regions, so that
// the threads wait for each other half as often.
LOWPREC_DETAIL_ON_DEMAND
void run_int8_gemms(const thread_pool& pool, std::span<const int8_product> products) {
  index_t threads = 0;
  joined_tasks tasks;
  memory_traffic traffic;
  for (const int8_product& each : products) {
    const product_plan& plan = each.work.plan;
    threads = smaller(threads + plan.threads, pool.size());
    tasks.add(plan.tasks());
    const memory_traffic own = each.work.traffic(plan.shares_a ? 1 : each.work.a.stored_size,
                                                 plan.shares_b ? 1 : each.work.b.stored_size);
    traffic = {traffic.bytes + own.bytes, traffic.shared_bytes + own.shared_bytes};
  }
  quantize_shared(pool, products, threads);

  const profile_part part(products[0].work.plan.unit->name, traffic);
  const auto multiply = [&](task_queue& queue) {
    index_t number = 0;
    for (bool has_task = queue.take(number); has_task;) {
      const std::size_t job = tasks.locate(number, threads).job;
      int8_worker worker(products[job].work);
      int8_rows source(products[job].work, products[job].a, worker);
      for (; has_task; has_task = queue.take(number)) {
        const joined_tasks::place own = tasks.locate(number, threads);
        if (own.job != job) break;
        multiply_parts(products[job], own.task, source, worker);
      }
    }
  };
  pool.share(tasks.total(), threads, multiply, dealing::by_worker);
}

LOWPREC_DETAIL_ON_DEMAND
void run_int8_gemm(const thread_pool& pool, const product& work) {
  const int8_product only[] = {{work}};
  run_int8_gemms(pool, only);
}

}  // namespace lowprec::detail::cpu
