// The GEMM in bytes. Its loop nest is that of packed_gemm.hpp, with one more loop innermost: kc
// holds several blocks of 256 steps, and one call of the micro-kernel sums one of them in integers
// and scales it into floats. That micro-panel of B stays in L1 for a whole panel of A.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "lowprec/cpu/product/int8/held.hpp"
#include "lowprec/cpu/product/task_output.hpp"

namespace lowprec::detail::cpu {

inline constexpr index_t max_int8_kc = max_kc_dwords * dword_bytes;

// A panel of A. No segment crosses from one block into the next.
struct int8_panel {
  const std::byte* rows[a_panel_rows];
  std::span<const segment> segments;
  const float* scales;
  index_t scales_stride;  // from block to block
};

// Multiplies panels of A, from wherever they come, with a task's columns of B.
class int8_multiplier {
 public:
  int8_multiplier(const product& work, float* partials, const int8_matrix* shared_b)
      : work_(work), shared_b_(shared_b), output_(work, partials, *scratch_, ahead_) {}

  int8_staging& staging() const { return *staging_; }
  prefetcher& a_prefetcher() { return ahead_.a; }

  // Tasks that differ only in their rows may find their block of B still there.
  void begin(const task& t, range depth) {
    output_.begin(t);
    if (shared_b_ != nullptr || (own_b_ && own_b_->holds(t.group, t.columns, depth))) return;
    own_b_.emplace(work_, int8_matrix::side::b, t.group, t.columns, depth, *b_memory_);
    own_b_->fill({0, own_b_->micro_panels()}, staging());
  }

  void multiply(const task& t, range rows, range depth, const int8_panel& a) {
    output_.produce(t, rows, depth, [&](const accumulator_target& sums) {
      const flushed_subnormals mode(true);
      for (index_t line = sums.lines.begin; line < sums.lines.end; line += work_.plan.nr)
        multiply_panels(a, rows.size(), t.columns.begin, depth, sums.part(line, work_.plan.nr));
    });
  }

 private:
  void multiply_panels(const int8_panel& a, index_t rows, index_t first_column, range depth,
                       accumulator_target sums) {
    const int8_matrix& b = shared_b_ != nullptr ? *shared_b_ : *own_b_;
    const dword* const panel = b.micro_panel(first_column + sums.lines.begin, depth.begin);
    const direct_rows* const output = sums.output;
    sums.row_scales = a.scales;
    sums.column_scales = b.scales(first_column, depth.begin);
    sums.compensation = b.compensation(first_column, depth.begin);
    for (auto first = a.segments.begin(); first != a.segments.end();) {
      const auto end = std::find_if(first + 1, a.segments.end(), [&](const segment& part) {
        return part.column >= first->column + work_.plan.k_per_scale;
      });
      sums.output = end == a.segments.end() ? output : nullptr;
      work_.kernels.multiply({a.rows, {first, end}, rows, panel, work_.plan.nr, sums, &ahead_});
      if ((first = end) == a.segments.end()) break;
      sums.adds = true;
      sums.row_scales += a.scales_stride;
      sums.column_scales += b.scales_stride();
      sums.compensation += b.scales_stride();
    }
  }

  const product& work_;
  const int8_matrix* shared_b_;
  thread_scratch<worker_scratch> scratch_;
  thread_scratch<int8_staging> staging_;
  thread_scratch<int8_memory<max_b_block_bytes>> b_memory_;
  std::optional<int8_matrix> own_b_;
  prefetchers ahead_;
  task_output output_;
};

class int8_gemm_worker {
 public:
  int8_gemm_worker(const product& work, float* partials, const int8_matrix* shared_a,
                   const int8_matrix* shared_b)
      : work_(work), shared_a_(shared_a), multiplier_(work, partials, shared_b) {}

