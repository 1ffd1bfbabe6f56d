// c10's number types, and views of tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <concepts>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/core/view.hpp"
#include "lowprec/interop/libtorch/executors.hpp"
#include "lowprec/number/basic_float.hpp"

namespace lowprec {

template <>
struct native_type<c10::Half> : std::type_identity<half> {};
template <>
struct native_type<c10::BFloat16> : std::type_identity<bfloat16> {};
template <>
struct native_type<c10::Float8_e4m3fn> : std::type_identity<float8_e4m3fn> {};
template <>
struct native_type<c10::Float8_e5m2> : std::type_identity<float8_e5m2> {};
template <>
struct native_type<c10::Float8_e4m3fnuz> : std::type_identity<float8_e4m3fnuz> {};
template <>
struct native_type<c10::Float8_e5m2fnuz> : std::type_identity<float8_e5m2fnuz> {};
template <>
struct native_type<c10::Float8_e8m0fnu> : std::type_identity<float8_e8m0fnu> {};

namespace detail::libtorch {

// The first of `Theirs` that has the bits of a `T`, or else `T`.
template <class T, class... Theirs>
struct c10_type : std::type_identity<T> {};

template <class T, class First, class... Others>
struct c10_type<T, First, Others...>
    : std::conditional_t<std::same_as<native_type_t<First>, T>, std::type_identity<First>,
                         c10_type<T, Others...>> {};

// Checks that the tensor is an ordinary strided one of this type.
inline void check_tensor(std::string_view operation, std::string_view name,
                         const at::Tensor& tensor, c10::ScalarType type) {
  if (!tensor.defined()) fail(operation, name, " is undefined");
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || !tensor.has_storage() ||
      tensor.is_neg() || tensor._is_zerotensor())
    fail(operation, name, " is not a dense tensor in memory");
  if (tensor.scalar_type() != type)
    fail(operation, name, " has type ", c10::toString(tensor.scalar_type()), ", not ",
         c10::toString(type));
}

}  // namespace detail::libtorch

namespace libtorch {

/// libtorch's name for one of our types, as in `module->to(lp::libtorch::dtype<P::weight>)`.
template <class T>
inline constexpr c10::ScalarType dtype =
    c10::CppTypeToScalarType<typename detail::libtorch::c10_type<
        std::remove_const_t<T>, c10::Half, c10::BFloat16, c10::Float8_e4m3fn, c10::Float8_e5m2,
        c10::Float8_e4m3fnuz, c10::Float8_e5m2fnuz, c10::Float8_e8m0fnu>::type>::value;

inline namespace LOWPREC_DETAIL_TORCH_DEVICES {

/// The tensor's memory, with any strides. Checks its type and its rank. To autograd, taking a view
/// that is not const is an operation in place.
template <class T, std::size_t Rank>
array_view<native_type_t<T>, Rank> view(const at::Tensor& tensor) {
  using element = native_type_t<T>;
  detail::libtorch::check_tensor("libtorch::view", "the tensor", tensor, dtype<element>);
  detail::libtorch::check_known("libtorch::view", "the tensor", tensor.device());
  if (tensor.dim() != index_t{Rank})
    detail::fail("libtorch::view", "the tensor has shape ", detail::list_text(tensor.sizes()),
                 ", but the view has rank ", Rank);
  index_t shape[Rank];
  index_t strides[Rank];
  for (std::size_t axis = 0; axis < Rank; ++axis)
    shape[axis] = tensor.sizes()[axis], strides[axis] = tensor.strides()[axis];
  if constexpr (std::is_const_v<T>) {
    return {static_cast<element*>(tensor.const_data_ptr()), shape, strides};
  } else {
    if (at::GradMode::is_enabled() && !tensor.is_leaf()) {
      detail::fail("libtorch::view",
                   "the tensor is not a leaf, so autograd would miss a write to it; ask for a view "
                   "of const");
    }
    // A backward pass that saved the old values then throws.
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    return {static_cast<element*>(tensor.mutable_data_ptr()), shape, strides};
  }
}

}  // namespace LOWPREC_DETAIL_TORCH_DEVICES
}  // namespace libtorch
}  // namespace lowprec
