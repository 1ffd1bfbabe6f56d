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
struct query_gradient_kernel {
  using shape = Tiling;
  using layout = shared_layout<T, Tiling, 2>;
  static constexpr int max_threads = Tiling::threads;
  static constexpr int min_resident_blocks = Tiling::resident_blocks;

  block_grid grid;
  problem<T> p;
  array_view<const T, 4> y;
  array_view<const float, 4> statistics;
  array_view<const T, 4> dy;
  head_target<T> dq;
  query_summary* summaries;
  array_view<T, 4> turned_queries;  // written if this kernel turns them

  LOWPREC_DETAIL_DEVICE void operator()() const {
    constexpr int rows = Tiling::warp_rows / 8;
    const block_task task = grid.own_task(Tiling::rows);
    layout::own(0).fetch({p.x.q, task.sequence, task.head}, task.first, task.end);
    layout::own(1).fetch({dy, task.sequence, task.head}, task.first, task.end);
    const key_stream<T, Tiling, layout> stream(p, task);
    query_summary own[rows];
    unroll<rows>(
        [&](int i) { own[i] = estimate(task, visible_ranges<Tiling>::position(task, i)); });
    await_tiles();
    if (p.of_queries.table != nullptr) {
      layout::own(0).rotate(p.of_queries, task, [&](int query, index_t column, const auto& lanes) {
        store_lanes<thread_lanes>(&turned_queries(task.sequence, query, task.head, column), lanes);
      });
    }
    const own_rows<T, Tiling> queries(layout::own(0));
    const own_rows<T, Tiling> d_outputs(layout::own(1));

    warp_sums<Tiling::warp_rows, Tiling::warp_columns> gradients;
    warp_sums<Tiling::warp_rows, Tiling::warp_columns> mean_keys;
    warp_sums<Tiling::warp_rows, 8> excess;
    warp_sums<Tiling::warp_rows, 8> total_weight;
    stream.each_step([&](int first, const auto& keys, const auto& values) {
      auto weights = queries.times(keys);
      auto d_scores = d_outputs.times(values);
      unroll<rows>([&](int i) {
        weights.each_in_row(i, [&](int /*j*/, float& x) { x = own[i].probability(x, p.scale); });
      });
      stream.hide(weights, first, 0);
      stream.drop_out(d_scores, first);
      unroll<rows>([&](int i) {
        d_scores.each_in_row(i, [&](int j, float& x) { x = weights(i, j) * (x - own[i].mean); });
      });
      const row_weights<T, Tiling> of_gradients(d_scores);
      const row_weights<T, Tiling> of_means(weights);
      of_gradients.add_totals_to(excess);
      of_means.add_totals_to(total_weight);
      of_means.each_square(keys, [&](int k, int n, const std::uint32_t(&square)[4]) {
        of_gradients.add_to(gradients, k, n, square);
        of_means.add_to(mean_keys, k, n, square);
      });
    });

    unroll<rows>([&](int i) {
      const float error = total_weight(i, 0) == 0 ? 0 : excess(i, 0) / total_weight(i, 0);
      gradients.each_in_row(i,
                            [&](int j, float& x) { x = (x - error * mean_keys(i, j)) * p.scale; });
      own[i].mean += error;
      const int query = task.first + Tiling::warp_row() + row_of(own_lane(), i);
      if (query < task.end && own_lane() % 4 == 0 && Tiling::warp_column() == 0)
        summaries[p.row_number(task.sequence, task.head, query)] = own[i];
    });
    staged_sums<Tiling>::store(gradients, dq, task);
  }

 private:
  // The lanes of a quad share the row.
  LOWPREC_DETAIL_DEVICE query_summary estimate(const block_task& task, int query) const {
    const float* const saved = &statistics(task.sequence, query, task.head, 0);
    const auto width = static_cast<int>(y.extent(3));
    thread_lanes::f32 products = 0.0F;
    unroll<Tiling::width / 4 / chunk_elements>([&](int i) {
      const int column = (4 * i + own_lane() % 4) * chunk_elements;
      if (column >= width) return;
      const one_block::cursor at{column, lane::min(width - column, chunk_elements)};
      products = lane::mul_add(at.load(&y(task.sequence, query, task.head, 0)),
                               at.load(&dy(task.sequence, query, task.head, 0)), products);
    });
    return {saved[0], std::log2(saved[1]), quad_sum(fold_lanes<thread_lanes>(products, plus{}))};
  }
};

// A block owns keys, so its scores are transposed. The queries of each head of the group stream
// past in turn.
template <class T, class Tiling>
struct key_gradient_kernel {
  using shape = Tiling;
  using layout = shared_layout<T, Tiling, 2, sizeof(query_summary)>;
  static constexpr int max_threads = Tiling::threads;
  static constexpr int min_resident_blocks = Tiling::resident_blocks;

  block_grid grid;
  problem<T> p;  // whose queries are turned already
  array_view<const T, 4> dy;
  const query_summary* summaries;
  head_target<T> dk;
  head_target<T> dv;

