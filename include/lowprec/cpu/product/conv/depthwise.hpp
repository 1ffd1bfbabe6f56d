// The loops around the depthwise kernels. The pixels that a rectangle of positions reads are listed
// with their padding, so that the kernels test no bound.
#pragma once

#include <algorithm>
#include <numeric>

#include "lowprec/cpu/product/conv/depthwise_kernels.hpp"
#include "lowprec/cpu/product/conv/window_pass.hpp"
#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

static_assert(max_depthwise_taps < 2 * a_panel_rows, "or threads would share a filter's taps");

// Under a divisor, as in the input's gradient of a strided convolution, the positions of each
// residue meet their own taps. Those make a plain window.
struct window_phase : sliding_axis {
  index_t first_tap = 0;
  index_t tap_step = 1;
  index_t origin = 0;  // the coordinate that the first tap reads at the first position

  // Every `divisor`th of some positions, from their first on.
  window_phase(const window_axis& axis, range wanted)
      : sliding_axis{wanted.size(), axis.taps, axis.stride, axis.dilation},
        origin(wanted.begin * axis.stride - axis.padding) {
    if (axis.divisor == 1) return;
    tap_step = axis.divisor / std::gcd(axis.divisor, axis.dilation);
    for (; first_tap < axis.taps && origin % axis.divisor != 0; ++first_tap)
      origin += axis.dilation;
    origin /= axis.divisor;
    positions = ceil_div(wanted.size(), axis.divisor);
    taps = ceil_div(axis.taps - first_tap, tap_step);
    dilation = tap_step * axis.dilation / axis.divisor;
  }

  // Those of its listed coordinates that it reads within the source.
  range within(index_t source) const {
    return part_within(origin, taps == 0 ? 0 : reach(positions), source);
  }
};

// The channels for whose taps the filters stay in L1.
inline constexpr index_t depthwise_channels = 256;
static_assert(max_depthwise_taps * padded_row_bytes(depthwise_channels * dword_bytes) <=
              index_t{sizeof(staging_area)});

// Starts a job, with a list of pointers to the pixels that it reads. Padding points at zeros.
inline depthwise_job list_pixels(const operand& source, const window_pass& pass, index_t image,
                                 const window_phase& rows, const window_phase& columns,
                                 range channels, const std::byte** list) {
  alignas(line_bytes) static constexpr std::byte zeros[depthwise_channels * sizeof(float)]{};
  const per_axis& strides = pass.source_strides;
  const index_t size = source.stored_size;
  const range inside = columns.within(pass.across.source);
  const range listed = inside.size() > 0 ? rows.within(pass.down.source) : range{0, 0};
  const index_t pitch = columns.reach(round_up(columns.positions, sliding_pixels));
  for (index_t row = listed.begin; row < listed.end; ++row) {
    const index_t first = image * strides.image + (rows.origin + row) * strides.row +
                          (columns.origin + inside.begin) * strides.pixel + channels.begin;
    const std::byte** const own = list + row * pitch;
    std::fill(own, own + inside.begin, zeros);
    list_evenly(source.data + first * size, strides.pixel * size, inside.size(), 0,
                own + inside.begin);
    std::fill(own + inside.end, own + pitch, zeros);
  }
  return {list, pitch, listed, rows, columns, channels.size(), strides.row * size};
}

// A is the tensor that the window slides over. The filters, or the sums of their gradient, are
// floats with a row for each tap and a column for each channel.
//
//   for each 256 channels               their filters are widened, and stay in L1
//     for each rectangle of positions   its sums go to C, or through a buffer to the epilogue
//       for each phase of the window    the kernel, which slides along the listed pixels
LOWPREC_DETAIL_ON_DEMAND
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a loop nest is best read in one piece
void run_depthwise(const thread_pool& pool, const product& work, const window_pass& pass,
                   depthwise_function kernel) {
  constexpr index_t buffered_sums = index_t{1} << 15;
  const bool is_buffered = !pass.is_wgrad && !work.c.direct.applies;
  // Without the buffer, the kernel reads dy or writes C where it lies.
  const index_t size = pass.is_wgrad ? work.b.stored_size : work.c.stored_size;
  auto* const tensor =
      pass.is_wgrad ? const_cast<std::byte*>(work.b.data) : static_cast<std::byte*>(work.c.data);

  // NOLINTNEXTLINE(readability-function-cognitive-complexity): likewise
  pool.share(work.plan.tasks(), work.plan.threads, [&](task_queue& queue) {
    const thread_scratch<worker_scratch> scratch;
    auto* const filters = reinterpret_cast<float*>(scratch->staging.bytes);
    auto** const list = reinterpret_cast<const std::byte**>(scratch->b_block);
    for (task t{}; t.take(queue, work.plan);) {
      for (index_t first = t.columns.begin; first < t.columns.end; first += depthwise_channels) {
        const range channels = t.columns.piece(first, depthwise_channels);
        const index_t stride = padded_row_bytes(channels.size() * dword_bytes) / dword_bytes;
        const float* bias = nullptr;
        if (pass.is_wgrad) {
          std::fill_n(filters, t.rows.size() * stride, 0.0F);
        } else {
          work.b.copy_block(0, t.depth, channels, false, scratch->staging.bytes,
                            stride * dword_bytes);
          if (!is_buffered) bias = work.c.widen_bias(0, channels, work.lanes(), scratch->bias);
        }

        const range pixels = pass.is_wgrad ? t.depth : t.rows;
        for (index_t pixel = pixels.begin; pixel < pixels.end;) {
          const pixel_block block = pass.first_block(
              pixels.piece(pixel, is_buffered ? buffered_sums / stride : pixels.size()),
              max_listed_pixels);
          const index_t width = block.columns.size();
          std::byte* const corner = is_buffered
                                        ? reinterpret_cast<std::byte*>(scratch->sums)
                                        : tensor + (pass.pixel_offset(block.image, block.rows.begin,
                                                                      block.columns.begin) +
                                                    first) *
                                                       size;
          const index_t pixel_bytes =
              is_buffered ? stride * dword_bytes : pass.pixel_strides.pixel * size;
          const index_t row_bytes =
              is_buffered ? width * pixel_bytes : pass.pixel_strides.row * size;

          for (index_t i = 0; i < smaller(pass.down.divisor, block.rows.size()); ++i) {
            for (index_t j = 0; j < smaller(pass.across.divisor, width); ++j) {
              const window_phase rows(pass.down, {block.rows.begin + i, block.rows.end});
              const window_phase columns(pass.across, {block.columns.begin + j, block.columns.end});
              depthwise_job job =
                  list_pixels(work.a, pass, block.image, rows, columns, channels, list);
              job.filters =
                  filters + (rows.first_tap * pass.across.taps + columns.first_tap) * stride;
              job.filter_strides[0] = rows.tap_step * pass.across.taps * stride;
              job.filter_strides[1] = columns.tap_step * stride;
              job.pixels = corner + i * row_bytes + j * pixel_bytes;
              job.pixel_strides[0] = pass.down.divisor * row_bytes;
              job.pixel_strides[1] = pass.across.divisor * pixel_bytes;
              job.holds_floats = is_buffered || size == sizeof(float);
              job.alpha = work.c.direct.alpha, job.bias = bias;
              const flushed_subnormals mode(true);
              kernel(job);
            }
          }
          if (is_buffered)
            work.c.store(0, {pixel, pixel + block.size()}, channels, scratch->sums, stride);
          pixel += block.size();
        }
        if (pass.is_wgrad) store_sums(work, t, channels, filters, stride);
      }
    }
  });
}

}  // namespace lowprec::detail::cpu
