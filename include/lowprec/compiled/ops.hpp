// What lowprec::kernels has of the array operations. A list takes `extern template`, which spares
// its user the compiling, or in src/ `template`. All that is not listed is compiled where it is
// used.
#pragma once

#include "lowprec/cpu/backend.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/ops/fill.hpp"
#include "lowprec/ops/quantize/quantize.hpp"
#include "lowprec/ops/quantize/quantize_blocks.hpp"

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are keywords and types
// clang-format off
#define LOWPREC_DETAIL_KERNEL(declare, ...) \
  declare cpu::compiled_kernel cpu::select_kernel<cpu::native_dispatch, __VA_ARGS__>();

#define LOWPREC_DETAIL_SMOOTH_ACTIVATION(declare, F, T) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<smooth_activation_body<F, T>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<activation_backward_body<F, T>>)

#define LOWPREC_DETAIL_UNIT(declare, element) \
  declare const cpu::unit_kernels* cpu::find_kernels<cpu::native_dispatch, cpu::packed_type::element>(const cpu::unit&);

#define LOWPREC_DETAIL_PRODUCTS(declare) \
  LOWPREC_DETAIL_UNIT(declare, f32) \
  LOWPREC_DETAIL_UNIT(declare, bf16) \
  LOWPREC_DETAIL_UNIT(declare, int16) \
  LOWPREC_DETAIL_UNIT(declare, int8) \
  declare bool cpu::plan_small_product<>(cpu::small_product&); \
  declare bool cpu::run_small_alone<>(const cpu::small_product&, const cpu::small_arrays&); \
  declare void cpu::run_small_tasks<>(const cpu::thread_pool&, cpu::small_product, const cpu::small_arrays&); \
  declare void cpu::run_int8_gemm<>(const cpu::thread_pool&, const cpu::product&); \
  declare bool cpu::run_if_int8<cpu::native_dispatch>(const cpu::thread_pool&, std::span<cpu::gemm_call>); \
  declare void cpu::run_int8_image<cpu::native_dispatch>(const cpu::thread_pool&, const cpu::product&, const window_axis&, const window_axis&); \
  declare void cpu::run_gemm<cpu::native_dispatch>(const cpu::thread_pool&, cpu::gemm_call&); \
  declare void cpu::run_conv<cpu::native_dispatch>(const cpu::thread_pool&, const cpu::conv_call&);

#define LOWPREC_DETAIL_OPERAND(declare, T) \
  declare cpu::copy_function cpu::copy_kernel<cpu::native_dispatch, T>(const cpu::unit&, cpu::packed_type); \
  declare cpu::gemv_function cpu::gemv_kernel<cpu::native_dispatch, const T*>(const product_plan&); \
  declare cpu::small_gemv_function cpu::small_gemv_kernel<cpu::native_dispatch, T>(const cpu::unit&); \
  declare cpu::direct_function cpu::direct_kernel<cpu::native_dispatch, T, void>(const product_plan&);

#define LOWPREC_DETAIL_EPILOGUE(declare, T, ...) \
  declare cpu::store_function cpu::store_kernel<cpu::native_dispatch, T, output_stage<__VA_ARGS__, nearest_even, no_saturate>>(const cpu::unit&);

#define LOWPREC_DETAIL_ARRAYS_OF(declare, T) \
  LOWPREC_DETAIL_OPERAND(declare, T) \
  declare cpu::direct_function cpu::direct_kernel<cpu::native_dispatch, T, T>(const product_plan&); \
  LOWPREC_DETAIL_EPILOGUE(declare, T, axpby) \
  LOWPREC_DETAIL_EPILOGUE(declare, T, optional_bias<T>) \
  LOWPREC_DETAIL_EPILOGUE(declare, T, chain<rescale, optional_bias<T>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<fill_body<T, distribution::constant>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<fill_body<T, distribution::uniform>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<fill_body<T, distribution::normal>>)

#define LOWPREC_DETAIL_ARRAYS(declare) \
  LOWPREC_DETAIL_ARRAYS_OF(declare, float) \
  LOWPREC_DETAIL_ARRAYS_OF(declare, half) \
  LOWPREC_DETAIL_ARRAYS_OF(declare, bfloat16) \
  LOWPREC_DETAIL_OPERAND(declare, float8_e4m3fn) \
  LOWPREC_DETAIL_OPERAND(declare, float8_e5m2) \
  LOWPREC_DETAIL_EPILOGUE(declare, bfloat16, chain<rescale, axpby>)

// clang-format on
// NOLINTEND(bugprone-macro-parentheses)

#if defined(LOWPREC_KERNELS)
namespace lowprec::detail {
LOWPREC_DETAIL_PRODUCTS(extern template)
LOWPREC_DETAIL_ARRAYS(extern template)
}  // namespace lowprec::detail
#endif
