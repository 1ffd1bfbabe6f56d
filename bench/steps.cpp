#include "steps.hpp"

namespace bench {
namespace {

const entries step_entries([] {
  enter_mnist_step<lp::mixed_bf16>("mixed_bf16");
  enter_mnist_step<lp::fast_bf16>("fast_bf16");
  enter_mnist_step<lp::mixed_int8>("mixed_int8");
  enter_mnist_step<lp::mixed_fp8>("mixed_fp8");
  enter_transformer_step<lp::mixed_bf16>("mixed_bf16");
  enter_transformer_step<lp::fast_bf16>("fast_bf16");
  enter_transformer_step<lp::mixed_int8>("mixed_int8");
});

}  // namespace
}  // namespace bench
