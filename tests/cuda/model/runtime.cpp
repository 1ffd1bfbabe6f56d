// CUDA's runtime. Work stays on its stream until somebody waits for it, so a missing wait shows.
#include <cuda_runtime.h>

#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "cuda/model/backlog.hpp"
#include "cuda/model/memory.hpp"

namespace model {

struct user_object {
  void* argument;
  void (*destroy)(void*);
  ~user_object() { destroy(argument); }
};

// A stream or a graph.
struct work_queue {
  std::shared_ptr<backlog> pending;  // of a stream
  int device = 0;
  // Of a graph.
  std::vector<std::function<void()>> work{};
  std::vector<std::shared_ptr<user_object>> retained{};
  std::set<const void*> used_memory{};
  bool has_lost_memory = false;
};

namespace {

constexpr int max_shared_bytes = 99 << 10;  // as on sm_86 and sm_89, which have the least

struct device {
  controls switches;
  model::memory memory;
  std::vector<std::shared_ptr<backlog>> backlogs = {std::make_shared<backlog>()};
  work_queue default_stream{backlogs[0]};
  std::vector<cudaStream_t> destroyed_streams;  // whose addresses new ones get
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::list<work_queue> queues;
  cudaStream_t captured = nullptr;
  cudaGraph_t capture = nullptr;
  unsigned long long captures = 0;
  int current = 0;
  std::map<const void*, int> device_of;  // each allocation
  cudaError_t last_error = cudaSuccess;
};

// Never destroyed, because static objects free their memory last.
device& gpu() {
  static auto* const only = new device;
  return *only;
}

const std::shared_ptr<backlog>& backlog_of(cudaStream_t stream) {
  if (stream != nullptr && !stream->pending) fault("a stream is used after it was destroyed");
  return (stream != nullptr ? *stream : gpu().default_stream).pending;
}

void drain(backlog& stream) {
  if (!stream.work.empty()) gpu().memory.while_open([&] { stream.run_to(stream.end()); });
}

void drain_all() {
  for (const auto& each : gpu().backlogs) drain(*each);
}

bool is_captured(cudaStream_t stream) {
  return gpu().capture != nullptr && stream == gpu().captured;
}

bool capture_forbids() {
  return gpu().capture != nullptr && gpu().mode != cudaStreamCaptureModeRelaxed;
}

cudaError_t failure(cudaError_t status) { return gpu().last_error = status; }

cudaError_t allocate(void** place, void* (memory::*from)(std::size_t), std::size_t bytes) {
  if (capture_forbids()) return failure(cudaErrorStreamCaptureUnsupported);
  ++machine().allocator_calls;
  *place = (gpu().memory.*from)(bytes);
  return *place != nullptr ? cudaSuccess : failure(cudaErrorMemoryAllocation);
}

cudaError_t destroy(work_queue* queue) {
  gpu().queues.remove_if([&](const work_queue& each) { return &each == queue; });
  return cudaSuccess;
}

bool is_current(cudaStream_t stream) {
  return stream == nullptr || stream->device == gpu().current;
}

// f(allocation) for each word of a kernel's argument that points into one.
template <class F>
void for_each_pointer(const function& entry, const void* argument, const F& f) {
  for (std::size_t i = 0; i + sizeof(void*) <= entry.argument_bytes; i += sizeof(void*)) {
    const void* word = nullptr;
    std::memcpy(&word, static_cast<const std::byte*>(argument) + i, sizeof word);
    if (const void* const found = gpu().memory.allocation_of(word)) f(found);
  }
}

}  // namespace

controls& machine() { return gpu().switches; }

bool is_to_fail(std::string_view call) {
  if (machine().failing_call != call) return false;
  machine().failing_call.clear();
  return true;
}

void enqueue(cudaStream_t stream, std::function<void()> work, std::string_view kind, int count) {
  machine().launches[kind] += count;
  if (machine().only_counts) return;
  if (is_captured(stream)) return gpu().capture->work.push_back(std::move(work));
  backlog_of(stream)->work.push_back(std::move(work));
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

cudaError_t cudaGetLastError() {
  model::count_call();
  return std::exchange(gpu().last_error, cudaSuccess);
}

cudaError_t cudaGetDeviceCount(int* count) {
  model::count_call();
  if (const int status = model::machine().device_count_status; status != 0) {
    return failure(static_cast<cudaError_t>(status));
  }
  *count = model::devices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  model::count_call();
  if (const int status = model::machine().device_count_status; status != 0) {
    return failure(static_cast<cudaError_t>(status));
  }
  *device = gpu().current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  model::count_call();
  if (device < 0 || device >= model::devices) return failure(cudaErrorInvalidValue);
  gpu().current = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  model::count_call();
  *properties = {"the host model"};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int /*device*/) {
  model::count_call();
  *value = 0;
  if (which == cudaDevAttrComputeCapabilityMajor) *value = 9;
  if (which == cudaDevAttrMultiProcessorCount) *value = model::multiprocessors;
  if (which == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = model::max_shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  model::count_call();
  model::drain_all();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  model::count_call();
  const cudaError_t status = model::allocate(memory, &model::memory::allocate_on_device, bytes);
  if (status == cudaSuccess) gpu().device_of[*memory] = gpu().current;
  model::machine().live_allocations = std::ssize(gpu().device_of);
  return status;
}

cudaError_t cudaMallocHost(void** memory, std::size_t bytes) {
  model::count_call();
  return model::allocate(memory, &model::memory::allocate_pinned, bytes);
}

cudaError_t cudaFree(void* memory) {
  model::count_call();
  if (gpu().capture != nullptr) model::fault("cudaFree while a stream is captured");
  model::drain_all();
  for (model::work_queue& each : gpu().queues)
    each.has_lost_memory = each.has_lost_memory || each.used_memory.contains(memory);
  ++model::machine().allocator_calls;
  if (memory != nullptr) gpu().memory.release(memory);
  gpu().device_of.erase(memory);
  model::machine().live_allocations = std::ssize(gpu().device_of);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  model::count_call();
  *free = *total = model::machine().memory_bytes[gpu().current];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  model::count_call();
  const cudaMemoryType type = gpu().memory.type_of(pointer);
  // The devices are no peers.
  const bool is_elsewhere =
      type == cudaMemoryTypeDevice &&
      gpu().device_of.at(gpu().memory.allocation_of(pointer)) != gpu().current;
  *found = {type, type == cudaMemoryTypeUnregistered || is_elsewhere ? nullptr : pointer};
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, std::size_t bytes, cudaStream_t stream) {
  model::count_call();
  model::enqueue(
      stream, [=] { std::memset(memory, value, bytes); }, "memsets");
  return cudaSuccess;
}

// A source in the host's ordinary memory is read at once.
cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes,
                            cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  model::count_call();
  if (model::machine().only_counts && gpu().memory.type_of(target) != cudaMemoryTypeDevice)
    std::memset(target, 0, bytes);
  if (gpu().memory.type_of(source) != cudaMemoryTypeUnregistered) {
    model::enqueue(
        stream, [=] { std::memcpy(target, source, bytes); }, "copies");
  } else {
    model::enqueue(
        stream,
        [target, staged = std::string(static_cast<const char*>(source), bytes)] {
          std::memcpy(target, staged.data(), staged.size());
        },
        "copies");
  }
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  model::count_call();
  auto& destroyed = gpu().destroyed_streams;
  if (destroyed.empty()) destroyed.push_back(&gpu().queues.emplace_back());
  *stream = destroyed.back();
  destroyed.pop_back();
  **stream = {gpu().backlogs.emplace_back(std::make_shared<model::backlog>()), gpu().current};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  model::count_call();
  stream->pending = nullptr;
  gpu().destroyed_streams.push_back(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  model::count_call();
  if (gpu().capture != nullptr) return failure(cudaErrorStreamCaptureUnsupported);
  if (model::is_to_fail("cudaStreamSynchronize")) return failure(cudaErrorUnknown);
  model::drain(*model::backlog_of(stream));
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  model::count_call();
  *event = new model::event;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  model::count_call();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  model::count_call();
  if (model::is_captured(stream)) model::fault("an event is recorded in a capture");
  *event = {model::backlog_of(stream), model::backlog_of(stream)->end()};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  model::count_call();
  if (model::capture_forbids()) model::fault("cudaEventQuery while a stream is captured");
  return event->has_happened() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  model::count_call();
  if (model::is_captured(stream)) model::fault("a capture waits for an event outside it");
  if (!event->has_happened()) {
    model::backlog_of(stream)->work.emplace_back(
        [awaited = *event] { awaited.stream->run_to(awaited.place); });
  }
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute /*which*/, int value) {
  model::count_call();
  if (value > model::max_shared_bytes) return failure(cudaErrorInvalidValue);
  static_cast<const model::function*>(function)->max_shared_bytes[gpu().current] = value;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 blocks, dim3 threads, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream) {
  model::count_call();
  const auto& entry = *static_cast<const model::function*>(function);
  if (model::is_to_fail("cudaLaunchKernel")) return failure(cudaErrorUnknown);
  if (!model::is_current(stream)) return failure(cudaErrorInvalidResourceHandle);
  if (blocks.x == 0 || threads.x == 0 || std::cmp_greater(threads.x, entry.max_threads) ||
      std::cmp_greater(shared_bytes, entry.max_shared_bytes[gpu().current])) {
    return failure(cudaErrorInvalidValue);
  }
  model::machine().grids.push_back(blocks.x);
  if (gpu().capture != nullptr) {
    model::for_each_pointer(entry, arguments[0],
                            [](const void* each) { gpu().capture->used_memory.insert(each); });
  }
  model::enqueue(
      stream,
      [=, kernel = entry.bind(arguments)] {
        model::run_grid(static_cast<int>(blocks.x), static_cast<int>(threads.x), shared_bytes,
                        kernel);
      },
      "kernels");
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  model::count_call();
  std::swap(*mode, gpu().mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  model::count_call();
  if (stream == nullptr) return failure(cudaErrorStreamCaptureUnsupported);
  gpu().captured = stream;
  ++gpu().captures;
  gpu().capture = &gpu().queues.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  model::count_call();
  *status = gpu().capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph) {
  model::count_call();
  const bool is_captured = model::is_captured(stream);
  *status = is_captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (is_captured) *id = gpu().captures, *graph = gpu().capture;
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* made, void* argument, void (*destroy)(void*),
                                 unsigned references, unsigned flags) {
  model::count_call();
  if (references != 1 || flags != cudaUserObjectNoDestructorSync)
    return failure(cudaErrorInvalidValue);
  *made = new model::user_object{argument, destroy};
  return cudaSuccess;
}

// Instances of the graph share its reference.
cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  model::count_call();
  if (count != 1 || flags != cudaGraphUserObjectMove) return failure(cudaErrorInvalidValue);
  graph->retained.emplace_back(object);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* graph) {
  model::count_call();
  *graph = std::exchange(gpu().capture, nullptr);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, void* /*nodes*/, std::size_t* count) {
  model::count_call();
  *count = graph->work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph) {
  model::count_call();
  *runnable = &gpu().queues.emplace_back(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  model::count_call();
  if (runnable->has_lost_memory) model::fault("a graph uses memory that has been freed");
  for (const auto& each : runnable->work) model::enqueue(stream, each, "replayed");
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  model::count_call();
  return model::destroy(graph);
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  model::count_call();
  return model::destroy(runnable);
}
