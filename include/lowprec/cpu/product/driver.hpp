// The loops around the kernels. Types are erased by now, so this is compiled once.
#pragma once

#include <algorithm>
#include <optional>

#include "lowprec/cpu/product/output.hpp"
#include "lowprec/cpu/product/stored_panels.hpp"
#include "lowprec/cpu/product/tiling.hpp"
#include "lowprec/cpu/scratch.hpp"
#include "lowprec/cpu/workers.hpp"

namespace lowprec::detail::cpu {

struct product {
  product_shape shape;
  operand a;
  operand b;
  output c;
  const kernel_set* kernels;
  const stored_panels* packed_b = nullptr;  // which then stands for `b`

  // Set to take the path for few rows, where `b` is a plain matrix.
  void (*multiply_few_rows)(const few_rows_job&) = nullptr;
  index_t b_stride = 0;
};

// Its size is fixed, whatever the product's.
struct alignas(line_bytes) worker_scratch {
  word b_block[largest_block_bytes / word_bytes];
  float b_scales[most_words];
  float bias[most_words];
  float sums[most_task_sums];
  staging_area staging;
  staging_area a_strip;
  sparse_strip a_nonzeros;
};

struct alignas(line_bytes) partial_sums {
  float values[most_splits * most_split_sums];
};

class product_worker {
 public:
  // `partials` is null unless the sum is split.
  product_worker(const product& work, const tiling& tiles, float* partials)
      : work_(work), kernels_(*work.kernels), tiles_(tiles), partials_(partials) {}

  void perform(const task& t) { work_.multiply_few_rows != nullptr ? few(t) : packed(t); }

 private:
  void packed(const task& t) {
    const index_t block = tiles_.depth_block();
    // An A that is read down its columns has all its strips in the same cache lines.
    const bool streams_a = work_.a.rows_are_lines;
    const bool is_direct = partials_ == nullptr && work_.c.direct.is_all;
    if (is_direct) work_.c.widen_bias(t.group, t.columns, kernels_.width, scratch_->bias);
    direct_.alpha = work_.c.direct.alpha;
    direct_.bias = scratch_->bias;
    index_t k = t.depth.begin;
    do {  // once even for an empty sum, which still has zeros to store
      const range depth = t.depth.piece(k, block);
      const range next_depth = t.depth.piece(depth.end, block);
      const packed_panels b = load_block(t, depth, next_depth);
      b_is_finite_.reset();
      stores_directly_ = is_direct && depth.end == t.depth.end;
      if (!streams_a)
        work_.a.prefetch(t.group, t.rows, next_depth, registers(t.rows, t.columns), ahead_.a);
      for (index_t row = t.rows.begin; row < t.rows.end;) {
        const index_t band_end = streams_a ? work_.a.shape->band_of(row).rows.end : t.rows.end;
        const range strip = t.rows.piece(row, smaller(strip_rows, band_end - row));
        kernels_.load_strip(work_.a, t.group, strip, depth, scratch_->staging, scratch_->a_strip,
                            a_);
        if (streams_a)
          work_.a.prefetch(t.group, t.rows.piece(strip.end, strip_rows), depth,
                           registers(strip, t.columns), ahead_.a);
        if (stores_directly_) aim_at_output(t, strip);
        a_is_listed_ = list_if_sparse(strip, t.columns, depth, b);
        for (index_t column = t.columns.begin; column < t.columns.end;
             column += tiles_.slab_lines()) {
          multiply(t, strip, t.columns.piece(column, tiles_.slab_lines()), depth, b);
        }
        row = strip.end;
      }
      k = depth.end;
    } while (k < t.depth.end);
  }

  index_t registers(range rows, range columns) const {
    return rows.size() * ceil_div(columns.size(), kernels_.width);
  }

