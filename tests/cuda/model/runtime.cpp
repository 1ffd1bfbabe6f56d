// CUDA's runtime. Work stays on its stream until somebody waits for it, so a missing wait shows.
#include <cuda_runtime.h>

#include <cstring>
#include <list>
#include <utility>
#include <vector>

#include "cuda/model/memory.hpp"

namespace model {

// A stream or a graph.
struct work_queue {
  std::vector<std::function<void()>> work;
  bool is_stream = false;
};

namespace {

constexpr int max_shared_bytes = 99 << 10;  // as on sm_86 and sm_89, which have the least

struct device {
  controls switches;
  model::memory memory;
  work_queue default_stream;
  std::list<work_queue> queues;
  cudaStream_t captured = nullptr;
  cudaGraph_t capture = nullptr;
  cudaError_t last_error = cudaSuccess;
};

// Never destroyed, because static objects free their memory last.
device& gpu() {
  static auto* const only = new device;
  return *only;
}

work_queue& queue_of(cudaStream_t stream) {
  return stream != nullptr ? *stream : gpu().default_stream;
}

void drain(work_queue& queue) {
  if (queue.work.empty()) return;
  gpu().memory.while_open([&] {
    for (const auto& each : std::exchange(queue.work, {})) each();
  });
}

cudaError_t failure(cudaError_t status) { return gpu().last_error = status; }

cudaError_t allocate(void** place, void* (memory::*from)(std::size_t), std::size_t bytes) {
  if (gpu().capture != nullptr) return failure(cudaErrorStreamCaptureUnsupported);
  *place = (gpu().memory.*from)(bytes);
  return *place != nullptr ? cudaSuccess : failure(cudaErrorMemoryAllocation);
}

cudaError_t destroy(work_queue* queue) {
  gpu().queues.remove_if([&](const work_queue& each) { return &each == queue; });
  return cudaSuccess;
}

}  // namespace

controls& machine() { return gpu().switches; }

bool is_to_fail(std::string_view call) {
  if (machine().failing_call != call) return false;
  machine().failing_call.clear();
  return true;
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
  const bool is_captured = gpu().capture != nullptr && stream == gpu().captured;
  (is_captured ? *gpu().capture : queue_of(stream)).work.push_back(std::move(work));
}

}  // namespace model

using model::failure;
using model::gpu;

const char* cudaGetErrorName(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown";
}

const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorStreamCaptureUnsupported)
    return "not permitted while a stream is captured";
  return status == cudaErrorMemoryAllocation ? "out of memory" : "unknown error";
}

cudaError_t cudaGetLastError() { return std::exchange(gpu().last_error, cudaSuccess); }

cudaError_t cudaGetDeviceCount(int* count) {
  if (const int status = model::machine().device_count_status; status != 0) {
    return failure(static_cast<cudaError_t>(status));
  }
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : failure(cudaErrorInvalidValue);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {"the host model"};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int /*device*/) {
  *value = 0;
  if (which == cudaDevAttrComputeCapabilityMajor) *value = 9;
  if (which == cudaDevAttrMultiProcessorCount) *value = model::multiprocessors;
  if (which == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = model::max_shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  return model::allocate(memory, &model::memory::allocate_on_device, bytes);
}

cudaError_t cudaMallocManaged(void** memory, std::size_t bytes) {
  return model::allocate(memory, &model::memory::allocate_managed, bytes);
}

cudaError_t cudaFree(void* memory) {
  if (gpu().capture != nullptr) model::fault("cudaFree while a stream is captured");
  model::drain(gpu().default_stream);
  for (model::work_queue& each : gpu().queues) {
    if (each.is_stream) model::drain(each);
  }
  if (memory != nullptr) gpu().memory.release(memory);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  const cudaMemoryType type = gpu().memory.type_of(pointer);
  *found = {type, type == cudaMemoryTypeUnregistered ? nullptr : pointer};
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, std::size_t bytes, cudaStream_t stream) {
  model::enqueue(stream, [=] { std::memset(memory, value, bytes); });
  return cudaSuccess;
}

// A source in the host's ordinary memory is read at once.
cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes,
                            cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  if (gpu().memory.type_of(source) != cudaMemoryTypeUnregistered) {
    model::enqueue(stream, [=] { std::memcpy(target, source, bytes); });
  } else {
    model::enqueue(stream, [target, staged = std::string(static_cast<const char*>(source), bytes)] {
      std::memcpy(target, staged.data(), staged.size());
    });
  }
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = &gpu().queues.emplace_back(model::work_queue{{}, true});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  model::drain(*stream);
  return model::destroy(stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (gpu().capture != nullptr) return failure(cudaErrorStreamCaptureUnsupported);
  if (model::is_to_fail("cudaStreamSynchronize")) return failure(cudaErrorUnknown);
  model::drain(model::queue_of(stream));
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute /*which*/, int value) {
  if (value > model::max_shared_bytes) return failure(cudaErrorInvalidValue);
  static_cast<const model::function*>(function)->max_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 blocks, dim3 threads, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream) {
  const auto& entry = *static_cast<const model::function*>(function);
  if (model::is_to_fail("cudaLaunchKernel")) return failure(cudaErrorUnknown);
  if (blocks.x == 0 || threads.x == 0 || std::cmp_greater(threads.x, entry.max_threads) ||
      std::cmp_greater(shared_bytes, entry.max_shared_bytes)) {
    return failure(cudaErrorInvalidValue);
  }
  model::enqueue(stream, [=, kernel = entry.bind(arguments)] {
    model::run_grid(static_cast<int>(blocks.x), static_cast<int>(threads.x), shared_bytes, kernel);
  });
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream == nullptr) return failure(cudaErrorStreamCaptureUnsupported);
  gpu().captured = stream;
  gpu().capture = &gpu().queues.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = gpu().capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* graph) {
  *graph = std::exchange(gpu().capture, nullptr);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, void* /*nodes*/, std::size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph) {
  *runnable = &gpu().queues.emplace_back(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  for (const auto& each : runnable->work) model::enqueue(stream, each);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return model::destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) { return model::destroy(runnable); }
