// The GPU's part of the example that the build names.
#include "common/on_gpu.cuh"
#include EXAMPLE_HEADER

const examples::on_gpu<examples::EXAMPLE> registered;
