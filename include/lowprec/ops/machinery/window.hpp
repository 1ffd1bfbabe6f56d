// The geometry of a window that slides over an image, for convolution and pooling.
#pragma once

#include <string>
#include <string_view>

#include "lowprec/core/integer.hpp"
#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec {

/// A setting with a value for each axis of an image.
struct extent2d {
  extent height;
  extent width;
};

namespace detail {

inline std::string extent_text(extent2d both) { return text_of(both.height, " x ", both.width); }

// One axis. Tap `t` of the window at position `p` reads the source at (p * stride - padding + t *
// dilation) / divisor, or zero if that is not a coordinate of it.
struct window_axis {
  index_t source;
  index_t positions;
  index_t taps;
  index_t stride;
  index_t padding;
  index_t dilation;
  index_t divisor = 1;

  // How far a window reaches past its first tap.
  index_t margin() const { return (taps - 1) * dilation; }

  // How much of the padded source so many neighbouring positions read.
  index_t reach(index_t count) const { return (count - 1) * stride + margin() + 1; }

  // The coordinate, or -1.
  LOWPREC_HOST_DEVICE index_t read_by(index_t position, index_t tap) const {
    index_t coordinate = position * stride - padding + tap * dilation;
    if (divisor != 1) coordinate = coordinate % divisor == 0 ? coordinate / divisor : -1;
    return coordinate >= 0 && coordinate < source ? coordinate : -1;
  }

  // The window that sends gradients back: source and positions trade places, and taps are reversed.
  window_axis transposed() const {
    return {positions, source, taps, 1, margin() - padding, dilation, stride};
  }
};

inline window_axis checked_window(std::string_view operation, std::string_view axis, index_t source,
                                  index_t taps, index_t stride, index_t padding, index_t dilation) {
  constexpr index_t most = index_t{1} << 28;  // keeps a sum of a few within 31 bits
  const auto check = [&](std::string_view name, index_t value, index_t least) {
    if (value < least || value > most) {
      fail(operation, "the ", name, " along the ", axis, " must be from ", least, " to 2^28, not ",
           value);
    }
  };
  check("input", source, 0);
  check("window", taps, 1);
  check("stride", stride, 1);
  check("padding", padding, 0);
  check("dilation", dilation, 1);
  const index_t reach = (taps - 1) * dilation + 1;
  const index_t padded = source + 2 * padding;
  if (reach > padded) {
    fail(operation, "a window of ", axis, " ", reach, " does not fit the padded input's ", padded);
  }
  return {source, (padded - reach) / stride + 1, taps, stride, padding, dilation};
}

}  // namespace detail
}  // namespace lowprec
