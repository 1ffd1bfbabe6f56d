// The same training on a GPU. Only the executor differs.
#pragma once

#include "common/example.hpp"
#include "lowprec/cuda.cuh"

namespace examples {

struct gpu_device {
  static constexpr const char* name = "gpu";

  static lp::gpu executor(const settings& /*chosen*/, const ranks& team) {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) == cudaSuccess && devices > 1)
      cudaSetDevice(team.rank() % devices);
    return {};
  }

  static std::string hardware(const lp::gpu& gpu) { return gpu.name(); }
};

}  // namespace examples
