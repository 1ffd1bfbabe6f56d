// The store: takes fp32 sums through the epilogue and the rounding to their places.
#pragma once

#include "lowprec/core/unroll.hpp"
#include "lowprec/cuda/launch.cuh"
#include "lowprec/cuda/product/matrices.cuh"
#include "lowprec/ops/epilogue.hpp"

namespace lowprec::detail::cuda {

template <class Matrix, class Stage>
struct output {
  using value_type = typename Matrix::value_type;
  using site = output_site<thread_lanes, value_type>;

  Matrix target;
  Stage stage;
  // How far the next group's rows and columns are from this one's, as an epilogue counts them.
  index_t group_rows = 0;
  index_t group_columns = 0;
  bool in_chunks = target.has_chunks_of(thread_lanes::width);

  // Where a column is in the first row.
  LOWPREC_DETAIL_DEVICE value_type* top_of(index_t group, index_t column) const {
    return target.data + target.groups.offset(group) + target.columns.offset(column);
  }

  // The usual case, in a third of the instructions: a whole register, if the output is `in_chunks`.
  template <class Prepared>
  LOWPREC_DETAIL_DEVICE void store_chunk(value_type* top, index_t group, index_t row,
                                         index_t column, const Prepared& rounding,
                                         const thread_lanes::f32& sums) const {
    stage.finish(
        sums,
        site(thread_lanes::aligned(top + target.rows.offset(row)), 1, row + group * group_rows,
             column + group * group_columns, thread_lanes::width),
        rounding);
  }

  // Stores `count` columns of a row, in any layout.
  template <class Prepared>
  LOWPREC_DETAIL_DEVICE void store(index_t group, index_t row, index_t column, int count,
                                   const Prepared& rounding, thread_lanes::f32 sums) const {
    LOWPREC_DETAIL_UNROLL(1)
    for (const index_t end = column + count;;) {
      count = static_cast<int>(smaller(end - column, target.columns.run_from(column)));
      stage.finish(only_first<thread_lanes>(count, sums),
                   site(top_of(group, column) + target.rows.offset(row), target.columns.step(),
                        row + group * group_rows, column + group * group_columns, count),
                   rounding);
      if ((column += count) == end) return;
      // The next run's sums move to the first lanes.
      LOWPREC_DETAIL_UNROLL(1)
      for (; count > 0; --count) {
        for (int i = 1; i < thread_lanes::width; ++i) sums.v[i - 1] = sums.v[i];
      }
    }
  }
};

// Where the pieces of a split sum wait to be added.
struct partial_sums {
  float* values = nullptr;  // null unless the sum is split
  index_t splits = 1;
  index_t groups = 0;
  index_t rows = 0;
  index_t stride = 0;

  LOWPREC_HOST_DEVICE index_t split_size() const { return groups * rows * stride; }
  LOWPREC_HOST_DEVICE float* row(index_t split, index_t group, index_t number) const {
    return values + split * split_size() + (group * rows + number) * stride;
  }
};

// Adds them in a fixed order, so that the result does not depend on which block ran first. A small
// output has many pieces, so `sharers` neighbouring threads divide those of one register.
template <class Output>
struct merge_kernel {
  static constexpr int max_threads = 128;
  static constexpr int min_resident_blocks = 1;
  static constexpr int pieces_at_once = 4;

  partial_sums partials;
  Output c;
  int sharers;  // a power of two, up to a warp

  LOWPREC_DETAIL_DEVICE void operator()() const {
    constexpr int width = thread_lanes::width;
    // Only outputs with fewer tiles than the device has room for are split, so an int counts them.
    const int first = (device::block() * max_threads + device::thread()) / sharers * width;
    const int share = device::thread() % sharers;
    const bool exists = first < partials.split_size();

    thread_lanes::f32 sums = 0.0F;
    LOWPREC_DETAIL_UNROLL(1)
    for (int split = share; exists && split < partials.splits; split += sharers * pieces_at_once) {
      // No load depends on a branch, so they all wait for memory together.
      unroll<pieces_at_once>([&](int i) {
        const int own = split + i * sharers;
        const float* const piece = partials.row(own < partials.splits ? own : split, 0, 0) + first;
        const auto values = load_lanes<thread_lanes>(thread_lanes::aligned(piece));
        sums = sums + lane::select(thread_lanes::f32::mask(own < partials.splits), values, 0.0F);
      });
    }
    for (int distance = 1; distance < sharers; distance *= 2) {
      for (float& each : sums.v) each += device::shuffle_xor(each, distance);
    }
    if (!exists || share != 0) return;

    const int line = first / static_cast<int>(partials.stride);
    const int column = first % static_cast<int>(partials.stride);
    const auto rows = static_cast<int>(partials.rows);
    c.store(line / rows, line % rows, column,
            static_cast<int>(smaller(c.target.columns.count - column, width)),
            prepare(c.stage.rounding), sums);
  }
};

template <class Output>
void merge(const context& on, const partial_sums& partials, const Output& c) {
  using kernel = merge_kernel<Output>;
  int sharers = 1;
  while (sharers < warp_size && sharers * kernel::pieces_at_once < partials.splits) sharers *= 2;
  const index_t threads = partials.split_size() / thread_lanes::width * sharers;
  on.launch(ceil_div(threads, kernel::max_threads), kernel::max_threads, 0,
            kernel{partials, c, sharers});
}

}  // namespace lowprec::detail::cuda
