// The policies that the tests of finetune run.
#include "finetune/typed_learner.hpp"

namespace finetune {
const offer<fp32, bases::none, examples::cpu_device> with_fp32("fp32", "none");
const offer<mixed_int8, bases::none, examples::cpu_device> with_masters("mixed_int8", "none");
const offer<lean, bases::none, examples::cpu_device> with_lean("lean", "none");
const offer<lean, bases::nvfp4, examples::cpu_device> with_adapters("lean", "nvfp4");
}  // namespace finetune
