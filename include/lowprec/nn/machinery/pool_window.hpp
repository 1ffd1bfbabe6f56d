// The geometry that the pooling layers share.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "lowprec/core/divisor.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/ops/machinery/window.hpp"

namespace lowprec {
namespace nn {

struct pool2d_settings {
  extent2d stride = {0, 0};  ///< 0 for the window's own size.
  extent2d padding = {0, 0};
};

}  // namespace nn

namespace detail {

struct pool_axis : window_axis {
  // Neighbouring coordinates or positions, and the first one's offset within the window.
  struct span {
    index_t first;
    index_t count;
    index_t tap;
  };
  detail::divisor by_stride;

  LOWPREC_HOST_DEVICE span covered_by(index_t position) const {
    const index_t start = position * stride - padding;
    const index_t first = larger(start, 0);
    return {first, smaller(start + taps, source) - first, first - start};
  }

  LOWPREC_HOST_DEVICE span positions_over(index_t coordinate) const {
    const index_t padded = coordinate + padding;
    const index_t first = by_stride.quotient(larger(padded - taps + stride, 0));
    return {first, smaller(by_stride.quotient(padded) + 1, positions) - first,
            padded - first * stride};
  }
};

struct pool_geometry {
  pool_axis down;
  pool_axis across;
  index_t channels;

  // The number that records which element of a window won.
  LOWPREC_HOST_DEVICE std::uint32_t tap(index_t row, index_t column) const {
    return static_cast<std::uint32_t>(row * across.taps + column);
  }
};

class pool_window {
 public:
  pool_window(std::string_view layer, extent2d size, const nn::pool2d_settings& settings)
      : size_(size), settings_(settings) {
    over(layer, size.height, size.width, 0);
  }

  pool_geometry over(std::string_view layer, index_t height, index_t width,
                     index_t channels) const {
    const auto& [stride, padding] = settings_;
    return {along(layer, "height", height, size_.height, stride.height, padding.height),
            along(layer, "width", width, size_.width, stride.width, padding.width), channels};
  }

  // `kind` is "max" or "mean".
  LOWPREC_DETAIL_SETUP void list_state(state_table& table, const std::string& layer,
                                       const char* kind) const {
    const pool_geometry pool = over(layer, size_.height, size_.width, 0);
    table.add_setting(layer + "@window",
                      {text_of("the ", kind, " of ", extent_text(size_), " at a stride of ",
                               extent_text({pool.down.stride, pool.across.stride}),
                               " with a padding of ", extent_text(settings_.padding))});
  }

 private:
  static pool_axis along(std::string_view layer, std::string_view axis, index_t source,
                         index_t taps, index_t stride, index_t padding) {
    const auto window =
        checked_window(layer, axis, source, taps, stride == 0 ? taps : stride, padding, 1);
    if (source == 0 || 2 * padding > taps) {
      fail(layer, "along the ", axis, ", the input must not be empty and the padding ", padding,
           " must be at most half of the window ", taps);
    }
    return {window, divisor(window.stride)};
  }

  extent2d size_;
  nn::pool2d_settings settings_;
};

}  // namespace detail
}  // namespace lowprec
