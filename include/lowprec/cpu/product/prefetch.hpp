// Fetches the memory that packers and stores need next, a little with each tile of the kernels.
// All at once, it would take as long as the misses that it saves.
#pragma once

#include <cstdint>

#include "lowprec/core/prefetch.hpp"
#include "lowprec/cpu/product/layout.hpp"
#include "lowprec/cpu/streaming.hpp"

namespace lowprec::detail::cpu {

// The cache lines of some stretches of memory that lie evenly apart.
struct line_walk {
  index_t next = 0;
  index_t end = 0;  // of its stretch
  index_t gap = 0;  // from there to the next stretch
  index_t stride = 0;

  // For a loop of its own.
  LOWPREC_INLINE void prefetch_next() {
    prefetch_far(nullptr, next);
    if (next += line_bytes; next == end) next += gap, end += stride;
  }

  // For a micro-kernel's loop, which has time for a few instructions but not for a wrong guess.
  LOWPREC_INLINE void prefetch_next_without_branch() {
    prefetch_far(nullptr, next);
    next += line_bytes;
    const index_t if_at_end = ~((next - end) >> 63);
    next += gap & if_at_end, end += stride & if_at_end;
  }
};

struct prefetcher {
  static constexpr int rate_bits = 8;  // of a rate's fraction
  static constexpr index_t one_line = 1 << rate_bits;

  line_walk walk;
  index_t lines_left = 0;
  index_t rate = 0;  // in lines for each register of sums

  // Spreads a block of a matrix over the next `sums` registers of sums that the kernels compute.
  void start(const void* data, index_t element_bytes, const layout::stretches& block,
             index_t sums) {
    const auto first = reinterpret_cast<std::intptr_t>(data) + block.first * element_bytes;
    const index_t origin = first / line_bytes * line_bytes;
    const index_t length = round_up(first - origin + block.length * element_bytes, line_bytes);
    const index_t stride = block.stride * element_bytes;
    walk = {origin, origin + length, stride - length, stride};
    lines_left = block.count * (length / line_bytes);
    constexpr index_t max_lines_per_sum = 8;
    rate = smaller(ceil_div(lines_left * one_line, sums), max_lines_per_sum * one_line);
  }

  LOWPREC_INLINE void advance(index_t sums) {
    if (lines_left <= 0) return;
    const index_t lines = smaller((sums * rate + one_line - 1) >> rate_bits, lines_left);
    lines_left -= lines;
    line_walk own = walk;
    for (index_t i = 0; i < lines; ++i) own.prefetch_next();
    walk = own;
  }
};

struct prefetchers {
  prefetcher a;
  prefetcher b;
  prefetcher c;
  prefetcher fused[2];  // the other arrays of a `fused_stage`

  // Before a tile. Only an int8 product has a fused stage.
  template <bool IsInt8 = false>
  LOWPREC_INLINE void advance(index_t sums) {
    c.advance(sums);
    a.advance(sums);
    b.advance(sums);
    if constexpr (IsInt8) fused[0].advance(sums), fused[1].advance(sums);
  }

  // For a tile that instead takes one line in each step. Null if nothing is left.
  LOWPREC_INLINE prefetcher* most_urgent() {
    if (fused[0].lines_left > 0) return &fused[0];
    if (fused[1].lines_left > 0) return &fused[1];
    if (a.lines_left > 0) return &a;
    if (c.lines_left > 0) return &c;
    return b.lines_left > 0 ? &b : nullptr;
  }
};

}  // namespace lowprec::detail::cpu
