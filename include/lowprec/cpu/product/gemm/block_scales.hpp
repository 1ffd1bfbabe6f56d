// A B in blocks along k, whose codes are bfloat16 values though their products with the scales are
// not. A bf16 unit multiplies the codes, and each block's sums then meet its scales.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/unit_kernels.hpp"

namespace lowprec::detail::cpu {

struct block_scales {
  const void* decoder = nullptr;
  // Writes a row of `stride` floats for each block of `depth`, with a column for each line.
  void (*list)(const void* decoder, range lines, range depth, float* target,
               index_t stride) = nullptr;

  // `source` outlives the result.
  template <class Decoder>
  static block_scales of(const Decoder& source) {
    return {&source,
            [](const void* erased, range lines, range depth, float* target, index_t stride) {
              const auto& b = *static_cast<const Decoder*>(erased);
              const index_t blocks = ceil_div(depth.size(), Decoder::length);
              for (index_t i = 0; i < stride; ++i) {
                const auto* const scales = b.row(smaller(lines.begin + i, lines.end - 1)).scales +
                                           depth.begin / Decoder::length;
                for (index_t block = 0; block < blocks; ++block)
                  target[block * stride + i] = value_of(scales[block]);
              }
            }};
  }
};

// Runs a job whose A is one segment, in blocks of `length` steps. `job.sums.column_scales` has the
// first block's scales, and the others follow `stride` apart.
inline void multiply_blocks(const unit_kernels& kernels, panel_job job, index_t length,
                            index_t stride) {
  const segment whole = job.segments.front();
  const direct_rows* const output = job.sums.output;
  for (index_t k = 0; k < whole.length; k += length) {
    const segment block{k, smaller(whole.length - k, length),
                        whole.byte_offset + k / kernels.spec->kr * job.a_step};
    job.segments = {&block, 1};
    job.sums.output = k + length < whole.length ? nullptr : output;
    kernels.multiply(job);
    job.ahead = nullptr, job.sums.adds = true, job.sums.column_scales += stride;
  }
}

}  // namespace lowprec::detail::cpu
