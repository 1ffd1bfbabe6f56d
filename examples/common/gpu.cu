// The GPU's part of the example that the build names.
#include "common/on_gpu.cuh"
#include EXAMPLE_HEADER

const bool registered = examples::register_all<examples::EXAMPLE, examples::gpu_device>();
