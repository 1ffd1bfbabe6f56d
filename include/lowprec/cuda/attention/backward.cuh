// The backward pass, as one kernel for dq and then one for dk and dv. Each computes the scores
// again. That costs two more products than FlashAttention's single kernel, but needs no atomic
// sums, so every run gives the same bits.
#pragma once

#include <cmath>

#include "lowprec/cuda/attention/block.cuh"

namespace lowprec::detail::cuda::attention {

// What the first kernel finds of a query, for the second.
struct alignas(chunk_bytes) query_summary {
  float largest;   // of its scaled scores
  float log2_sum;  // of their exponentials
  float mean;      // of dy . v, under the probabilities

  // The product is rounded by itself, as `largest` was, or a huge score would not cancel.
  LOWPREC_DETAIL_DEVICE float probability(float score, float scale) const {
    return device::exp2((std::fma(score, scale, 0.0F) - largest) * log2_e - log2_sum);
  }
};

// A row of the scores' gradient sums to zero, which cancels whatever its keys or its values have in
// common. Two things spoil that sum: the row is rounded to T, and its mean of dy . v is estimated
// from the rounded y. A shift of the keys or of the values would magnify both. So the kernel also
// sums the rounded row, and the keys under their probabilities, and measures the keys from that
// mean key. The row's sum is also what the estimate lacked.
template <class T, class Tiling>
struct query_gradient_kernel : Tiling {
  using layout = shared_layout<T, Tiling, 2>;

  block_grid grid;
  problem<T> p;
  array_view<const T, 4> y;
  array_view<const float, 4> statistics;
  array_view<const T, 4> dy;
  head_target<T> dq;
  query_summary* summaries;
  array_view<T, 4> rotated_queries;  // written if this kernel rotates them

  LOWPREC_DETAIL_DEVICE void operator()() const {
    const block_task task = grid.own_task(Tiling::rows);
    layout::own(0).fetch({p.x.q, task.sequence, task.head}, task.first, task.end);
    layout::own(1).fetch({dy, task.sequence, task.head}, task.first, task.end);
    outputs().fetch({y, task.sequence, task.head}, task.first, task.end);
    const key_stream<T, Tiling, layout> stream(p, task);
    query_summary own[Tiling::lane_rows];
    unroll<Tiling::lane_rows>([&](int i) {
      const int query = lane::min(own_position<Tiling>(task, i), task.end - 1);
      const float* const saved = &statistics(task.sequence, query, task.head, 0);
      own[i] = {saved[0], std::log2(saved[1]), 0};
    });
    stream.await_first(task);
    unroll<Tiling::lane_rows>([&](int i) { own[i].mean = estimated_mean(i); });
    device::barrier();  // before keys replace the outputs
    if (p.of_queries.table != nullptr) {
      layout::own(0).rotate(p.of_queries, task, [&](int query, index_t column, const auto& lanes) {
        store_lanes<thread_lanes>(&rotated_queries(task.sequence, query, task.head, column), lanes);
      });
    }
    const own_rows<T, Tiling> queries(layout::own(0));
    const own_rows<T, Tiling> d_outputs(layout::own(1));

    warp_sums<Tiling::warp_rows, Tiling::warp_columns> gradients;
    warp_sums<Tiling::warp_rows, Tiling::warp_columns> mean_keys;
    warp_sums<Tiling::warp_rows, 8> totals;
    stream.each_step([&](auto now, const auto& keys, const auto& values) {
      auto weights = queries.times(keys);
      auto d_scores = d_outputs.times(values);
      unroll<Tiling::lane_rows>([&](int i) {
        weights.each_in_row(i, [&](int /*j*/, float& x) { x = own[i].probability(x, p.scale); });
      });
      stream.hide(weights, now, 0);
      stream.drop_out(d_scores, now);
      unroll<Tiling::lane_rows>([&](int i) {
        d_scores.each_in_row(i, [&](int j, float& x) { x = weights(i, j) * (x - own[i].mean); });
      });
      const row_weights<T, Tiling> of_gradients(d_scores);
      const row_weights<T, Tiling> of_means(weights);
      of_gradients.add_totals_to(totals, 0);
      of_means.add_totals_to(totals, 1);
      of_means.each_square(keys, [&](int k, int n, const std::uint32_t(&square)[4]) {
        of_gradients.add_to(gradients, k, n, square);
        of_means.add_to(mean_keys, k, n, square);
      });
    });

    const block_task& done = layout::notes::get().task;
    unroll<Tiling::lane_rows>([&](int i) {
      const float error = totals(i, 1) == 0 ? 0 : totals(i, 0) / totals(i, 1);
      gradients.each_in_row(i,
                            [&](int j, float& x) { x = (x - error * mean_keys(i, j)) * p.scale; });
      own[i].mean += error;
      const int query = own_position<Tiling>(done, i);
      if (query < done.end && own_lane() % 4 == 0 && Tiling::warp_column() == 0)
        summaries[p.row_number(done.sequence, done.head, query)] = own[i];
    });
    layout::store(gradients, dq);
  }

 private:
  // They borrow the second stage.
  LOWPREC_DETAIL_DEVICE static typename layout::own_tile outputs() {
    static_assert(layout::own_tile::bytes <= layout::stage_bytes);
    return {layout::streamed(1, 0).memory};
  }

