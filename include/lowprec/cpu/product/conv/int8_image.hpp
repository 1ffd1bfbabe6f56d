// An int8 convolution that quantises its image once, a slice at a time. Each pixel is rotated
// along its channels, and a slice has one scale, so that a patch is read where it lies.
//
// Patches that are far smaller than the slice's largest value would lose their digits to that
// scale. A panel that has any is rounded again from the rotated floats, with a scale for each
// patch.
#pragma once

#include <algorithm>
#include <cstddef>

#include "lowprec/cpu/product/gemm/int8.hpp"
#include "lowprec/ops/machinery/window.hpp"

namespace lowprec::detail::cpu {

// Some rows of an image, with its padding.
class int8_slice {
 public:
  // A is the image's pixels.
  int8_slice(const product& work, const int8_kernels& kernels, const window_axis& down,
             const window_axis& across)
      : a_(work.a),
        kernels_(kernels),
        down_(down),
        across_(across),
        channels_(work.a.depth()),
        width_(across.reach(across.positions)) {
    for (index_t tap = 0; tap < down.taps * across.taps; ++tap) {
      const index_t pixel =
          tap / across.taps * down.dilation * width_ + tap % across.taps * across.dilation;
      taps_[tap_count_++] = pixel;
      for (index_t channel = 0; channel < channels_; channel += pixel_rotation_size) {
        const index_t column = tap * channels_ + channel;
        const bool starts_block = column % work.plan.k_per_scale == 0;
        in_slice_.append(column, pixel * channels_ + channel, starts_block);
        in_patch_.append(column, column, starts_block);
      }
    }
  }

  // Rotates and quantises the pixels that these rows of the output read.
  void load(index_t group, index_t image, range rows, int8_staging& staging) {
    const flushed_subnormals mode(true);
    const index_t height = down_.reach(rows.size());
    dword of_all = 0;
    for (index_t row = 0; row < height; ++row)
      of_all =
          std::max(of_all, load_row(group, image, rows.begin * down_.stride - down_.padding + row,
                                    row * width_, staging));
    const int8_scale<float> scale(of_all);
    const segment all{0, height * width_ * channels_, 0};
    kernels_.round_segments(memory_->rotated, {&all, 1}, scale.inverse, kernels_.a_offset,
                            memory_->int8);
    std::fill_n(shared_scales_, a_panel_rows, scale.value * a_gain);
    const float least = lane::from_bits(of_all) / max_scale_ratio;
    least_ = lane::is_finite(lane::from_bits(of_all)) ? lane::to_bits(least) : no_scale;
  }

  // The task's rows are the positions of the slice.
  int8_panel panel_of(const task& t, range positions, range /*depth*/) {
    // In locals, because each store might otherwise change a member.
    const index_t count = positions.size();
    const index_t first = positions.begin - t.rows.begin;
    const index_t per_row = across_.positions;
    const index_t step = across_.stride;
    const dword* const centres = memory_->largest + taps_[tap_count_ / 2];
    index_t corners[a_panel_rows];
    const dword least = least_;
    bool shares_scale = least != no_scale;
    for (index_t i = 0, row = first / per_row, column = first % per_row; i < count;
         ++row, column = 0) {
      index_t corner = row * down_.stride * width_ + column * step;
      for (const index_t end = smaller(count, i + per_row - column); i < end; ++i, corner += step) {
        corners[i] = corner;
        if (centres[corner] < least) shares_scale = shares_scale && suits_scale(corner);
      }
    }

    int8_panel panel;
    panel.segments = shares_scale ? in_slice_.all() : in_patch_.all();
    panel.scales = shares_scale ? shared_scales_ : patch_scales_;
    panel.scales_stride = 0;
    const std::byte* const int8 = memory_->int8;
    const index_t channels = channels_;
    for (index_t i = 0; i < count; ++i)
      panel.rows[i] = shares_scale ? int8 + corners[i] * channels : round_patch(corners[i], i);
    std::fill(panel.rows + count, panel.rows + a_panel_rows, panel.rows[0]);
    return panel;
  }

  // The slice is in the cache already.
  static void prefetch(const task& /*t*/, range /*rows*/, range /*depth*/, index_t /*sums*/) {}

 private:
  // A patch loses at most two bits to its slice's scale.
  static constexpr float max_scale_ratio = 4;
  static constexpr dword no_scale = ~dword{0};  // for a slice that is not finite
  static constexpr index_t max_segments = max_int8_kc / pixel_rotation_size;

  struct alignas(line_bytes) slice_memory {
    float rotated[max_slice_floats];
    std::byte int8[max_slice_floats];
    dword largest[max_slice_floats / pixel_rotation_size];  // of each pixel, as bits
    staging_area patches;
  };

  class segment_list {
   public:
    void append(index_t column, index_t offset, bool starts_block) {
      if (starts_block || list_[size_ - 1].byte_offset + list_[size_ - 1].length != offset)
        list_[size_++] = {column, 0, offset};
      list_[size_ - 1].length += pixel_rotation_size;
    }
    std::span<const segment> all() const { return {list_, size_}; }

