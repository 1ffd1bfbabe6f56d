// The matrices that a product reads and writes: strided ones, tensors, and the patches of images.
//
// Each has a `value_type`, `data`, axes `rows` and `columns`, and `find(group, row, column)`. That
// has no branches, so the compiler hoists from the main loop what depends on only one of the two.
// It computes in an unsigned `Index`, which may wrap around: 32 bits will do for a `span()` below
// 2^31.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lowprec/core/divisor.hpp"
#include "lowprec/cuda/device.cuh"
#include "lowprec/ops/decoded.hpp"
#include "lowprec/ops/window.hpp"

namespace lowprec::detail::cuda {

template <class Index>
struct found_element {
  Index offset;
  bool exists;  // otherwise it lies past an edge or in the padding, and counts as zero

  LOWPREC_HOST_DEVICE auto offset_or_zero() const {
    return static_cast<std::make_signed_t<Index>>(exists ? offset : 0);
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
      fail("conv2d", "on a GPU, a tensor has at most ", most, " pixels or weights per filter, not ",
           count);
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
  LOWPREC_DETAIL_DEVICE found_element<Index> find(Index group, Index row, Index column) const {
    return {groups.offset(group) + rows.offset(row) + columns.offset(column),
            row < static_cast<Index>(rows.count) && column < static_cast<Index>(columns.count)};
  }

  index_t span() const { return groups.span() + rows.span() + columns.span(); }

  // Whether every `n` columns of a row are neighbours in memory, and aligned as one.
  bool has_chunks_of(index_t n) const {
    bool starts_one = false;
    if constexpr (is_decoded) {
      starts_one = data.grid.columns % n == 0;
    } else {
      starts_one =
          reinterpret_cast<std::uintptr_t>(data) % (static_cast<std::size_t>(n) * sizeof *data) ==
          0;
    }
    return starts_one && groups.has_strides_of(n) && rows.has_strides_of(n) &&
           columns.has_chunks_of(n);
  }
};

// One axis of a window, in the 32-bit arithmetic that a GPU is quick at.
class sliding_axis {
  using word = std::uint32_t;

 public:
  sliding_axis(const window_axis& window, index_t source_stride)
      : source_{window.source, source_stride},
        stride_(static_cast<word>(window.stride)),
        padding_(static_cast<word>(window.padding)),
        dilation_(static_cast<word>(window.dilation)),
        spacing_(static_cast<word>(window.divisor)),
        by_spacing_(window.divisor) {}

  // As window_axis::read_by.
  template <class Index>
  LOWPREC_DETAIL_DEVICE found_element<Index> find(word position, word tap) const {
    const word spaced = position * stride_ + tap * dilation_ - padding_;
    const word coordinate = by_spacing_.quotient(spaced & 0x7fffffffU);
    return {source_.offset<Index>(coordinate),
            coordinate * spacing_ == spaced && coordinate < static_cast<word>(source_.count)};
  }

  index_t span() const { return source_.span(); }
  bool has_strides_of(index_t n) const { return source_.has_strides_of(n); }

 private:
  plain_axis source_;
  word stride_;
  word padding_;
  word dilation_;
  word spacing_;
  divisor by_spacing_;
};

// A row for each position of a window, and a column for each tap and channel. The base's axes hold
// the strides of images and channels, and the window adds those of the pixels.
template <class Data>
struct patches : matrix<Data, folded_axis> {
  using base = matrix<Data, folded_axis>;
  sliding_axis down;
  sliding_axis across;

  template <class Index>
  LOWPREC_DETAIL_DEVICE found_element<Index> find(Index group, Index row, Index column) const {
    const auto position = this->rows.split(row);
    const auto tap = this->columns.split(column);
    const auto rest = base::find(group, row, column);
    const auto y = down.find<Index>(position.middle, tap.outer);
    const auto x = across.find<Index>(position.inner, tap.middle);
    return {rest.offset + y.offset + x.offset, rest.exists && y.exists && x.exists};
  }

  index_t span() const { return base::span() + down.span() + across.span(); }

  bool has_chunks_of(index_t n) const {
    return base::has_chunks_of(n) && down.has_strides_of(n) && across.has_strides_of(n);
  }
};

}  // namespace lowprec::detail::cuda
