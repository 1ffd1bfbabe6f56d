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
template <class Example>
using built = Example;
#endif

}  // namespace examples
