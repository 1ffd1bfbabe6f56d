// Python's arrays, which arrive through DLPack, as the library's views.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lowprec/lowprec.hpp"

namespace lowprec::python {

namespace nb = nanobind;

using array = nb::ndarray<nb::device::cpu>;

template <class T>
bool holds(const array& given) {
  if constexpr (std::same_as<T, bfloat16>) {
    return given.dtype() ==
           nb::dlpack::dtype{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};
  } else if constexpr (std::same_as<T, half>) {
    return given.dtype() ==
           nb::dlpack::dtype{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};
  } else {
    return given.dtype() == nb::dtype<T>();
  }
}

template <class T>
T* data_of(const array& given) {
  if (!holds<std::remove_const_t<T>>(given))
    detail::fail("lowprec", "an array has another element type than its kernel takes");
  return static_cast<T*>(given.data());
}

// With its own shape and strides. `None` gives an empty view.
template <class T, std::size_t Rank>
array_view<T, Rank> view_of(const array& given) {
  if (!given.is_valid()) return {};
  if (given.ndim() != Rank)
    detail::fail("lowprec", "an array has ", given.ndim(), " axes, where its kernel takes ", Rank);
  index_t shape[Rank];
  index_t strides[Rank];
  for (std::size_t axis = 0; axis < Rank; ++axis)
    shape[axis] = static_cast<index_t>(given.shape(axis)), strides[axis] = given.stride(axis);
  return {data_of<T>(given), shape, strides};
}

// All elements of a contiguous array of any rank.
template <class T>
array_view<T, 1> elements_of(const array& given) {
  if (!given.is_valid()) return {};
  index_t size = 1;
  for (std::size_t axis = given.ndim(); axis-- > 0;) {
    if (given.size() > 0 && given.shape(axis) > 1 && given.stride(axis) != size)
      detail::fail("lowprec", "an array is not contiguous");
    size *= static_cast<index_t>(given.shape(axis));
  }
  return view(data_of<T>(given), size);
}

// The same as rows along its last axis.
template <class T>
array_view<T, 2> rows_of(const array& given) {
  if (!given.is_valid()) return {};
  const array_view<T, 1> all = elements_of<T>(given);
  const auto columns = static_cast<index_t>(given.ndim() > 0 ? given.shape(given.ndim() - 1) : 1);
  return view(all.data(), columns > 0 ? all.size() / columns : 0, columns);
}

}  // namespace lowprec::python
