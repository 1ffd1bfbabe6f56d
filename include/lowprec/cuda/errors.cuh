// CUDA's failures as exceptions, and its current device.
#pragma once

#include <cuda_runtime.h>
#include <string_view>

#include "lowprec/core/error.hpp"

namespace lowprec::detail::cuda {

inline void check(std::string_view call, cudaError_t status) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();  // or the user's next check would report it again
  fail(call, cudaGetErrorString(status), " (", cudaGetErrorName(status), ")");
}

inline int current_device() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) (void)cudaGetLastError();
  if (status == cudaErrorInsufficientDriver) {
    fail("gpu", "there is no NVIDIA driver, or it is older than this program's CUDA runtime");
  }
  if (status == cudaErrorNoDevice || (status == cudaSuccess && count == 0)) {
    fail("gpu", "there is no CUDA device");
  }
  check("cudaGetDeviceCount", status);
  int device = 0;
  check("cudaGetDevice", cudaGetDevice(&device));
  return device;
}

// Launches, allocations and the default stream all belong to the current device. The user's own is
// put back.
class device_scope {
 public:
  explicit device_scope(int device) : device_(device) {
    check("cudaGetDevice", cudaGetDevice(&before_));
    if (before_ != device_) check("cudaSetDevice", cudaSetDevice(device_));
  }
  device_scope(const device_scope&) = delete;
  device_scope& operator=(const device_scope&) = delete;
  ~device_scope() {
    if (before_ != device_) (void)cudaSetDevice(before_);
  }

 private:
  int device_;
  int before_ = 0;
};

}  // namespace lowprec::detail::cuda
