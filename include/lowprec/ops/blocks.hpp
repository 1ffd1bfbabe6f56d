// Block formats, in which neighbouring elements share a scale.
#pragma once

#include <cstddef>
#include <type_traits>

#include "lowprec/number/limits.hpp"
#include "lowprec/ops/checks.hpp"
#include "lowprec/ops/packed.hpp"

namespace lowprec {

/// Each `Length` elements share a `Scale`.
template <index_t Length, class Scale = float8_e8m0fnu>
struct block_format {
  static_assert(Length >= 16 && Length <= 1024 && (Length & (Length - 1)) == 0,
                "lowprec: a block's length is a power of two from 16 to 1024");
  static_assert(element<Scale> && std::numeric_limits<Scale>::has_quiet_NaN,
                "lowprec: a block's scale is float or a lowprec number type that has a NaN");
  static constexpr index_t length = Length;
  using scale = Scale;
};

/// Of the MX formats of the Open Compute Project, which are the default.
inline constexpr index_t block_length = 32;
using mx_blocks = block_format<block_length, float8_e8m0fnu>;

/// Which neighbours share a scale. An array's rows are its last axis, one after another.
enum class blocks { along_rows, down_columns };

namespace detail {

// The scales are a row-major matrix with the values' shape, but for one axis being `Length` times
// shorter.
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

  LOWPREC_HOST_DEVICE bool runs_along_rows() const { return direction == blocks::along_rows; }

  LOWPREC_HOST_DEVICE index_t scale_columns() const {
    return runs_along_rows() ? ceil_div(columns, Length) : columns;
  }
  LOWPREC_HOST_DEVICE index_t scale_rows() const {
    return runs_along_rows() ? rows : ceil_div(rows, Length);
  }
  index_t scales() const { return scale_rows() * scale_columns(); }
};

}  // namespace detail

/// How many scales the values need. A last block may be short.
template <class Format = mx_blocks, detail::any_view Values>
std::size_t block_count(const Values& values, blocks direction = blocks::along_rows) {
  return static_cast<std::size_t>(
      detail::scale_grid<Format::length>::of(values.shape(), direction).scales());
}

/// Contiguous or packed `values`, with a scale for each block. Made by `block_scaled`.
template <class Values, class Scale = const float8_e8m0fnu, index_t Length = block_length>
struct block_scaled_view {
  using format = block_format<Length, std::remove_const_t<Scale>>;
  static constexpr std::size_t rank = Values::rank;

  Values values;
  array_view<Scale, 1> scales;
  blocks direction = blocks::along_rows;

  /// To a view of const values or scales.
  template <class OtherValues, class OtherScale>
  operator block_scaled_view<OtherValues, OtherScale, Length>() const {
    return {values, scales, direction};
  }
};

template <class Format = mx_blocks, detail::any_view Values, class Scale>
block_scaled_view<Values, Scale, Format::length> block_scaled(
    const Values& values, const array_view<Scale, 1>& scales,
    blocks direction = blocks::along_rows) {
  using format = detail::codes<detail::format_of<typename Values::value_type>>;
  static_assert(std::is_same_v<const Scale, const typename Format::scale>,
                "lowprec: block scales are lp::float8_e8m0fnu, or those of the lp::block_format "
                "that is named");
  static_assert(format::total_bits <= 8 && !format::is_scale && format::max_exponent >= 1,
                "lowprec: a block holds a signed type of at most 8 bits");
  if constexpr (detail::is_view<Values>)
    detail::check_contiguous("block_scaled", "the values", values);
  detail::check_contiguous("block_scaled", "the scales", scales);
  if (static_cast<std::size_t>(scales.size()) != block_count<Format>(values, direction)) {
    detail::fail("block_scaled", "values of shape ", detail::shape_text(values), " need ",
                 block_count<Format>(values, direction), " scales, not ", scales.size());
  }
  detail::check_apart("block_scaled", "the scales", scales, "the values",
                      detail::memory_of(values));
  return {values, scales, direction};
}

}  // namespace lowprec
