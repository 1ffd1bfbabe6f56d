// Non-owning views of the user's arrays.
#pragma once

#include <cstddef>
#include <iterator>
#include <type_traits>

#include "lowprec/core/error.hpp"
#include "lowprec/core/foreign_types.hpp"
#include "lowprec/core/integer.hpp"

namespace lowprec {

namespace detail {

// As "[2, 3]". It refers to `values`.
template <class Integers>
text_part list_text(const Integers& values) {
  return {std::data(values), std::size(values)};
}

// No count or byte offset of a view exceeds this, so that sums of a few of them cannot overflow.
inline constexpr index_t largest_span = index_t{1} << 60;

inline bool product_is_too_large(index_t a, index_t b, index_t& product) {
  return __builtin_mul_overflow(a, b, &product) || product > largest_span ||
         product < -largest_span;
}

// Views are made all over the library, so each has one call of this in place of its messages.
[[noreturn, gnu::cold, gnu::noinline]] inline void refuse_shape(const index_t* shape,
                                                                std::size_t rank, index_t bytes) {
  const text_part text(shape, rank);
  for (std::size_t axis = 0; axis < rank; ++axis) {
    if (shape[axis] < 0) fail("view", "shape ", text, " has a negative extent");
    if (product_is_too_large(bytes, larger(shape[axis], 1), bytes))
      fail("view", "shape ", text, " is larger than any memory");
  }
  fail("view", "the pointer is null, but the shape is ", text);
}

}  // namespace detail

/// A pointer with a shape and strides, counted in elements. Made by `view` and `strided`.
template <class T, std::size_t Rank>
class array_view {
  static_assert(Rank >= 1, "lowprec: a view has at least one axis");

 public:
  using element_type = T;
  using value_type = std::remove_cv_t<T>;
  using shape_type = index_t[Rank];
  static constexpr std::size_t rank = Rank;

  constexpr array_view() = default;

  /// Row-major.
  array_view(T* data, const shape_type& shape) : data_(data) {
    set_shape(shape);
    index_t stride = 1;
    for (std::size_t axis = Rank; axis-- > 0;) {
      strides_[axis] = stride;
      stride *= detail::larger(shape[axis], 1);
    }
  }

  array_view(T* data, const shape_type& shape, const shape_type& strides) : data_(data) {
    set_shape(shape);
    for (std::size_t axis = 0; axis < Rank; ++axis) {
      strides_[axis] = strides[axis];
      index_t bytes = detail::larger(shape[axis], 1) * index_t{sizeof(T)};
      if (detail::product_is_too_large(bytes, strides[axis], bytes)) {
        detail::fail("view", "strides ", detail::list_text(strides), " of shape ",
                     detail::list_text(shape), " reach past any memory");
      }
    }
  }

  /// A view of `T` is also one of `const T`.
  template <class Mutable>
  requires std::is_same_v<const Mutable, T> LOWPREC_HOST_DEVICE constexpr array_view(
      const array_view<Mutable, Rank>& other)
      : data_(other.data()) {
    for (std::size_t axis = 0; axis < Rank; ++axis) {
      shape_[axis] = other.extent(axis);
      strides_[axis] = other.stride(axis);
    }
  }

  LOWPREC_HOST_DEVICE constexpr T* data() const { return data_; }
  LOWPREC_HOST_DEVICE constexpr const shape_type& shape() const { return shape_; }
  LOWPREC_HOST_DEVICE constexpr const shape_type& strides() const { return strides_; }
  LOWPREC_HOST_DEVICE constexpr index_t extent(std::size_t axis) const { return shape_[axis]; }
  LOWPREC_HOST_DEVICE constexpr index_t stride(std::size_t axis) const { return strides_[axis]; }

  LOWPREC_HOST_DEVICE constexpr index_t size() const {
    index_t count = 1;
    for (const index_t length : shape_) count *= length;
    return count;
  }

  /// Whether the elements lie in row-major order with no gaps.
  LOWPREC_HOST_DEVICE constexpr bool is_contiguous() const {
    index_t expected = 1;
    for (std::size_t axis = Rank; axis-- > 0;) {
      if (shape_[axis] > 1 && strides_[axis] != expected) return size() == 0;
      expected *= shape_[axis];
    }
    return true;
  }

