// An example as the tests build it.
#pragma once

#include "common/example.hpp"

namespace examples {

// clang-tidy finds the same under every preset, and takes long for each.
#if defined(__clang_analyzer__)
template <class Example>
struct built : Example {
  static constexpr std::tuple precisions{policy<lp::mixed_fp8>{"mixed_fp8"}};
};
#else
// The other two fp8 recipes are tried on one example.
template <class Example>
struct built : Example {
  static constexpr auto precisions = []<std::size_t... I>(std::index_sequence<I...>) {
    return std::tuple{std::get<I>(Example::precisions)...};
  }
  (std::make_index_sequence<(std::string_view(Example::name) == "mnist" ? 9 : 7)>{});
};
#endif

}  // namespace examples
