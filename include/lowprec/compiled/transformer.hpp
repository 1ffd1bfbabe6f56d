// What lowprec::kernels has of a transformer's layers, in the way of ops.hpp.
#pragma once

#include "lowprec/compiled/training.hpp"
#include "lowprec/nn/layers/activations.hpp"
#include "lowprec/nn/layers/embedding.hpp"
#include "lowprec/nn/layers/layer_norm.hpp"
#include "lowprec/nn/layers/rotary.hpp"
#include "lowprec/nn/layers/stack.hpp"
#include "lowprec/nn/layers/swiglu.hpp"
#include "lowprec/ops/loss/counted_rows.hpp"
#include "lowprec/ops/loss/sparse_kernels.hpp"

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are keywords and types
// clang-format off
#define LOWPREC_DETAIL_TRANSFORMER_OF(declare, T) \
  LOWPREC_DETAIL_KERNEL(declare, look_up_kernel<std::int32_t, T, T>) \
  LOWPREC_DETAIL_KERNEL(declare, embedding_backward_kernel<T, T>) \
  declare cpu::attention::kernels cpu::attention::select_kernels<cpu::native_dispatch, T>(bool); \
  LOWPREC_DETAIL_SMOOTH_ACTIVATION(declare, gelu, T) \
  LOWPREC_DETAIL_SMOOTH_ACTIVATION(declare, gelu_tanh, T) \
  LOWPREC_DETAIL_KERNEL(declare, swiglu_kernel<T>) \
  LOWPREC_DETAIL_KERNEL(declare, swiglu_backward_kernel<T, true>) \
  LOWPREC_DETAIL_KERNEL(declare, rotary_kernel<T>) \
  LOWPREC_DETAIL_KERNEL(declare, gather_rows_kernel<int, T>) \
  LOWPREC_DETAIL_KERNEL(declare, scatter_rows_kernel<T>) \
  LOWPREC_DETAIL_KERNEL(declare, save_exponentials_kernel<T>) \
  LOWPREC_DETAIL_KERNEL(declare, row_norm_kernel<T, true>) \
  LOWPREC_DETAIL_KERNEL(declare, row_norm_kernel<T, false>) \
  LOWPREC_DETAIL_KERNEL(declare, row_norm_backward_kernel<T, true>) \
  LOWPREC_DETAIL_KERNEL(declare, row_norm_backward_kernel<T, false>)

#define LOWPREC_DETAIL_TRANSFORMER(declare) \
  declare void cpu::attention::run_tasks<>(const cpu::thread_pool&, const cpu::attention::call&, const cpu::attention::any_workspace&); \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<copy_bytes_body>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<plus_one_body>) \
  LOWPREC_DETAIL_TRANSFORMER_OF(declare, float) \
  LOWPREC_DETAIL_TRANSFORMER_OF(declare, half) \
  LOWPREC_DETAIL_TRANSFORMER_OF(declare, bfloat16) \
  LOWPREC_DETAIL_KERNEL(declare, column_totals_kernel<norm_totals, 16>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<row_keys_body<int>>) \
  LOWPREC_DETAIL_KERNEL(declare, sample_moments_kernel<float>) \
  LOWPREC_DETAIL_KERNEL(declare, sample_moments_kernel<bfloat16>) \
  LOWPREC_DETAIL_KERNEL(declare, centre_rows_kernel<bfloat16>) \
  LOWPREC_DETAIL_KERNEL(declare, exact_logits_kernel<bfloat16, bfloat16>) \
  LOWPREC_DETAIL_KERNEL(declare, candidates_kernel) \
  LOWPREC_DETAIL_KERNEL(declare, sparse_product_kernel<bfloat16, float>) \
  LOWPREC_DETAIL_KERNEL(declare, sparse_product_kernel<bfloat16, bfloat16>) \
  LOWPREC_DETAIL_KERNEL(declare, softmax_gradient_kernel<float, half>) \
  LOWPREC_DETAIL_KERNEL(declare, softmax_gradient_kernel<float, bfloat16>)
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)

#if defined(LOWPREC_KERNELS)
namespace lowprec::detail {
LOWPREC_DETAIL_TRANSFORMER(extern template)
}  // namespace lowprec::detail
#endif
