// The GPU's part of finetune.cpp.
#include "common/on_gpu.cuh"
#include "finetune/typed_learner.hpp"

namespace finetune {
const offer<lean, bases::none, examples::gpu_device> with_lean_on_gpu("lean", "none");
const offer<lean, bases::nvfp4, examples::gpu_device> with_adapters_on_gpu("lean", "nvfp4");
}  // namespace finetune
