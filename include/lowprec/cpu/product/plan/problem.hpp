// What a plan is made from: the shapes of a product, and the units that its types allow.
#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "lowprec/cpu/product/plan/limits.hpp"
#include "lowprec/cpu/product/plan/units.hpp"
#include "lowprec/ops/conv.hpp"
#include "lowprec/ops/gemm.hpp"

namespace lowprec::detail::cpu {

// The units that are exact enough for a product, besides fp32.
struct allowed_units {
  bool bf16 = false;
  bool int16 = false;
  bool int8 = false;

  template <class Matmul, class A, class B>
  static constexpr allowed_units of() {
    return {fits_in<format_of<A>, formats::bfloat16> && fits_in<format_of<B>, formats::bfloat16>,
            !std::same_as<Matmul, as_stored>, std::same_as<Matmul, block_int8>};
  }

  constexpr bool suit_tiles() const { return bf16 || int8; }

  constexpr bool has(packed_type element) const {
    const bool each[] = {true, bf16, int16, int8};
    return each[static_cast<int>(element)];
  }
};

// `blocks` and `fp4_blocks` are the decoded operands that block GEMV can read: their blocks lie
// along rows of whole dwords.
enum class storage_kind { array, decoded, blocks, fp4_blocks, prepacked, int8 };

template <class View>
storage_kind storage_of(const View& array) {
  if constexpr (is_view<View>) {
    return storage_kind::array;
  } else {
    const auto& source = array.data();
    if (source.scales == nullptr || !source.grid.spans_columns() || source.grid.columns % 8 != 0)
      return storage_kind::decoded;
    return holds_nibbles<std::remove_cvref_t<decltype(source)>> ? storage_kind::fp4_blocks
                                                                : storage_kind::blocks;
  }
}

// A view without its memory and its type.
template <std::size_t Rank>
struct operand_shape {
  index_t extents[Rank];
  index_t strides[Rank];
  index_t element_bytes;
  storage_kind storage;
  bool is_contiguous;
  bool is_bfloat16 = false;
  bool is_float = false;

  template <class View>
  static operand_shape of(const View& array) {
    operand_shape made{{},
                       {},
                       sizeof(typename View::value_type),
                       storage_of(array),
                       Rank == 4 && array.is_contiguous(),
                       std::same_as<View, array_view<const bfloat16, Rank>>,
                       std::same_as<View, array_view<const float, Rank>>};
    for (std::size_t axis = 0; axis < Rank; ++axis) {
      made.extents[axis] = array.extent(axis);
      made.strides[axis] = array.stride(axis);
    }
    return made;
  }

  index_t extent(std::size_t axis) const { return extents[axis]; }
  index_t stride(std::size_t axis) const { return strides[axis]; }
  operand_shape transposed() const {
    operand_shape turned = *this;
    std::swap(turned.extents[0], turned.extents[1]);
    std::swap(turned.strides[0], turned.strides[1]);
    return turned;
  }
  bool is_array() const { return storage == storage_kind::array; }
};

// The operands that all products of a batch read.
struct reused_operands {
  bool a = false;
  bool b = false;
};

// The element type of both operands, if they have the same.
enum class shared_type { none, bfloat16, other };

template <class A, class B>
inline constexpr shared_type shared_type_of =
    !std::same_as<A, B> ? shared_type::none
                        : (std::same_as<A, bfloat16> ? shared_type::bfloat16 : shared_type::other);

// Whether a bf16 unit could multiply A by the codes of B, but not by its values.
template <class A, class B>
concept meets_codes =
    !is_view<B> && fits_in<format_of<typename A::value_type>, formats::bfloat16> &&
    std::same_as<typename B::value_type, float> && requires(const B& b) {
  requires std::is_pointer_v<decltype(b.source.codes)>;
};

// A is m by k, and B is n by k: transposed, as in CuTe.
struct gemm_problem {
  operand_shape<2> a;
  operand_shape<2> b;
  index_t batch;
  allowed_units allowed;
  reused_operands reused{};
  shared_type type = shared_type::none;
  bool takes_c_transposed = false;  // C is column-major, and its epilogue reads no position
  index_t b_block_length = 0;       // if A `meets_codes` of B

  // Not inlined, so that products which differ only in their epilogues share it.
  template <class Matmul, class A, class B>
  [[gnu::noinline]] static gemm_problem of(const A& a, const B& b,
                                           const batch_strides& batch = {}) {
    using of_a = typename A::value_type;
    using of_b = typename B::value_type;
    index_t length = 0;
    if constexpr (meets_codes<A, B>) length = decltype(b.source)::length;
    return {operand_shape<2>::of(a),
            operand_shape<2>::of(b).transposed(),
            batch.count,
            allowed_units::of<Matmul, of_a, of_b>(),
            {batch.count > 1 && batch.a == 0, batch.count > 1 && batch.b == 0},
            shared_type_of<of_a, of_b>,
            false,
            length};
  }
};

// The pixels that are copied or listed for a block of positions, with room for another row and for
// whole tiles.
inline index_t padded_height(const window_axis& down, index_t rows) { return down.reach(rows + 1); }
inline index_t padded_width(const window_axis& across, index_t columns) {
  return across.reach(round_up(columns, tile_pixels));
}

// x, w and y stand for their gradients too.
struct conv_problem {
  conv_pass pass;
  conv_geometry geometry;
  operand_shape<4> x;
  operand_shape<4> w;
  operand_shape<4> y;
  allowed_units allowed;

  // A is the tensor that the window slides over, B the other operand, and C the output.
  template <conv_pass Pass, class Matmul, class A, class B, class C>
  static conv_problem of(const conv_geometry& geometry, const A& a, const B& b, const C& c) {
    using shape = operand_shape<4>;
    const shape shapes[] = {shape::of(a), shape::of(b), shape::of(c)};
    constexpr conv_roles roles = roles_in(Pass);
    constexpr auto units =
        allowed_units::of<Matmul, typename A::value_type, typename B::value_type>();
    return {Pass, geometry, shapes[roles.x], shapes[roles.w], shapes[roles.y], units};
  }

  bool is_wgrad() const { return pass == conv_pass::backward_weights; }
  // The tensor that the window slides over, and the one with a pixel for each of its positions.
  const operand_shape<4>& source() const { return pass == conv_pass::backward_data ? y : x; }
  const operand_shape<4>& at_positions() const { return pass == conv_pass::backward_data ? x : y; }

  // The window whose patches the pass multiplies.
  window_axis down() const { return as_read(geometry.vertical); }
  window_axis across() const { return as_read(geometry.horizontal); }

  // The same as if each channel of x were a pixel, which holds without dilation.
  window_axis across_elements() const {
    const window_axis& axis = geometry.horizontal;
    const index_t c = x.extent(3);
    return {axis.source * c, axis.positions,   axis.taps * c,
            axis.stride * c, axis.padding * c, axis.dilation};
  }

 private:
  window_axis as_read(const window_axis& axis) const {
    return pass == conv_pass::backward_data ? axis.transposed() : axis;
  }
};

}  // namespace lowprec::detail::cpu
