// What a work needs of the GPU: a stream, random arrays, graphs, and a copy to compare with.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "gpu/suite.hpp"
#include "lowprec/cuda.cuh"

namespace gpu_bench {

namespace lp = lowprec;
using lp::index_t;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Not the default stream, which cannot be captured.
inline cudaStream_t own_stream() {
  static auto* const only = [] {
    (void)lp::gpu{};  // which explains a missing device
    cudaStream_t made = nullptr;
    check(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
    return made;
  }();
  return only;
}

// All that one call puts on the stream.
class captured {
 public:
  explicit captured(const std::function<void()>& call) {
    call();  // which may allocate
    check(cudaStreamBeginCapture(own_stream(), cudaStreamCaptureModeGlobal));
    call();
    check(cudaStreamEndCapture(own_stream(), &graph_));
  }
  captured(const captured&) = delete;
  captured& operator=(const captured&) = delete;
  ~captured() {
    if (runnable_ != nullptr) (void)cudaGraphExecDestroy(runnable_);
    (void)cudaGraphDestroy(graph_);
  }

  cudaGraph_t graph() const { return graph_; }

  std::int64_t nodes() const {
    std::size_t count = 0;
    check(cudaGraphGetNodes(graph_, nullptr, &count));
    return static_cast<std::int64_t>(count);
  }

  // The graph may be edited until the first replay.
  void replay() {
    if (runnable_ == nullptr) check(cudaGraphInstantiate(&runnable_, graph_));
    check(cudaGraphLaunch(runnable_, own_stream()));
  }

 private:
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t runnable_ = nullptr;
};

class device_work : public work {
 public:
  explicit device_work(int shrink) : shrink_(shrink) {}
  device_work(const device_work&) = delete;
  device_work& operator=(const device_work&) = delete;
  ~device_work() override {
    while (!kept_.empty()) kept_.pop_back();  // the latest first, since it may use the others
  }

  void wait() const override { gpu.wait(); }

  index_t shrunk(index_t size) const { return std::max<index_t>(size / shrink_, 1); }

  // Makes an object that lives as long as the work.
  template <class T, class... Arguments>
  T& keep(Arguments&&... arguments) {
    const auto made = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    kept_.push_back(made);
    return *made;
  }

  // Random, because tensor cores draw less power on zeros and then run faster.
  template <class T, class... Extents>
  auto uniform(Extents... extents) {
    auto& values = keep<lp::buffer<T, lp::gpu>>((extents * ...), gpu);
    lp::fill_uniform(gpu, lp::view(values), 1, {.seed = kept_.size()});
    return lp::view(values.data(), extents...);
  }

  // Enters a call as a graph, and returns the number of its nodes.
  std::int64_t enter_replayed(const std::string& name, const std::function<void()>& call) {
    auto& graph = keep<captured>(call);
    contenders[name] = [&graph] { graph.replay(); };
    return graph.nodes();
  }

  // Enters a copy that reads and writes `traffic` bytes in all.
  void enter_copy(index_t traffic) {
    const auto source = uniform<float>(traffic / 8);
    const auto target = uniform<float>(traffic / 8);
    contenders["a copy of as many bytes"] = [=] {
      check(cudaMemcpyAsync(target.data(), source.data(), static_cast<std::size_t>(traffic / 2),
                            cudaMemcpyDefault, own_stream()));
    };
  }

  const lp::gpu gpu{own_stream()};

 private:
  int shrink_;
  std::vector<std::shared_ptr<void>> kept_;
};

// A skipped step would be timed as a fast one.
template <class Optimizer>
void require_applied_steps(work& timed, const Optimizer& optimizer) {
  timed.verify = [&optimizer] {
    if (optimizer.skipped_steps() > 0) throw std::runtime_error("the optimizer skipped a step");
  };
}

// Joins the suite when the program starts. `prepare(work, arguments...)` enters the contenders.
struct entry {
  template <class Prepare, class... Arguments>
  entry(const char* name, Prepare prepare, Arguments... arguments) noexcept {
    works()[name] = [=](int shrink) {
      auto made = std::make_unique<device_work>(shrink);
      prepare(*made, arguments...);
      return made;
    };
  }
};

}  // namespace gpu_bench
