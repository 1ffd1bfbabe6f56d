// Views to and from DLPack's tensors.
#pragma once

// Some libraries ship the header under a path of their own.
#if !defined(DLPACK_DLPACK_H_)
#include <dlpack/dlpack.h>
#endif

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lowprec/core/view.hpp"
#include "lowprec/number/basic_float.hpp"

namespace lowprec {
namespace detail {

// The codes of bool and fp8 are numbers here, because older headers have no names for them.
template <class T>
constexpr DLDataType dlpack_type() {
  constexpr auto code = [] {
    if (std::same_as<T, float> || std::same_as<T, half>) return int{kDLFloat};
    if (std::same_as<T, bfloat16>) return int{kDLBfloat};
    if (std::same_as<T, bool>) return 6;
    if (std::same_as<T, float8_e4m3fn>) return 10;
    if (std::same_as<T, float8_e4m3fnuz>) return 11;
    if (std::same_as<T, float8_e5m2>) return 12;
    if (std::same_as<T, float8_e5m2fnuz>) return 13;
    if (std::same_as<T, float8_e8m0fnu>) return 14;
    if (std::signed_integral<T>) return int{kDLInt};
    return std::unsigned_integral<T> ? int{kDLUInt} : -1;
  }();
  static_assert(code >= 0,
                "lowprec: DLPack arrays hold float, bool, an integer, or a type of 16 or 8 bits");
  return {static_cast<std::uint8_t>(code), 8 * sizeof(T), 1};
}

template <class Managed>
concept is_versioned = requires(Managed tensor) {
  tensor.version.major;
  tensor.flags;
};

inline constexpr std::uint64_t dlpack_read_only = 1;

}  // namespace detail

/// The tensor's memory, which stays its owner's. Checks its type, its rank and its kind of device.
template <class T, std::size_t Rank>
array_view<T, Rank> from_dlpack(const DLTensor& tensor, DLDeviceType device = kDLCPU) {
  constexpr DLDataType wanted = detail::dlpack_type<std::remove_const_t<T>>();
  const auto [code, bits, lanes] = tensor.dtype;
  if (code != wanted.code || bits != wanted.bits || lanes != 1) {
    detail::fail("from_dlpack", "the tensor's DLDataType has code ", int{code}, ", ", int{bits},
                 " bits and ", int{lanes}, " lanes, but the view needs code ", int{wanted.code},
                 ", ", int{wanted.bits}, " bits and 1 lane");
  }
  if (tensor.ndim != int{Rank})
    detail::fail("from_dlpack", "the tensor has ", tensor.ndim, " axes, not ", Rank);
  const int where = tensor.device.device_type;
  if (where != device && !(device == kDLCPU && where == kDLCUDAHost))
    detail::fail("from_dlpack", "the tensor is on a device of type ", where, ", not ", int{device},
                 "; pass the DLDeviceType that you expect as the second argument");
  std::byte* const first = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  if (reinterpret_cast<std::uintptr_t>(first) % alignof(T) != 0)
    detail::fail("from_dlpack", "the tensor's elements are not aligned");

  index_t shape[Rank];
  std::copy_n(tensor.shape, Rank, shape);
  if (tensor.strides == nullptr) return {reinterpret_cast<T*>(first), shape};
  index_t strides[Rank];
  std::copy_n(tensor.strides, Rank, strides);
  return {reinterpret_cast<T*>(first), shape, strides};
}

/// The same for a `DLManagedTensorVersioned`, whose version and read-only flag it also checks.
template <class T, std::size_t Rank, detail::is_versioned Managed>
array_view<T, Rank> from_dlpack(const Managed& tensor, DLDeviceType device = kDLCPU) {
  if (tensor.version.major != 1)
    detail::fail("from_dlpack", "the tensor has DLPack version ", tensor.version.major, ", not 1");
  if (!std::is_const_v<T> && (tensor.flags & detail::dlpack_read_only) != 0)
    detail::fail("from_dlpack", "the tensor is read-only; ask for a view of const");
  return from_dlpack<T, Rank>(tensor.dl_tensor, device);
}

/// A description of the view, whose `deleter` frees only that. The memory must outlive its users.
/// A view of const needs `DLManagedTensorVersioned`, which can say so.
template <class Managed = DLManagedTensor, class T, std::size_t Rank>
Managed* to_dlpack(const array_view<T, Rank>& array, DLDevice device = {kDLCPU, 0}) {
  static_assert(detail::is_versioned<Managed> || !std::is_const_v<T>,
                "lowprec: for a view of const, call to_dlpack<DLManagedTensorVersioned>");
  struct description {
    Managed managed{};
    std::int64_t shape[Rank]{};
    std::int64_t strides[Rank]{};
  };
  auto* const own = new description;
  for (std::size_t axis = 0; axis < Rank; ++axis)
    own->shape[axis] = array.extent(axis), own->strides[axis] = array.stride(axis);
  Managed& managed = own->managed;
  managed.dl_tensor = {const_cast<std::remove_const_t<T>*>(array.data()),
                       device,
                       Rank,
                       detail::dlpack_type<std::remove_const_t<T>>(),
                       own->shape,
                       own->strides,
                       0};
  managed.manager_ctx = own;
  managed.deleter = [](Managed* self) { delete static_cast<description*>(self->manager_ctx); };
  if constexpr (detail::is_versioned<Managed>) {
    managed.version = {1, 1};
    managed.flags = std::is_const_v<T> ? detail::dlpack_read_only : 0;
  }
  return &managed;
}

}  // namespace lowprec
