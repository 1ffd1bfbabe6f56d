// Convolutions of an image with few channels. Its patches are too short to be worth gathering, so
// the micro-kernels read them from a padded copy, in which each channel counts as a pixel. A unit
// that multiplies pairs gets a pixel with one below it, which serves any stride.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/conv/window_pass.hpp"
#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

class few_channels_worker {
 public:
  few_channels_worker(const product& work, float* partials, const window_pass& pass)
      : work_(work),
        kernels_(work.kernels),
        partials_(partials),
        pass_(pass),
        kr_(work.plan.unit->kr) {}

  void perform(const task& t) { pass_.is_wgrad ? sum_over_pixels(t) : sum_over_taps(t); }

 private:
  // The second plane has pairs whose lower pixel is zero.
  static constexpr index_t plane_bytes = padded_row_bytes(max_padded_pixels * dword_bytes);
  static_assert(2 * plane_bytes <= index_t{sizeof(staging_area)});
  // Of dy or of sums, in a block that stays in L1.
  static constexpr index_t block_dwords = 6144;

  // A has a row for each pixel, and B is the filters.
  void sum_over_taps(const task& t) {
    const auto& [down, across, source_strides, pixel_strides, is_wgrad] = pass_;
    const index_t nr = work_.plan.nr;
    const index_t steps = work_.b.depth();
    const packed_panels filters{scratch_->b_block, nr, round_up(steps / kr_, work_.lanes()) * nr};
    kernels_.pack_b(work_.b, 0, t.columns, {0, steps}, scratch_->staging, filters);
    list_evenly<const std::byte>(planes(), across.stride * dword_bytes, a_panel_rows, 0, a_rows_);
    const bool is_direct = work_.c.direct.applies;
    direct_rows output;
    if (is_direct) {
      const range row{0, smaller(across.positions, a_panel_rows)};
      work_.c.list_rows(0, row, t.columns.begin,
                        work_.c.widen_bias(0, t.columns, work_.lanes(), scratch_->bias), output);
    }

    const index_t stride = round_up(t.columns.size(), work_.lanes());
    const index_t most = is_direct ? t.rows.size() : larger(block_dwords / stride, a_panel_rows);
    for (index_t pixel = t.rows.begin; pixel < t.rows.end;) {
      const pixel_block block = pass_.first_block(t.rows.piece(pixel, most), max_padded_pixels);
      pad(block, down.taps > 1 ? down.dilation : 0, down.taps % 2 != 0);
      multiply_block(block, t.columns, filters, is_direct ? &output : nullptr);
      if (!is_direct)
        work_.c.store(0, {pixel, pixel + block.size()}, t.columns, scratch_->sums, stride);
      pixel += block.size();
    }
  }

  std::span<const segment> list_tap_rows(index_t row, index_t column) {
    const window_axis& down = pass_.down;
    const index_t length = pass_.across.taps * kr_;
    const index_t first = row * down.stride * pitch_ + column * pass_.across.stride;
    std::size_t count = 0;
    for (index_t r = 0; r < down.taps; r += kr_, ++count) {
      segments_[count] = {r * pass_.across.taps, length,
                          (first + r * down.dilation * pitch_) * dword_bytes +
                              (r + kr_ > down.taps ? plane_bytes : 0)};
    }
    return {segments_, count};
  }

  // To `output`, or else to a row of the scratch's sums for each pixel.
  void multiply_block(const pixel_block& block, range columns, const packed_panels& filters,
                      direct_rows* output) {
    const index_t nr = filters.nr;
    const index_t width = block.columns.size();
    const index_t stride = round_up(columns.size(), work_.lanes());
    const flushed_subnormals mode(kr_ == 1);
    for (index_t row = 0; row < block.rows.size(); ++row) {
      for (index_t column = 0; column < width; column += a_panel_rows) {
        float* sums = scratch_->sums;
        if (output != nullptr) {
          output->offset =
              work_.c.stored_size *
              pass_.pixel_offset(block.image, block.rows.begin + row, block.columns.begin + column);
        } else {
          sums += (row * width + column) * stride;
        }
        const std::span<const segment> taps = list_tap_rows(row, column);
        const dword* b = filters.dwords;
        for (index_t line = 0; line < columns.size(); line += nr, b += filters.panel_dwords) {
          kernels_.multiply(
              {a_rows_,
               taps,
               smaller(width - column, a_panel_rows),
               b,
               nr,
               {sums + line, stride, false, range{0, columns.size()}.piece(line, nr), output},
               nullptr,
               pass_.across.dilation * dword_bytes});
        }
      }
    }
  }

