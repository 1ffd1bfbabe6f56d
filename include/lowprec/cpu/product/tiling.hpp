// How a product is cut into tasks.
//
// Only cuts along the sum change the bits of a result, so only those depend on the shape alone.
// Rows and columns are cut to suit the caches and the number of threads.
#pragma once

#include <bit>
#include <cstdint>

#include "lowprec/cpu/product/few_rows.hpp"
#include "lowprec/cpu/product/kernel.hpp"

namespace lowprec::detail::cpu {

// Sums that a task keeps between blocks of depth: a megabyte, which is fetched once per block.
inline constexpr index_t most_task_sums = index_t{1} << 18;
// An output of at most this many elements is too small to share, so its sum is split as well.
inline constexpr index_t most_split_sums = index_t{1} << 16;
inline constexpr index_t most_splits = 16;
// With few rows: A's block and the sums each fit L1, while B streams past in long runs.
inline constexpr index_t few_rows_block = 4096;

struct product_shape {
  index_t groups;
  index_t rows;
  index_t columns;
  index_t depth;
};

struct task {
  index_t group;
  index_t split;
  range rows;
  range columns;
  range depth;
};

class tiling {
 public:
  // For the packed kernels. `stored_panel_lines` is that of a B which is packed already, or 0.
  tiling(const product_shape& shape, const kernel_set& kernels, bool packs_a,
         index_t stored_panel_lines, index_t threads)
      : shape_(shape), sums_stride_(round_up(shape.columns, kernels.width)) {
    split_and_staff(true, threads);
    // A strip that must be transposed is read down its columns, so it is kept shallow.
    const index_t most_steps = smaller(kernels.most_steps, packs_a ? most_words / 3 : most_words);
    depth_block_ =
        even_size(split_depth_, kernels.per_word * most_steps, kernels.width * kernels.per_word);
    panel_lines_ =
        stored_panel_lines > 0 ? stored_panel_lines : best_panel(kernels) * kernels.width;
    slab_lines_ = round_up(line_bytes, panel_lines_);

    // With one strip of A, a block of B is used once, and the next should arrive meanwhile.
    const index_t line_size = depth_block_ / kernels.per_word * word_bytes;
    const index_t most_columns = stored_panel_lines > 0 && shape.rows <= strip_rows
                                     ? panel_lines_
                                     : smaller(kernels.block_bytes / line_size, most_words);
    column_block_ =
        even_size(shape.columns, most_columns / panel_lines_ * panel_lines_, panel_lines_);
    const index_t most_rows =
        depth_block_ < split_depth_ ? most_task_sums / column_block_ : shape.rows;
    row_block_ = even_size(shape.rows, larger(most_rows / strip_rows, 1) * strip_rows, strip_rows);
    cut_for_threads();
  }

  // For kernels that pack nothing.
  tiling(const product_shape& shape, index_t width, bool may_split, index_t threads)
      : shape_(shape), sums_stride_(round_up(shape.columns, width)), panel_lines_(width) {
    split_and_staff(may_split, threads);
    depth_block_ =
        even_size(split_depth_, shape.rows == 1 ? 4 * few_rows_block : few_rows_block, width);
    column_block_ = even_size(shape.columns, few_rows_block, width);
    row_block_ = shape.rows;
    cut_for_threads();
  }

  index_t workers() const { return workers_; }
  index_t splits() const { return blocks(shape_.depth, split_depth_); }
  index_t depth_block() const { return depth_block_; }
  index_t panel_lines() const { return panel_lines_; }
  // Whole panels that are stored together: enough to fill cache lines of any output type.
  index_t slab_lines() const { return slab_lines_; }
  // For an output whose rows are cheaper to store whole.
  void widen_slabs() { slab_lines_ = most_words; }
  index_t tasks() const { return shape_.groups * per_group_; }

  // The layout of a split product's partial sums.
  index_t sums_stride() const { return sums_stride_; }
  index_t partial_offset(index_t split, index_t group, index_t row) const {
    return ((split * shape_.groups + group) * shape_.rows + row) * sums_stride_;
  }

  task operator[](index_t number) const {
    if (per_group_ == 1)
      return {number, 0, {0, shape_.rows}, {0, shape_.columns}, {0, shape_.depth}};
    const index_t row = number % row_blocks();
    const index_t column = number / row_blocks() % column_blocks();
    const index_t rest = number / row_blocks() / column_blocks();
    const index_t split = rest % splits();
    return {rest / splits(), split, range{0, shape_.rows}.piece(row * row_block_, row_block_),
            range{0, shape_.columns}.piece(column * column_block_, column_block_),
            range{0, shape_.depth}.piece(split * split_depth_, split_depth_)};
  }

