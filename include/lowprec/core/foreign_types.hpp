// Another library's types that have the same bits as ours.
#pragma once

#include <type_traits>

namespace lowprec::detail {

// Our type for `Foreign`. A header under interop/ specialises it.
template <class Foreign>
struct native_type : std::type_identity<Foreign> {};

template <class Foreign>
struct native_type<const Foreign> : std::add_const<typename native_type<Foreign>::type> {};

template <class Foreign>
using native_type_t = typename native_type<Foreign>::type;

}  // namespace lowprec::detail
