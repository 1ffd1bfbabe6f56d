// A part of an operand in bytes, as the micro-kernel reads it.
#pragma once

#include <cstddef>

#include "lowprec/cpu/product/tasks.hpp"
#include "lowprec/cpu/subnormals.hpp"

namespace lowprec::detail::cpu {

template <index_t Bytes>
struct alignas(line_bytes) int8_memory {
  static constexpr index_t min_block = rotation_size;
  dword dwords[Bytes / dword_bytes];
  float scales[Bytes / min_block];
  dword compensation[Bytes / min_block];
};

// A micro-panel is one panel's share of one block of k. They go panel after panel, and
// within a panel block after block. Scales go block after block.
class int8_matrix {
 public:
  enum class side { a, b };

  template <index_t Bytes>
  int8_matrix(const product& work, side which, index_t group, range lines, range depth,
              int8_memory<Bytes>& memory)
      : work_(&work),
        is_b_(which == side::b),
        group_(group),
        lines_(lines),
        depth_(depth),
        panel_lines_(is_b_ ? work.plan.nr : a_panel_rows),
        block_(work.plan.k_per_scale),
        panels_(ceil_div(lines.size(), panel_lines_)),
        blocks_(ceil_div(depth.size(), block_)),
        dwords_(memory.dwords),
        scales_(memory.scales),
        compensation_(memory.compensation) {}

  bool holds(index_t group, range lines, range depth) const {
    return group == group_ && lines == lines_ && depth == depth_;
  }
  index_t micro_panels() const { return panels_ * blocks_; }

  // Micro-panels are numbered in the order that the source has in memory.
  void fill(range numbers, int8_staging& staging) const {
    const flushed_subnormals mode(true);
    for (index_t i = numbers.begin; i < numbers.end; ++i) {
      const index_t panel = source().is_k_major ? i / blocks_ : i % panels_;
      const index_t block = source().is_k_major ? i % blocks_ : i / panels_;
      fill_micro_panel(lines_.piece(lines_.begin + panel * panel_lines_, panel_lines_),
                       depth_.piece(depth_.begin + block * block_, block_), staging);
    }
  }

  // `line` starts a panel, and `k` a block.
  dword* micro_panel(index_t line, index_t k) const {
    return dwords_ +
           ((line - lines_.begin) * blocks_ * block_ + (k - depth_.begin) * panel_lines_) /
               dword_bytes;
  }
  const float* scales(index_t line, index_t k) const { return scales_ + place(line, k); }
  const dword* compensation(index_t line, index_t k) const {
    return compensation_ + place(line, k);
  }
  index_t scales_stride() const { return panels_ * panel_lines_; }

 private:
  const operand& source() const { return is_b_ ? work_->b : work_->a; }
  index_t place(index_t line, index_t k) const {
    return (k - depth_.begin) / block_ * scales_stride() + line - lines_.begin;
  }

  void fill_micro_panel(range lines, range steps, int8_staging& staging) const {
    const int8_kernels& kernels = *work_->kernels.int8;
    const bool meets_pixels = work_->plan.algorithm == product_plan::method::int8_image;
    const int size = meets_pixels ? pixel_rotation_size : rotation_size;
    const index_t depth = round_up(steps.size(), size);
    const operand& from = source();
    const bool reads_bfloat16 = !meets_pixels;  // filters are few, and this spares two kernels
    const source_rows rows = from.is_k_major
                                 ? rows_to_rotate(from, group_, lines, steps, lines.size(), depth,
                                                  reads_bfloat16, staging)
                                 : rows_to_rotate(from, group_, steps, lines, depth, lines.size(),
                                                  reads_bfloat16, staging);
    dword* const target = micro_panel(lines.begin, steps.begin);
    const index_t first = place(lines.begin, steps.begin);
    kernels.pack({rows, from.is_k_major, size, lines.size(), depth, is_b_, panel_lines_,
                  is_b_ ? 0 : kernels.a_offset(), target, scales_ + first});
    if (is_b_ && kernels.find_compensation != nullptr)
      kernels.find_compensation(target, lines.size(), depth, panel_lines_, compensation_ + first);
  }

  const product* work_;
  bool is_b_;
  index_t group_;
  range lines_;
  range depth_;
  index_t panel_lines_;
  index_t block_;
  index_t panels_;
  index_t blocks_;
  dword* dwords_;
  float* scales_;
  dword* compensation_;
};

}  // namespace lowprec::detail::cpu
