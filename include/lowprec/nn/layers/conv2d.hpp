// The convolution layer.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "lowprec/nn/machinery/affine.hpp"

namespace lowprec::nn {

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
    if (detail::positive(name, setting, channels) % detail::positive(name, "groups", groups) != 0) {
      detail::fail(name, channels, " ", setting, " do not make ", groups, " equal groups");
    }
    return channels / groups;
  }
};

}  // namespace lowprec::nn
