// The loops around the micro-kernel. Types are erased by now, so this is compiled once.
#pragma once

#include <bitset>
#include <optional>

#include "lowprec/cpu/product/stored_panels.hpp"
#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

struct packed_product : product {
  const stored_panels* stored_b;  // or null, and then `b` is packed on the way
};

// For each block of B, which stays in L2, a strip of A at a time meets all its panels.
class product_worker {
 public:
  // `partials` is null unless the sum is split.
  product_worker(const packed_product& work, const tiling& tiles, float* partials)
      : work_(work), kernels_(*work.kernels), tiles_(tiles), partials_(partials) {}

  void perform(const task& t) {
    if (is_direct()) work_.c.widen_bias(t.group, t.columns, kernels_.width, scratch_->bias);
    index_t k = t.depth.begin;
    do {  // once even for an empty sum, which still has zeros to store
      block& b = block_for(t, t.depth.piece(k, tiles_.depth_block()));
      for (index_t row = t.rows.begin; row < t.rows.end;) {
        const range strip = load_strip(t, row, b.depth);
        multiply_strip(t, strip, b);
        row = strip.end;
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
    std::optional<bool> is_finite{};  // found out when a strip first needs to know
  };

  // Whether the kernels store the output themselves.
  bool is_direct() const { return partials_ == nullptr && work_.c.direct.is_all; }
  // An A that is read down its columns has all its strips in the same cache lines.
  bool streams_a() const { return work_.a.rows_are_lines; }

  // Prefetches are spread over so many registers of sums.
  index_t registers(range rows, range columns) const {
    return rows.size() * ceil_div(columns.size(), kernels_.width);
  }

  // Tasks that differ only in their rows may find their block still there.
  block& block_for(const task& t, range depth) {
    if (!b_ || b_->group != t.group || b_->lines != t.columns || b_->depth != depth)
      b_ = block{t.group, t.columns, depth, load_block(t, depth)};
    return *b_;
  }

  packed_panels load_block(const task& t, range depth) {
    const range next = t.depth.piece(depth.end, tiles_.depth_block());
    const index_t lines = tiles_.panel_lines();
    const packed_panels room{scratch_->b_block, lines,
                             tiles_.depth_block() / kernels_.per_word * lines, scratch_->b_scales,
                             scratch_->b_profiles};
    const index_t sums = registers(t.rows, t.columns);
    if (!streams_a()) work_.a.prefetch(t.group, t.rows, next, sums, ahead_.a);
    if (work_.stored_b != nullptr) {
      work_.stored_b->prefetch_after(t.group, t.columns, depth, sums, ahead_.b);
      return work_.stored_b->block(t.group, t.columns, depth, room);
    }
    kernels_.pack_panels(work_.b, t.group, t.columns, depth, scratch_->staging, room);
    work_.b.prefetch(t.group, t.columns, next, sums, ahead_.b);
    return room;
  }

  range load_strip(const task& t, index_t row, range depth) {
    const index_t band_end = streams_a() ? work_.a.shape->band_of(row).rows.end : t.rows.end;
    // Integers are accepted for whole strips, so those must not depend on where a task starts.
    const index_t most = strip_rows - (kernels_.wider != nullptr ? row % strip_rows : 0);
    const range strip = t.rows.piece(row, smaller(most, band_end - row));
    kernels_.load_strip(work_.a, t.group, strip, depth, scratch_->staging, scratch_->a_strip, a_);
    if (streams_a()) {
      work_.a.prefetch(t.group, t.rows.piece(strip.end, strip_rows), depth,
                       registers(strip, t.columns), ahead_.a);
    }
    return strip;
  }

  void multiply_strip(const task& t, range strip, block& b) {
    const bool is_last = partials_ == nullptr && b.depth.end == t.depth.end;
    const bool goes_through_epilogue = is_last && !is_direct();
    const direct_rows* const output = is_last && is_direct() ? aim_at_output(t, strip) : nullptr;
    const std::bitset<most_panels> is_wide = find_wide_panels(strip, b);
    const bool is_listed = is_wide.none() && list_if_sparse(strip, t.columns, b);
    for (index_t column = t.columns.begin; column < t.columns.end; column += tiles_.slab_lines()) {
      const range slab = t.columns.piece(column, tiles_.slab_lines());
      sums_target sums = sums_of(t, strip, slab, b.depth);
      sums.output = output;
      if (goes_through_epilogue)
        work_.c.prefetch(t.group, strip, slab, registers(strip, slab), ahead_.c);
      run_kernels(strip.size(), is_listed, is_wide, b, sums);
      if (goes_through_epilogue) work_.c.store(t.group, strip, slab, sums.first, sums.stride);
    }
  }

  const direct_rows* aim_at_output(const task& t, range strip) {
    work_.c.aim(t.group, strip, t.columns.begin, scratch_->bias, direct_);
    // A store that misses holds up the multiplications behind it, if there are any to speak of.
    constexpr index_t least_depth = 32;
    if (t.depth.size() >= least_depth && strip.end < t.rows.end) {
      work_.c.prefetch(t.group, t.rows.piece(strip.end, strip_rows), t.columns,
                       registers(strip, t.columns), ahead_.c);
    }
    return &direct_;
  }

  // The panels that integers would multiply too inexactly with this strip. If there are any, it
  // loads the strip as floats too.
  std::bitset<most_panels> find_wide_panels(range strip, const block& b) {
    std::bitset<most_panels> is_wide;
    if (kernels_.wider == nullptr) return is_wide;
    for (index_t i = 0; i * b.panels.panel_lines < b.lines.size(); ++i)
      is_wide[static_cast<std::size_t>(i)] = !kernels_.suits(a_.profile, b.panels.profiles[i]);
    if (is_wide.any()) {
      kernels_.wider->load_strip(work_.a, b.group, strip, b.depth, scratch_->staging,
                                 scratch_->wide_strip, scratch_->wide_rows);
    }
    return is_wide;
  }

  bool list_if_sparse(range rows, range columns, block& b) {
    const sparse_kernels* sparse = kernels_.sparse;
    if (sparse == nullptr || !b.is_finite.value_or(true) ||
        !sparse->list_nonzeros(a_, rows.size(), columns.size(), b.panels.panel_lines,
                               scratch_->a_nonzeros)) {
      return false;
    }
    if (!b.is_finite) b.is_finite = sparse->is_finite(b.panels, columns.size(), b.depth.size());
    return *b.is_finite;
  }

  sums_target sums_of(const task& t, range rows, range slab, range depth) const {
    sums_target sums{.first = scratch_->sums,
                     .stride = round_up(slab.size(), kernels_.width),
                     .adds = depth.begin > t.depth.begin,
                     .lines = {slab.begin - t.columns.begin, slab.end - t.columns.begin},
                     .row_scales = a_.scales,
                     .line_scales = scratch_->b_scales};
    if (partials_ != nullptr) {
      sums.first = partials_ + tiles_.partial_offset(t.split, t.group, rows.begin) + slab.begin;
      sums.stride = tiles_.sums_stride();
    } else if (depth.size() < t.depth.size()) {
      // Strip after strip and slab after slab, which is the order of their use.
      sums.first += (rows.begin - t.rows.begin) * round_up(t.columns.size(), kernels_.width) +
                    sums.lines.begin * rows.size();
    }
    return sums;
  }

  void run_kernels(index_t rows, bool is_listed, const std::bitset<most_panels>& is_wide,
                   const block& b, const sums_target& sums) {
    const flushed_subnormals mode(kernels_.per_word == 1);
    if (is_listed)
      return kernels_.sparse->multiply({&scratch_->a_nonzeros, rows, b.panels, sums, &ahead_});
    const index_t lines = b.panels.panel_lines;
    for (index_t line = sums.lines.begin; line < sums.lines.end; line += lines) {
      const sums_target part = sums.part(line, lines);
      if (is_wide.any() && is_wide[static_cast<std::size_t>(line / lines)]) {
        multiply_wide(rows, b, part);
      } else {
        kernels_.multiply({&a_, rows, b.panels.at(line, 0), lines, part, &ahead_});
      }
    }
  }

  void multiply_wide(index_t rows, const block& b, const sums_target& part) {
    const index_t lines = b.panels.panel_lines;
    kernels_.wider->pack_panels(
        work_.b, b.group, b.lines.piece(b.lines.begin + part.lines.begin, lines), b.depth,
        scratch_->staging, {scratch_->wide_panel, lines, int16_block * lines});
    const flushed_subnormals mode(true);
    kernels_.wider->multiply(
        {&scratch_->wide_rows, rows, scratch_->wide_panel, lines, part, &ahead_});
  }

  const packed_product& work_;
  const kernel_set& kernels_;
  const tiling& tiles_;
  float* partials_;
  lease<worker_scratch> scratch_;
  std::optional<block> b_;
  fetched_rows a_;
  lookahead ahead_;
  direct_rows direct_;
};

// With `b_is_stored`, the data of `b` is that of `stored_panels`.
inline void compute(const thread_pool& pool, const product& work, bool b_is_stored) {
  std::optional<stored_panels> stored;
  if (b_is_stored)
    stored.emplace(*work.kernels, work.shape.columns, work.shape.depth).source = work.b;
  perform_tasks<product_worker>(pool, packed_product{work, stored ? &*stored : nullptr},
                                tiling(work.shape, *work.kernels, !work.a.rows_are_lines,
                                       stored ? stored->panel_lines : 0, pool.size()));
}

}  // namespace lowprec::detail::cpu
