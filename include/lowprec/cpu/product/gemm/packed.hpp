// The packed GEMM: the loops around the micro-kernel. Types are erased by now.
#pragma once

#include <bitset>
#include <optional>

#include "lowprec/cpu/product/pack/prepacked.hpp"
#include "lowprec/cpu/product/task_output.hpp"

namespace lowprec::detail::cpu {

// The loop nest: a task of mc by nc; blocks of kc, for which B is packed into L2; panels of
// `a_panel_rows` rows of A, in L1; panels of nr columns of B; and, in the micro-kernel, tiles of mr
// rows.
class packed_gemm_worker {
 public:
  // `partials` is null without split-K. `prepacked` is null if B is to be packed on the way.
  packed_gemm_worker(const product& work, float* partials, const prepacked_b* prepacked)
      : work_(work),
        plan_(work.plan),
        kernels_(work.kernels),
        prepacked_(prepacked),
        output_(work, partials, *scratch_, ahead_) {}

  void perform(const task& t) {
    output_.begin(t);
    index_t k = t.depth.begin;
    do {  // once even for an empty sum, which still has zeros to store
      block& b = b_block_for(t, t.depth.piece(k, plan_.kc));
      for (index_t row = t.rows.begin; row < t.rows.end;) {
        const range a_panel = pack_a(t, row, b.depth);
        multiply_a_panel(t, a_panel, b);
        row = a_panel.end;
      }
      k = b.depth.end;
    } while (k < t.depth.end);
  }

 private:
  struct block {
    index_t group;
    range lines;
    range depth;
    packed_panels panels;
    std::optional<bool> is_finite{};  // found out when a panel of A first needs to know
  };

  // A k-major A is prefetched a panel ahead. Otherwise its panels share cache lines, and the whole
  // next block of k is.
  bool a_is_k_major() const { return work_.a.is_k_major; }

  // Tasks that differ only in their rows may find their block still there.
  block& b_block_for(const task& t, range depth) {
    if (!b_ || b_->group != t.group || b_->lines != t.columns || b_->depth != depth)
      b_ = block{t.group, t.columns, depth, pack_b(t, depth)};
    return *b_;
  }

  packed_panels pack_b(const task& t, range depth) {
    const range next = t.depth.piece(depth.end, plan_.kc);
    const index_t nr = plan_.nr;
    const packed_panels buffer{scratch_->b_block, nr, plan_.kc / plan_.unit->kr * nr,
                               scratch_->b_scales, scratch_->b_profiles};
    const index_t sums = work_.accumulator_count(t.rows, t.columns);
    if (!a_is_k_major()) work_.a.prefetch(t.group, t.rows, next, sums, ahead_.a);
    if (prepacked_ != nullptr) {
      prepacked_->prefetch_after(t.group, t.columns, depth, sums, ahead_.b);
      return prepacked_->block(t.group, t.columns, depth, buffer);
    }
    kernels_.pack_b(work_.b, t.group, t.columns, depth, scratch_->staging, buffer);
    work_.b.prefetch(t.group, t.columns, next, sums, ahead_.b);
    return buffer;
  }

  range pack_a(const task& t, index_t row, range depth) {
    const index_t band_end = a_is_k_major() ? work_.a.shape->band_of(row).rows.end : t.rows.end;
    // Integers are accepted for whole A panels, so those must not depend on where a task starts.
    const index_t most = a_panel_rows - (work_.fallback != nullptr ? row % a_panel_rows : 0);
    const range a_panel = t.rows.piece(row, smaller(most, band_end - row));
    kernels_.pack_a(work_.a, t.group, a_panel, depth, scratch_->staging, scratch_->a_panel, a_);
    if (a_is_k_major()) {
      work_.a.prefetch(t.group, t.rows.piece(a_panel.end, a_panel_rows), depth,
                       work_.accumulator_count(a_panel, t.columns), ahead_.a);
    }
    return a_panel;
  }

