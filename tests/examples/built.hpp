// An example as the tests build it.
#pragma once

#include "common/example.hpp"

namespace examples {

#if defined(__clang_analyzer__)  // which finds the same under every preset, and takes minutes for
                                 // each
template <class Example>
struct built : Example {
  static void for_each_policy(const settings& /*chosen*/, const auto& f) {
    f("mixed_fp8", lp::mixed_fp8{});
  }
};
#else
template <class Example>
using built = Example;
#endif

}  // namespace examples