  // A has a row for each tap, and B is dy.
  void sum_over_pixels(const task& t) {
    const auto& [down, across, source_strides, pixel_strides, is_wgrad] = pass_;
    const index_t nr = work_.plan.nr;
    const index_t stride = round_up(t.columns.size(), work_.lanes());
    std::fill_n(scratch_->sums, t.rows.size() * stride, 0.0F);
    // It decides the order of sums, so it does not follow the task's columns.
    index_t most = larger(block_dwords / smaller(work_.plan.n, max_nc), 2 * sliding_pixels) * kr_;
    if (2 * across.positions * smaller(work_.plan.n, max_nc) <= 4 * block_dwords)
      most = round_up(most, 2 * across.positions);

    for (index_t pixel = t.depth.begin; pixel < t.depth.end;) {
      const pixel_block block = pass_.first_block(
          t.depth.piece(pixel, smaller(most, max_kc_dwords * across.positions)), max_padded_pixels);
      pad(block, down.stride, false);
      const std::span<const segment> pixel_rows = pack_dy(block, pixel, t.columns);
      pixel += block.size();

      const flushed_subnormals mode(kr_ == 1);
      for (index_t first = t.rows.begin; first < t.rows.end; first += a_panel_rows) {
        const range taps = t.rows.piece(first, a_panel_rows);
        list_taps(taps);
        for (index_t line = 0; line < t.columns.size(); line += nr) {
          kernels_.multiply({a_rows_,
                             pixel_rows,
                             taps.size(),
                             scratch_->b_block + line,
                             t.columns.size(),
                             {scratch_->sums + (first - t.rows.begin) * stride + line, stride, true,
                              range{0, t.columns.size()}.piece(line, nr)},
                             nullptr,
                             across.stride * dword_bytes,
                             true});
        }
      }
    }
    store_sums(work_, partials_, t, t.columns, scratch_->sums, stride);
  }

  void list_taps(range taps) {
    const window_axis& across = pass_.across;
    index_t r = taps.begin / across.taps;
    index_t s = taps.begin % across.taps;
    for (index_t i = 0; i < taps.size(); ++i) {
      a_rows_[i] =
          planes() + (r * pass_.down.dilation * pitch_ + s * across.dilation) * dword_bytes;
      if (++s == across.taps) s = 0, ++r;
    }
    std::fill(a_rows_ + taps.size(), a_rows_ + a_panel_rows, planes());
  }

  // Leaves its pixels with no gaps between them, and returns a segment for each `kr` rows.
  std::span<const segment> pack_dy(const pixel_block& block, index_t pixel, range columns) {
    const operand& dy = work_.b;
    const per_axis& strides = pass_.pixel_strides;
    const index_t row_size = block.columns.size() * columns.size();
    const bool is_dense = strides.channel == 1 && strides.pixel == columns.size() &&
                          (block.rows.size() == 1 || strides.row == row_size);
    const index_t offset =
        pass_.pixel_offset(block.image, block.rows.begin, block.columns.begin) + columns.begin;
    const std::byte* dense =
        kr_ == 1 ? reinterpret_cast<std::byte*>(scratch_->b_block) : scratch_->staging.bytes;
    auto* const copy = const_cast<std::byte*>(dense);
    if (is_dense && dy.is_packed_type && kr_ > 1) {
      dense = dy.data + offset * dy.stored_size;
    } else if (is_dense) {
      dy.copy({dy.data, &offset, 1, 1, {0, block.rows.size() * row_size, 0}, copy, 0});
    } else {
      dy.copy_block(0, {pixel, pixel + block.size()}, columns, false, copy,
                    columns.size() * dy.packed_size);
    }
    if (kr_ > 1)
      kernels_.interleave(dense, row_size * dy.packed_size, block.rows.size(), row_size,
                          scratch_->b_block, row_size);

    std::size_t count = 0;
    for (index_t row = 0; row < block.rows.size(); row += kr_)
      segments_[count++] = {row * block.columns.size(), kr_ * block.columns.size(),
                            row * pass_.down.stride * pitch_ * dword_bytes};
    return {segments_, count};
  }

  // Copies what a block reads to the planes. A pixel is paired with the one `distance` rows below.
  void pad(const pixel_block& block, index_t distance, bool also_alone) {
    const auto& [down, across, strides, pixel_strides, is_wgrad] = pass_;
    const operand& x = work_.a;
    pitch_ = padded_width(across, block.columns.size());
    const index_t height = padded_height(down, block.rows.size());
    const index_t top = block.rows.begin * down.stride - down.padding;
    const index_t left = block.columns.begin * across.stride - across.padding;
    const range rows = part_within(top, down.reach(block.rows.size()), down.source);
    const range columns = part_within(left, across.reach(block.columns.size()), across.source);

    std::byte* const image = kr_ == 1 ? planes() : scratch_->staging.bytes;
    const index_t row_bytes = pitch_ * x.packed_size;
    std::fill_n(image, height * row_bytes, std::byte{});
    for (index_t row = rows.begin; row < rows.end && columns.size() > 0; row += a_panel_rows) {
      const range some = rows.piece(row, a_panel_rows);
      index_t offsets[a_panel_rows];
      for (index_t i = 0; i < some.size(); ++i)
        offsets[i] = block.image * strides.image + (top + row + i) * strides.row;
      x.copy({x.data,
              offsets,
              some.size(),
              strides.pixel,
              {0, columns.size(), (left + columns.begin) * strides.pixel},
              image + row * row_bytes + columns.begin * x.packed_size,
              row_bytes});
    }
    if (kr_ == 1) return;
    if (distance > 0)
      kernels_.interleave(image, distance * row_bytes, 2, (height - distance) * pitch_,
                          reinterpret_cast<dword*>(planes()), plane_bytes / dword_bytes);
    if (also_alone)
      kernels_.interleave(image, 0, 1, height * pitch_,
                          reinterpret_cast<dword*>(planes() + plane_bytes),
                          plane_bytes / dword_bytes);
  }

  std::byte* planes() const { return scratch_->a_panel.bytes; }

  const product& work_;
  const unit_kernels& kernels_;
  float* partials_;
  const window_pass& pass_;
  index_t kr_;
  thread_scratch<worker_scratch> scratch_;
  index_t pitch_ = 0;  // of the planes
  const std::byte* a_rows_[a_panel_rows];
  segment segments_[max_kc_dwords];
};

}  // namespace lowprec::detail::cpu
