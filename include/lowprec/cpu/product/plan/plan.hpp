// A plan: every choice about a product, as a plain value. planner.hpp makes it, and the algorithms
// only execute it.
#pragma once

#include <string>

#include "lowprec/core/error.hpp"
#include "lowprec/cpu/product/plan/limits.hpp"
#include "lowprec/cpu/product/plan/units.hpp"

namespace lowprec {

/// How a CPU will compute a product. Print it with `to_string`. Its members may change in any
/// release.
struct product_plan {
  enum class method {
    packed_gemm,   // for a convolution, with im2col done while loading
    gemv,          // few rows of A, and no packing
    block_gemv,    // the same, over blocks that lie along the sum
    int8_gemv,     // the same for fp4, with A quantised
    depthwise,     // a filter for each channel
    grouped,       // the same for groups so small that a register holds whole ones
    few_channels,  // the micro-kernels, over a padded copy of the image
    col2im,        // the input's gradient as a product into patches, which are then added up
    int8_gemm,     // both operands are rotated and quantised
    int8_image,    // the same, but for the image and not for each of its patches
    small_gemm,    // the micro-kernels over plain matrices, with no layouts and no scratch
    small_gemv,    // the same for up to four rows or columns, one by one
    small_dots,    // the same for a few more, in tiles of dot products
  };

  method algorithm = method::packed_gemm;
  const detail::cpu::unit* unit = nullptr;
  const detail::cpu::unit* fallback = nullptr;  // for tiles that an integer unit would get wrong

  // Of the product as it is computed: C is m by n, and k is summed over.
  index_t groups = 1;
  index_t m = 0;
  index_t n = 0;
  index_t k = 0;
  bool swaps_operands = false;  // it is computed as its transpose
  bool a_is_k_major = true;     // A is read along k, and otherwise transposed while it is packed
  bool b_is_k_major = true;
  bool a_is_prepacked = false;   // it is an `int8_operand`
  bool b_is_prepacked = false;   // likewise, or it comes from `prepack`
  bool widens_a = false;         // GEMV takes A as floats, even on a bf16 unit
  bool decodes_b = false;        // GEMV converts a few lines at a time, once for all rows
  bool transposes_sums = false;  // on their way to C

  // A task is mc by nc, and takes its share of k in blocks of kc. B's panels are nr wide.
  index_t mc = 0;
  index_t nc = 0;
  index_t kc = 0;
  index_t nr = 0;
  index_t stored_columns = 0;  // that go through the epilogue together
  index_t splits = 1;          // split-K
  index_t k_per_split = 0;
  index_t threads = 1;
  bool prefetches_c = false;
  index_t k_per_scale = 0;  // in int8, and over the codes of a B in blocks
  bool shares_a = false;    // it is quantised once, for all tasks
  bool shares_b = false;
  bool goes_along_rows = false;  // neighbouring tasks have the same rows of A, not columns of B
  index_t fused_parts = 1;       // a task has the same columns of each such part of C
  index_t slice_rows = 0;        // of an image, in one task
  index_t group_size = 0;        // in a direct convolution, whose `nr` channels fill a register
  index_t block_pixels = 0;      // that its kernels take at a time

  bool streams_blocks() const {
    return algorithm == method::block_gemv || algorithm == method::int8_gemv;
  }
  bool is_gemv() const {
    return algorithm == method::gemv || algorithm == method::small_gemv ||
           algorithm == method::small_dots || streams_blocks();
  }
  bool is_direct() const { return algorithm == method::depthwise || algorithm == method::grouped; }
  bool has_micro_kernel() const { return !is_gemv() && !is_direct(); }

  index_t part_width() const { return fused_parts == 1 ? n : n / fused_parts; }

  // These two skip the division for a single block, because it would slow a small product down.
  index_t row_blocks() const { return m <= mc ? 1 : detail::ceil_div(m, mc); }
  index_t column_blocks() const { return n <= nc ? 1 : detail::ceil_div(n, nc * fused_parts); }
  index_t tasks() const { return groups * splits * row_blocks() * column_blocks(); }
};

inline std::string to_string(const product_plan& plan) {
  if (plan.unit == nullptr) return "nothing to compute";
  constexpr const char* methods[] = {
      "packed GEMM",       "GEMV",   "block GEMV", "int8 GEMV",  "depthwise",  "grouped",
      "few channels",      "col2im", "int8 GEMM",  "int8 image", "small GEMM", "small GEMV",
      "small dot products"};
  std::string text =
      detail::text_of(methods[static_cast<int>(plan.algorithm)], " on ", plan.unit->name);
  if (plan.swaps_operands) text += ", operands swapped";
  if (plan.a_is_prepacked) text += ", A prepacked";
  if (plan.b_is_prepacked) text += ", B prepacked";
  text += detail::text_of("; groups ", plan.groups, ", m ", plan.m, ", n ", plan.n, ", k ", plan.k,
                          ";");
  if (plan.has_micro_kernel()) {
    text +=
        detail::text_of(" mr ", plan.unit->mr[detail::larger(plan.nr / plan.unit->lanes, 1) - 1],
                        ", nr ", plan.nr, ", kr ", plan.unit->kr, ";");
  }
  return text + detail::text_of(" mc ", plan.mc, ", nc ", plan.nc, ", kc ", plan.kc, "; split-K ",
                                plan.splits, ", threads ", plan.threads);
}

}  // namespace lowprec
