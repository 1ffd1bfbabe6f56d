// im2col without a copy: describes the tensors of a convolution as matrices (product/layout.hpp).
#pragma once

#include <numeric>
#include <vector>

#include "lowprec/cpu/product/layout.hpp"
#include "lowprec/cpu/product/plan/problem.hpp"

namespace lowprec::detail::cpu {

// A value for each axis of a tensor.
struct per_axis {
  index_t image;
  index_t row;
  index_t pixel;
  index_t channel;

  static per_axis of(const index_t (&each)[4]) { return {each[0], each[1], each[2], each[3]}; }
};

// Cuts one axis into spans: evenly spaced positions at which the same taps meet the source.
class axis_spans {
 public:
  struct span {
    index_t first;
    index_t count;
    index_t first_tap;
    index_t taps;
    index_t source;  // the coordinate that the first tap reads at the first position
  };

  void cut(const window_axis& axis) {
    axis_ = axis;
    spans_.clear();
    for (index_t phase = 0; phase < smaller(axis.divisor, axis.positions); ++phase) {
      for (index_t position = phase; position < axis.positions; position += axis.divisor) {
        const span here = span_at(position);
        if (position > phase && spans_.back().first_tap == here.first_tap &&
            spans_.back().taps == here.taps) {
          ++spans_.back().count;
        } else {
          spans_.push_back(here);
        }
      }
    }
  }

  const std::vector<span>& spans() const { return spans_; }
  const window_axis& axis() const { return axis_; }

  // Within a span, from one position to the next and from one tap to the next.
  index_t position_step() const { return axis_.divisor; }
  index_t source_step() const { return axis_.stride; }
  index_t tap_step() const { return axis_.divisor / std::gcd(axis_.divisor, axis_.dilation); }
  index_t tap_source_step() const { return tap_step() * axis_.dilation / axis_.divisor; }

 private:
  span span_at(index_t position) const {
    span found{position, 1, 0, 0, 0};
    for (index_t tap = axis_.taps; tap-- > 0;) {
      const index_t source = axis_.read_by(position, tap);
      if (source >= 0) found = {position, 1, tap, found.taps + 1, source};
    }
    return found;
  }

  window_axis axis_{};
  std::vector<span> spans_;
};

// The positions of a window over a batch, in bands: a vertical span by a horizontal one.
class window_bands {
 public:
  void cut(const window_axis& vertical, const window_axis& horizontal) {
    down_.cut(vertical);
    across_.cut(horizontal);
  }

  // One band of all of a tensor's pixels, in their own order.
  void cover(const operand_shape<4>& tensor) {
    const auto each = [](index_t size) { return window_axis{size, size, 1, 1, 0, 1}; };
    cut(each(tensor.extent(1)), each(tensor.extent(2)));
  }

  // A row for each position, and a column for each tap and channel of a group.
  void describe_patches(const operand_shape<4>& source, index_t groups, layout& matrix) const {
    const per_axis stride = per_axis::of(source.strides);
    const index_t channels = source.extent(3) / groups;
    const index_t taps_across = across_.axis().taps;
    matrix.reset(down_.axis().taps * taps_across * channels,
                 channels == 1 ? stride.pixel * across_.tap_source_step() : stride.channel,
                 {channels * stride.channel});
    matrix.lies_in_dense_memory = source.is_contiguous;
    for_each_band([&](const span& down, const span& across) {
      matrix.add_band(
          {{source.extent(0), down.count, across.count},
           {down.source * stride.row + across.source * stride.pixel,
            {stride.image, down_.source_step() * stride.row, across_.source_step() * stride.pixel}},
           {}});
      for (index_t i = 0; i < down.taps; ++i) {
        for (index_t j = 0; j < across.taps; ++j) {
          const index_t tap = (down.first_tap + i * down_.tap_step()) * taps_across +
                              across.first_tap + j * across_.tap_step();
          matrix.add_run({tap * channels, channels,
                          i * down_.tap_source_step() * stride.row +
                              j * across_.tap_source_step() * stride.pixel});
        }
      }
    });
  }

