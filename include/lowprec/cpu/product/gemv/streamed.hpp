// GEMV: a block of A is converted, and B streams past it without being packed.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/gemv/block_kernels.hpp"
#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

// `Source` is a pointer to B's elements, or a decoder.
template <class Dispatch, class Source>
gemv_function gemv_kernel(const product_plan& plan) {
  gemv_function found = nullptr;
  using element = std::conditional_t<is_decoder<Source>, decoded_type<Source>,
                                     std::remove_cvref_t<std::remove_pointer_t<Source>>>;
  if constexpr (is_decoder<Source> || sizeof(element) == 1) {
    if constexpr (fits_in<format_of<element>, formats::bfloat16>) {
      if (plan.decodes_b && !plan.widens_a) return gemv_kernel<Dispatch, const bfloat16*>(plan);
    }
    if (plan.decodes_b) return gemv_kernel<Dispatch, const float*>(plan);
  }
  if constexpr (is_decoder<Source>) {
    if (plan.streams_blocks())
      Dispatch::visit([&]<class Isa>(Isa) {
        found = block_gemv_kernel<Isa, Source>(plan.algorithm == product_plan::method::int8_gemv);
      });
  }
  if constexpr (std::same_as<Source, const bfloat16*>) {
    if (!plan.widens_a)
      visit_unit<Dispatch, packed_type::bf16>(*plan.unit, [&]<class Unit>(Unit) {
        if constexpr (!Unit::spec.is_matrix()) found = gemv_rows<Unit, Source, true>;
      });
  }
  if (found == nullptr)
    Dispatch::visit([&]<class Isa>(Isa) { found = gemv_rows<Isa, Source, false>; });
  return found;
}

static_assert(max_gemv_rows * padded_row_bytes(gemv_block * dword_bytes) <= max_b_block_bytes);

// Runs a job whose B must first be decoded. `job.b_offset` is not used.
inline void dot_decoded(const product& work, const task& t, range depth, gemv_function kernel,
                        gemv_job job, staging_area& staging) {
  const index_t stride = padded_row_bytes(depth.size() * work.b.packed_size);
  job.b = staging.bytes, job.b_offset = 0, job.b_stride = stride / work.b.packed_size;
  for (index_t line = t.columns.begin; line < t.columns.end; line += decoded_gemv_lines) {
    const range lines = t.columns.piece(line, decoded_gemv_lines);
    work.b.copy_block(t.group, lines, depth, false, staging.bytes, stride);
    if (!work.b.is_decoded()) {
      prefetcher ahead;
      const index_t all = decoded_gemv_lines * ceil_div(depth.size(), line_bytes);
      work.b.prefetch(t.group, t.columns.piece(lines.end, decoded_gemv_lines), depth, all, ahead);
      ahead.advance(all);
    }
    job.lines = lines.size();
    const flushed_subnormals mode(work.plan.widens_a);
    kernel(job);
    job.sums += decoded_gemv_lines;
  }
}

// B is a plain matrix, whose layout's rows are `b_stride` apart. A's copy and the sums have a row
// for each row of A, and stay in the caches.
//
//   for each task                  all rows of A by nc columns
//     for each block of kc steps   A's block is copied, and the kernel adds its product to the sums
LOWPREC_DETAIL_ON_DEMAND
void run_gemv(const thread_pool& pool, const product& work, gemv_function kernel,
              index_t b_stride) {
  const product_plan& plan = work.plan;
  const index_t a_stride = padded_row_bytes(plan.kc * dword_bytes);
  const bool by_line = work.b.is_k_major;
  const profile_part part("GEMV", {plan.groups * plan.n * plan.k * larger(work.b.stored_size, 1)});
  pool.share(plan.tasks(), plan.threads, [&](task_queue& queue) {
    const thread_scratch<worker_scratch> scratch;
    auto* const a = reinterpret_cast<std::byte*>(scratch->b_block);  // which B does not need
    for (task t{}; t.take(queue, plan);) {
      // A register more than the block, for the lines that the kernels compute past the edge.
      const index_t stride = round_up(t.columns.size(), 32) + 16;
      const bool goes_row_by_row = t.rows.size() == 1 || plan.streams_blocks();
      const index_t rows = round_up(t.rows.size(), goes_row_by_row ? 1 : gemv_mr);
      std::fill_n(scratch->sums, rows * stride, 0.0F);
      std::fill(a + t.rows.size() * a_stride, a + rows * a_stride, std::byte{});

      for (index_t k = t.depth.begin; k < t.depth.end; k += plan.kc) {
        const range depth = t.depth.piece(k, plan.kc);
        work.a.copy_block(t.group, t.rows, depth, false, a, a_stride);
        const index_t b_offset =
            t.group * work.b.shape->per_group.offset +
            (by_line ? t.columns.begin * b_stride + k : k * b_stride + t.columns.begin);
        const gemv_job job{a,        a_stride, t.rows.size(),    work.b.data,  b_offset,
                           b_stride, by_line,  t.columns.size(), depth.size(), scratch->sums,
                           stride};
        if (plan.decodes_b) {
          dot_decoded(work, t, depth, kernel, job, scratch->staging);
          continue;
        }
        // A decoder's least scale is a subnormal.
        const flushed_subnormals mode(!work.b.is_decoded() && plan.widens_a);
        kernel(job);
      }
      store_sums(work, t, t.columns, scratch->sums, stride);
    }
  });
}

}  // namespace lowprec::detail::cpu
