// Precision policies. Derive from a preset and override members:
//
//   struct precision : lp::mixed_bf16 { using state = lp::bfloat16; };
#pragma once

#include <concepts>
#include <type_traits>

#include "lowprec/number/basic_float.hpp"
#include "lowprec/ops/matmul.hpp"
#include "lowprec/train/fp8/quantizer.hpp"
#include "lowprec/train/scaling/policies.hpp"
#include "lowprec/train/storage/moments.hpp"
#include "lowprec/train/storage/weights.hpp"

namespace lowprec {

/// Layers multiply e4m3 operands, with an e8m0 scale for each 32 along the summed axis.
struct mxfp8 {};
/// As in DeepSeek-V3: e4m3, with a float for each 1 x 128 of activations and gradients, and for
/// each 128 x 128 of weights.
struct blockwise_fp8 {};
/// As in Transformer Engine: fp4 in blocks of 1 x 16, or 16 x 16 for weights, with stochastic
/// rounding of gradients and a Hadamard transform, with fixed signs, before the
/// gradient of a linear layer's weights.
struct nvfp4 {};

/// Everything in float.
struct fp32 {
  using weight = float;
  using gradient = float;
  using activation = float;
  using update = direct_update;
  using state = float;
  using scaler = no_scaler;
  using matmul = as_stored;
};

/// bfloat16, with fp32 masters and moments.
struct mixed_bf16 : fp32 {
  using weight = bfloat16;
  using gradient = bfloat16;
  using activation = bfloat16;
  using update = master_copy;
};

/// half, with fp32 masters and moments, and a dynamic loss scale.
struct mixed_fp16 : fp32 {
  using weight = half;
  using gradient = half;
  using activation = half;
  using update = master_copy;
  using scaler = dynamic_scaler;
};

/// bfloat16 throughout, rounded stochastically: with Adam, half the memory of those above.
struct pure_bf16 : mixed_bf16 {
  using update = stochastic_update;
  using state = bfloat16;
};

/// As mixed_bf16, with the layers' products in fp8: e4m3 forwards, and e5m2 for gradients.
struct mixed_fp8 : mixed_bf16 {
  using matmul = fp8_delayed;
};

/// As mixed_bf16, with the layers' products in 16-bit integers on CPUs where those are faster.
struct fast_bf16 : mixed_bf16 {
  using matmul = block_int16;
};

/// As mixed_bf16, with the layers' products in 8-bit integers on CPUs where those are faster.
struct mixed_int8 : mixed_bf16 {
  using matmul = block_int8;
};

namespace detail {

template <class T>
concept trainable = std::same_as<T, float> || std::same_as<T, half> || std::same_as<T, bfloat16>;

template <class T>
concept block_recipe =
    std::same_as<T, mxfp8> || std::same_as<T, blockwise_fp8> || std::same_as<T, nvfp4>;

template <class P>
constexpr bool check_precision() {
  static_assert(
      requires {
        typename P::weight;
        typename P::gradient;
        typename P::activation;
        typename P::update;
        typename P::state;
        typename P::scaler;
        typename P::matmul;
      },
      "lowprec: not a precision policy; use a preset such as lp::mixed_bf16, or derive from one");
  static_assert(trainable<typename P::weight>,
                "lowprec: a policy's `weight` must be float, lp::half or lp::bfloat16");
  static_assert(trainable<typename P::gradient>,
                "lowprec: a policy's `gradient` must be float, lp::half or lp::bfloat16");
  static_assert(trainable<typename P::activation>,
                "lowprec: a policy's `activation` must be float, lp::half or lp::bfloat16");
  static_assert(update_policy<typename P::update>,
                "lowprec: a policy's `update` must be lp::master_copy, lp::split_master, "
                "lp::kahan, lp::stochastic_update or lp::direct_update");
  static_assert(
      !std::same_as<typename P::update, split_master> || !std::same_as<typename P::weight, half>,
      "lowprec: lp::split_master needs bfloat16 weights; a half is not the upper bits of a float");
  static_assert(state_policy<typename P::state>,
                "lowprec: a policy's `state` must be float, lp::bfloat16 or lp::block8; half lacks "
                "the range");
  static_assert(scaler_policy<typename P::scaler>,
                "lowprec: a policy's `scaler` must be lp::no_scaler, lp::static_scaler, "
                "lp::dynamic_scaler, lp::logmax_scaler or another lp::scaler_policy");
  static_assert(
      product_arithmetic<typename P::matmul> || fp8_recipe<typename P::matmul> ||
          block_recipe<typename P::matmul>,
      "lowprec: a policy's `matmul` must be lp::as_stored, lp::block_int16, lp::block_int8, "
      "lp::fp8_delayed, lp::fp8_current, lp::mxfp8, lp::blockwise_fp8 or lp::nvfp4");
  return true;
}

// Layers name this among their bases, so that a wrong policy is the first error to be reported.
template <class P>
struct matmul_of {
  static_assert(check_precision<P>());
  using type = typename P::matmul;
};

// What a policy's layers ask of `gemm` and `conv2d`.
template <class P, class Matmul = typename matmul_of<P>::type>
using arithmetic_of = std::conditional_t<product_arithmetic<Matmul>, Matmul, as_stored>;

}  // namespace detail
}  // namespace lowprec
