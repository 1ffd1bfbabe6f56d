// What lowprec::kernels has of the optimizer and the layers, in the way of ops.hpp.
#pragma once

#include "lowprec/compiled/ops.hpp"
#include "lowprec/nn/layers/activations.hpp"
#include "lowprec/nn/layers/batch_norm.hpp"
#include "lowprec/nn/layers/dropout.hpp"
#include "lowprec/nn/layers/pool2d.hpp"
#include "lowprec/nn/layers/residual.hpp"
#include "lowprec/nn/losses/cross_entropy.hpp"
#include "lowprec/nn/machinery/calibrated_fp8.hpp"
#include "lowprec/nn/machinery/recomputation_check.hpp"
#include "lowprec/nn/machinery/tied_gradient.hpp"
#include "lowprec/train/diagnostics/recorder.hpp"
#include "lowprec/train/optimizer/optimizer.hpp"
#include "lowprec/train/ranks/data_parallel.hpp"

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are keywords and types
// clang-format off
#define LOWPREC_DETAIL_UPDATE(declare, Rule, Update, T, State) \
  LOWPREC_DETAIL_KERNEL(declare, update_kernel<elementwise_pass<update_job<weight_storage<Update, T>, T, Rule>, State, Rule>>)

#define LOWPREC_DETAIL_RULE(declare, Rule) \
  LOWPREC_DETAIL_UPDATE(declare, Rule, direct_update, float, float) \
  LOWPREC_DETAIL_UPDATE(declare, Rule, master_copy, half, float) \
  LOWPREC_DETAIL_UPDATE(declare, Rule, master_copy, bfloat16, float) \
  LOWPREC_DETAIL_UPDATE(declare, Rule, stochastic_update, bfloat16, bfloat16) \
  LOWPREC_DETAIL_KERNEL(declare, decision_kernel<Rule, no_scaler>) \
  LOWPREC_DETAIL_KERNEL(declare, decision_kernel<Rule, dynamic_scaler>)

#define LOWPREC_DETAIL_UPDATES(declare) \
  LOWPREC_DETAIL_RULE(declare, sgd) \
  LOWPREC_DETAIL_RULE(declare, adam) \
  LOWPREC_DETAIL_RULE(declare, adamw)

#define LOWPREC_DETAIL_GRADIENTS_OF(declare, T) \
  LOWPREC_DETAIL_KERNEL(declare, norm_kernel<T>) \
  LOWPREC_DETAIL_KERNEL(declare, accumulate_kernel<T, T>) \
  LOWPREC_DETAIL_KERNEL(declare, weights_fingerprint_kernel<T>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<histogram_body<T>>)

#define LOWPREC_DETAIL_OPTIMIZER(declare) \
  declare class optimizer_core<parallel>; \
  declare class recorder<parallel>; \
  declare void replicate(optimizer_core<parallel>&, const replica_types<parallel>&, std::unique_ptr<any_transport>); \
  LOWPREC_DETAIL_GRADIENTS_OF(declare, float) \
  LOWPREC_DETAIL_GRADIENTS_OF(declare, half) \
  LOWPREC_DETAIL_GRADIENTS_OF(declare, bfloat16) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<weight_transfer_body<weight_storage<master_copy, half>>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<weight_transfer_body<weight_storage<master_copy, bfloat16>>>)

#define LOWPREC_DETAIL_CONVERSION(declare, From, To, Rank) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<transform_body<identity, nearest_even, no_saturate, To*, numbered_input<0, const From*>>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<transform_body<identity, nearest_even, no_saturate, array_view<To, Rank>, numbered_input<0, array_view<const From, Rank>>>>)

#define LOWPREC_DETAIL_LAYERS_OF(declare, T) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<fingerprint_body<T>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<recomputed_fingerprint_body<T>>) \
  declare class layer_state<T, parallel>; \
  LOWPREC_DETAIL_CONVERSION(declare, T, float, 1) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<transform_body<identity, exact, no_saturate, T*, numbered_input<0, const T*>>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<measure_body<T>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<transform_body<relu, exact, no_saturate, T*, numbered_input<0, const T*>>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<activation_backward_body<relu, T>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<dropout_body<T>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<transform_body<add, nearest_even, no_saturate, T*, numbered_input<0, const T*>, numbered_input<1, const T*>>>) \
  LOWPREC_DETAIL_KERNEL(declare, pool_kernel<false, max_pool_job<T>>) \
  LOWPREC_DETAIL_KERNEL(declare, pool_kernel<true, max_pool_backward_job<T>>) \
  LOWPREC_DETAIL_KERNEL(declare, softmax_rows_kernel<T>) \
  LOWPREC_DETAIL_KERNEL(declare, softmax_gradient_kernel<T, T>)

#define LOWPREC_DETAIL_LAYERS(declare) \
  LOWPREC_DETAIL_CONVERSION(declare, bfloat16, bfloat16, 2) \
  LOWPREC_DETAIL_KERNEL(declare, loss_summary_kernel) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<start_rows_body<int>>) \
  LOWPREC_DETAIL_LAYERS_OF(declare, float) \
  LOWPREC_DETAIL_LAYERS_OF(declare, half) \
  LOWPREC_DETAIL_LAYERS_OF(declare, bfloat16) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<recipe_body<bfloat16, float8_e4m3fn, nearest_even>>) \
  LOWPREC_DETAIL_KERNEL(declare, map_kernel<recipe_body<bfloat16, float8_e5m2, nearest_even>>)

// clang-format on
// NOLINTEND(bugprone-macro-parentheses)

#if defined(LOWPREC_KERNELS)
namespace lowprec::detail {
LOWPREC_DETAIL_UPDATES(extern template)
LOWPREC_DETAIL_OPTIMIZER(extern template)
LOWPREC_DETAIL_LAYERS(extern template)
}  // namespace lowprec::detail
#endif
