// Other libraries' types that have the same bits as ours.
#pragma once

#include <type_traits>

namespace lowprec {

/// Specialise it with `type` as our type that has the bits of a `Foreign`. That then converts to
/// ours, and `view` and `strided` take pointers to it.
template <class Foreign>
struct native_type : std::type_identity<Foreign> {};

template <class Foreign>
struct native_type<const Foreign> : std::add_const<typename native_type<Foreign>::type> {};

template <class Foreign>
using native_type_t = typename native_type<Foreign>::type;

namespace detail {

template <class Foreign>
native_type_t<Foreign>* as_native(Foreign* elements) {
  static_assert(sizeof(Foreign) == sizeof(native_type_t<Foreign>) &&
                    alignof(Foreign) >= alignof(native_type_t<Foreign>),
                "lowprec: a type must have the size and the alignment of its lp::native_type");
  return reinterpret_cast<native_type_t<Foreign>*>(elements);
}

}  // namespace detail
}  // namespace lowprec
