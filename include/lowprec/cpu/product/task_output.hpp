// Gives a task's micro-kernels a place for their sums, and takes the finished ones to C.
#pragma once

#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

class task_output {
 public:
  // `partials` is null without split-K.
  task_output(const product& work, float* partials, worker_scratch& scratch, prefetchers& ahead)
      : work_(work), partials_(partials), scratch_(scratch), ahead_(ahead) {}

  void begin(const task& t) {
    if (is_direct()) bias_ = work_.c.widen_bias(t.group, t.columns, work_.lanes(), scratch_.bias);
  }

  // Calls `multiply(sums)` for each few columns of one panel of A, over one block of k.
  template <class F>
  void produce(const task& t, range a_panel, range depth, const F& multiply) {
    const bool is_last = partials_ == nullptr && depth.end == t.depth.end;
    const bool goes_through_epilogue = is_last && !is_direct();
    const direct_rows* const output =
        is_last && is_direct() ? list_output_rows(t, a_panel) : nullptr;
    const index_t together = work_.plan.stored_columns;
    for (index_t column = t.columns.begin; column < t.columns.end; column += together) {
      const range columns = t.columns.piece(column, together);
      accumulator_target sums = sums_of(t, a_panel, columns, depth);
      sums.output = output;
      if (goes_through_epilogue)
        work_.c.prefetch(t.group, a_panel, columns, work_.accumulator_count(a_panel, columns),
                         ahead_.c);
      multiply(sums);
      if (goes_through_epilogue) work_.c.store(t.group, a_panel, columns, sums.first, sums.stride);
    }
  }

 private:
  // Whether the kernels store the output themselves.
  bool is_direct() const { return partials_ == nullptr && work_.c.direct.applies; }

  const direct_rows* list_output_rows(const task& t, range a_panel) {
    work_.c.list_rows(t.group, a_panel, t.columns.begin, bias_, direct_);
    // A store that misses the cache holds up the multiply-adds behind it.
    if (work_.plan.prefetches_c && a_panel.end < t.rows.end) {
      work_.c.prefetch(t.group, t.rows.piece(a_panel.end, a_panel_rows), t.columns,
                       work_.accumulator_count(a_panel, t.columns), ahead_.c);
    }
    return &direct_;
  }

  accumulator_target sums_of(const task& t, range rows, range columns, range depth) const {
    accumulator_target sums{
        .first = scratch_.sums,
        .stride = round_up(columns.size(), work_.lanes()),
        .adds = depth.begin > t.depth.begin,
        .lines = {columns.begin - t.columns.begin, columns.end - t.columns.begin}};
    if (partials_ != nullptr) {
      sums.first = partials_ + work_.partial_offset(t.split, t.group, rows.begin) + columns.begin;
      sums.stride = work_.partial_stride();
    } else if (depth.size() < t.depth.size()) {
      // Panel after panel, in the order of their use.
      sums.first += (rows.begin - t.rows.begin) * round_up(t.columns.size(), work_.lanes()) +
                    sums.lines.begin * rows.size();
    }
    return sums;
  }

  const product& work_;
  float* partials_;
  worker_scratch& scratch_;
  prefetchers& ahead_;
  const float* bias_ = nullptr;
  direct_rows direct_;
};

}  // namespace lowprec::detail::cpu
