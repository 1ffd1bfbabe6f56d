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

// `ByLine` and `InChunks` are each `bool` or `always`. A source that is in chunks spans less than
// 2^31 elements.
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

  // Nothing like ldmatrix transposes floats, so they are transposed as they are loaded.
  LOWPREC_HOST_DEVICE bool is_stored_by_line() const {
    return std::same_as<Packed, float> || rows_are_lines;
  }

  // In 64 bits, finding a tile's chunks takes more instructions than multiplying it.
  using index = std::uint32_t;
  using part = typename Source::template part<index>;
  static constexpr int rows_at_once = product_threads / row_chunks;

  // The lines of a thread's chunks, which are the same in every tile of a block.
  template <int Lines>
  struct own_lines {
    part parts[Lines / rows_at_once];
    std::uint32_t existing = 0;  // a bit for each, because a thread has few predicate registers

    LOWPREC_DETAIL_DEVICE part operator[](int i) const {
      part found = parts[i];
      found.exists = (existing >> i & 1U) != 0;
      return found;
    }
  };

  template <int Lines>
  LOWPREC_DETAIL_DEVICE own_lines<Lines> find_lines(index_t group, index_t first_line) const {
    own_lines<Lines> own;
    LOWPREC_DETAIL_UNROLL()
    for (int i = 0; i < Lines / rows_at_once; ++i) {
      own.parts[i] = line_part<index>(group, first_line + own_chunk(i * rows_at_once).line);
      own.existing |= std::uint32_t{own.parts[i].exists} << i;
      if (rows_are_lines) own.parts[i].hold();  // otherwise most of them are the same
    }
    device::hold(own.existing);
    return own;
  }

  // The tile is whole once every thread's copies have been waited for.
  template <int Lines>
  LOWPREC_DETAIL_DEVICE void load(std::byte* tile, const tile_origin& origin,
                                  const own_lines<Lines>& own) const {
    if constexpr (std::same_as<InChunks, bool>) {
      if (!in_chunks) return gather<Lines>(tile, origin);
    }
    LOWPREC_DETAIL_UNROLL()
    for (int row = 0; row < Lines; row += rows_at_once) {
      Packed* const target = own_chunk(0).in(tile) + row * tile_depth<Packed>;
      const auto first = source.template join<index>(
          own[row / rows_at_once], step_part<index>(origin.depth + own_chunk(row).step));
      if constexpr (copies_async) {
        device::copy_async<chunk_bytes>(target, address(first), first.exists);
      } else {
        store_chunk(target, read(first, length), origin.piece);
      }
    }
  }

 private:
  static constexpr int length = chunk_length<Packed>;
  static constexpr bool copies_async =
      std::same_as<stored, Packed> && !Source::is_decoded && device::is_ampere_or_later;

  // Where it lies in a tile, and which of the tile's elements is its first.
  struct chunk {
    int row;
    int number;
    int line;
    int step;

    LOWPREC_DETAIL_DEVICE Packed* in(std::byte* tile) const {
      return thread_lanes::aligned(reinterpret_cast<Packed*>(chunk_at(tile, row, number)));
    }
  };

  // `square` is the first row of the square that it lies in.
  LOWPREC_DETAIL_DEVICE chunk chunk_of(int square, int row, int number) const {
    if (is_stored_by_line()) return {square + row, number, square + row, number * length};
    return {square + row, number, square + number * length, row};
  }

  LOWPREC_DETAIL_DEVICE chunk own_chunk(int first_row) const {
    const int row = first_row % tile_depth<Packed>;
    return chunk_of(first_row - row, row + device::thread() / row_chunks,
                    device::thread() % row_chunks);
  }

  template <class Index>
  LOWPREC_DETAIL_DEVICE auto line_part(index_t group, index_t line) const {
    auto found = source.part_for(rows_are_lines, static_cast<Index>(line));
    found.offset += source.groups.offset(static_cast<Index>(group));
    return found;
  }

  template <class Index>
  LOWPREC_DETAIL_DEVICE auto step_part(index_t step) const {
    return source.part_for(!rows_are_lines, static_cast<Index>(step));
  }

  LOWPREC_DETAIL_DEVICE const stored* address(const auto& found) const {
    return source.data + found.signed_offset();
  }

  // `count` neighbours, or zeros for what does not exist.
  LOWPREC_DETAIL_DEVICE thread_lanes::f32 read(const auto& first, int count) const {
    if constexpr (Source::is_decoded) {
      if (!first.exists) return 0.0F;
      return source.data.template load<thread_lanes>(first.signed_offset(), count);
    } else {
      return load_lanes<thread_lanes>(address(first), first.exists ? count : 0);
    }
  }

  // Element by element. Rows may be as short as the nine taps of a first layer, so the threads
  // share only the chunks that hold something, and clear the rest.
  template <int Lines>
  LOWPREC_DETAIL_DEVICE void gather(std::byte* tile, const tile_origin& origin) const {
    static_assert(std::same_as<Packed, float> || Lines == tile_depth<Packed>);
    const index_t left = is_stored_by_line() ? depth() - origin.depth : lines() - origin.line;
    const int halvings = left <= 2 * length ? 2 : left <= 4 * length ? 1 : 0;
    const int used = row_chunks >> halvings;
    const int number = device::thread() & (used - 1);
    LOWPREC_DETAIL_UNROLL(1)
    for (int row = (device::thread() << halvings) / row_chunks; row < Lines;
         row += rows_at_once << halvings) {
      LOWPREC_DETAIL_UNROLL(1)
      for (int unused = number + used; unused < row_chunks; unused += used)
        store_chunk(chunk_of(0, row, unused).in(tile), 0.0F, 0);
      gather_chunk(tile, chunk_of(0, row, number), origin);
    }
  }

  LOWPREC_DETAIL_DEVICE void gather_chunk(std::byte* tile, const chunk& own,
                                          const tile_origin& origin) const {
    using wide = std::uint64_t;
    [[maybe_unused]] thread_lanes::f32 values = 0.0F;
    LOWPREC_DETAIL_UNROLL()
    for (int i = 0; i < length; ++i) {
      const int down = is_stored_by_line() ? i : 0;
      const auto found = source.template join<wide>(
          line_part<wide>(origin.group, origin.line + own.line + i - down),
          step_part<wide>(origin.depth + own.step + down));
      if constexpr (copies_async && sizeof(stored) == 4) {
        device::copy_async<4>(own.in(tile) + i, address(found), found.exists);
      } else if constexpr (Source::is_decoded) {
        values.v[i] = read(found, 1).v[0];
      } else {
        values.v[i] = found.exists ? float{*address(found)} : 0.0F;
      }
    }
    if constexpr (!copies_async || sizeof(stored) != 4)
      store_chunk(own.in(tile), values, origin.piece);
  }

  LOWPREC_DETAIL_DEVICE static void store_chunk(Packed* target, const thread_lanes::f32& values,
                                                int piece) {
    store_lanes<thread_lanes>(target, pieces > 1 ? piece_of(values, piece) : values, length,
                              exact{});
  }
};

}  // namespace lowprec::detail::cuda
