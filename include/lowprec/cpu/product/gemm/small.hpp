// A small product in the micro-kernels, over plain matrices. All that it needs is on the stack.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "lowprec/cpu/product/small_product.hpp"

namespace lowprec::detail::cpu {

// A or B.
struct small_matrix {
  const small_code& code;
  const small_code::input& type;
  const plain_strides& strides;
  const std::byte* data;

  static constexpr index_t staged_row_bytes = small_kc_dwords * dword_bytes;

  static small_matrix a_of(const small_product& work, const small_arrays& arrays, index_t group) {
    const small_code& code = *work.code;
    return {code, code.a, work.a,
            static_cast<const std::byte*>(arrays.a) + group * work.per_group.a * code.a.size};
  }
  static small_matrix b_of(const small_product& work, const small_arrays& arrays, index_t group) {
    const small_code& code = *work.code;
    return {code, code.b, work.b,
            static_cast<const std::byte*>(arrays.b) + group * work.per_group.b * code.b.size};
  }

  const std::byte* at(index_t line, index_t step) const {
    return data + (line * strides.line + step * strides.step) * type.size;
  }
  bool has_units_type() const { return code.is_bf16 || type.is_float; }

  // Lists lines that are contiguous along k: where they lie, or widened in `staging`.
  void list_lines(range lines, range depth, index_t repeats, std::byte* staging,
                  fetched_rows& listed) const {
    const std::byte* first = at(lines.begin, depth.begin);
    index_t stride = strides.line * type.size;
    if (!has_units_type()) {
      stride = strides.line == depth.size() ? depth.size() * dword_bytes : staged_row_bytes;
      widen(type, first, strides.line, lines.size(), depth.size(), staging, stride);
      first = staging;
    }
    list_evenly(first, stride, lines.size(), repeats, listed.rows);
    listed.set_one_segment(depth.size());
  }

  // Writes a row of dwords for each step, from a matrix that is contiguous along its lines.
  void copy_steps(range lines, range depth, dword* target, index_t stride) const {
    const std::byte* const first = at(lines.begin, depth.begin);
    if (!code.is_bf16)
      return widen(type, first, strides.step, depth.size(), lines.size(), target,
                   stride * dword_bytes);
    code.kernels->interleave(first, strides.step * type.size, depth.size(), lines.size(), target,
                             stride);
  }

  // The same from lines of a few dwords, which would leave most of a transposed square empty.
  void gather_steps(range lines, range depth, dword* target, index_t stride) const {
    const index_t line_stride = strides.line * type.size;
    const auto gather = [&]<class Word>(Word word, const std::byte* source) {
      for (index_t line = 0; line < lines.size(); ++line) {
        std::memcpy(&word, source + line * line_stride, sizeof word);
        target[line] = word;
      }
      std::fill(target + lines.size(), target + stride, 0);
    };
    const index_t bytes = depth.size() * type.size;
    for (index_t done = 0; done < bytes; done += dword_bytes, target += stride) {
      const std::byte* const source = at(lines.begin, depth.begin) + done;
      bytes - done < dword_bytes ? gather(std::uint16_t{}, source) : gather(dword{}, source);
    }
  }

