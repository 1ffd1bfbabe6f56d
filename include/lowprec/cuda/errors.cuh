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
  int device = 0;
  const cudaError_t status = cudaGetDevice(&device);
  if (status != cudaSuccess) (void)cudaGetLastError();
  if (status == cudaErrorInsufficientDriver) {
    fail("gpu", "there is no NVIDIA driver, or it is older than this program's CUDA runtime");
  }
  if (status == cudaErrorNoDevice) fail("gpu", "there is no CUDA device");
  check("cudaGetDevice", status);
  return device;
}

// CUDA fixes its list of devices when it starts.
inline bool has_one_device() {
  static const bool answer = [] {
    int count = 0;
    check("cudaGetDeviceCount", cudaGetDeviceCount(&count));
    return count == 1;
  }();
  return answer;
}

// Launches, allocations and the default stream all belong to the current device. The user's own is
// put back.
class device_scope {
 public:
  explicit device_scope(int device)
      : device_(device), before_(has_one_device() ? device : current_device()) {
    if (before_ != device_) check("cudaSetDevice", cudaSetDevice(device_));
  }
  device_scope(const device_scope&) = delete;
  device_scope& operator=(const device_scope&) = delete;
  ~device_scope() {
    if (before_ != device_) (void)cudaSetDevice(before_);
  }

 private:
  int device_;
  int before_;
};

// While any thread captures a graph, CUDA refuses calls that a replay would not repeat, such as an
// allocation. This permits those that no replay needs.
class outside_capture {
 public:
  outside_capture() { (void)cudaThreadExchangeStreamCaptureMode(&mode_); }
  outside_capture(const outside_capture&) = delete;
  outside_capture& operator=(const outside_capture&) = delete;
  ~outside_capture() { (void)cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace lowprec::detail::cuda
