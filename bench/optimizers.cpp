// One step over 2^25 weights under each update and state policy, and one over many small tensors.
#include "steps.hpp"

namespace bench {
namespace {

template <class Update, class State>
struct bf16_with : lp::mixed_bf16 {
  using update = Update;
  using state = State;
};

const entries optimizer_entries([] {
  const std::string with = "adamw with masters";
  const std::string without = "adamw without masters";
  enter_optimizer_step<lp::mixed_bf16>(with, "master_copy");
  enter_optimizer_step<bf16_with<lp::split_master, float>>(with, "split_master");
  enter_optimizer_step<lp::pure_bf16>(without, "pure_bf16");
  enter_optimizer_step<bf16_with<lp::kahan, lp::bfloat16>>(without, "kahan");
  enter_optimizer_step<bf16_with<lp::stochastic_update, lp::block8>>(without, "block8");
  enter_optimizer_step<bf16_with<lp::direct_update, float>>(without, "direct_update");
  enter_optimizer_step<lp::mixed_bf16, lp::adafactor>("adafactor with masters", "master_copy");
  enter_optimizer_step<lp::mixed_bf16>("adamw over 1000 tensors of 256", "master_copy", 1000, 16,
                                       16);
});

}  // namespace
}  // namespace bench
