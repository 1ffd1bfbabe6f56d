// Each case must fail to compile, with the words beside its number in the first error.
#include "lowprec/lowprec.hpp"

namespace lp = lowprec;

template <class P, class Rule = lp::adamw, class Exec = lp::parallel>
constexpr auto optimizer_size = sizeof(lp::optimizer<P, Rule, Exec>);

void misuse([[maybe_unused]] lp::array_view<float, 2> floats,
            [[maybe_unused]] lp::array_view<lp::half, 2> halves,
            [[maybe_unused]] lp::array_view<const float, 2> constants,
            [[maybe_unused]] lp::array_view<double, 2> doubles,
            [[maybe_unused]] lp::array_view<int, 2> integers) {
  [[maybe_unused]] const lp::serial cpu;
#if CASE == 1  // not a precision policy
  optimizer_size<lp::half>;
#elif CASE == 2   // a policy's `weight` must be
  struct P : lp::mixed_bf16 {
    using weight = lp::float8_e4m3fn;
  };
  optimizer_size<P>;
#elif CASE == 3   // a policy's `update` must be
  struct P : lp::mixed_bf16 {
    using update = lp::stochastic;
  };
  optimizer_size<P>;
#elif CASE == 4   // split_master needs bfloat16
  struct P : lp::mixed_fp16 {
    using update = lp::split_master;
  };
  optimizer_size<P>;
#elif CASE == 5   // a policy's `state` must be
  struct P : lp::mixed_fp16 {
    using state = lp::half;
  };
  optimizer_size<P>;
#elif CASE == 6   // a policy's `scaler` must be
  struct P : lp::mixed_fp16 {
    using scaler = lp::scaler<>;
  };
  optimizer_size<P>;
#elif CASE == 7   // a policy's `matmul` must be
  struct P : lp::mixed_bf16 {
    using matmul = lp::float8_e4m3fn;
  };
  lp::nn::linear<P> fc("fc", 1, 1);
#elif CASE == 8   // not a precision policy
  lp::nn::conv2d<lp::bfloat16> conv("conv", 1, 1, {1, 1});
#elif CASE == 9   // not a precision policy
  optimizer_size<lp::adamw, lp::mixed_bf16>;
#elif CASE == 10  // a rule needs a member `float lr`
  struct rule {
    float rate;
  };
  optimizer_size<lp::fp32, rule>;
#elif CASE == 11  // not an executor
  lp::convert(4, floats, halves);
#elif CASE == 12  // not an executor
  lp::gemm(4, floats, floats, halves);
#elif CASE == 13  // a tensor has the policy's weight and gradient types
  lp::optimizer<lp::mixed_bf16, lp::adamw>().add("w", halves, halves);
#elif CASE == 14  // a borrowed scaler must be
  lp::optimizer<lp::mixed_bf16, lp::adamw> opt({}, lp::scaler<>());
#elif CASE == 15  // its policy's activation type
  lp::nn::relu<lp::mixed_bf16>("relu").forward(floats);
#elif CASE == 16  // its policy's activation type
  lp::nn::linear<lp::mixed_bf16>("fc", 1, 1).forward(floats);
#elif CASE == 17  // labels and indices are integers
  lp::nn::cross_entropy<lp::fp32>().forward(floats, lp::reshaped(floats, 1));
#elif CASE == 18  // arrays hold float or
  lp::gemm(cpu, integers, floats, halves);
#elif CASE == 19  // arrays hold float or
  lp::convert(cpu, floats, integers);
#elif CASE == 20  // must not be a view of const
  lp::gemm(cpu, floats, floats, constants);
#elif CASE == 21  // the same rank
  lp::convert(cpu, floats, lp::reshaped(halves, 1));
#elif CASE == 22  // an epilogue is const-callable
  lp::gemm(cpu, floats, floats, halves, lp::stochastic{});
#elif CASE == 23  // lp::as_stored, lp::block_int16 or lp::block_int8
  lp::gemm<lp::half>(cpu, floats, floats, halves);
#elif CASE == 24  // prepacked for inputs of another type
  lp::gemm(cpu, floats, lp::prepack<lp::half>(cpu, halves), floats);
#elif CASE == 25  // one float per input
  lp::transform(
      cpu, [](float a, float b) { return a + b; }, floats, halves);
#elif CASE == 26  // the rounding must be
  lp::cast<lp::half>(1.0F, lp::saturate{});
#elif CASE == 27  // cast converts to float or
  lp::cast<int>(1.0F);
#elif CASE == 28  // 2 to 8 exponent bits
  lp::basic_float<lp::float_format<9, 4>> wide(1);
#elif CASE == 29  // its policy's activation type
  lp::nn::gelu<lp::mixed_bf16>().backward(floats);
#elif CASE == 30  // its policy's activation type
  lp::nn::mean_squared_error<lp::mixed_bf16>().forward(floats, floats);
#elif CASE == 31  // prepacked for another type of executor
  lp::gemm(lp::parallel{}, halves, lp::prepack<lp::half>(cpu, halves), floats);
#elif CASE == 32  // this policy scales the loss
  lp::nn::cross_entropy<lp::mixed_fp16>().backward();
#elif CASE == 33  // this policy scales the loss
  lp::nn::mean_squared_error<lp::mixed_fp16>().backward();
#elif CASE == 39  // needs an lp::product_guard
  lp::linear<lp::block_int8>(cpu, floats, floats, {}, floats);
#elif CASE == 40  // give_stochastic_a_step_or_an_index
  constexpr auto constant = lp::cast<lp::half>(0.1, lp::stochastic{.seed = 7});
#elif CASE == 41  // arrays hold float or a lowprec number type
  lp::transform(cpu, lp::relu{}, doubles, doubles);
#elif CASE == 42  // two arrays of float, or two of double
  lp::round_to(cpu, doubles, floats, {.exponent_bits = 5, .mantissa_bits = 10});
#elif CASE == 43  // accumulate in float or in double
  (void)lp::sum<lp::half>(cpu, halves);
#elif CASE == 44  // a product in double takes axpby
  lp::gemm(cpu, floats, floats, doubles, lp::relu{});
#endif
}
