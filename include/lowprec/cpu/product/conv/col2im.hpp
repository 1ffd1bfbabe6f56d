// col2im: the input's gradient (dgrad) of a convolution from few channels to many.
//
// As patches of dy times the filters, it would be a narrow product that reads each pixel of dy once
// for every tap. Instead each pixel is multiplied once, into a whole patch of dx, and the patches
// are added up in a buffer of floats that holds a slice of one image: some rows, with their
// padding.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/gemm/packed.hpp"
#include "lowprec/ops/conv.hpp"

namespace lowprec::detail::cpu {

struct alignas(line_bytes) col2im_buffer {
  float values[max_slice_floats];
};

// Takes the place of an output's store. Its "stage" is the slice's origin.
template <class Isa>
void col2im_add(void* values, const void* origin, const store_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    const store_job job = shared_job;
    const index_t shift = job.part.offset - *static_cast<const index_t*>(origin);
    // Neighbouring patches overlap, and a load waits long for a store that it overlaps in part.
    constexpr index_t apart = 6;
    for (index_t first = 0; first < apart; ++first) {
      for (index_t row = first; row < job.rows; row += apart) {
        float* const target = static_cast<float*>(values) + (job.offsets[row] + shift);
        const float* const sums = job.sums + row * job.sums_stride;
        for_each_register<Isa>(0, job.part.length, [&](index_t i, int count) LOWPREC_INLINE {
          store_lanes<Isa>(target + i,
                           load_lanes<Isa>(target + i, count) + load_lanes<Isa>(sums + i, count),
                           count);
        });
      }
    }
  });
}

// A is the pixels of dy, B the filters, and C the pixels of dx. `patches` is memory for a layout.
//
//   for each slice of an image of dx      its buffer has whole padded rows, and a margin of rows
//     the packed GEMM                     adds to it the patches of all pixels of dy that meet it
//     for each row of the slice           it goes through the epilogue
template <class Dispatch>
void run_col2im(const thread_pool& pool, const product& work, const conv_problem& problem,
                layout& patches) {
  const product_plan& plan = work.plan;
  const window_axis& down = problem.geometry.vertical;
  const window_axis& across = problem.geometry.horizontal;
  const index_t channels = problem.w.extent(3);
  const index_t row_size = (across.source + 2 * across.padding) * channels;
  // A row for each pixel of dy, at its place in a buffer that would hold all rows of its image.
  patches.reset(plan.n, 1, {});
  patches.add_band({{problem.x.extent(0), down.positions, across.positions},
                    {0, {0, down.stride * row_size, across.stride * channels}},
                    {}});
  for (index_t tap = 0; tap < down.taps * across.taps; ++tap)
    patches.add_run({tap * channels, channels,
                     tap / across.taps * down.dilation * row_size +
                         tap % across.taps * across.dilation * channels});
  const auto first_pixel_from = [&](index_t image, index_t padded_row) {
    const index_t row = smaller(ceil_div(larger(padded_row, 0), down.stride), down.positions);
    return (image * down.positions + row) * across.positions;
  };

  // The order of the sums follows these blocks, so they ignore how the plan shares columns out.
  const index_t columns = packed_columns(plan);
  const index_t most_pixels =
      plan.kc >= plan.k ? plan.m : max_task_sums / columns / a_panel_rows * a_panel_rows;
  const index_t per_image = ceil_div(down.source, plan.slice_rows);
  const index_t slices = problem.x.extent(0) * per_image;
  pool.share(plan.groups * slices, plan.threads, [&](task_queue& queue) {
    const thread_scratch<col2im_buffer> buffer;
    index_t origin = 0;  // of the slice, in `patches`
    product into_buffer = work;
    into_buffer.c = {.data = buffer->values,
                     .stored_size = 0,
                     .stage = &origin,
                     .store_for = nullptr,
                     .shape = &patches};
    Dispatch::visit([&]<class Isa>(Isa) { into_buffer.c.store_typed = col2im_add<Isa>; });
    packed_worker own(into_buffer);

    for (index_t number = 0; queue.take(number);) {
      const index_t group = number / slices;
      const index_t image = number % slices / per_image;
      const range rows =
          range{0, down.source}.piece(number % per_image * plan.slice_rows, plan.slice_rows);
      const index_t top = rows.begin + down.padding - down.margin();
      const range pixels{first_pixel_from(image, top),
                         first_pixel_from(image, rows.end + down.padding)};
      origin = top * row_size;
      std::fill_n(buffer->values, (rows.size() + 2 * down.margin()) * row_size, 0.0F);
      for (index_t column = 0; column < plan.n; column += columns) {
        for (index_t pixel = pixels.begin; pixel < pixels.end; pixel += most_pixels) {
          multiply_packed(into_buffer,
                          {group,
                           0,
                           pixels.piece(pixel, most_pixels),
                           range{0, plan.n}.piece(column, columns),
                           {0, plan.k}},
                          own);
        }
      }

      const float* sums = buffer->values + down.margin() * row_size + across.padding * channels;
      for (index_t row = rows.begin; row < rows.end; ++row, sums += row_size) {
        const index_t first = (image * down.source + row) * across.source;
        work.c.store(group, {first, first + across.source}, {0, channels}, sums, channels);
      }
    }
  });
}

}  // namespace lowprec::detail::cpu
