// The forward pass of FlashAttention-2 (Dao, 2023): a block of queries meets its keys a step at a
// time, under an online softmax.
#pragma once

#include <cfloat>
#include <cmath>

#include "lowprec/cuda/attention/block.cuh"
#include "lowprec/ops/attention/kernels.hpp"

namespace lowprec::detail::cuda::attention {

template <class T, class Tiling>
struct forward_kernel : Tiling {
  using layout = shared_layout<T, Tiling, 1>;

  block_grid grid;
  problem<T> p;
  head_target<T> y;
  array_view<float, 4> statistics;

  LOWPREC_DETAIL_DEVICE void operator()() const {
    const block_task task = grid.own_task(Tiling::rows);
    layout::own(0).fetch({p.x.q, task.sequence, task.head}, task.first, task.end);
    const key_stream<T, Tiling, layout> stream(p, task);
    stream.await_first(task);
    if (p.of_queries.table != nullptr) layout::own(0).rotate(p.of_queries, task, [](auto...) {});
    const own_rows<T, Tiling> queries(layout::own(0));

    // A row's weights are relative to its largest score so far, and what earlier steps have summed
    // is rescaled when that grows. The scale comes after the subtraction, which then is exact for
    // the largest score, however large.
    const float rate = p.scale * log2_e;
    warp_sums<Tiling::warp_rows, Tiling::warp_columns> outputs;
    float largest[Tiling::lane_rows];
    float sums[Tiling::lane_rows] = {};
    unroll<Tiling::lane_rows>([&](int i) { largest[i] = -FLT_MAX; });

    stream.each_step([&](auto now, const auto& keys, const auto& values) {
      auto scores = queries.times(keys);
      stream.hide(scores, now, -INFINITY);
      unroll<Tiling::lane_rows>([&](int i) {
        float top = largest[i];
        scores.each_in_row(i, [&](int /*j*/, float score) { top = std::fmax(top, score); });
        top = quad_max(top);
        const float shrink = device::exp2((largest[i] - top) * rate);
        largest[i] = top;
        sums[i] *= shrink;
        outputs.each_in_row(i, [&](int /*j*/, float& sum) { sum *= shrink; });
        scores.each_in_row(i, [&](int /*j*/, float& score) {
          score = device::exp2((score - top) * rate);
          sums[i] += score;
        });
      });
      stream.drop_out(scores, now);
      row_weights<T, Tiling>(scores).add_product_to(outputs, values);
    });

    const block_task& done = layout::notes::get().task;
    unroll<Tiling::lane_rows>([&](int i) {
      const float sum = quad_sum(sums[i]);
      const float factor = inverse_or_zero(sum);
      outputs.each_in_row(i, [&](int /*j*/, float& output) { output *= factor; });
      const int query = own_position<Tiling>(done, i);
      if (query >= done.end || own_lane() % 4 != 0 || Tiling::warp_column() != 0) return;
      float* const own = &statistics(done.sequence, query, done.head, 0);
      own[0] = factor == 0 ? -FLT_MAX : largest[i] * p.scale;
      own[1] = sum;
    });
    layout::store(outputs, y);
  }
};

}  // namespace lowprec::detail::cuda::attention