  void multiply_a_panel(const task& t, range a_panel, block& b) {
    const std::bitset<max_panels> falls_back = find_inexact_panels(a_panel, b);
    const bool is_sparse = falls_back.none() && list_if_sparse(a_panel, t.columns, b);
    output_.produce(t, a_panel, b.depth, [&](accumulator_target sums) {
      sums.row_scales = a_.scales, sums.column_scales = scratch_->b_scales;
      run_kernels(a_panel.size(), is_sparse, falls_back, b, sums);
    });
  }

  // The panels that integers would multiply too inexactly with this panel of A. If there are any,
  // it loads A's as floats too.
  std::bitset<max_panels> find_inexact_panels(range a_panel, const block& b) {
    std::bitset<max_panels> falls_back;
    if (work_.fallback == nullptr) return falls_back;
    for (index_t i = 0; i * b.panels.nr < b.lines.size(); ++i)
      falls_back[static_cast<std::size_t>(i)] = !kernels_.suits(a_.profile, b.panels.profiles[i]);
    if (falls_back.any()) {
      work_.fallback->pack_a(work_.a, b.group, a_panel, b.depth, scratch_->staging,
                             scratch_->f32_a_panel, scratch_->f32_a_rows);
    }
    return falls_back;
  }

  bool list_if_sparse(range rows, range columns, block& b) {
    const sparse_kernels* sparse = kernels_.sparse;
    if (sparse == nullptr || a_.step_bytes != dword_bytes || !b.is_finite.value_or(true) ||
        !sparse->list_nonzeros(a_, rows.size(), columns.size(), b.panels.nr,
                               scratch_->a_nonzeros)) {
      return false;
    }
    if (!b.is_finite) b.is_finite = sparse->is_finite(b.panels, columns.size(), b.depth.size());
    return *b.is_finite;
  }

  void run_kernels(index_t rows, bool is_sparse, const std::bitset<max_panels>& falls_back,
                   const block& b, const accumulator_target& sums) {
    const flushed_subnormals mode(plan_.unit->element ==
                                  packed_type::f32);  // a bf16 unit flushes anyway
    if (is_sparse)
      return kernels_.sparse->multiply({&scratch_->a_nonzeros, rows, b.panels, sums, &ahead_});
    const index_t nr = b.panels.nr;
    // Elsewhere the order of sums is that of the sparse kernels, whose use varies with the tasks.
    const bool is_never_sparse = plan_.n <= plan_.unit->lanes;
    for (index_t line = sums.lines.begin; line < sums.lines.end; line += nr) {
      const accumulator_target part = sums.part(line, nr);
      if (falls_back.any() && falls_back[static_cast<std::size_t>(line / nr)]) {
        multiply_in_fp32(rows, b, part);
      } else {
        kernels_.multiply({a_.rows, a_.parts(), rows, b.panels.at(line, 0), nr, part, &ahead_,
                           a_.step_bytes, is_never_sparse});
      }
    }
  }

  void multiply_in_fp32(index_t rows, const block& b, const accumulator_target& part) {
    const index_t nr = b.panels.nr;
    work_.fallback->pack_b(work_.b, b.group, b.lines.piece(b.lines.begin + part.lines.begin, nr),
                           b.depth, scratch_->staging,
                           {scratch_->f32_b_panel, nr, int16_block * nr});
    const flushed_subnormals mode(true);
    work_.fallback->multiply({scratch_->f32_a_rows.rows, scratch_->f32_a_rows.parts(), rows,
                              scratch_->f32_b_panel, nr, part, &ahead_,
                              scratch_->f32_a_rows.step_bytes});
  }

  const product& work_;
  const product_plan& plan_;
  const unit_kernels& kernels_;
  const prepacked_b* prepacked_;
  thread_scratch<worker_scratch> scratch_;
  std::optional<block> b_;
  fetched_rows a_;
  prefetchers ahead_;
  task_output output_;
};

inline void run_packed_gemm(const thread_pool& pool, const product& work) {
  if (!work.plan.b_is_prepacked)
    return perform_tasks<packed_gemm_worker>(pool, work, static_cast<const prepacked_b*>(nullptr));
  prepacked_b panels(*work.plan.unit, work.plan.n, work.plan.k);
  panels.source = work.b;
  perform_tasks<packed_gemm_worker>(pool, work, static_cast<const prepacked_b*>(&panels));
}

}  // namespace lowprec::detail::cpu