  void perform(const task& t) {
    for (index_t k = t.depth.begin; k < t.depth.end; k += work_.plan.kc) {
      const range depth = t.depth.piece(k, work_.plan.kc);
      multiplier_.begin(t, depth);
      for (index_t row = t.rows.begin; row < t.rows.end; row += a_panel_rows) {
        const range rows = t.rows.piece(row, a_panel_rows);
        multiplier_.multiply(t, rows, depth, panel_of(t, rows, depth));
      }
    }
  }

 private:
  int8_panel panel_of(const task& t, range rows, range depth) {
    constexpr index_t micro_panel_bytes = a_panel_rows * int8_block;
    const index_t blocks = ceil_div(depth.size(), int8_block);
    const range next = t.rows.piece(rows.end, a_panel_rows);
    const index_t sums = work_.accumulator_count(rows, t.columns) * blocks;
    const int8_matrix a = shared_a_ != nullptr ? *shared_a_
                                               : int8_matrix(work_, int8_matrix::side::a, t.group,
                                                             rows, depth, *a_memory_);
    if (shared_a_ == nullptr) {
      a.fill({0, a.micro_panels()}, multiplier_.staging());
      work_.a.prefetch(t.group, next, depth, sums, multiplier_.a_prefetcher());
    } else if (next.size() > 0) {
      multiplier_.a_prefetcher().start(a.micro_panel(next.begin, depth.begin), 1,
                                       {0, blocks * micro_panel_bytes, 0, 1}, sums);
    }

    for (index_t i = 0; i < blocks; ++i) {
      const index_t length = smaller(depth.size() - i * int8_block, int8_block);
      segments_[i] = {i * int8_block, round_up(length, rotation_size), i * micro_panel_bytes};
    }
    int8_panel panel{
        {}, {segments_, segments_ + blocks}, a.scales(rows.begin, depth.begin), a.scales_stride()};
    const auto* const first =
        reinterpret_cast<const std::byte*>(a.micro_panel(rows.begin, depth.begin));
    for (index_t i = 0; i < a_panel_rows; ++i) panel.rows[i] = first + i * int8_block;
    return panel;
  }

  const product& work_;
  const int8_matrix* shared_a_;
  int8_multiplier multiplier_;
  thread_scratch<int8_memory<a_panel_rows * max_int8_kc>> a_memory_;
  segment segments_[max_int8_kc / int8_block];
};

// First the threads quantise what the plan shares, a few micro-panels each at a time.
inline void run_int8_gemm(const thread_pool& pool, const product& work) {
  const product_plan& plan = work.plan;
  held_operand* const held = plan.shares_b ? held_operand::of(work.b.data) : nullptr;
  const shared_int8_memory memory[2];  // whose pages are untouched unless they are used
  const int8_matrix a(work, int8_matrix::side::a, 0, {0, plan.m}, {0, plan.k}, *memory[0]);
  const int8_matrix b(work, int8_matrix::side::b, 0, {0, plan.n}, {0, plan.k},
                      held != nullptr ? held->memory() : *memory[1]);

  constexpr index_t together = 6;
  const bool fills_b = held != nullptr
                           ? held->needs_filling({plan.n, plan.k, plan.nr, work.b.is_k_major})
                           : plan.shares_b;
  const index_t a_tasks = plan.shares_a ? ceil_div(a.micro_panels(), together) : 0;
  const index_t b_tasks = fills_b ? ceil_div(b.micro_panels(), together) : 0;
  pool.share(a_tasks + b_tasks, plan.threads, [&](task_queue& queue) {
    const thread_scratch<int8_staging> staging;
    for (index_t number = 0; queue.take(number);) {
      const int8_matrix& matrix = number < b_tasks ? b : a;
      const index_t first = (number < b_tasks ? number : number - b_tasks) * together;
      matrix.fill(range{0, matrix.micro_panels()}.piece(first, together), *staging);
    }
  });
  perform_tasks<int8_gemm_worker>(pool, work, plan.shares_a ? &a : nullptr,
                                  plan.shares_b ? &b : nullptr);
}

}  // namespace lowprec::detail::cpu