   private:
    segment list_[max_segments];
    std::size_t size_ = 0;
  };

  // Returns its largest magnitude.
  dword load_row(index_t group, index_t image, index_t row, index_t first_pixel,
                 int8_staging& staging) {
    float* const rotated = memory_->rotated + first_pixel * channels_;
    dword* const largest = memory_->largest + first_pixel;
    const index_t left = std::clamp<index_t>(across_.padding, 0, width_);
    const index_t right = row < 0 || row >= down_.source
                              ? left
                              : std::clamp(across_.padding + across_.source, left, width_);
    for (const range padding : {range{0, left}, range{right, width_}}) {
      std::fill(rotated + padding.begin * channels_, rotated + padding.end * channels_, 0.0F);
      std::fill(largest + padding.begin, largest + padding.end, 0);
    }
    const index_t origin = (image * down_.source + row) * across_.source - across_.padding;
    const index_t together = index_t{sizeof staging} / padded_row_bytes(channels_ * dword_bytes);
    dword of_row = 0;
    for (index_t pixel = left; pixel < right; pixel += together) {
      const range some = range{0, origin + right}.piece(origin + pixel, together);
      const source_rows source =
          rows_to_rotate(a_, group, some, {0, channels_}, some.size(), channels_, true, staging);
      of_row =
          std::max(of_row, kernels_.rotate_pixels(source, some.size(), channels_,
                                                  rotated + pixel * channels_, largest + pixel));
    }
    return of_row;
  }

  dword largest_in_patch(index_t corner) const {
    dword largest = 0;
    for (index_t tap = 0; tap < tap_count_; ++tap)
      largest = std::max(largest, memory_->largest[corner + taps_[tap]]);
    return largest;
  }

  bool suits_scale(index_t corner) const {
    const dword largest = largest_in_patch(corner);
    return largest == 0 || largest >= least_;
  }

  const std::byte* round_patch(index_t corner, index_t row) {
    const int8_scale<float> scale(largest_in_patch(corner));
    std::byte* const target =
        memory_->patches.bytes + row * padded_row_bytes(tap_count_ * channels_);
    kernels_.round_segments(memory_->rotated + corner * channels_, in_slice_.all(), scale.inverse,
                            kernels_.a_offset, target);
    patch_scales_[row] = scale.value * a_gain;
    return target;
  }

  const operand& a_;
  const int8_kernels& kernels_;
  window_axis down_;
  window_axis across_;
  index_t channels_;
  index_t width_;               // in pixels
  index_t taps_[max_segments];  // from a patch's corner
  index_t tap_count_ = 0;
  segment_list in_slice_;  // a patch where it lies
  segment_list in_patch_;  // and in a row of its own
  thread_scratch<slice_memory> memory_;
  dword least_ = 0;  // the largest magnitude that a patch needs to share the slice's scale
  float shared_scales_[a_panel_rows];
  float patch_scales_[a_panel_rows];
};

// A and C are pixels in their own order, and B is the filters. A task is one slice by nc filters:
// it quantises the slice, and then takes the loop nest of the int8 GEMM.
template <class Dispatch>
void run_int8_image(const thread_pool& pool, const product& work, const window_axis& down,
                    const window_axis& across) {
  const product_plan& plan = work.plan;
  int8_kernels kernels{};
  Dispatch::visit([&]<class Isa>(Isa) {
    kernels = {Isa::width,
               pixel_rotation_size,
               int8_packer<Isa>::template pack<pixel_rotation_size>,
               work.kernels->int8.find_compensation,
               work.kernels->int8.a_offset,
               int8_packer<Isa>::rotate_pixels,
               int8_packer<Isa>::round_segments};
  });
  const int8_matrix filters{&kernels,    true,        plan.nr, plan.k_per_scale,
                            {0, plan.n}, {0, plan.k}, nullptr};
  const index_t per_image = ceil_div(down.positions, plan.slice_rows);
  const index_t slices = plan.m / (down.positions * across.positions) * per_image;
  pool.share(plan.groups * plan.column_blocks() * slices, plan.threads, [&](task_queue& queue) {
    int8_worker own(work);
    int8_slice slice(work, kernels, down, across);
    for (index_t number = 0; queue.take(number);) {
      const index_t group = number / slices / plan.column_blocks();
      const index_t image = number % slices / per_image;
      const range columns =
          filters.lines.piece(number / slices % plan.column_blocks() * plan.nc, plan.nc);
      const range rows =
          range{0, down.positions}.piece(number % per_image * plan.slice_rows, plan.slice_rows);
      const index_t first = (image * down.positions + rows.begin) * across.positions;
      slice.load(group, image, rows, *own.staging);
      multiply_int8(
          work, {group, 0, {first, first + rows.size() * across.positions}, columns, filters.depth},
          {}, slice, filters, own);
    }
  });
}

}  // namespace lowprec::detail::cpu
