// Direct convolution, for depthwise filters and small groups. Each group's product would be
// narrower than a register, so a register holds neighbouring groups, and the image is read where it
// lies.
#pragma once

#include <algorithm>
#include <optional>

#include "lowprec/cpu/product/conv/depthwise_kernels.hpp"
#include "lowprec/cpu/product/conv/grouped_kernels.hpp"
#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

static_assert(max_direct_taps * max_direct_group * max_direct_group * dword_bytes <=
              index_t{sizeof(staging_area)});

// `Gradient` is the type of dy in the weights' gradient, and otherwise void.
template <class Dispatch, class T, class Gradient>
direct_function direct_kernel(const product_plan& plan) {
  return plan.algorithm == product_plan::method::grouped
             ? grouped_kernel<Dispatch, T, Gradient>(*plan.unit)
             : depthwise_kernel<Dispatch, T, Gradient>(active_table<Dispatch>(false));
}

// The filters of a task's channels as the kernels read them, or the sums of their gradient.
// Depthwise filters are floats, with a row for each tap and a column for each channel.
class direct_filters {
 public:
  direct_filters(const product& work, const window_pass& pass, worker_scratch& scratch)
      : work_(work), pass_(pass), scratch_(scratch), taps_(pass.down.taps * pass.across.taps) {
    if (work.plan.algorithm == product_plan::method::grouped)
      groups_.emplace(work.plan, pass.is_wgrad ? 1 : work.plan.unit->kr, taps_);
  }

  // A task that differs from the last only in its pixels finds its filters still there.
  void prepare(range channels) {
    if (!pass_.is_wgrad && channels == channels_) return;
    channels_ = channels;
    stride_ = padded_row_bytes(channels.size() * dword_bytes) / dword_bytes;
    if (pass_.is_wgrad) {
      std::fill_n(values(),
                  groups_
                      ? ceil_div(channels.size(), groups_->channels) * groups_->register_dwords()
                      : taps_ * stride_,
                  0.0F);
    } else if (groups_) {
      pack_groups();
    } else {
      work_.b.copy_block(0, {0, taps_}, channels, false, scratch_.staging.bytes,
                         stride_ * dword_bytes);
    }
  }

  void give_to(direct_job& job, const window_phase& rows, const window_phase& columns) const {
    const index_t per_tap = groups_ ? groups_->tap_dwords : stride_;
    job.filters = values() + (rows.first_tap * pass_.across.taps + columns.first_tap) * per_tap;
    job.filter_strides[0] = rows.tap_step * pass_.across.taps * per_tap;
    job.filter_strides[1] = columns.tap_step * per_tap;
    job.groups = groups_ ? &*groups_ : nullptr;
  }

  void store_gradient(const task& t) const {
    if (!groups_) return store_sums(work_, t, channels_, values(), stride_);
    const float* sums = values();
    for (index_t i = 0; i < channels_.size(); i += groups_->channels) {
      groups_->unpack(sums, smaller(channels_.size() - i, groups_->channels), scratch_.sums + i,
                      stride_);
      sums += groups_->register_dwords();
    }
    store_sums(work_, t, channels_, scratch_.sums, stride_);
  }

 private:
  float* values() const { return reinterpret_cast<float*>(scratch_.staging.bytes); }

  void pack_groups() const {
    const operand& w = work_.b;
    const range patch{0, w.shape->columns};
    const index_t row_bytes = padded_row_bytes(patch.size() * w.packed_size);
    const index_t stride = row_bytes / w.packed_size;
    auto* const rows = reinterpret_cast<std::byte*>(scratch_.sums);
    auto* target = reinterpret_cast<dword*>(scratch_.staging.bytes);
    for (index_t first = channels_.begin; first < channels_.end; first += groups_->channels) {
      const range filters = channels_.piece(first, groups_->channels);
      w.copy_block(0, filters, patch, false, rows, row_bytes);
      w.packed_size == dword_bytes
          ? groups_->pack<dword>(rows, stride, filters.size(), pass_.is_dgrad, target)
          : groups_->pack<std::uint16_t>(rows, stride, filters.size(), pass_.is_dgrad, target);
      target += groups_->register_dwords();
    }
  }

  const product& work_;
  const window_pass& pass_;
  worker_scratch& scratch_;
  index_t taps_;
  std::optional<group_lanes> groups_;
  range channels_{};
  index_t stride_ = 0;
};

