// Arrays whose elements stand for themselves times a scale, and how products take them.
#pragma once

#include <concepts>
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
                "lowprec: scaled takes scales of float; for e8m0 scales, use block_scaled");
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

namespace detail {

// Checks the arguments of `block_scaled`. It ignores `of_tensor` for a format without that scale.
template <class Format, class Values, class Scale, class TensorScale>
auto blocks_over(const Values& values, const array_view<Scale, 1>& scales,
                 [[maybe_unused]] TensorScale* of_tensor, blocks direction) {
  static_assert(
      std::same_as<const Scale, const typename Format::scale>,
      "lowprec: the scales must have the block_format's scale type, by default lp::float8_e8m0fnu");
  static_assert(std::same_as<typename Values::value_type, typename Format::element_type>,
                "lowprec: the values must have the block_format's element type");
  if constexpr (is_view<Values>) check_contiguous("block_scaled", "the values", values);
  check_contiguous("block_scaled", "the scales", scales);
  if (static_cast<std::size_t>(scales.size()) != block_count<Format>(values, direction)) {
    fail("block_scaled", "values of shape ", shape_text(values), " need ",
         block_count<Format>(values, direction), " scales, not ", scales.size());
  }
  detail::check_apart("block_scaled", "the scales", scales, "the values", memory_of(values));
  block_scaled_view<Values, Scale, Format::length> in_blocks{values, scales, direction};
  if constexpr (Format::has_tensor_scale) {
    using element_type = typename Values::element_type;
    return scaled_view<element_type, Values::rank, TensorScale, decltype(in_blocks)>{
        in_blocks, view(of_tensor, 1)};
  } else {
    return in_blocks;
  }
}

}  // namespace detail

/// With a scale for each block. The default format is MX.
template <class Format = void, detail::any_view Values, class Scale>
auto block_scaled(const Values& values, const array_view<Scale, 1>& scales,
                  blocks direction = blocks::along_rows) {
  using format =
      std::conditional_t<std::is_void_v<Format>, mx_blocks<typename Values::value_type>, Format>;
  static_assert(
      !format::has_tensor_scale,
      "lowprec: this format has a tensor scale; pass a pointer to it after the block scales");
  return detail::blocks_over<format>(values, scales, static_cast<float*>(nullptr), direction);
}

/// Blocks under a scale for the whole tensor, as in NVFP4.
template <class Format, detail::any_view Values, class Scale, class TensorScale>
auto block_scaled(const Values& values, const array_view<Scale, 1>& scales,
                  TensorScale* tensor_scale, blocks direction = blocks::along_rows) {
  static_assert(
      Format::has_tensor_scale && std::is_same_v<const TensorScale, const float>,
      "lowprec: pass a tensor's scale only with a format that has one, and as a pointer to float");
  return detail::blocks_over<Format>(values, scales, tensor_scale, direction);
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
