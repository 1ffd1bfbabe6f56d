// The same training on a GPU, for the example that the build names. Only the executor differs.
#include "lowprec/cuda.cuh"
#include EXAMPLE_HEADER

namespace examples {
namespace {

results train_on_gpu(const settings& chosen, const ranks& team) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess && devices > 1) cudaSetDevice(team.rank() % devices);
  const lp::gpu gpu;
  return train_each<EXAMPLE>(chosen, team, gpu, gpu.name());
}

const auto registered = train_each_on_gpu<EXAMPLE> = train_on_gpu;

}  // namespace
}  // namespace examples