  // Converts `count` contiguous rows to floats.
  [[gnu::noinline]] static void widen(const small_code::input& type, const std::byte* first,
                                      index_t stride, index_t count, index_t length, void* target,
                                      index_t target_stride) {
    if (stride == length && target_stride == length * dword_bytes) length *= count, count = 1;
    index_t offsets[small_kc_dwords];
    count_from(0, stride, count, offsets);
    type.widen(
        {first, offsets, count, 1, {0, length, 0}, static_cast<std::byte*>(target), target_stride});
  }
};

// One block of C. B is packed with a row of nc dwords for each kr steps of k. A is a list of
// pointers to rows, in A itself or in a copy.
//
//   for each block of kc steps       B's block is packed, and stays in L1
//     for each panel of 48 rows      A's panel is listed
//       for each nr columns          the micro-kernel, and then the epilogue if it cannot store C
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a loop nest is best read in one piece
[[gnu::noinline, gnu::flatten]] inline void run_small_gemm(const small_product& work,
                                                           const small_arrays& arrays,
                                                           index_t group, const range& rows,
                                                           const range& columns) {
  const small_plan& plan = work.plan;
  const small_code& code = *work.code;
  const index_t lanes = code.units.chosen->lanes;
  const small_matrix a = small_matrix::a_of(work, arrays, group);
  const small_matrix b = small_matrix::b_of(work, arrays, group);
  // One struct, because the order that the compiler gives separate arrays is slower.
  struct alignas(line_bytes) {
    dword b_block[small_b_dwords];
    std::byte staging[a_panel_rows * small_matrix::staged_row_bytes];
    float all_sums[small_sums];
    float bias[max_nc];
    direct_rows output;
    fetched_rows listed;
  } memory;
  auto& [b_block, staging, all_sums, bias, output, listed] = memory;

  const bool is_direct =
      work.c_column == 1 && arrays.direct.applies && code.kernels->stores(arrays.direct.type);
  const bool flushes = !code.is_bf16 && work.is_worth_flushing();
  const flushed_subnormals mode(flushes && is_direct);  // an epilogue must see subnormals
  if (is_direct) {
    // The first panel's rows. Those of the others lie at an offset from them.
    output.type = arrays.direct.type;
    output.alpha = arrays.direct.alpha;
    output.bias = arrays.direct.widened(columns, lanes, bias);
    const index_t first = group * work.per_group.c + rows.begin * work.c_row + columns.begin;
    list_evenly(static_cast<std::byte*>(arrays.c) + first * code.c_size, work.c_row * code.c_size,
                smaller(rows.size(), a_panel_rows), 0, output.rows);
  }

  for (index_t k = 0; k < work.k; k += plan.kc) {
    const range depth = range{0, work.k}.piece(k, plan.kc);
    const bool is_last = depth.end == work.k;
    const dword* first_panel = b_block;
    index_t panel_dwords = plan.nr;
    if (work.b_panel_size > 0) {
      const index_t number = columns.begin / plan.nr;
      const std::byte* const first = b.at(number * work.b_panel_size, depth.begin);
      if (b.has_units_type()) {
        first_panel = reinterpret_cast<const dword*>(first);
        panel_dwords = work.b_panel_size * b.type.size / dword_bytes;
      } else {
        panel_dwords = depth.size() * plan.nr;
        small_matrix::widen(b.type, first, work.b_panel_size, ceil_div(columns.size(), plan.nr),
                            panel_dwords, b_block, panel_dwords * dword_bytes);
      }
    } else if (!plan.b_is_k_major) {
      b.copy_steps(columns, depth, b_block, plan.nc);
    } else if (b.has_units_type() && depth.size() * b.type.size <= lanes / 4 * dword_bytes) {
      b.gather_steps(columns, depth, b_block, plan.nc);
    } else {
      for (index_t line = columns.begin; line < columns.end; line += lanes) {
        const range lines = columns.piece(line, lanes);
        b.list_lines(lines, depth, lanes - lines.size(), staging, listed);
        code.kernels->transpose_lines(listed, b_block + (line - columns.begin), plan.nc);
      }
    }

    for (index_t row = rows.begin; row < rows.end; row += a_panel_rows) {
      const range panel = rows.piece(row, a_panel_rows);
      // The last tile may run over the edge, up to a multiple of the shortest tile.
      const index_t repeats = round_up(panel.size(), short_mr(a_panel_rows)) - panel.size();
      const bool keeps_list = row > rows.begin && panel.size() == a_panel_rows;
      if (!plan.a_is_k_major) {
        a.copy_steps(panel, depth, reinterpret_cast<dword*>(staging), a_panel_rows);
        if (!keeps_list)
          list_evenly<const std::byte>(staging, dword_bytes, panel.size(), repeats, listed.rows);
        listed.set_one_segment(code.is_bf16 ? round_up(depth.size(), 2) : depth.size());
      } else if (keeps_list && a.has_units_type()) {
        listed.segments[0].byte_offset += a_panel_rows * a.strides.line * a.type.size;
      } else {
        a.list_lines(panel, depth, repeats, staging, listed);
      }
      output.offset = (row - rows.begin) * work.c_row * code.c_size;
      // Sums that outlast a block of k have a place for each row.
      float* const sums = all_sums + (plan.kc < work.k ? (row - rows.begin) * plan.nr : 0);
      const direct_rows* const to_c = is_last && is_direct ? &output : nullptr;
      const index_t a_step = (plan.a_is_k_major ? 1 : a_panel_rows) * dword_bytes;
      panel_job job{listed.rows,
                    listed.parts(),
                    panel.size(),
                    first_panel,
                    work.b_panel_size > 0 ? plan.nr : plan.nc,
                    {sums, plan.nr, k > 0, {}, to_c},
                    nullptr,
                    a_step,
                    true};

      for (index_t line = 0; line < columns.size(); line += plan.nr, job.b += panel_dwords) {
        job.sums.lines = range{0, columns.size()}.piece(line, plan.nr);
        {
          const flushed_subnormals for_kernel(flushes && !is_direct);
          code.kernels->multiply(job);
        }
        if (is_last && !is_direct)
          store_small(work, arrays, group, panel, columns.piece(columns.begin + line, plan.nr),
                      sums, plan.nr);
      }
    }
  }
}

}  // namespace lowprec::detail::cpu
