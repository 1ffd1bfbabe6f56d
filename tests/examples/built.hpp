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
// Each of the other recipes is slow to compile, so an example has at most two.
template <class Example>
struct built : Example {
  static constexpr auto precisions = [] {
    const auto with = []<std::size_t... I>(std::index_sequence<I...>) {
      return std::tuple{std::get<I>(Example::precisions)...};
    };
    if constexpr (std::string_view(Example::name) == "mnist") {
      return with(std::index_sequence<0, 1, 2, 3, 4, 5, 6, 7, 10>{});
    } else if constexpr (std::string_view(Example::name) == "charlm") {
      return with(std::index_sequence<0, 1, 2, 3, 4, 5, 6, 9>{});
    } else {
      return with(std::make_index_sequence<7>{});
    }
  }();
};
#endif

}  // namespace examples