  /// One element, unchecked.
  template <class... Indices>
  LOWPREC_HOST_DEVICE constexpr T& operator()(Indices... indices) const {
    static_assert(sizeof...(Indices) == Rank, "lowprec: a view takes one index per axis");
    index_t offset = 0;
    std::size_t axis = 0;
    ((offset += static_cast<index_t>(indices) * strides_[axis++]), ...);
    return data_[offset];
  }

 private:
  void set_shape(const shape_type& shape) {
    auto bytes = index_t{sizeof(T)};
    for (std::size_t axis = 0; axis < Rank; ++axis) {
      shape_[axis] = shape[axis];
      if (shape[axis] < 0 ||
          detail::product_is_too_large(bytes, detail::larger(shape[axis], 1), bytes))
        detail::refuse_shape(shape, Rank, sizeof(T));
    }
    if (data_ == nullptr && size() != 0) detail::refuse_shape(shape, Rank, sizeof(T));
  }

  T* data_ = nullptr;
  shape_type shape_{};
  shape_type strides_{};
};

namespace detail {

template <class I>
concept extent_like = std::is_convertible_v<I, extent>;

// A range whose elements outlive the expression that names it.
template <class Range>
concept viewable_range = requires(Range& range) {
  { std::ranges::begin(range) } -> std::contiguous_iterator;
  std::ranges::data(range);
  std::ranges::size(range);
}
&&(std::is_lvalue_reference_v<Range> ||
   std::ranges::enable_borrowed_range<std::remove_cvref_t<Range>>);

template <class T>
inline constexpr bool is_view = false;
template <class T, std::size_t Rank>
inline constexpr bool is_view<array_view<T, Rank>> = true;

// The elements of a shape, which it checks as a view would.
template <class T, std::size_t Rank>
index_t size_of(const index_t (&shape)[Rank]) {
  T placeholder{};
  return array_view<T, Rank>(&placeholder, shape).size();
}

template <class View>
text_part shape_text(const View& array) {
  return list_text(array.shape());
}

}  // namespace detail

/// Row-major memory of any rank: `view(pointer, rows, columns)`.
template <class T, detail::extent_like... Extents>
array_view<native_type_t<T>, 1 + sizeof...(Extents)> view(T* data, extent first, Extents... rest) {
  return {detail::as_native(data), {first, extent{rest}...}};
}

/// A whole contiguous range, with rank 1.
template <detail::viewable_range Range>
auto view(Range&& range) {
  return view(std::ranges::data(range), std::ranges::size(range));
}

/// The same elements of a contiguous view under another shape.
template <class T, std::size_t Rank, detail::extent_like... Extents>
auto reshaped(const array_view<T, Rank>& array, Extents... extents) {
  const auto result = view(array.data(), extents...);
  if (!array.is_contiguous()) {
    detail::fail("reshaped", "strides ", detail::list_text(array.strides()), " of shape ",
                 detail::shape_text(array), " are not contiguous");
  }
  if (result.size() != array.size()) {
    detail::fail("reshaped", detail::shape_text(array), " does not have the size of ",
                 detail::shape_text(result));
  }
  return result;
}

/// A whole contiguous range under a shape of the same size: `view(vector, rows, columns)`.
template <detail::viewable_range Range, detail::extent_like... Extents>
auto view(Range&& range, extent first,
          Extents... rest) requires(!std::is_array_v<std::remove_reference_t<Range>>) {
  return reshaped(view(range), first, rest...);
}

/// Memory with any strides, zero and negative ones included.
template <class T, std::size_t Rank>
array_view<native_type_t<T>, Rank> strided(T* data, const extent (&shape)[Rank],
                                           const extent (&strides)[Rank]) {
  index_t lengths[Rank];
  index_t steps[Rank];
  for (std::size_t axis = 0; axis < Rank; ++axis) {
    lengths[axis] = shape[axis];
    steps[axis] = strides[axis];
  }
  return {detail::as_native(data), lengths, steps};
}

/// The same matrix with its axes exchanged. Nothing is copied.
template <class T>
array_view<T, 2> transposed(const array_view<T, 2>& matrix) {
  return {
      matrix.data(), {matrix.extent(1), matrix.extent(0)}, {matrix.stride(1), matrix.stride(0)}};
}

/// The same for each matrix of a batch.
template <class T>
array_view<T, 3> transposed(const array_view<T, 3>& batch) {
  return {batch.data(),
          {batch.extent(0), batch.extent(2), batch.extent(1)},
          {batch.stride(0), batch.stride(2), batch.stride(1)}};
}

}  // namespace lowprec
