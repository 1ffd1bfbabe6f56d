// A task's share of the stage that is fused to an int8 GEMM.
#pragma once

#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

class fused_tiles {
 public:
  // Nothing is due until the last steps of the last part of a row.
  fused_tiles(const product& work, const task& t, range depth) : work_(work) {
    const index_t before = work.plan.n - work.plan.part_width();
    if (work.is_fused() && depth.end == t.depth.end && t.columns.begin >= before)
      columns_ = {t.columns.begin - before, t.columns.end - before};
  }

  // While the micro-kernel computes these rows.
  void prefetch(range rows, index_t sums, prefetchers& ahead) const {
    if (columns_.size() == 0) return;
    const fused_stage::tile own = tile_of(rows);
    for (int i = 0; i < 2; ++i) {
      const auto [data, parts] = work_.then->others[i];
      ahead.fused[i].start(data, work_.c.stored_size,
                           {own.offset(parts), own.columns, own.width, own.rows * parts}, sums);
    }
  }

  void run(range rows) const {
    if (columns_.size() > 0) work_.then->run(work_.then->work, tile_of(rows));
  }

 private:
  fused_stage::tile tile_of(range rows) const {
    return {rows.begin, rows.size(), columns_.begin, columns_.size(), work_.plan.part_width()};
  }

  const product& work_;
  range columns_{};
};

}  // namespace lowprec::detail::cpu
