// The GPU's part of finetune.cpp.
#include "common/on_gpu.cuh"
#include "finetune/typed_learner.hpp"

const finetune::offer<finetune::lean, examples::gpu_device> with_lean_on_gpu("lean");
