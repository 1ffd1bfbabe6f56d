// How a kernel reads and writes arrays, a register of lanes at a time, on any back end.
#pragma once

#include <cstddef>
#include <type_traits>

#include "lowprec/core/prefetch.hpp"
#include "lowprec/core/view.hpp"
#include "lowprec/number/lane_io.hpp"
#include "lowprec/ops/quantize/packed.hpp"

namespace lowprec::detail {

// Where the element with row-major number `index` lies.
template <class T, std::size_t Rank>
LOWPREC_HOST_DEVICE T* locate(const array_view<T, Rank>& array, index_t index) {
  T* element = array.data();
  for (std::size_t axis = Rank - 1; axis > 0; --axis) {
    element += index % array.extent(axis) * array.stride(axis);
    index /= array.extent(axis);
  }
  return element + index * array.stride(0);
}

template <class Isa, class T>
LOWPREC_LANEWISE auto gather_lanes(const T* source, index_t stride, int count) {
  if (stride == 1) return load_lanes<Isa>(source, count);
  return lane_array<Isa, T>::of(count, [&](int i) LOWPREC_INLINE { return source[i * stride]; })
      .widened(count);
}

template <class Isa, class T, class Lanes, class Drawn, class Overflow>
LOWPREC_LANEWISE void scatter_lanes(T* target, index_t stride, const Lanes& values, int count,
                                    const Drawn& rounding, Overflow overflow) {
  if (stride == 1) return store_lanes<Isa>(target, values, count, rounding, overflow);
  lane_array<Isa, T>::rounded(values, rounding, overflow).scatter(count, [&](int i) LOWPREC_INLINE {
    return target + i * stride;
  });
}

// Elements `index` to `index + count - 1` of whichever array it is given. Lanes past `count` read
// as zero and are not written. An array is any view, or a pointer, which may be a packed one.
// Doubles are loaded as `double_lanes`, and all other types as `lanes`.
template <class Isa>
struct cursor {
  using isa = Isa;
  using lanes = typename Isa::f32;
  using bits = typename Isa::u32;

  index_t index;
  int count;

  // Which lanes hold elements.
  LOWPREC_LANEWISE auto active() const { return bits::iota() < static_cast<std::uint32_t>(count); }

  // Whether each lane is the element numbered `which`.
  LOWPREC_LANEWISE auto is(index_t which) const {
    const index_t lane = smaller(larger(which - index, -1), Isa::width);
    return bits::iota() == static_cast<std::uint32_t>(lane);
  }

  template <class Pointer>
  LOWPREC_LANEWISE auto load(Pointer array) const {
    return load_lanes<Isa>(array + index, count);
  }

  // `rounding` has been prepared, and its index is that of the array's first element.
  template <class Pointer, class Lanes = lanes, class Rounding = nearest_even,
            class Overflow = no_saturate>
  LOWPREC_LANEWISE void store(Pointer array, const Lanes& values, const Rounding& rounding = {},
                              Overflow overflow = {}) const {
    store_lanes<Isa>(array + index, values, count, draw<bits>(rounding, index), overflow);
  }

  // A hint that the elements `ahead` of these are needed soon. They need not exist.
  template <class T>
  LOWPREC_LANEWISE void prefetch([[maybe_unused]] const T* array,
                                 [[maybe_unused]] index_t ahead) const {
#if !defined(__CUDA_ARCH__)
    constexpr index_t line_bytes = 64;
    for (index_t byte = 0; byte < Isa::width * index_t{sizeof(T)}; byte += line_bytes)
      prefetch_far<1>(array, (index + ahead) * index_t{sizeof(T)} + byte);
#endif
  }

  template <class Word>
  LOWPREC_LANEWISE bits load_words(const Word* array) const {
    return Isa::template load<Word>(array + index, count);
  }

  template <class Word>
  LOWPREC_LANEWISE void store_words(Word* array, const bits& words) const {
    Isa::template store<Word>(array + index, words, count);
  }

  template <class T, std::size_t Rank>
  LOWPREC_LANEWISE auto load(const array_view<T, Rank>& array) const {
    if (within_a_row(array)) {
      return gather_lanes<Isa>(locate(array, index), array.stride(Rank - 1), count);
    }
    const auto element = [&](int i) LOWPREC_INLINE { return *locate(array, index + i); };
    return lane_array<Isa, std::remove_const_t<T>>::of(count, element).widened(count);
  }

  template <class T, std::size_t Rank, class Lanes, class Rounding, class Overflow>
  LOWPREC_LANEWISE void store(const array_view<T, Rank>& array, const Lanes& values,
                              const Rounding& rounding, Overflow overflow) const {
    const auto rounded = lane_array<Isa, T>::rounded(values, draw<bits>(rounding, index), overflow);
    T* const first = within_a_row(array) ? locate(array, index) : nullptr;
    if (first != nullptr && count == Isa::width && array.stride(Rank - 1) == 1) {
      return rounded.scatter(Isa::width, [&](int i) LOWPREC_INLINE { return first + i; });
    }
    rounded.scatter(count, [&](int i) LOWPREC_INLINE {
      return first != nullptr ? first + i * array.stride(Rank - 1) : locate(array, index + i);
    });
  }

 private:
  template <class T, std::size_t Rank>
  LOWPREC_LANEWISE bool within_a_row(const array_view<T, Rank>& array) const {
    return index % array.extent(Rank - 1) + count <= array.extent(Rank - 1);
  }
};

}  // namespace lowprec::detail
