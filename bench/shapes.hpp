// The products that can be asked for by name, and their exact results.
#pragma once

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <optional>
#include <string>

#include "suite.hpp"

namespace bench {

// "gemm MxNxK nt": C = A * B in row-major arrays, with a t for each operand that is stored
// transposed.
struct gemm_shape {
  std::string name;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool a_is_transposed = false;
  bool b_is_transposed = false;

  static std::optional<gemm_shape> named(const std::string& name) {
    gemm_shape s{name};
    // NOLINTNEXTLINE(cert-err34-c): the script has checked the numbers
    if (std::sscanf(name.c_str(), "gemm %" SCNd64 "x%" SCNd64 "x%" SCNd64, &s.m, &s.n, &s.k) != 3)
      return {};
    s.a_is_transposed = name[name.size() - 2] == 't';
    s.b_is_transposed = name.back() == 't';
    return s;
  }

  std::string input() const { return name.substr(name.find(' ') + 1); }

  // As a layer's are, in whole blocks of every format.
  bool has_block_weights() const { return b_is_transposed && k % 64 == 0; }

  double flops() const { return 2 * static_cast<double>(m * n) * static_cast<double>(k); }

  double exact(int64_t index) const {
    const int64_t i = index / n;
    const int64_t j = index % n;
    double sum = 0;
    for (int64_t p = 0; p < k; ++p) {
      sum += value_at(a_is_transposed ? p * m + i : i * k + p, operand::first) *
             value_at(b_is_transposed ? j * k + p : p * n + j, operand::second);
    }
    return sum;
  }
};

// "conv NxHxWxC k64 r3 s1 p0 g1 forward", or "data" or "weights" for a gradient: the filters, their
// side, the stride, the padding and the groups.
struct conv_shape {
  enum pass_type { forward, backward_data, backward_weights };

  std::string name;
  int64_t images = 0, height = 0, width = 0, channels = 0;
  int64_t filters = 0, taps = 0, stride = 0, padding = 0, groups = 0;
  pass_type pass = forward;

  static std::optional<conv_shape> named(const std::string& name) {
    conv_shape s{name};
    // NOLINTNEXTLINE(cert-err34-c)
    const int found = std::sscanf(name.c_str(),
                                  "conv %" SCNd64 "x%" SCNd64 "x%" SCNd64 "x%" SCNd64 " k%" SCNd64
                                  " r%" SCNd64 " s%" SCNd64 " p%" SCNd64 " g%" SCNd64,
                                  &s.images, &s.height, &s.width, &s.channels, &s.filters, &s.taps,
                                  &s.stride, &s.padding, &s.groups);
    if (found != 9) return {};
    s.pass = name.ends_with("forward")
                 ? forward
                 : (name.ends_with("data") ? backward_data : backward_weights);
    return s;
  }

  std::string function() const {
    if (pass == forward) return "conv2d";
    return pass == backward_data ? "conv2d_backward_data" : "conv2d_backward_weights";
  }
  std::string input() const {
    const std::size_t first = name.find(' ') + 1;
    std::string text = name.substr(first, name.rfind(' ') - first);
    std::ranges::replace(text, ' ', '_');
    return text;
  }

  int64_t positions(int64_t side) const { return (side + 2 * padding - taps) / stride + 1; }
  int64_t pixels() const { return images * positions(height) * positions(width); }
  int64_t filter_size() const { return taps * taps * channels / groups; }
  double flops() const {
    return 2 * static_cast<double>(pixels() * filters) * static_cast<double>(filter_size());
  }

  // Of the three tensors, x is the first operand, and w the second. y is whichever is missing.
  operand role_of_y() const { return pass == backward_data ? operand::first : operand::second; }

  double exact(int64_t index) const {
    const int64_t per_image = pixels() / images;
    const int64_t per_group = channels / groups;
    double sum = 0;
    // Where an element of a filter meets x at a pixel of y, or -1.
    const auto source = [&](int64_t pixel, int64_t w) -> int64_t {
      const int64_t tap = w % filter_size() / per_group;
      const int64_t i = pixel % per_image / positions(width) * stride - padding + tap / taps;
      const int64_t j = pixel % positions(width) * stride - padding + tap % taps;
      if (i < 0 || i >= height || j < 0 || j >= width) return -1;
      return ((pixel / per_image * height + i) * width + j) * channels +
             w / filter_size() / (filters / groups) * per_group + w % per_group;
    };
    const auto add = [&](int64_t pixel, int64_t w) {
      const int64_t x = source(pixel, w);
      if (x < 0 || (pass == backward_data && x != index)) return;
      const double dy = value_at(pixel * filters + w / filter_size(), role_of_y());
      sum += (pass == backward_data ? dy : value_at(x, operand::first)) *
             (pass == backward_weights ? dy : value_at(w, operand::second));
    };
    if (pass == forward) {
      for (int64_t i = 0; i < filter_size(); ++i)
        add(index / filters, index % filters * filter_size() + i);
    } else if (pass == backward_weights) {
      for (int64_t pixel = 0; pixel < pixels(); ++pixel) add(pixel, index);
    } else {
      const int64_t at = index / channels;
      for (int64_t tap = 0; tap < filters * taps * taps; ++tap) {
        const int64_t p = (at / width % height + padding - tap / taps % taps) / stride;
        const int64_t q = (at % width + padding - tap % taps) / stride;
        if (p < 0 || p >= positions(height) || q < 0 || q >= positions(width)) continue;
        add(at / width / height * per_image + p * positions(width) + q,
            tap * per_group + index % per_group);
      }
    }
    return sum;
  }
};

}  // namespace bench
