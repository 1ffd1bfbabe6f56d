// The packed GEMM, for units that multiply floats, bfloat16 or int16.
#pragma once

#include <optional>

#include "lowprec/cpu/product/pack/prepacked.hpp"
#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

struct packed_worker : gemm_worker {
  using gemm_worker::gemm_worker;

  fetched_rows a;
  packed_panels b{};
  const float* b_scales = nullptr;  // of integers, or of the first of several blocks
  std::optional<bool> b_is_finite;  // found out when a panel of A first needs to know
};

// Packs a task's block of B, and starts to prefetch the next.
inline void pack_b_block(const product& work, const task& t, range depth, packed_worker& own) {
  const product_plan& plan = work.plan;
  const range next = t.depth.piece(depth.end, plan.kc);
  const index_t sums = work.accumulator_count(t.rows, t.columns);
  own.b = {own.scratch->b_block, plan.nr, plan.kc / plan.unit->kr * plan.nr, own.scratch->b_scales,
           own.scratch->b_profiles};
  own.b_is_finite.reset();
  // The panels of a transposed A share cache lines, so all of them are prefetched together.
  if (!work.a.is_k_major) work.a.prefetch(t.group, t.rows, next, sums, own.ahead.a);
  if (plan.b_is_prepacked) {
    const prepacked_b panels(*plan.unit, plan.n, plan.k);
    panels.prefetch_after(work.b, t.group, t.columns, depth, sums, own.ahead.b);
    own.b = panels.block(work.b, t.group, t.columns, depth, own.b);
  } else {
    work.kernels->pack_b(work.b, t.group, t.columns, depth, own.scratch->staging, own.b);
    work.b.prefetch(t.group, t.columns, next, sums, own.ahead.b);
  }
  if (plan.unit->is_integer()) own.b_scales = own.scratch->b_scales;
  if (plan.k_per_scale > 0) {
    auto* const scales = reinterpret_cast<float*>(own.scratch->f32_a_panel.bytes);
    work.b_scales.list(work.b_scales.decoder, t.columns, depth, scales, plan.nc);
    own.b_scales = scales;
  }
}

// Packs the panel of A that starts at `row`, starts to prefetch the next, and returns its rows.
inline range pack_a_panel(const product& work, const task& t, index_t row, range depth,
                          packed_worker& own) {
  const index_t band_end = work.a.is_k_major ? work.a.shape->band_of(row).rows.end : t.rows.end;
  // int16 is accepted for whole panels, so those must not depend on where a task starts.
  const index_t most = a_panel_rows - (work.fallback != nullptr ? row % a_panel_rows : 0);
  const range rows = t.rows.piece(row, smaller(most, band_end - row));
  work.kernels->pack_a(work.a, t.group, rows, depth, own.scratch->staging, own.scratch->a_panel,
                       own.a);
  if (work.a.is_k_major)
    work.a.prefetch(t.group, t.rows.piece(rows.end, a_panel_rows), depth,
                    work.accumulator_count(rows, t.columns), own.ahead.a);
  return rows;
}

// Lists the nonzeros of the panel of A, if the sparse kernels can take it and would be faster.
inline bool list_if_sparse(const sparse_kernels* sparse, index_t rows, index_t columns,
                           index_t depth, packed_worker& own) {
  if (sparse == nullptr || own.a.step_bytes != dword_bytes || !own.b_is_finite.value_or(true) ||
      !sparse->list_nonzeros(own.a, rows, columns, own.b.nr, own.scratch->a_nonzeros))
    return false;
  if (!own.b_is_finite) own.b_is_finite = sparse->is_finite(own.b, columns, depth);
  return *own.b_is_finite;
}

