// MX arrays that own their memory, and quantising by the standard's definition.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <vector>

#include "support/formats.hpp"
#include "support/products.hpp"

namespace test {

template <class T, bool Packed, std::size_t Rank>
class mx_array {
 public:
  mx_array(const index_t (&shape)[Rank], lp::blocks direction) : direction_(direction) {
    std::ranges::copy(shape, shape_);
    for (const index_t length : shape) size_ *= length;
    bytes_.resize(Packed ? static_cast<std::size_t>(size_ * bit_count<T> / 8)
                         : static_cast<std::size_t>(size_));
    scales_.resize(lp::block_count(values(), direction));
  }

  auto view() { return lp::block_scaled(values(), lp::view(scales_), direction_); }

  // Draws finite codes and scales, and returns what they stand for.
  std::vector<float> fill(random& draw) {
    for (auto& scale : scales_)
      scale = lp::float8_e8m0fnu(std::ldexp(1.0, static_cast<int>(draw.between(-3, 3))));
    std::ranges::fill(bytes_, 0);
    const index_t columns = shape_[Rank - 1];
    std::vector<float> meant;
    for (index_t i = 0; i < size_; ++i) {
      const T x(6 * draw.real());
      const index_t first = i * (Packed ? bit_count<T> : 8);
      for (int bit = 0; bit < bit_count<T>; ++bit) {
        bytes_.begin()[(first + bit) / 8] |=
            static_cast<std::uint8_t>((x.bits() >> bit) % 2 << (first + bit) % 8);
      }
      meant.push_back(x * scales_.begin()[block_of(i, columns, direction_)]);
    }
    return meant;
  }

  static index_t block_of(index_t element, index_t columns, lp::blocks direction) {
    const index_t row = element / columns;
    const index_t column = element % columns;
    return direction == lp::blocks::along_rows ? row * ((columns + 31) / 32) + column / 32
                                               : row / 32 * columns + column;
  }

 private:
  auto values() {
    if constexpr (Packed) {
      return lp::packed_view<T, Rank>(lp::view(bytes_), shape_);
    } else {
      return lp::array_view<T, Rank>(reinterpret_cast<T*>(bytes_.data()), shape_);
    }
  }

  index_t shape_[Rank]{};
  index_t size_ = 1;
  lp::blocks direction_;
  vector<std::uint8_t> bytes_;
  vector<lp::float8_e8m0fnu> scales_;
};

struct block_rounded {
  std::vector<float> values;
  std::int64_t clamped = 0;
};

template <class T>
block_rounded through_blocks(const std::vector<float>& source, index_t columns,
                             lp::blocks direction, lp::block_scaling scaling) {
  const auto block = [&](index_t i) {
    return mx_array<T, false, 1>::block_of(i, columns, direction);
  };
  std::map<index_t, double> amax;
  for (index_t i = 0; i < std::ssize(source); ++i) {
    amax[block(i)] = std::max<double>(amax[block(i)], std::abs(source.begin()[i]));
  }
  const double largest = std::numeric_limits<T>::max();
  block_rounded result;
  for (index_t i = 0; i < std::ssize(source); ++i) {
    const double exponent = scaling == lp::block_scaling::ocp
                                ? std::logb(amax[block(i)]) - std::logb(largest)
                                : std::ceil(std::log2(amax[block(i)] / largest));
    const double scale = std::exp2(std::max(exponent, -127.0));
    const double x = source.begin()[i] / scale;
    result.clamped += std::abs(x) > largest ? 1 : 0;
    result.values.push_back(
        static_cast<float>(scale * lp::cast<T>(x, lp::nearest_even{}, lp::saturate{})));
  }
  return result;
}

// The same for a format whose scales are no powers of two. `round(x, i)` gives element `i`.
template <class Format, class Round>
std::vector<float> through_format(const std::vector<float>& source, index_t columns,
                                  lp::blocks direction, lp::block_scaling scaling,
                                  const Round& round) {
  using element = typename Format::element_type;
  using scale_type = typename Format::scale;
  const auto block = [&](index_t i) {
    return std::pair(i / columns / (direction == lp::blocks::along_rows ? 1 : Format::length),
                     i % columns / (direction == lp::blocks::down_columns ? 1 : Format::length));
  };
  std::map<std::pair<index_t, index_t>, float> amax;
  float of_all = 0;
  for (index_t i = 0; i < std::ssize(source); ++i) {
    amax[block(i)] = std::max(amax[block(i)], std::abs(source.begin()[i]));
    of_all = std::max(of_all, amax[block(i)]);
  }
  const auto largest = static_cast<float>(std::numeric_limits<element>::max());
  const float of_tensor =
      Format::has_tensor_scale ? of_all / (largest * std::numeric_limits<scale_type>::max()) : 1;
  std::vector<float> result;
  for (index_t i = 0; i < std::ssize(source); ++i) {
    float scale = amax[block(i)] / largest / of_tensor;
    if constexpr (!std::is_same_v<scale_type, float>) {
      scale = scaling == lp::block_scaling::fitted
                  ? lp::cast<scale_type>(scale, lp::upward{}, lp::saturate{})
                  : lp::cast<scale_type>(scale);
    }
    const float x = scale > 0 ? source.begin()[i] / (scale * of_tensor) : 0;
    result.push_back(round(std::clamp(x, -largest, largest), i) * scale * of_tensor);
  }
  return result;
}

template <class Format>
std::vector<float> through_format(const std::vector<float>& source, index_t columns,
                                  lp::blocks direction, lp::block_scaling scaling = {}) {
  return through_format<Format>(source, columns, direction, scaling, [](float x, index_t) -> float {
    if constexpr (std::is_integral_v<typename Format::element_type>) {
      return std::nearbyint(x) + 0.0F;  // an integer has one zero
    } else {
      return typename Format::element_type(x);
    }
  });
}

}  // namespace test
