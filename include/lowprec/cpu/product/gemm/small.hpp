// A small product in the micro-kernels: the loop nest of packed_gemm.hpp, over plain matrices. Its
// block of B stays in L1, and all that it needs is on the stack.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "lowprec/cpu/product/small_product.hpp"

namespace lowprec::detail::cpu {

class small_gemm_worker {
 public:
  [[gnu::noinline, gnu::flatten]] static void perform(const small_product& work,
                                                      const small_arrays& arrays, index_t group,
                                                      const range& rows, const range& columns) {
    buffers memory;
    small_gemm_worker(work, arrays, group, rows, columns, memory).run();
  }

 private:
  // Every tile ends at a multiple of this, or before the next.
  static constexpr index_t edge_rows = short_mr(a_panel_rows);
  static constexpr index_t row_bytes = small_kc_dwords * dword_bytes;

  struct alignas(line_bytes) buffers {
    dword b_block[small_b_dwords];
    std::byte staging[a_panel_rows * row_bytes];
    float sums[small_sums];
    float bias[max_nc];
    direct_rows output;
    fetched_rows fetched;
  };

  struct matrix {
    const std::byte* data;
    const plain_strides& strides;
    const small_code::input& type;

    const std::byte* at(index_t line, index_t step) const {
      return data + (line * strides.line + step * strides.step) * type.size;
    }
  };

  small_gemm_worker(const small_product& work, const small_arrays& arrays, index_t group,
                    range rows, range columns, buffers& memory)
      : work_(work),
        arrays_(arrays),
        code_(*work.code),
        group_(group),
        rows_(rows),
        columns_(columns),
        memory_(memory),
        is_direct_(work.c_column == 1 && arrays.direct.applies &&
                   code_.kernels->stores(code_.c_size)) {}

  void run() {
    const matrix a{
        static_cast<const std::byte*>(arrays_.a) + group_ * work_.per_group.a * code_.a.size,
        work_.a, code_.a};
    const matrix b{
        static_cast<const std::byte*>(arrays_.b) + group_ * work_.per_group.b * code_.b.size,
        work_.b, code_.b};
    const flushed_subnormals mode(is_direct_ && wants_flushing());
    if (is_direct_) list_output();
    for (index_t k = 0; k < work_.k; k += work_.plan.kc) {
      const range depth = range{0, work_.k}.piece(k, work_.plan.kc);
      pack_b(b, depth);
      for (index_t row = rows_.begin; row < rows_.end; row += a_panel_rows) {
        const range a_panel = rows_.piece(row, a_panel_rows);
        pack_a(a, a_panel, depth);
        multiply(a_panel, depth);
      }
    }
  }

  bool wants_flushing() const { return !code_.is_bf16 && work_.is_worth_flushing(); }

  // The first panel's rows. Those of the others lie at an offset from them.
  void list_output() {
    direct_rows& output = memory_.output;
    output.holds_floats = code_.c_size == sizeof(float);
    output.alpha = arrays_.direct.alpha;
    output.bias = arrays_.direct.widened(columns_, code_.units.chosen->lanes, memory_.bias);
    const index_t first = group_ * work_.per_group.c + rows_.begin * work_.c_row + columns_.begin;
    list_evenly(static_cast<std::byte*>(arrays_.c) + first * code_.c_size,
                work_.c_row * code_.c_size, smaller(rows_.size(), a_panel_rows), 0, output.rows);
  }

  // Converts `count` contiguous rows of the source to floats.
  [[gnu::noinline]] static void widen(const small_code::input& type, const std::byte* first,
                                      index_t stride, index_t count, index_t length, void* target,
                                      index_t target_stride) {
    index_t offsets[small_kc_dwords];
    for (index_t i = 0; i < count; ++i) offsets[i] = i * stride;
    type.widen(
        {first, offsets, count, 1, {0, length, 0}, static_cast<std::byte*>(target), target_stride});
  }

  void set_segment(index_t length, index_t step_bytes = dword_bytes) {
    memory_.fetched.segments[0] = {0, length, 0};
    memory_.fetched.segment_count = 1;
    memory_.fetched.step_bytes = step_bytes;
  }

  // Lists some contiguous lines, in the unit's type.
  void fetch_lines(const matrix& source, range lines, range depth, index_t repeats) {
    const std::byte* first = source.at(lines.begin, depth.begin);
    index_t stride = source.strides.line * source.type.size;
    if (!is_in_place(source)) {
      widen(source.type, first, source.strides.line, lines.size(), depth.size(), memory_.staging,
            row_bytes);
      first = memory_.staging, stride = row_bytes;
    }
    list_evenly(first, stride, lines.size(), repeats, memory_.fetched.rows);
    set_segment(depth.size());
  }

