// What the kernels of a direct convolution are given. The pixels that a rectangle of positions
// reads are listed with their padding, so that the kernels test no bound.
#pragma once

#include <algorithm>
#include <numeric>

#include "lowprec/cpu/product/conv/window_pass.hpp"
#include "lowprec/cpu/product/gemm/accumulators.hpp"

namespace lowprec::detail::cpu {

// Under a divisor, as in the input's gradient of a strided convolution, the positions of each
// residue meet their own taps. Those make a plain window.
struct window_phase : window_axis {
  index_t first_tap = 0;
  index_t tap_step = 1;

  // It has every `divisor`th of the wanted positions, from their first on.
  window_phase(const window_axis& axis, range wanted) : window_axis(axis) {
    positions = wanted.size();
    padding -= wanted.begin * stride;
    if (divisor == 1) return;
    tap_step = divisor / std::gcd(divisor, dilation);
    for (; first_tap < taps && padding % divisor != 0; ++first_tap) padding -= dilation;
    padding /= divisor;
    positions = ceil_div(positions, divisor);
    taps = ceil_div(taps - first_tap, tap_step);
    dilation = tap_step * dilation / divisor;
    divisor = 1;
  }

  // The listed coordinates that it reads within the source.
  range inside() const { return part_within(-padding, taps == 0 ? 0 : reach(positions), source); }
};

struct group_lanes;

// Position `p` and tap `t` of an axis meet at `p * stride + t * dilation` of the listed pixels.
struct direct_job {
  const std::byte* const* listed;  // the source's pixels, with their padding
  index_t pitch;
  range rows_of_image;  // the other listed rows and columns are padding
  range columns_of_image;
  window_axis down;
  window_axis across;
  index_t channels;

  float* filters = nullptr;  // or the sums of their gradient
  index_t filter_strides[2]{};
  const group_lanes* groups = nullptr;  // unless it is depthwise
  float* sums = nullptr;                // room for a register at each position
  std::byte* pixels = nullptr;          // the output, or dy
  index_t pixel_strides[2]{};
  index_t pixel_element_bytes = 0;

  // A kernel takes a little of many pixels, which the hardware does not foresee. These are the
  // bytes from a pixel to its counterpart in the next rectangle.
  bool prefetches = false;
  index_t source_ahead = 0;
  index_t pixels_ahead = 0;

  // As in `direct_rows`.
  stored_type type = stored_type::f32;
  float alpha = 1;
  const float* bias = nullptr;
};

using direct_function = void (*)(const direct_job&);

// Starts a job, with a list of pointers to the pixels that it reads. Padding points at zeros.
inline direct_job list_pixels(const operand& source, const window_pass& pass, index_t image,
                              const window_phase& rows, const window_phase& columns, range channels,
                              const std::byte** list) {
  alignas(line_bytes) static constexpr std::byte zeros[max_nc * sizeof(float)]{};
  const per_axis& strides = pass.source_strides;
  const index_t size = source.stored_size;
  const range inside = columns.inside();
  const range listed = inside.size() > 0 ? rows.inside() : range{0, 0};
  // Under a stride of 2, a kernel may load one column more than the window reads.
  const index_t pitch = larger(columns.reach(columns.positions), columns.positions) + 1;
  std::fill(list, list + listed.begin * pitch, zeros);
  std::fill(list + listed.end * pitch,
            list + larger(rows.reach(rows.positions), rows.positions) * pitch, zeros);
  for (index_t row = listed.begin; row < listed.end; ++row) {
    const index_t first = image * strides.image + (row - rows.padding) * strides.row +
                          (inside.begin - columns.padding) * strides.pixel + channels.begin;
    const std::byte** const own = list + row * pitch;
    std::fill(own, own + inside.begin, zeros);
    list_evenly(source.data + first * size, strides.pixel * size, inside.size(), 0,
                own + inside.begin);
    std::fill(own + inside.end, own + pitch, zeros);
  }
  return {list, pitch, listed, inside, rows, columns, channels.size()};
}

}  // namespace lowprec::detail::cpu
