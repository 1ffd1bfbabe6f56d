// Views of std::mdspan and of its forerunners. They are known by their members, so this needs no
// C++23.
#pragma once

#include <concepts>
#include <cstddef>
#include <utility>

#include "lowprec/core/view.hpp"

namespace lowprec {

/// Any layout that has strides.
template <class Span>
requires requires(const Span& span) {
  span.data_handle();
  span.mapping();
  span.accessor();
}
auto view(const Span& span) {
  using element_type = typename Span::element_type;
  static_assert(Span::rank() >= 1 && Span::is_always_strided(),
                "lowprec: an mdspan needs at least one axis, and a layout with strides");
  static_assert(std::same_as<typename Span::data_handle_type, element_type*> &&
                    std::same_as<typename Span::reference, element_type&>,
                "lowprec: this mdspan's accessor does not give the elements as they lie in memory");
  return [&]<std::size_t... Axis>(std::index_sequence<Axis...>) {
    const auto origin =
        span.size() == 0 ? 0 : span.mapping()(typename Span::index_type{Axis * 0}...);
    return strided(span.data_handle() + origin, {span.extent(Axis)...}, {span.stride(Axis)...});
  }
  (std::make_index_sequence<Span::rank()>{});
}

}  // namespace lowprec