  // The same rows in a tensor with a pixel for each position, and a column for each channel.
  void describe_pixels(const operand_shape<4>& tensor, index_t groups, layout& matrix) const {
    const per_axis stride = per_axis::of(tensor.strides);
    const index_t channels = tensor.extent(3) / groups;
    const index_t width = tensor.extent(2);
    matrix.reset(channels, channels == 1 ? 1 : stride.channel,
                 {channels * stride.channel, 0, channels});
    for_each_band([&](const span& down, const span& across) {
      matrix.add_band(
          {{tensor.extent(0), down.count, across.count},
           {down.first * stride.row + across.first * stride.pixel,
            {stride.image, down_.position_step() * stride.row,
             across_.position_step() * stride.pixel}},
           {down.first * width + across.first,
            {tensor.extent(1) * width, down_.position_step() * width, across_.position_step()}}});
      matrix.add_run({0, channels, 0});
    });
  }

 private:
  using span = axis_spans::span;

  template <class F>
  void for_each_band(const F& f) const {
    for (const span& down : down_.spans()) {
      for (const span& across : across_.spans()) f(down, across);
    }
  }

  axis_spans down_;
  axis_spans across_;
};

// A row for each filter of a group, and a column for each tap and channel.
inline void describe_filters(const operand_shape<4>& weights, index_t groups, layout& matrix) {
  const auto& [all_filters, height, width, channels] = weights.extents;
  const auto& [filter, row, pixel, channel] = weights.strides;
  const index_t filters = all_filters / groups;
  matrix.reset(height * width * channels, channels == 1 ? pixel : channel,
               {filters * filter, filters, 0});
  matrix.add_band({{1, 1, filters}, {0, {0, 0, filter}}, {0, {0, 0, 1}}});
  for (index_t tap = 0; tap < height * width; ++tap) {
    matrix.add_run({tap * channels, channels, tap / width * row + tap % width * pixel});
  }
}

// The same for one group, whose rows go in pairs: an element is followed by the one below it.
inline void describe_paired_filters(const operand_shape<4>& weights, layout& matrix) {
  const auto& [filters, height, width, channels] = weights.extents;
  const auto& [filter, row, pixel, channel] = weights.strides;
  matrix.reset(round_up(height, 2) * width * channels, row, {});
  matrix.add_band({{1, 1, filters}, {0, {0, 0, filter}}, {}});
  for (index_t r = 0; r < height; r += 2) {
    for (index_t i = 0; i < width * channels; ++i)
      matrix.add_run({r * width * channels + 2 * i, smaller(height - r, 2),
                      r * row + i / channels * pixel + i % channels * channel});
  }
}

// A row for each tap, last first, and filter of a group; a column for each channel.
inline void describe_reversed_filters(const operand_shape<4>& weights, index_t groups,
                                      layout& matrix) {
  const auto& [all_filters, height, width, channels] = weights.extents;
  const auto& [filter, row, pixel, channel] = weights.strides;
  const index_t filters = all_filters / groups;
  matrix.reset(channels, channels == 1 ? 1 : channel, {filters * filter});
  matrix.add_band({{height, width, filters},
                   {(height - 1) * row + (width - 1) * pixel, {-row, -pixel, filter}},
                   {}});
  matrix.add_run({0, channels, 0});
}

// For filters of one channel: a row for each tap, and a column for each filter.
inline void describe_taps(const operand_shape<4>& weights, bool last_first, layout& matrix) {
  const auto& [filters, height, width, channels] = weights.extents;
  const auto& [filter, row, pixel, channel] = weights.strides;
  const affine_map backwards{(height - 1) * row + (width - 1) * pixel, {0, -row, -pixel}};
  matrix.reset(filters, filter, {});
  matrix.add_band(
      {{1, height, width}, last_first ? backwards : affine_map{0, {0, row, pixel}}, {}});
  matrix.add_run({0, filters, 0});
}

}  // namespace lowprec::detail::cpu
