// The matrices that a product reads and writes: strided ones, tensors, and the patches of images.
//
// Each has a `value_type`, `data`, and axes `groups`, `rows` and `columns`. An element is found in
// two parts, so that a main loop repeats only one of them: `part_for(is_row, i)` is all that
// depends on a row alone or a column alone, and `join` takes one of each, in either order. They
// compute in an unsigned `Index`, which may wrap around: 32 bits will do for a `span()` below 2^31.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "lowprec/core/divisor.hpp"
#include "lowprec/cuda/device.cuh"
#include "lowprec/ops/machinery/window.hpp"
#include "lowprec/ops/quantize/decoded.hpp"

namespace lowprec::detail::cuda {

template <class Index>
struct found_element {
  Index offset;  // always that of an element, so that no address needs a second look
  bool exists;   // otherwise it lies past an edge or in the padding, and counts as zero

  LOWPREC_DETAIL_DEVICE void hold() { device::hold(offset); }

  LOWPREC_HOST_DEVICE auto signed_offset() const {
    return static_cast<std::make_signed_t<Index>>(offset);
  }
};

// An axis with one stride.
struct plain_axis {
  index_t count;
  index_t stride;

  template <class Index>
  LOWPREC_HOST_DEVICE Index offset(Index i) const {
    return i * static_cast<Index>(stride);
  }
  index_t span() const { return count * larger(magnitude(stride), 1); }
  // How many elements from the ith on are `step()` apart.
  LOWPREC_HOST_DEVICE index_t run_from(index_t i) const { return count - i; }
  LOWPREC_HOST_DEVICE index_t step() const { return stride; }
  bool has_strides_of(index_t n) const { return count <= 1 || stride % n == 0; }
  bool has_chunks_of(index_t n) const { return stride == 1 && count % n == 0; }
};

// Three axes of a tensor, counted through as one.
class folded_axis {
 public:
  // Leaves room below 2^31 for a tile to run over the edge.
  static constexpr index_t most = 2'000'000'000;

  struct coordinates {
    std::uint32_t outer;
    std::uint32_t middle;
    std::uint32_t inner;
  };

  index_t count;

  folded_axis(plain_axis outer, plain_axis middle, plain_axis inner)
      : count(outer.count * middle.count * inner.count),
        outer_(outer),
        middle_(middle),
        inner_(inner) {
    if (count > most)
      fail("conv2d", "a GPU takes at most ", most,
           " pixels in a batch, or weights in a filter, not ", count);
    if (count == 0) return;
    by_middle_ = divisor(middle.count);
    by_inner_ = divisor(inner.count);
  }

  explicit folded_axis(plain_axis only) : folded_axis({1, 0}, {1, 0}, only) {}

  // The same offsets in the longest runs, for an axis whose coordinates nobody asks for.
  folded_axis merged() const {
    const auto continues = [](plain_axis outer, plain_axis inner) {
      return outer.count == 1 || inner.count == 1 || outer.stride == inner.count * inner.stride;
    };
    const auto joined = [](plain_axis outer, plain_axis inner) {
      return plain_axis{outer.count * inner.count, inner.count == 1 ? outer.stride : inner.stride};
    };
    if (!continues(middle_, inner_)) return *this;
    const plain_axis rest = joined(middle_, inner_);
    return continues(outer_, rest) ? folded_axis(joined(outer_, rest))
                                   : folded_axis({1, 0}, outer_, rest);
  }

  template <class Index>
  LOWPREC_HOST_DEVICE coordinates split(Index number) const {
    const auto i = static_cast<std::uint32_t>(number);
    const std::uint32_t rest = by_inner_.quotient(i);
    const std::uint32_t outer = by_middle_.quotient(rest);
    return {outer, rest - outer * static_cast<std::uint32_t>(middle_.count),
            i - rest * static_cast<std::uint32_t>(inner_.count)};
  }

  template <class Index>
  LOWPREC_HOST_DEVICE Index offset(Index i) const {
    const coordinates at = split(i);
    return outer_.offset<Index>(at.outer) + middle_.offset<Index>(at.middle) +
           inner_.offset<Index>(at.inner);
  }
  index_t span() const { return outer_.span() + middle_.span() + inner_.span(); }
  LOWPREC_HOST_DEVICE index_t run_from(index_t i) const { return inner_.count - split(i).inner; }
  LOWPREC_HOST_DEVICE index_t step() const { return inner_.stride; }

  bool has_strides_of(index_t n) const {
    return outer_.has_strides_of(n) && middle_.has_strides_of(n) && inner_.has_strides_of(n);
  }
  bool has_chunks_of(index_t n) const {
    return outer_.has_strides_of(n) && middle_.has_strides_of(n) && inner_.has_chunks_of(n);
  }

