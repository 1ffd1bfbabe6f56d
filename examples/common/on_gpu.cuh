// The same training on a GPU. Only the executor differs.
#pragma once

#include "common/example.hpp"
#include "lowprec/cuda.cuh"

namespace examples {

// Making one gives the examples their --device gpu.
template <class... Examples>
struct on_gpu {
  on_gpu() noexcept { ((train_each_on_gpu<Examples> = train<Examples>), ...); }

  template <class Example>
  static results train(const settings& chosen, const ranks& team) {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) == cudaSuccess && devices > 1)
      cudaSetDevice(team.rank() % devices);
    const lp::gpu gpu;
    return train_each<Example>(chosen, team, gpu, gpu.name());
  }
};

}  // namespace examples