  void aim_at_output(const task& t, range strip) {
    work_.c.point_at_rows(t.group, strip, t.columns.begin, direct_);
    // A store that misses holds up the multiplications behind it, if there are any to speak of.
    if (t.depth.size() < 32 || strip.end == t.rows.end) return;
    work_.c.prefetch(t.group, t.rows.piece(strip.end, strip_rows), t.columns,
                     registers(strip, t.columns), ahead_.c);
  }

  packed_panels load_block(const task& t, range depth, range next_depth) {
    const index_t lines = tiles_.panel_lines();
    const packed_panels room{scratch_->b_block, lines,
                             tiles_.depth_block() / kernels_.per_word * lines, scratch_->b_scales};
    const index_t sums = registers(t.rows, t.columns);
    if (work_.packed_b != nullptr) {
      work_.packed_b->prefetch_after(t.group, t.columns, depth, sums, ahead_.b);
      return work_.packed_b->block(t.group, t.columns, depth, room);
    }
    kernels_.pack_panels(work_.b, t.group, t.columns, depth, scratch_->staging, room);
    work_.b.prefetch(t.group, t.columns, next_depth, sums, ahead_.b);
    return room;
  }

  bool list_if_sparse(range rows, range columns, range depth, const packed_panels& b) {
    const sparse_kernels* sparse = kernels_.sparse;
    if (sparse == nullptr || !b_is_finite_.value_or(true) ||
        !sparse->list_nonzeros(a_, rows.size(), columns.size(), b.panel_lines,
                               scratch_->a_nonzeros)) {
      return false;
    }
    if (!b_is_finite_) b_is_finite_ = sparse->is_finite(b, columns.size(), depth.size());
    return *b_is_finite_;
  }

  void multiply(const task& t, range rows, range slab, range depth, const packed_panels& b) {
    float* sums = scratch_->sums;
    index_t stride = round_up(slab.size(), kernels_.width);
    if (partials_ != nullptr) {
      sums = partials_ + tiles_.partial_offset(t.split, t.group, rows.begin) + slab.begin;
      stride = tiles_.sums_stride();
    } else if (depth.size() < t.depth.size()) {
      // Strip after strip and slab after slab, which is the order of their use.
      sums += (rows.begin - t.rows.begin) * round_up(t.columns.size(), kernels_.width) +
              (slab.begin - t.columns.begin) * rows.size();
    }

    const bool stores = partials_ == nullptr && depth.end == t.depth.end;
    if (stores && !stores_directly_)
      work_.c.prefetch(t.group, rows, slab, registers(rows, slab), ahead_.c);
    const range lines{slab.begin - t.columns.begin, slab.end - t.columns.begin};
    run_kernels(rows.size(), b,
                {sums, stride, depth.begin > t.depth.begin, lines,
                 stores_directly_ ? &direct_ : nullptr, a_.scales, scratch_->b_scales});
    if (stores && !stores_directly_) work_.c.store(t.group, rows, slab, sums, stride);
  }

  void run_kernels(index_t rows, const packed_panels& b, const sums_target& sums) {
    const flushed_subnormals mode(kernels_.per_word == 1);
    if (a_is_listed_)
      return kernels_.sparse->multiply({&scratch_->a_nonzeros, rows, b, sums, &ahead_});
    for (index_t line = sums.lines.begin; line < sums.lines.end; line += b.panel_lines) {
      const sums_target part = sums.part(line, b.panel_lines);
      kernels_.tiles[ceil_div(part.lines.size(), kernels_.width) - 1].multiply(
          {&a_, rows, b.at(line, 0), b.panel_lines, part, &ahead_});
    }
  }