 private:
  plain_axis outer_;
  plain_axis middle_;
  plain_axis inner_;
  divisor by_middle_;
  divisor by_inner_;
};

template <class View>
using data_of = std::remove_cvref_t<decltype(std::declval<const View&>().data())>;

// `Data` is a pointer or a decoder.
template <class Data, class Axis>
struct matrix {
  static constexpr bool is_decoded = is_decoder<Data>;
  using value_type = decoded_type<std::remove_const_t<std::remove_pointer_t<Data>>>;

  Data data;
  Axis rows;
  Axis columns;
  plain_axis groups = {1, 0};

  template <class Index>
  using part = found_element<Index>;

  template <class Index>
  LOWPREC_DETAIL_DEVICE part<Index> part_for(bool is_row, Index i) const {
    const Axis axis = is_row ? rows : columns;
    const bool exists = i < static_cast<Index>(axis.count);
    return {axis.offset(exists ? i : 0), exists};
  }

  template <class Index>
  LOWPREC_DETAIL_DEVICE static found_element<Index> join(part<Index> a, part<Index> b) {
    return {a.offset + b.offset, a.exists && b.exists};
  }

  index_t span() const { return groups.span() + rows.span() + columns.span(); }

  // Whether every `n` columns of a row are neighbours in memory, and aligned as one.
  bool has_chunks_of(index_t n) const {
    if (!groups.has_strides_of(n) || !rows.has_strides_of(n) || !columns.has_chunks_of(n))
      return false;
    if constexpr (is_decoded) {
      return data.grid.columns % n == 0;
    } else {
      return reinterpret_cast<std::intptr_t>(data) % (n * index_t{sizeof *data}) == 0;
    }
  }
};

// One axis of a window, as window_axis::read_by, in the 32-bit arithmetic that a GPU is quick at.
//
// To divide by the spacing, it multiplies by the inverse of its odd factor modulo 2^32, and rotates
// the other factor out. That gives the quotient if there is no remainder, and otherwise a number
// past the end of any source (Hacker's Delight, 10-17). So a position's term and a tap's just add.
class sliding_axis {
  using word = std::uint32_t;

 public:
  sliding_axis(const window_axis& window, index_t source_stride)
      : source_{window.source, source_stride},
        twos_(static_cast<word>(std::countr_zero(static_cast<word>(window.divisor)))) {
    const word odd = static_cast<word>(window.divisor) >> twos_;
    word inverse = odd;  // right in three bits, and each of Newton's steps doubles that
    while (odd * inverse != 1) inverse *= 2 - odd * inverse;
    stride_ = static_cast<word>(window.stride) * inverse;
    padding_ = static_cast<word>(window.padding) * inverse;
    dilation_ = static_cast<word>(window.dilation) * inverse;
  }

  LOWPREC_DETAIL_DEVICE word of_position(word i) const { return i * stride_ - padding_; }
  LOWPREC_DETAIL_DEVICE word of_tap(word i) const { return i * dilation_; }

  template <class Index>
  LOWPREC_DETAIL_DEVICE found_element<Index> find(word terms) const {
    const word coordinate = terms >> twos_ | terms << (-twos_ & 31U);
    const bool exists = coordinate < static_cast<word>(source_.count);
    return {source_.offset<Index>(exists ? coordinate : 0), exists};
  }

  index_t span() const { return source_.span(); }
  bool has_strides_of(index_t n) const { return source_.has_strides_of(n); }

 private:
  plain_axis source_;
  word twos_;
  word stride_;
  word padding_;
  word dilation_;
};

// A row for each position of a window, and a column for each tap and channel. The base's axes hold
// the strides of images and channels, and the window adds those of the pixels.
template <class Data>
struct patches : matrix<Data, folded_axis> {
  using base = matrix<Data, folded_axis>;
  sliding_axis down;
  sliding_axis across;

  template <class Index>
  struct part : found_element<Index> {
    std::uint32_t down;
    std::uint32_t across;

    LOWPREC_DETAIL_DEVICE void hold() {
      device::hold(this->offset);
      device::hold(down);
      device::hold(across);
    }
  };

  template <class Index>
  LOWPREC_DETAIL_DEVICE part<Index> part_for(bool is_row, Index i) const {
    const auto rest = base::part_for(is_row, i);
    const auto at = (is_row ? this->rows : this->columns).split(rest.exists ? i : 0);
    if (is_row) return {rest, down.of_position(at.middle), across.of_position(at.inner)};
    return {rest, down.of_tap(at.outer), across.of_tap(at.middle)};
  }

  template <class Index>
  LOWPREC_DETAIL_DEVICE found_element<Index> join(part<Index> a, part<Index> b) const {
    const auto pixel = base::template join<Index>(down.find<Index>(a.down + b.down),
                                                  across.find<Index>(a.across + b.across));
    return base::template join<Index>(base::template join<Index>(a, b), pixel);
  }

  index_t span() const { return base::span() + down.span() + across.span(); }

  bool has_chunks_of(index_t n) const {
    return base::has_chunks_of(n) && down.has_strides_of(n) && across.has_strides_of(n);
  }
};

}  // namespace lowprec::detail::cuda