  LOWPREC_DETAIL_DEVICE void operator()() const {
    constexpr int rows = Tiling::warp_rows / 8;
    const block_task task = grid.own_task(Tiling::rows);
    layout::own(0).fetch({p.x.k, task.sequence, task.head}, task.first, task.end);
    layout::own(1).fetch({p.x.v, task.sequence, task.head}, task.first, task.end);
    const visible_ranges<Tiling> seen(
        task, [&](int key) { return p.mask.queries_that_see(task.sequence, key); });
    const int end_head = (task.head + 1) * p.group_heads;
    place here{seen.begin < seen.end ? end_head - p.group_heads : end_head, seen.begin};
    if (here.head < end_head) fetch(0, task.sequence, here, seen.end);
    device::commit_copies();
    await_tiles();
    const own_rows<T, Tiling> keys(layout::own(0));
    const own_rows<T, Tiling> values(layout::own(1));

    warp_sums<Tiling::warp_rows, Tiling::warp_columns> d_keys;
    warp_sums<Tiling::warp_rows, Tiling::warp_columns> d_values;
    LOWPREC_DETAIL_UNROLL(1)
    for (int stage = 0; here.head < end_head; stage ^= 1) {
      const place next = here.first + Tiling::step < seen.end
                             ? place{here.head, here.first + Tiling::step}
                             : place{here.head + 1, seen.begin};
      if (next.head < end_head) fetch(stage ^ 1, task.sequence, next, seen.end);
      device::commit_copies();

      const query_summary* const of_queries = summaries_in(stage) + column_of(own_lane(), 0);
      auto weights = keys.times(layout::streamed(stage, 0));
      auto d_scores = values.times(layout::streamed(stage, 1));
      unroll<rows>([&](int i) {
        weights.each_in_row(
            i, [&](int j, float& x) { x = of_queries[column_of(0, j)].probability(x, p.scale); });
      });
      seen.hide(weights, here.first, 0);
      differentiate(weights, d_scores, of_queries, task, here);
      row_weights<T, Tiling>(weights).add_product_to(d_values, layout::streamed(stage, 1));
      row_weights<T, Tiling>(d_scores).add_product_to(d_keys, layout::streamed(stage, 0));
      await_tiles();
      here = next;
    }

    // Whatever a key of padding has summed stayed in its own row.
    const std::uint8_t* const padding = p.mask.padding_of(task.sequence);
    unroll<rows>([&](int i) {
      const bool is_padding = padding != nullptr && padding[seen.position(task, i)] == 0;
      d_keys.each_in_row(i, [&](int /*j*/, float& x) { x = is_padding ? 0 : x * p.scale; });
      d_values.each_in_row(i, [&](int /*j*/, float& x) { x = is_padding ? 0 : x; });
    });
    staged_sums<Tiling>::store(d_keys, dk, task);
    device::barrier();  // before the next sums replace these
    staged_sums<Tiling>::store(d_values, dv, task);
  }

 private:
  using scores = warp_sums<Tiling::warp_rows, Tiling::step>;

  // Of a step's queries.
  struct place {
    int head;
    int first;
  };

  LOWPREC_DETAIL_DEVICE static query_summary* summaries_in(int stage) {
    return reinterpret_cast<query_summary*>(layout::streamed(stage, 2).memory);
  }

  LOWPREC_DETAIL_DEVICE void fetch(int stage, int sequence, place step, int end) const {
    layout::streamed(stage, 0).fetch({p.x.q, sequence, step.head}, step.first, end);
    layout::streamed(stage, 1).fetch({dy, sequence, step.head}, step.first, end);
    const int query = step.first + device::thread();
    if (device::thread() < Tiling::step) {
      fetch_chunk(summaries_in(stage) + device::thread(),
                  summaries + p.row_number(sequence, step.head, query), query < end);
    }
  }

  // From the probabilities and dy . v, to the weights that the values had and the scores' gradient.
  LOWPREC_DETAIL_DEVICE void differentiate(scores& weights, scores& d_scores,
                                           const query_summary* of_queries, const block_task& task,
                                           place step) const {
    const auto with = [&](const auto& factor) {
      unroll<scores::own_rows>([&](int i) {
        d_scores.each_in_row(i, [&](int j, float& x) {
          const float kept = factor(i, j);
          x = weights(i, j) * (x * kept - of_queries[column_of(0, j)].mean);
          weights(i, j) *= kept;
        });
      });
    };
    if (!(p.dropout > 0)) return with([](int /*i*/, int /*j*/) { return 1.0F; });
    const dropout_mask dropout(p.dropout, p.noise);
    const index_t number =
        p.score_number(task.sequence, step.head, step.first + column_of(own_lane(), 0),
                       task.first + Tiling::warp_row() + row_of(own_lane(), 0));
    with([&](int i, int j) {
      return dropout.factor(number + column_of(0, j) * p.x.k.extent(1) + row_of(0, i));
    });
  }
};

}  // namespace lowprec::detail::cuda::attention