  // Writes a row of dwords for each step, from a source that is contiguous along its lines.
  void copy_steps(const matrix& source, range lines, range depth, dword* target,
                  index_t stride) const {
    const std::byte* const first = source.at(lines.begin, depth.begin);
    if (!code_.is_bf16)
      return widen(source.type, first, source.strides.step, depth.size(), lines.size(), target,
                   stride * dword_bytes);
    code_.kernels->interleave(first, source.strides.step * source.type.size, depth.size(),
                              lines.size(), target, stride);
  }

  bool is_in_place(const matrix& source) const { return code_.is_bf16 || source.type.is_float; }

  // Lines of a few dwords would leave most of a transposed square empty.
  void gather_b(const matrix& b, range depth) const {
    const index_t stride = b.strides.line * b.type.size;
    const index_t count = columns_.size();
    const auto gather = [&]<class Word>(Word word, const std::byte* source, dword* target) {
      for (index_t line = 0; line < count; ++line) {
        std::memcpy(&word, source + line * stride, sizeof word);
        target[line] = word;
      }
      std::fill(target + count, target + work_.plan.nc, 0);
    };
    const index_t bytes = depth.size() * b.type.size;
    for (index_t done = 0; done < bytes; done += dword_bytes) {
      const std::byte* const source = b.at(columns_.begin, depth.begin) + done;
      dword* const target = memory_.b_block + done / dword_bytes * work_.plan.nc;
      bytes - done < dword_bytes ? gather(std::uint16_t{}, source, target)
                                 : gather(dword{}, source, target);
    }
  }

  void pack_b(const matrix& b, range depth) {
    if (!work_.plan.b_is_k_major)
      return copy_steps(b, columns_, depth, memory_.b_block, work_.plan.nc);
    const index_t lanes = code_.units.chosen->lanes;
    if (is_in_place(b) && depth.size() * b.type.size <= lanes / 4 * dword_bytes)
      return gather_b(b, depth);
    for (index_t line = columns_.begin; line < columns_.end; line += lanes) {
      const range lines = columns_.piece(line, lanes);
      fetch_lines(b, lines, depth, lanes - lines.size());
      code_.kernels->transpose_lines(memory_.fetched, memory_.b_block + (line - columns_.begin),
                                     work_.plan.nc);
    }
  }

  void pack_a(const matrix& a, range a_panel, range depth) {
    const index_t repeats = round_up(a_panel.size(), edge_rows) - a_panel.size();
    const bool keeps_list = a_panel.begin > rows_.begin && a_panel.size() == a_panel_rows;
    if (!work_.plan.a_is_k_major) {
      copy_steps(a, a_panel, depth, reinterpret_cast<dword*>(memory_.staging), a_panel_rows);
      if (keeps_list) return;
      list_evenly<const std::byte>(memory_.staging, dword_bytes, a_panel.size(), repeats,
                                   memory_.fetched.rows);
      set_segment(code_.is_bf16 ? round_up(depth.size(), 2) : depth.size(),
                  a_panel_rows * dword_bytes);
    } else if (keeps_list && is_in_place(a)) {
      memory_.fetched.segments[0].byte_offset += a_panel_rows * a.strides.line * a.type.size;
    } else {
      fetch_lines(a, a_panel, depth, repeats);
    }
  }

  void multiply(range a_panel, range depth) {
    const small_plan& plan = work_.plan;
    const fetched_rows& a = memory_.fetched;
    const bool is_last = depth.end == work_.k;
    const index_t row = a_panel.begin - rows_.begin;
    memory_.output.offset = row * work_.c_row * code_.c_size;
    // Sums that outlast a block of k have a place for each row.
    float* const sums = memory_.sums + (plan.kc < work_.k ? row * plan.nr : 0);
    panel_job job{
        a.rows,
        a.parts(),
        a_panel.size(),
        nullptr,
        plan.nc,
        {sums, plan.nr, depth.begin > 0, {}, is_last && is_direct_ ? &memory_.output : nullptr},
        nullptr,
        a.step_bytes,
        true};
    for (index_t line = 0; line < columns_.size(); line += plan.nr) {
      job.b = memory_.b_block + line;
      job.sums.lines = range{0, columns_.size()}.piece(line, plan.nr);
      {
        const flushed_subnormals mode(!is_direct_ && wants_flushing());
        code_.kernels->multiply(job);
      }
      if (is_last && !is_direct_)
        store_small(work_, arrays_, group_, a_panel, columns_.piece(columns_.begin + line, plan.nr),
                    sums, plan.nr);
    }
  }

  const small_product& work_;
  const small_arrays& arrays_;
  const small_code& code_;
  index_t group_;
  range rows_;
  range columns_;
  buffers& memory_;
  bool is_direct_;
};

}  // namespace lowprec::detail::cpu
