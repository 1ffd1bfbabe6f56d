// The entry points of `block_int8`.
#pragma once

#include "lowprec/cpu/product/conv/int8_image.hpp"
#include "lowprec/cpu/product/gemm/int8.hpp"

namespace lowprec::detail::cpu {

struct int8_algorithms {
  void (*gemm)(const thread_pool&, const product&);
  void (*image)(const thread_pool&, const product&, const window_axis&, const window_axis&);
};

inline constexpr int8_algorithms all_int8_algorithms{run_int8_gemm, run_int8_image};

}  // namespace lowprec::detail::cpu
