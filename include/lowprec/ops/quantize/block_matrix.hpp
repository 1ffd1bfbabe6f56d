// A matrix in a block format, with its memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/ops/quantize/quantize_blocks.hpp"

namespace lowprec {

/// Owns the values, packed if they have 4 or 6 bits, and their scales. It starts as zeros.
template <class Format, class Exec = parallel>
class block_matrix {
  using value = typename Format::element_type;
  static constexpr int bits = detail::block_element<value>::bits;
  static constexpr bool is_packed = bits == 4 || bits == 6;

 public:
  block_matrix(extent rows, extent columns, blocks direction = blocks::along_rows,
               const Exec& exec = {})
      : grid_{rows, columns, direction},
        values_(bytes_for(detail::size_of<std::uint8_t>({index_t{rows}, index_t{columns}})), exec),
        scales_(grid_.scales(), exec),
        tensor_scale_(Format::has_tensor_scale ? 1 : 0, exec) {
    values_in(*this);  // which refuses rows that do not fill whole bytes
  }

  /// For `quantize`, `dequantize` and `gemm`.
  auto view() { return view_of(*this); }
  auto view() const { return view_of(*this); }

  index_t rows() const { return grid_.rows; }
  index_t columns() const { return grid_.columns; }
  std::size_t bytes() const { return values_.bytes() + scales_.bytes() + tensor_scale_.bytes(); }
  const Exec& executor() const { return values_.executor(); }

  /// As "values", "scales" and "tensor_scale".
  LOWPREC_DETAIL_SETUP void list_state(state_list& state) { list_state(state, ""); }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state, const std::string& prefix) {
    auto& entries = state.table().entries;
    const std::size_t first = entries.size();
    state.add(named(prefix + "values", values_in(*this), executor()),
              named(prefix + "scales",
                    lowprec::view(scales_.data(), grid_.scale_rows(), grid_.scale_columns()),
                    executor()));
    if (Format::has_tensor_scale) state.add(named(prefix + "tensor_scale", tensor_scale_));
    for (std::size_t i = first; i < entries.size(); ++i) entries[i].keeps_type = true;
    // A checkpoint must name the format, because another one can have arrays of the same shapes.
    state.table().add_setting(prefix + "blocks", {description(), detail::setting_role::encoding});
  }

 private:
  static index_t bytes_for(index_t size) {
    return is_packed ? detail::ceil_div(size * bits, 8) : size;
  }

  template <class Self>
  static auto values_in(Self& self) {
    if constexpr (is_packed) {
      return packed<value>(lowprec::view(self.values_), self.rows(), self.columns());
    } else {
      return lowprec::view(self.values_.data(), self.rows(), self.columns());
    }
  }

  template <class Self>
  static auto view_of(Self& self) {
    return detail::blocks_over<Format>(values_in(self), lowprec::view(self.scales_),
                                       self.tensor_scale_.data(), self.grid_.direction);
  }

  std::string description() const {
    const auto name = [](detail::number_kind kind) {
      if (kind.exponent_bits > 0)
        return detail::text_of("e", kind.exponent_bits, "m", kind.mantissa_bits);
      return std::string(kind.family == 'f' ? "float" : "int8");
    };
    return detail::text_of(
        name(detail::kind_of<value>()), " under ", name(detail::kind_of<typename Format::scale>()),
        Format::has_tensor_scale ? " and float" : "", ", ", grid_.spans_rows() ? Format::length : 1,
        " x ", grid_.spans_columns() ? Format::length : 1);
  }

  detail::scale_grid<Format::length> grid_;
  buffer<std::conditional_t<is_packed, std::uint8_t, value>, Exec> values_;
  buffer<typename Format::scale, Exec> scales_;
  buffer<float, Exec> tensor_scale_;
};

}  // namespace lowprec