// A is the tensor that the window slides over.
//
//   for each task                       the filters of its channels are packed, and stay in L1
//     for each rectangle of positions   its sums go to C, or through a buffer to the epilogue
//       for each phase of the window    the kernel, over the listed pixels
LOWPREC_DETAIL_ON_DEMAND
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a loop nest is best read in one piece
void run_direct(const thread_pool& pool, const product& work, const window_pass& pass,
                direct_function kernel) {
  constexpr index_t buffered_sums = max_task_sums / 2;
  const bool is_buffered = !pass.is_wgrad && !work.c.direct.applies;
  // Without the buffer, the kernel reads dy or writes C where it lies.
  const index_t size = pass.is_wgrad ? work.b.stored_size : work.c.stored_size;
  auto* const tensor =
      pass.is_wgrad ? const_cast<std::byte*>(work.b.data) : static_cast<std::byte*>(work.c.data);
  const index_t source_row_bytes = pass.source_strides.row * work.a.stored_size;

  // NOLINTNEXTLINE(readability-function-cognitive-complexity): likewise
  pool.share(work.plan.tasks(), work.plan.threads, [&](task_queue& queue) {
    const thread_scratch<worker_scratch> scratch;
    direct_filters filters(work, pass, *scratch);
    auto** const list = reinterpret_cast<const std::byte**>(scratch->b_block);
    for (task t{}; t.take(queue, work.plan);) {
      const range& channels = t.columns;
      const index_t stride = padded_row_bytes(channels.size() * dword_bytes) / dword_bytes;
      filters.prepare(channels);
      const float* const bias = pass.is_wgrad || is_buffered
                                    ? nullptr
                                    : work.c.widen_bias(0, channels, work.lanes(), scratch->bias);
      const range pixels = pass.is_wgrad ? t.depth : t.rows;
      // Each phase gets as many positions as a plain window would.
      const index_t phases = smaller(pass.down.divisor, 2) * smaller(pass.across.divisor, 2);
      const index_t most = smaller(work.plan.block_pixels * phases,
                                   is_buffered ? buffered_sums / stride : pixels.size());

      for (index_t pixel = pixels.begin; pixel < pixels.end;) {
        const pixel_block block = pass.first_block(pixels.piece(pixel, most), max_listed_pixels);
        const index_t width = block.columns.size();
        const index_t first =
            pass.pixel_offset(block.image, block.rows.begin, block.columns.begin) + channels.begin;
        std::byte* const corner =
            is_buffered ? reinterpret_cast<std::byte*>(scratch->sums) : tensor + first * size;
        const index_t pixel_bytes =
            is_buffered ? stride * dword_bytes : pass.pixel_strides.pixel * size;
        const index_t row_bytes = is_buffered ? width * pixel_bytes : pass.pixel_strides.row * size;

        for (index_t i = 0; i < smaller(pass.down.divisor, block.rows.size()); ++i) {
          for (index_t j = 0; j < smaller(pass.across.divisor, width); ++j) {
            const window_phase rows(pass.down, {block.rows.begin + i, block.rows.end});
            const window_phase columns(pass.across, {block.columns.begin + j, block.columns.end});
            direct_job job = list_pixels(work.a, pass, block.image, rows, columns, channels, list);
            filters.give_to(job, rows, columns);
            job.pixels = corner + i * row_bytes + j * pixel_bytes;
            job.pixel_strides[0] = pass.down.divisor * row_bytes;
            job.pixel_strides[1] = pass.across.divisor * pixel_bytes;
            job.pixel_element_bytes = is_buffered ? dword_bytes : size;
            job.sums = scratch->sums + buffered_sums;
            job.prefetches = work.plan.prefetches_c;
            job.source_ahead = rows.positions * rows.stride * source_row_bytes;
            job.pixels_ahead = is_buffered ? 0 : block.rows.size() * row_bytes;
            job.type = is_buffered ? stored_type::f32 : work.c.direct.type;
            job.alpha = work.c.direct.alpha, job.bias = bias;
            const flushed_subnormals mode(true);
            kernel(job);
          }
        }
        if (is_buffered)
          work.c.store(0, {pixel, pixel + block.size()}, channels, scratch->sums, stride);
        pixel += block.size();
      }
      if (pass.is_wgrad) filters.store_gradient(t);
    }
  });
}

}  // namespace lowprec::detail::cpu
