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

class depthwise_worker {
 public:
  depthwise_worker(const product& work, float* partials, const window_pass& pass,
                   depthwise_function kernel)
      : work_(work), partials_(partials), pass_(pass), kernel_(kernel) {}

  void perform(const task& t) {
    for (index_t first = t.columns.begin; first < t.columns.end; first += channel_block) {
      channels_ = t.columns.piece(first, channel_block);
      stride_ = padded_row_bytes(channels_.size() * dword_bytes) / dword_bytes;
      if (pass_.is_wgrad) {
        std::fill_n(filters(), t.rows.size() * stride_, 0.0F);
      } else {
        work_.b.copy_block(0, t.depth, channels_, false, scratch_->staging.bytes,
                           stride_ * dword_bytes);
        if (is_direct()) bias_ = work_.c.widen_bias(0, channels_, work_.lanes(), scratch_->bias);
      }
      const range pixels = pass_.is_wgrad ? t.depth : t.rows;
      for (index_t pixel = pixels.begin; pixel < pixels.end;) {
        const pixel_block some = pass_.first_block(
            pixels.piece(pixel, is_buffered() ? buffered_sums / stride_ : pixels.size()),
            max_listed_pixels);
        convolve(some);
        if (is_buffered())
          work_.c.store(0, {pixel, pixel + some.size()}, channels_, scratch_->sums, stride_);
        pixel += some.size();
      }
      if (pass_.is_wgrad) store_sums(work_, partials_, t, channels_, filters(), stride_);
    }
  }

 private:
  static constexpr index_t channel_block = 256;  // for whose taps the filters stay in L1
  static_assert(max_depthwise_taps * padded_row_bytes(channel_block * dword_bytes) <=
                index_t{sizeof(staging_area)});
  static constexpr index_t buffered_sums = index_t{1} << 15;

  bool is_direct() const { return work_.c.direct.applies; }
  bool is_buffered() const { return !pass_.is_wgrad && !is_direct(); }
  float* filters() const { return reinterpret_cast<float*>(scratch_->staging.bytes); }

  void convolve(const pixel_block& block) const {
    const index_t width = block.columns.size();
    for (index_t i = 0; i < smaller(pass_.down.divisor, block.rows.size()); ++i) {
      for (index_t j = 0; j < smaller(pass_.across.divisor, width); ++j) {
        const range rows{block.rows.begin + i, block.rows.end};
        const range columns{block.columns.begin + j, block.columns.end};
        depthwise_job job = list_source(block.image, {pass_.down, rows}, {pass_.across, columns});
        if (is_buffered()) {
          aim(job, scratch_->sums + (i * width + j) * stride_, width * stride_ * dword_bytes,
              stride_ * dword_bytes);
        } else {
          aim_at_tensor(job, pass_.pixel_offset(block.image, rows.begin, columns.begin));
        }
        const flushed_subnormals mode(true);
        kernel_(job);
      }
    }
  }

  depthwise_job list_source(index_t image, const window_phase& rows,
                            const window_phase& columns) const {
    const per_axis& strides = pass_.source_strides;
    const index_t size = work_.a.stored_size;
    const index_t taps_across = pass_.across.taps;
    const range inside = columns.within(pass_.across.source);
    const range listed = inside.size() > 0 ? rows.within(pass_.down.source) : range{0, 0};
    const index_t pitch = columns.reach(round_up(columns.positions, sliding_pixels));
    auto** const list = reinterpret_cast<const std::byte**>(scratch_->b_block);
    for (index_t row = listed.begin; row < listed.end; ++row) {
      const index_t first = image * strides.image + (rows.origin + row) * strides.row +
                            (columns.origin + inside.begin) * strides.pixel + channels_.begin;
      const std::byte** const own = list + row * pitch;
      std::fill(own, own + inside.begin, zeros);
      list_evenly(work_.a.data + first * size, strides.pixel * size, inside.size(), 0,
                  own + inside.begin);
      std::fill(own + inside.end, own + pitch, zeros);
    }
    return {.listed = list,
            .pitch = pitch,
            .rows_of_image = listed,
            .down = rows,
            .across = columns,
            .channels = channels_.size(),
            .source_row_bytes = strides.row * size,
            .filters = filters() + (rows.first_tap * taps_across + columns.first_tap) * stride_,
            .filter_strides = {rows.tap_step * taps_across * stride_, columns.tap_step * stride_}};
  }

  void aim_at_tensor(depthwise_job& job, index_t offset) const {
    const index_t size = pass_.is_wgrad ? work_.b.stored_size : work_.c.stored_size;
    auto* const data = pass_.is_wgrad ? const_cast<std::byte*>(work_.b.data)
                                      : static_cast<std::byte*>(work_.c.data);
    aim(job, data + (offset + channels_.begin) * size, pass_.pixel_strides.row * size,
        pass_.pixel_strides.pixel * size);
    job.holds_floats = size == sizeof(float), job.alpha = work_.c.direct.alpha, job.bias = bias_;
  }

  void aim(depthwise_job& job, void* first, index_t row_bytes, index_t pixel_bytes) const {
    job.pixels = static_cast<std::byte*>(first);
    job.pixel_strides[0] = pass_.down.divisor * row_bytes;
    job.pixel_strides[1] = pass_.across.divisor * pixel_bytes;
  }

  alignas(line_bytes) static constexpr std::byte zeros[channel_block * sizeof(float)]{};

  const product& work_;
  float* partials_;
  const window_pass& pass_;
  depthwise_function kernel_;
  thread_scratch<worker_scratch> scratch_;
  range channels_{};
  index_t stride_ = 0;  // of the filters' taps, and of buffered sums
  const float* bias_ = nullptr;
};

}  // namespace lowprec::detail::cpu
