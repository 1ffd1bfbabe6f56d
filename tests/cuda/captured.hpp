// Work on the tests' stream, as a CUDA graph.
#pragma once

#include <cstddef>

#include "cuda/target.hpp"

namespace test {

class captured {
 public:
  template <class Work>
  explicit captured(const Work& work) {
    CUDA_CALL(cudaStreamBeginCapture(test::stream(), cudaStreamCaptureModeGlobal));
    work();
    CUDA_CALL(cudaStreamEndCapture(test::stream(), &graph_));
    CUDA_CALL(cudaGraphInstantiate(&runnable_, graph_));
  }
  captured(const captured&) = delete;
  captured& operator=(const captured&) = delete;
  ~captured() {
    (void)cudaGraphExecDestroy(runnable_);
    (void)cudaGraphDestroy(graph_);
  }

  void replay() const { CUDA_CALL(cudaGraphLaunch(runnable_, test::stream())); }

  std::size_t launches() const {
    std::size_t count = 0;
    CUDA_CALL(cudaGraphGetNodes(graph_, nullptr, &count));
    return count;
  }

 private:
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t runnable_ = nullptr;
};

}  // namespace test
