// The policies that the tests of finetune run.
#include "common/example.hpp"
#include "finetune/typed_learner.hpp"

namespace finetune {
using examples::cpu_device;
using lean = policy<lp::bfloat16, lp::as_stored, lp::stochastic_update, lp::block8>;
using leanest = policy<lp::bfloat16, lp::block_int8, lp::stochastic_update, lp::block8>;

const offer<lp::fp32, bases::none, cpu_device> with_fp32("float-as_stored-direct_update-float",
                                                         "none");
const offer<lp::mixed_int8, bases::none, cpu_device> with_masters(
    "bfloat16-block_int8-master_copy-float", "none");
const offer<leanest, bases::none, cpu_device> with_leanest(
    "bfloat16-block_int8-stochastic_update-block8", "none");
const offer<lean, bases::none, cpu_device> with_lean("bfloat16-as_stored-stochastic_update-block8",
                                                     "none");
const offer<lean, bases::nvfp4, cpu_device> with_adapters(
    "bfloat16-as_stored-stochastic_update-block8", "nvfp4");
}  // namespace finetune
