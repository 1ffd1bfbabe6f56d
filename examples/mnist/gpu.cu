// The same training on a GPU. Only the executor differs.
#include "lowprec/cuda.cuh"
#include "mnist/train.hpp"

std::vector<examples::run_result> examples::train_each_on_gpu(const digits& data,
                                                              const settings& chosen,
                                                              const ranks& team) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess && devices > 1)
    cudaSetDevice(team.rank() % devices);
  const lp::gpu gpu;
  return train_each(data, chosen, team, gpu, gpu.name());
}
