// The policies that finetune_test.py runs.
#include "finetune/typed_learner.hpp"

const finetune::offer<finetune::fp32, examples::cpu_device> with_fp32("fp32");
const finetune::offer<finetune::lean, examples::cpu_device> with_lean("lean");
