// Block formats, in which neighbouring elements share a scale.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lowprec/number/limits.hpp"
#include "lowprec/ops/machinery/checks.hpp"
#include "lowprec/ops/quantize/packed.hpp"

namespace lowprec {

namespace detail {

// What quantising and decoding must know of a block's elements.
template <class T>
struct block_element {
  using format = codes<format_of<T>>;
  static_assert(format::total_bits <= 8 && !format::is_scale && format::max_exponent >= 1,
                "lowprec: a block holds a signed type of at most 8 bits");
  static constexpr int bits = format::total_bits;
  static constexpr int significant_bits = format::mantissa_bits + 1;
  static constexpr std::uint32_t max_exponent = format::max_exponent;
  static constexpr float largest = std::numeric_limits<T>::max();
};

template <>
struct block_element<std::int8_t> {
  static constexpr int bits = 8;
  static constexpr int significant_bits = 7;
  static constexpr std::uint32_t max_exponent = 6;
  static constexpr float largest = 127;
};

}  // namespace detail

/// The elements in a block of the Open Compute Project's MX formats, which are the default.
inline constexpr index_t block_length = 32;

/// Each `Length` elements share a `Scale`. A `TensorScale` of float multiplies all of those.
template <class Element, index_t Length, class Scale = float8_e8m0fnu, class TensorScale = void>
struct block_format {
  using element_type = Element;
  using scale = Scale;
  static constexpr index_t length = Length;
  static constexpr bool has_tensor_scale = !std::is_void_v<TensorScale>;

  static_assert(detail::block_element<Element>::bits <= 8);
  static_assert(Length >= 16 && Length <= 1024 && (Length & (Length - 1)) == 0,
                "lowprec: a block's length is a power of two from 16 to 1024");
  static_assert(element<Scale> && std::numeric_limits<Scale>::has_quiet_NaN,
                "lowprec: a block's scale is float or a lowprec number type that has a NaN");
  static_assert(
      !has_tensor_scale ||
          (std::same_as<TensorScale, float> && std::numeric_limits<Scale>::max_exponent <= 16),
      "lowprec: a tensor's scale is a float, and needs block scales of at most 5 exponent bits");
};

template <class Element>
using mx_blocks = block_format<Element, block_length>;
using nvfp4_blocks = block_format<float4_e2m1fn, 16, float8_e4m3fn, float>;
using int8_blocks = block_format<std::int8_t, 32, bfloat16>;
using fp8_blocks = block_format<float8_e4m3fn, 128, float>;

/// Which neighbours share a scale. An array's rows are its last axis, one after another.
enum class blocks { along_rows, down_columns, squares };

namespace detail {

// The scales are a row-major matrix with the values' shape, but for the axes that a block spans,
// which are `Length` times shorter.
template <index_t Length>
struct scale_grid {
  index_t rows;
  index_t columns;
  blocks direction;

  template <std::size_t Rank>
  static scale_grid of(const index_t (&shape)[Rank], blocks direction) {
    index_t rows = 1;
    for (std::size_t axis = 0; axis + 1 < Rank; ++axis) rows *= shape[axis];
    return {rows, shape[Rank - 1], direction};
  }

  LOWPREC_HOST_DEVICE bool spans_columns() const { return direction != blocks::down_columns; }
  LOWPREC_HOST_DEVICE bool spans_rows() const { return direction != blocks::along_rows; }

  LOWPREC_HOST_DEVICE index_t scale_columns() const {
    return spans_columns() ? ceil_div(columns, Length) : columns;
  }
  LOWPREC_HOST_DEVICE index_t scale_rows() const {
    return spans_rows() ? ceil_div(rows, Length) : rows;
  }
  LOWPREC_HOST_DEVICE index_t scales() const { return scale_rows() * scale_columns(); }
};

}  // namespace detail

/// How many scales the values need. A last block may be short. The default format is MX.
template <class Format = mx_blocks<float8_e4m3fn>, detail::any_view Values>
std::size_t block_count(const Values& values, blocks direction = blocks::along_rows) {
  return static_cast<std::size_t>(
      detail::scale_grid<Format::length>::of(values.shape(), direction).scales());
}

/// Contiguous or packed `values`, with a scale for each block. Made by `block_scaled`.
template <class Values, class Scale = const float8_e8m0fnu, index_t Length = block_length>
struct block_scaled_view {
  using format = block_format<typename Values::value_type, Length, std::remove_const_t<Scale>>;
  static constexpr std::size_t rank = Values::rank;

  Values values;
  array_view<Scale, 1> scales;
  blocks direction = blocks::along_rows;

  const auto& shape() const { return values.shape(); }

  /// To a view of const values or scales.
  template <class OtherValues, class OtherScale>
  operator block_scaled_view<OtherValues, OtherScale, Length>() const {
    return {values, scales, direction};
  }
};

}  // namespace lowprec