// One task. B is packed into panels of nr columns, with a row of nr dwords for each kr steps of k.
// A is a list of pointers to rows that run along k, in A itself or in a converted copy.
//
//   for each block of kc steps         B's block is packed, and stays in L2
//     for each panel of 48 rows        A's panel is packed, and stays in L1
//       for each few columns           their sums go through the epilogue together
//         for each panel of B          the micro-kernel, in tiles of mr rows
LOWPREC_DETAIL_ON_DEMAND
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a loop nest is best read in one piece
void multiply_packed(const product& work, const task& t, packed_worker& own) {
  const product_plan& plan = work.plan;
  const unit_kernels& kernels = *work.kernels;
  worker_scratch& scratch = *own.scratch;
  const index_t nr = plan.nr;
  // A wider product must sum in the sparse kernels' order, because their use varies with the tasks.
  const bool may_split_k = plan.n <= plan.unit->lanes;
  const bool flushes = plan.unit->element == packed_type::f32;  // a bf16 unit does so anyway

  // Once even for an empty sum, which still has zeros to store.
  for (index_t k = t.depth.begin; k < larger(t.depth.end, 1); k += plan.kc) {
    const range depth = t.depth.piece(k, plan.kc);
    if (own.begin_block(t, depth)) pack_b_block(work, t, depth, own);

    for (range rows{0, t.rows.begin}; rows.end < t.rows.end;) {
      rows = pack_a_panel(work, t, rows.end, depth, own);
      // The panels of B that int16 would multiply too inexactly with this one are done in floats.
      bool in_floats[max_panels];
      bool falls_back = false;
      for (index_t i = 0; work.fallback != nullptr && i * nr < t.columns.size(); ++i) {
        in_floats[i] = !kernels.suits(own.a.profile, own.b.profiles[i]);
        falls_back = falls_back || in_floats[i];
      }
      if (falls_back)
        work.fallback->pack_a(work.a, t.group, rows, depth, scratch.staging, scratch.f32_a_panel,
                              scratch.f32_a_rows);
      const bool is_sparse =
          !falls_back && plan.k_per_scale == 0 &&
          list_if_sparse(kernels.sparse, rows.size(), t.columns.size(), depth.size(), own);
      own.begin_panel(rows, {}, work.accumulator_count(rows, t.columns));

      for (index_t column = t.columns.begin; column < t.columns.end;
           column += plan.stored_columns) {
        const range columns = t.columns.piece(column, plan.stored_columns);
        accumulator_target sums = own.sums_for(columns);
        sums.row_scales = own.a.scales;
        if (own.b_scales != nullptr) sums.column_scales = own.b_scales + sums.lines.begin;
        {
          const flushed_subnormals mode(flushes);
          if (is_sparse)
            kernels.sparse->multiply({&scratch.a_nonzeros, rows.size(), own.b, sums, &own.ahead});

          for (index_t line = sums.lines.begin; !is_sparse && line < sums.lines.end; line += nr) {
            if (!falls_back || !in_floats[line / nr]) {
              const panel_job job{own.a.rows, own.a.parts(),       rows.size(), own.b.at(line, 0),
                                  nr,         sums.part(line, nr), &own.ahead,  own.a.step_bytes,
                                  may_split_k};
              plan.k_per_scale == 0 ? kernels.multiply(job)
                                    : multiply_blocks(kernels, job, plan.k_per_scale, plan.nc);
              continue;
            }
            work.fallback->pack_b(work.b, t.group, t.columns.piece(t.columns.begin + line, nr),
                                  depth, scratch.staging,
                                  {scratch.f32_b_panel, nr, int16_block * nr});
            const fetched_rows& a = scratch.f32_a_rows;
            const flushed_subnormals for_floats(true);
            work.fallback->multiply({a.rows, a.parts(), rows.size(), scratch.f32_b_panel, nr,
                                     sums.part(line, nr), &own.ahead, a.step_bytes});
          }
        }
        own.finish(columns, sums);
      }
    }
  }
}

LOWPREC_DETAIL_ON_DEMAND
void run_packed_gemm(const thread_pool& pool, const product& work) {
  const profile_part part(work.plan.unit->name,
                          work.traffic(work.a.stored_size, work.b.stored_size));
  pool.share(work.plan.tasks(), work.plan.threads, [&](task_queue& queue) {
    packed_worker own(work);
    for (task t{}; t.take(queue, work.plan);) multiply_packed(work, t, own);
  });
}

}  // namespace lowprec::detail::cpu