  void few(const task& t) {
    // A register more than the block, for the lines that the kernels compute past the edge.
    const index_t stride = round_up(t.columns.size(), 32) + 16;
    const index_t a_stride = padded_row_bytes(tiles_.depth_block() * word_bytes);
    const index_t rows = t.rows.size() == 1 ? 1 : few_rows;
    std::byte* const a = scratch_->a_strip.bytes;
    float* sums = scratch_->sums;
    std::fill_n(sums, rows * stride, 0.0F);
    std::fill(a + t.rows.size() * a_stride, a + rows * a_stride, std::byte{});

    const bool by_line = work_.b.rows_are_lines;
    for (index_t k = t.depth.begin; k < t.depth.end; k += tiles_.depth_block()) {
      const range depth = t.depth.piece(k, tiles_.depth_block());
      work_.a.copy_block(t.group, t.rows, depth, false, a, a_stride);
      const index_t offset =
          t.group * work_.b.shape->per_group().offset +
          (by_line ? t.columns.begin * work_.b_stride + k : k * work_.b_stride + t.columns.begin);
      // A decoder's least scale is a subnormal.
      const flushed_subnormals mode(work_.b.stored_size != 0 && work_.a.packed_size == word_bytes);
      work_.multiply_few_rows({a, a_stride, rows, work_.b.data, offset, work_.b_stride, by_line,
                               t.columns.size(), depth.size(), sums, stride});
    }

    if (partials_ == nullptr) return work_.c.store(t.group, t.rows, t.columns, sums, stride);
    for (index_t row = 0; row < t.rows.size(); ++row) {
      std::copy_n(sums + row * stride, round_up(t.columns.size(), kernels_.width),
                  partials_ + tiles_.partial_offset(t.split, t.group, row) + t.columns.begin);
    }
  }

  const product& work_;
  const kernel_set& kernels_;
  const tiling& tiles_;
  float* partials_;
  lease<worker_scratch> scratch_;
  fetched_rows a_;
  lookahead ahead_;
  direct_rows direct_;
  bool stores_directly_ = false;
  bool a_is_listed_ = false;
  std::optional<bool> b_is_finite_;  // found out when a strip first needs to know
};

// Adds the pieces of a split sum, in order, and stores it.
inline void merge_splits(const thread_pool& pool, const product& work, const tiling& tiles,
                         float* partials) {
  constexpr index_t task_size = 4096;
  const product_shape& shape = work.shape;
  const index_t per_task = ceil_div(task_size, tiles.sums_stride());
  const index_t per_group = ceil_div(shape.rows, per_task);
  pool.share(shape.groups * per_group, tiles.workers(), [&](task_queue& queue) {
    for (index_t number = 0; queue.take(number);) {
      const index_t group = number / per_group;
      const range rows = range{0, shape.rows}.piece(number % per_group * per_task, per_task);
      float* total = partials + tiles.partial_offset(0, group, rows.begin);
      for (index_t split = 1; split < tiles.splits(); ++split) {
        work.kernels->add(partials + tiles.partial_offset(split, group, rows.begin), total,
                          rows.size() * tiles.sums_stride());
      }
      work.c.store(group, rows, {0, shape.columns}, total, tiles.sums_stride());
    }
  });
}

// Has a `Worker` on each thread perform the tasks.
template <class Worker, class Product>
void perform_tasks(const thread_pool& pool, const Product& work, const tiling& tiles) {
  std::optional<lease<partial_sums>> split_sums;
  float* partials = tiles.splits() > 1 ? split_sums.emplace()->values : nullptr;
  pool.share(tiles.tasks(), tiles.workers(), [&](task_queue& queue) {
    Worker worker(work, tiles, partials);
    for (index_t number = 0; queue.take(number);) worker.perform(tiles[number]);
  });
  if (partials != nullptr) merge_splits(pool, work, tiles, partials);
}

inline void compute(const thread_pool& pool, const product& work) {
  const index_t stored_lines = work.packed_b != nullptr ? work.packed_b->panel_lines : 0;
  perform_tasks<product_worker>(
      pool, work,
      work.multiply_few_rows != nullptr
          ? tiling(work.shape, work.kernels->width, pool.size())
          : tiling(work.shape, *work.kernels, !work.a.rows_are_lines, stored_lines, pool.size()));
}

}  // namespace lowprec::detail::cpu
