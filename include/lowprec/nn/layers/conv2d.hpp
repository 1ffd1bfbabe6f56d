// The convolution layer.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "lowprec/nn/machinery/affine.hpp"
#include "lowprec/ops/conv.hpp"

namespace lowprec {
namespace detail {

// As `matrix_products`.
struct convolution_products {
  static constexpr std::size_t rank = 4;
  conv2d_options options;

  template <class X, class W>
  void output_shape(std::string_view name, const X& x, const W& w, index_t (&shape)[4]) const {
    const conv_geometry geometry = checked_geometry(name, x, w, options);
    shape[0] = x.extent(0), shape[1] = geometry.vertical.positions;
    shape[2] = geometry.horizontal.positions, shape[3] = w.extent(0);
  }

  template <product Which, class Matmul>
  void multiply(const auto& exec, const auto& a, const auto& b, const auto& result,
                const auto& epilogue) const {
    if constexpr (Which == product::forward) {
      conv2d<Matmul>(exec, a, b, result, options, epilogue);
    } else if constexpr (Which == product::input_gradient) {
      conv2d_backward_data<Matmul>(exec, a, b, result, options, epilogue);
    } else {
      conv2d_backward_weights<Matmul>(exec, b, a, result, options, epilogue);
    }
  }

  bool has_groups() const { return options.groups > 1; }
};

}  // namespace detail

namespace nn {

struct conv2d_settings {
  extent2d stride = {1, 1};
  extent2d padding = {0, 0};
  extent2d dilation = {1, 1};
  extent groups = 1;
  bool bias = true;
  counter seed = 0;
  fp8_settings fp8 = {};
};

/// `lp::conv2d` with a bias, for `x` of shape {images, height, width, inputs}.
template <class P, class Exec = parallel>
class conv2d : public detail::affine_layer<detail::convolution_products, P, Exec> {
  using base = detail::affine_layer<detail::convolution_products, P, Exec>;

 public:
  LOWPREC_DETAIL_SETUP conv2d(const std::string& name, extent inputs, extent outputs,
                              extent2d window, const conv2d_settings& settings = {},
                              const Exec& exec = {})
      : base(name, {{settings.stride, settings.padding, settings.dilation, settings.groups}},
             {name + ".weight",
              {per_group(name, "outputs", outputs, settings.groups) * settings.groups,
               detail::positive(name, "the window's height", window.height),
               detail::positive(name, "the window's width", window.width),
               per_group(name, "inputs", inputs, settings.groups)},
              exec},
             settings) {
    const auto least = [](extent2d both) { return detail::smaller(both.height, both.width); };
    detail::check_at_least(name, "the stride", least(settings.stride), 1);
    detail::check_at_least(name, "the padding", least(settings.padding), 0);
    detail::check_at_least(name, "the dilation", least(settings.dilation), 1);
    this->weight().record().settings = {{"stride", {detail::extent_text(settings.stride)}},
                                        {"padding", {detail::extent_text(settings.padding)}},
                                        {"dilation", {detail::extent_text(settings.dilation)}},
                                        {"groups", {detail::text_of(settings.groups)}}};
  }

 private:
  static index_t per_group(std::string_view name, std::string_view setting, index_t channels,
                           index_t groups) {
    if (detail::positive(name, setting, channels) % detail::positive(name, "groups", groups) != 0)
      detail::fail(name, channels, " ", setting, " cannot be divided into ", groups,
                   " equal groups");
    return channels / groups;
  }
};

}  // namespace nn
}  // namespace lowprec
