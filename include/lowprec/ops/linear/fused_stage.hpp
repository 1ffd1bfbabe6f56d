// Element-wise work that follows a product, such as SwiGLU or its gradient. A CPU's int8 GEMM does
// it on each tile of the result while that is in the cache, so it needs no parallel region of its
// own, and its memory traffic hides behind the multiply-adds.
#pragma once

#include "lowprec/core/executor.hpp"
#include "lowprec/core/integer.hpp"

namespace lowprec::detail {

// Each row of the arrays that it touches has some parts of one width, and the work on a column
// touches that column of each part. SwiGLU's input has two parts: the gate and the up projection.
struct fused_stage {
  struct array {
    const void* data = nullptr;
    index_t parts = 0;
  };

  struct tile {
    index_t row;
    index_t rows;
    index_t column;
    index_t columns;
    index_t width;  // of a part

    // Where it starts in an array of so many parts.
    index_t offset(index_t count) const { return row * count * width + column; }
  };

  void (*run)(const void* work, const tile&);  // on any thread
  const void* work;
  index_t parts;          // of the product's result
  array others[2];        // which have the result's element type, and are prefetched
  bool is_taken = false;  // by the product
};

template <class Layer>
concept takes_fused_stages = Layer::takes_fused_stages;

// Calls `multiply(stage)`, and sees to it that `work(executor, tile)` then covers all of `shape`,
// within the product or after it.
template <class Exec, class Work>
void multiply_then(const Exec& exec, const auto& multiply, const Work& work,
                   const index_t (&shape)[2], index_t parts, fused_stage::array first,
                   fused_stage::array second = {}) {
  const auto run = [](const void* erased, const fused_stage::tile& own) {
    (*static_cast<const Work*>(erased))(serial{}, own);
  };
  fused_stage stage{run, &work, parts, {first, second}};
  multiply(&stage);
  if (!stage.is_taken) work(exec, {0, shape[0], 0, shape[1], shape[1]});
}

}  // namespace lowprec::detail