  // dy . y of this lane's `i`th row, which its quad shares.
  LOWPREC_DETAIL_DEVICE static float estimated_mean(int i) {
    const int row = Tiling::warp_row() + row_of(own_lane(), i);
    thread_lanes::f32 products = 0.0F;
    unroll<Tiling::width / chunk_elements / 4>([&](int j) {
      const int number = 4 * j + own_lane() % 4;
      products =
          lane::mul_add(outputs().load(row, number), layout::own(1).load(row, number), products);
    });
    return quad_sum(fold_lanes<thread_lanes>(products, plus{}));
  }
};

// A block owns keys, so its scores are transposed. The queries of each head of the group stream
// past in turn, unless each head has blocks of its own.
template <class T, class Tiling>
struct key_gradient_kernel : Tiling {
  using layout = shared_layout<T, Tiling, 2, sizeof(query_summary)>;

  block_grid grid;
  problem<T> p;  // whose queries are rotated already
  int members;   // the query heads of a block
  array_view<const T, 4> dy;
  const query_summary* summaries;
  head_target<T> dk;
  head_target<T> dv;

  LOWPREC_DETAIL_DEVICE void operator()() const {
    const block_task task = grid.own_task(Tiling::rows);
    const int key_head = task.head * members / p.group_heads;
    layout::own(0).fetch({p.x.k, task.sequence, key_head}, task.first, task.end);
    layout::own(1).fetch({p.x.v, task.sequence, key_head}, task.first, task.end);
    const visible_range<Tiling> seen(
        p, task, [&](int key) { return p.mask.queries_that_see(task.sequence, key); });
    if (device::thread() == 0) {
      notes().first_score =
          p.row_number(task.sequence, task.head * members, 0) * p.x.k.extent(1) + task.first;
      notes().own_stride = 1;
      notes().streamed_stride = p.x.k.extent(1);
    }
    step now{seen.begin < seen.end ? 0 : members, seen.begin};
    fetch(0, task, now, seen.end);
    await_stage();
    const own_rows<T, Tiling> keys(layout::own(0));
    const own_rows<T, Tiling> values(layout::own(1));

    warp_sums<Tiling::warp_rows, Tiling::warp_columns> d_keys;
    warp_sums<Tiling::warp_rows, Tiling::warp_columns> d_values;
    LOWPREC_DETAIL_UNROLL(1)
    for (int stage = 0; now.member < members; stage ^= 1) {
      const step next = now.first + Tiling::step < seen.end
                            ? step{now.member, now.first + Tiling::step}
                            : step{now.member + 1, seen.begin};
      fetch(stage ^ 1, notes().task, next, seen.end);

      const query_summary* const of_queries = summaries_in(stage) + column_of(own_lane(), 0);
      auto weights = keys.times(layout::streamed(stage, 0));
      auto d_scores = values.times(layout::streamed(stage, 1));
      unroll<Tiling::lane_rows>([&](int i) {
        weights.each_in_row(
            i, [&](int j, float& x) { x = of_queries[column_of(0, j)].probability(x, p.scale); });
      });
      seen.hide(weights, now.first, 0);
      const auto differentiate = [&](int i, int j, float kept) {
        d_scores(i, j) = weights(i, j) * (d_scores(i, j) * kept - of_queries[column_of(0, j)].mean);
        weights(i, j) *= kept;
      };
      if (p.dropout > 0) {
        notes().each_factor(now.member * p.x.q.extent(1) + now.first, differentiate);
      } else {
        unroll<Tiling::lane_rows>([&](int i) {
          weights.each_in_row(i, [&](int j, float /*weight*/) { differentiate(i, j, 1); });
        });
      }
      row_weights<T, Tiling>(weights).add_product_to(d_values, layout::streamed(stage, 1));
      row_weights<T, Tiling>(d_scores).add_product_to(d_keys, layout::streamed(stage, 0));
      await_stage();
      now = next;
    }

    // Whatever a key of padding has summed stayed in its own row.
    unroll<Tiling::lane_rows>([&](int i) {
      const int key = lane::min(own_position<Tiling>(notes().task, i), notes().task.end - 1);
      const bool is_padding = notes().padding != nullptr && notes().padding[key] == 0;
      d_keys.each_in_row(i, [&](int /*j*/, float& x) { x = is_padding ? 0 : x * p.scale; });
      d_values.each_in_row(i, [&](int /*j*/, float& x) { x = is_padding ? 0 : x; });
    });
    layout::store(d_keys, dk);
    device::barrier();  // before the next sums replace these
    layout::store(d_values, dv);
  }

 private:
  struct step {
    int member;
    int first;
  };

  LOWPREC_DETAIL_DEVICE static block_notes<Tiling>& notes() { return block_notes<Tiling>::get(); }
  LOWPREC_DETAIL_DEVICE static query_summary* summaries_in(int stage) {
    return reinterpret_cast<query_summary*>(layout::streamed(stage, 2).memory);
  }

  LOWPREC_DETAIL_DEVICE void fetch(int stage, const block_task& task, step next, int end) const {
    if (next.member < members) {
      const int head = task.head * members + next.member;
      layout::streamed(stage, 0).fetch({p.x.q, task.sequence, head}, next.first, end);
      layout::streamed(stage, 1).fetch({dy, task.sequence, head}, next.first, end);
      const int query = next.first + device::thread();
      if (device::thread() < Tiling::step) {
        fetch_chunk(summaries_in(stage) + device::thread(),
                    summaries + p.row_number(task.sequence, head, query), query < end);
      }
    }
    device::commit_copies();
  }

  LOWPREC_DETAIL_DEVICE static void await_stage() {
    device::wait_for_copies<0>();
    device::barrier();  // between the stages of queries
  }
};

}  // namespace lowprec::detail::cuda::attention