 private:
  void split_and_staff(bool may_split, index_t threads) {
    constexpr index_t least_split_depth = 2048;  // so that adding the pieces costs under 1%
    const bool can_split = may_split && shape_.depth >= 2 * least_split_depth &&
                           shape_.rows <= most_split_sums / sums_stride_ / shape_.groups;
    const index_t most = can_split ? smaller(shape_.depth / least_split_depth, most_splits) : 1;
    const auto splits = static_cast<index_t>(std::bit_floor(static_cast<std::uint64_t>(most)));
    split_depth_ = round_up(ceil_div(larger(shape_.depth, 1), splits), 32);

    // About 10 microseconds of work for each thread that is woken.
    constexpr double least_work = 1 << 20;
    const double work = static_cast<double>(shape_.groups * larger(shape_.rows, 16)) *
                        static_cast<double>(shape_.columns) *
                        static_cast<double>(shape_.depth + 32);
    workers_ = work < least_work * static_cast<double>(threads)
                   ? larger(static_cast<index_t>(work / least_work), 1)
                   : threads;
  }

  // The size, a multiple of `unit`, of the fewest equal blocks of at most `most` that cover
  // `total`.
  static index_t even_size(index_t total, index_t most, index_t unit) {
    return round_up(total <= most ? total : ceil_div(total, ceil_div(total, most)), unit);
  }

  // A small product would spend much of its time on the divisions.
  static index_t blocks(index_t total, index_t size) {
    return total <= size ? 1 : ceil_div(total, size);
  }
  index_t row_blocks() const { return blocks(shape_.rows, row_block_); }
  index_t column_blocks() const { return blocks(shape_.columns, column_block_); }

  // The width, in vectors, whose tiles take the fewest cycles, counting those wasted at the edges.
  index_t best_panel(const kernel_set& kernels) const {
    const auto cost_of_panel = [&](index_t vectors) -> index_t {
      if (vectors == 0) return 0;
      // A step is bound by its multiplications, or by its loads, which cannot quite keep pace.
      const index_t rows = kernels.tiles[vectors - 1].rows;
      return round_up(shape_.rows, short_tile_rows(static_cast<int>(rows))) *
             larger(96 * vectors, 120 * (rows + vectors) / rows);
    };
    const index_t all = ceil_div(shape_.columns, kernels.width);
    if (all <= kernels.most_vectors) return all;
    const auto cost = [&](index_t v) {
      return all / v * cost_of_panel(v) + cost_of_panel(all % v);
    };
    index_t best = kernels.most_vectors;
    for (index_t vectors = best - 1; vectors > 1; --vectors) {
      if (cost(vectors) < cost(best)) best = vectors;
    }
    return best;
  }

  // Every task packs its own block of B, so threads never wait for each other. Cutting rows repeats
  // that packing, and cutting columns repeats the reading of A.
  void cut_for_threads() {
    const auto count = [&] { per_group_ = splits() * column_blocks() * row_blocks(); };
    const auto halve = [](index_t& block, index_t unit) {
      block = round_up(ceil_div(block, 2), unit);
    };
    for (count(); workers_ > 1 && tasks() < 8 * workers_; count()) {
      // Beyond one task for each worker, cuts only even out their loads, and must be cheap.
      const bool needed = tasks() < workers_ || (tasks() < 4 * workers_ && tasks() % workers_ != 0);
      const bool can_cut_rows = row_block_ >= (needed ? 2 : 10) * strip_rows;
      const bool can_cut_columns = column_block_ >= (needed ? 2 * panel_lines_ : most_words);
      if (can_cut_rows && (row_block_ > column_block_ || !can_cut_columns)) {
        halve(row_block_, strip_rows);
      } else if (can_cut_columns) {
        halve(column_block_, panel_lines_);
      } else {
        return;
      }
    }
  }

  product_shape shape_;
  index_t sums_stride_;
  index_t panel_lines_ = 0;
  index_t slab_lines_ = 0;
  index_t split_depth_ = 0;
  index_t workers_ = 1;
  index_t depth_block_ = 0;
  index_t column_block_ = 0;
  index_t row_block_ = 0;
  index_t per_group_ = 0;  // tasks
};

}  // namespace lowprec::detail::cpu
