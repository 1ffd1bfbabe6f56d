// Arrays whose elements stand for themselves times a scale, and how products take them.
#pragma once

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/epilogue.hpp"
#include "lowprec/ops/quantize/decoded.hpp"

namespace lowprec {

/// `values` with one scale, or with one for each index of `axis`. Made by `scaled`.
template <class T, std::size_t Rank, class Scale = const float, class Values = array_view<T, Rank>>
struct scaled_view {
  using element_type = T;
  static constexpr std::size_t rank = Rank;

  Values values;
  array_view<Scale, 1> scales;
  std::size_t axis = 0;

  bool is_per_tensor() const { return scales.size() == 1; }
};

/// With one scale for the tensor, or one for each row: each index of the first axis.
template <detail::any_view Values, class Scale>
auto scaled(const Values& values, const array_view<Scale, 1>& scales) {
  static_assert(std::is_same_v<const Scale, const float>,
                "lowprec: scales are floats; block_scaled takes e8m0");
  const index_t rows = detail::is_packed<Values> && Values::rank == 1 ? 1 : values.extent(0);
  if (scales.size() != 1 && scales.size() != rows) {
    detail::fail("scaled", "values of shape ", detail::shape_text(values), " need 1 scale or ",
                 rows, ", not ", scales.size());
  }
  return scaled_view<typename Values::element_type, Values::rank, Scale, Values>{values, scales};
}

/// With the one scale that `scale` points to, in the executor's memory.
template <detail::any_view Values, class Scale>
auto scaled(const Values& values, Scale* scale) {
  return scaled(values, view(scale, 1));
}

/// Blocks under a scale for the whole tensor, as in NVFP4.
template <class Format, detail::any_view Values, class Scale, class TensorScale>
auto block_scaled(const Values& values, const array_view<Scale, 1>& scales,
                  TensorScale* tensor_scale, blocks direction = blocks::along_rows) {
  static_assert(Format::has_tensor_scale && std::is_same_v<const TensorScale, const float>,
                "lowprec: a tensor's scale is a float, and only for a format that has one");
  const auto in_blocks = detail::checked_blocks<Format>(values, scales, direction);
  return scaled_view<typename Values::element_type, Values::rank, TensorScale,
                     std::remove_const_t<decltype(in_blocks)>>{in_blocks, view(tensor_scale, 1)};
}

/// The scales of rows become those of columns.
template <class T, class Scale, class Values>
auto transposed(const scaled_view<T, 2, Scale, Values>& matrix) {
  const auto values = transposed(matrix.values);
  return scaled_view<T, 2, Scale, std::remove_const_t<decltype(values)>>{values, matrix.scales,
                                                                         1 - matrix.axis};
}

namespace detail {

template <class T>
inline constexpr bool is_scaled = false;
template <class T, std::size_t Rank, class Scale, class Values>
inline constexpr bool is_scaled<scaled_view<T, Rank, Scale, Values>> = true;

template <class A, class B>
concept either_scaled = is_scaled<A> || is_scaled<B>;

template <class Operand>
const auto& values_of(const Operand& operand) {
  if constexpr (is_scaled<Operand>) {
    return operand.values;
  } else {
    return operand;
  }
}

// The scales of an operand, as the rows or the columns of a product meet them.
struct line_scales {
  const float* first = nullptr;  // null for an operand without any
  index_t stride = 0;            // 0 for one scale
  index_t repeats = 1;           // neighbouring lines that share a scale

  LOWPREC_LANEWISE float of(index_t line) const {
    if (first == nullptr) return 1;
    return stride == 0 ? *first : first[line / repeats * stride];
  }
};

inline constexpr std::size_t no_axis = ~std::size_t{0};

// Scales can be taken out of a sum only if they vary along `free_axis` or not at all.
template <class Exec, class Operand, class Output>
line_scales checked_scales(std::string_view operation, const Exec& exec, std::string_view name,
                           const Operand& operand, std::size_t free_axis, const Output& output,
                           index_t repeats = 1) {
  if constexpr (is_scaled<Operand>) {
    check_operand(operation, exec, "the scales", operand.scales, "the output", output);
    if (operand.is_per_tensor()) return {operand.scales.data()};
    if (operand.axis != free_axis) {
      fail(operation, name, " ", shape_text(operand.values), " has a scale for each index of axis ",
           operand.axis, ", which is summed over; give it one scale");
    }
    return {operand.scales.data(), operand.scales.stride(0), repeats};
  } else {
    return {};
  }
}

// The epilogue that puts both operands' scales back.
struct rescale {
  static constexpr bool lanewise = true;
  line_scales rows;
  line_scales columns;

  template <class Lane, class Site>
  LOWPREC_LANEWISE Lane operator()(const Lane& sum, const Site& site) const {
    const float of_row = rows.of(site.row());
    if (columns.stride == 0) return sum * of_row * columns.of(0);
    const float* first = columns.first + site.column() * columns.stride;
    return sum * of_row * gather_lanes<typename Site::isa>(first, columns.stride, site.count());
  }
};

template <class Epilogue>
chain<rescale, std::decay_t<const Epilogue&>> rescaled(line_scales rows, line_scales columns,
                                                       const Epilogue& then) {
  return {{rows, columns}, then};
}

}  // namespace detail
}  // namespace lowprec
