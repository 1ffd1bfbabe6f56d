// The loader: brings a tile of an operand, of any type and layout, into shared memory.
#pragma once

#include <concepts>
#include <cstddef>

#include "lowprec/cuda/lanes.cuh"
#include "lowprec/cuda/product/matrices.cuh"
#include "lowprec/cuda/product/tile.cuh"
#include "lowprec/number/lane_io.hpp"

namespace lowprec::detail::cuda {

// A `bool` that is known when compiling.
template <bool Value>
struct always {
  LOWPREC_HOST_DEVICE constexpr operator bool() const { return Value; }
};

// The type that the arithmetic reads.
template <class A, class B>
using packed_type =
    std::conditional_t<std::same_as<A, float> && std::same_as<B, float>, float,
                       std::conditional_t<(std::same_as<A, half> || std::same_as<B, half>)&&fits_in<
                                              format_of<A>, formats::half> &&
                                              fits_in<format_of<B>, formats::half>,
                                          half, bfloat16>>;

// A value that the packed type cannot hold is a sum of so many bfloat16, each multiplied in its own
// turn. That is how float and half reach the tensor cores beside another type, with no bit lost.
template <class T, class Packed>
inline constexpr int pieces_of =
    fits_in<format_of<T>, format_of<Packed>> ? 1 : format_of<T>::mantissa_bits / 8 + 1;

template <class Lane>
LOWPREC_DETAIL_DEVICE Lane piece_of(Lane x, int piece) {
  const auto leading = [](const Lane& y) {
    return lane::from_bits(lane::to_bits(y) & 0xffff0000U);
  };
  for (; piece > 0; --piece) x = lane::select(lane::is_finite(x), x - leading(x), 0.0F);
  return lane::select(lane::is_nan(x), Lane(lane::from_bits(0x7fc00000U)), leading(x));
}

struct tile_origin {
  index_t group;
  index_t line;
  index_t depth;
  int piece;
};

// `ByLine` and `InChunks` are each `bool` or `always`. A source that is always in chunks spans
// less than 2^31 elements.
template <class Packed, class Source, class ByLine, class InChunks>
struct operand {
  using stored = typename Source::value_type;
  static constexpr int pieces = pieces_of<stored, Packed>;

  Source source;
  ByLine rows_are_lines;  // otherwise the source's rows are the steps of the sum
  InChunks in_chunks;     // a chunk of the tile is an aligned stretch of the source

  LOWPREC_HOST_DEVICE index_t lines() const {
    return rows_are_lines ? source.rows.count : source.columns.count;
  }
  LOWPREC_HOST_DEVICE index_t depth() const {
    return rows_are_lines ? source.columns.count : source.rows.count;
  }

  // Nothing like ldmatrix transposes floats, so they are turned as they are loaded.
  LOWPREC_HOST_DEVICE bool is_stored_by_line() const {
    return std::same_as<Packed, float> || rows_are_lines;
  }

  // The tile is whole once every thread's copies have been waited for.
  template <int Lines>
  LOWPREC_DETAIL_DEVICE void load(std::byte* tile, const tile_origin& origin) const {
    constexpr int rows_at_once = product_threads / row_chunks;
    if (in_chunks) {
      // Unrolled whole, it keeps each chunk's address in registers, which fp32's sums need.
      LOWPREC_DETAIL_UNROLL((std::same_as<Packed, float> ? 2 : Lines / rows_at_once))
      for (int row = 0; row < Lines; row += rows_at_once)
        copy_chunk(own_chunk(tile, origin, row), origin);
    } else {
      LOWPREC_DETAIL_UNROLL(1)
      for (int row = 0; row < Lines; row += rows_at_once)
        gather_chunk(own_chunk(tile, origin, row), origin);
    }
  }

 private:
  // In 64 bits, finding a tile's chunks takes more instructions than multiplying it.
  using index = std::conditional_t<std::same_as<InChunks, bool>, std::uint64_t, std::uint32_t>;
  static constexpr int length = chunk_length<Packed>;
  static constexpr bool copies_async =
      std::same_as<stored, Packed> && !Source::is_decoded && device::is_ampere_or_later;

  struct chunk {
    Packed* target;
    index group;
    index row;  // of the source
    index column;
  };

  LOWPREC_DETAIL_DEVICE chunk own_chunk(std::byte* tile, const tile_origin& origin,
                                        int first_row) const {
    const int row = first_row + device::thread() / row_chunks;
    const int number = device::thread() % row_chunks;
    const int square = first_row / tile_depth<Packed> * tile_depth<Packed>;
    const auto line =
        static_cast<index>(origin.line + (is_stored_by_line() ? row : square + number * length));
    const auto step =
        static_cast<index>(origin.depth + (is_stored_by_line() ? number * length : row - square));
    return {reinterpret_cast<Packed*>(chunk_at(tile, row, number)),
            static_cast<index>(origin.group), rows_are_lines ? line : step,
            rows_are_lines ? step : line};
  }

  LOWPREC_DETAIL_DEVICE const stored* address(found_element<index> found) const {
    return source.data + found.offset_or_zero();
  }

  // `count` neighbours, or zeros for what does not exist.
  LOWPREC_DETAIL_DEVICE thread_lanes::f32 read(found_element<index> first, int count) const {
    if constexpr (Source::is_decoded) {
      if (!first.exists) return 0.0F;
      return source.data.template load<thread_lanes>(first.offset_or_zero(), count);
    } else {
      return load_lanes<thread_lanes>(address(first), first.exists ? count : 0);
    }
  }

  LOWPREC_DETAIL_DEVICE void copy_chunk(const chunk& own, const tile_origin& origin) const {
    const auto first = source.find(own.group, own.row, own.column);
    if constexpr (copies_async) {
      device::copy_async<chunk_bytes>(own.target, address(first), first.exists);
    } else {
      store_chunk(own.target, read(first, length), origin.piece);
    }
  }

  LOWPREC_DETAIL_DEVICE void gather_chunk(const chunk& own, const tile_origin& origin) const {
    const bool turns = is_stored_by_line() != rows_are_lines;
    [[maybe_unused]] thread_lanes::f32 values = 0.0F;
    LOWPREC_DETAIL_UNROLL()
    for (int i = 0; i < length; ++i) {
      const auto found = source.find(own.group, own.row + static_cast<index>(turns ? i : 0),
                                     own.column + static_cast<index>(turns ? 0 : i));
      if constexpr (copies_async && sizeof(stored) == 4) {
        device::copy_async<4>(own.target + i, address(found), found.exists);
      } else if constexpr (Source::is_decoded) {
        values.v[i] = read(found, 1).v[0];
      } else {
        values.v[i] = found.exists ? float{*address(found)} : 0.0F;
      }
    }
    if constexpr (!copies_async || sizeof(stored) != 4)
      store_chunk(own.target, values, origin.piece);
  }

  LOWPREC_DETAIL_DEVICE static void store_chunk(Packed* target, const thread_lanes::f32& values,
                                                int piece) {
    store_lanes<thread_lanes>(target, pieces > 1 ? piece_of(values, piece) : values, length,
                              exact{});
  }
};

}  // namespace lowprec::detail::cuda
