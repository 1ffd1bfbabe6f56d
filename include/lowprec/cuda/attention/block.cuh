// What the three kernels of the fused attention share: their arguments, their shared memory, and
// the loop that streams one side past the rows that a block owns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lowprec/cuda/attention/fragments.cuh"
#include "lowprec/ops/dropout_mask.hpp"

namespace lowprec::detail::cuda::attention {

inline constexpr float log2_e = 1.44269504F;

template <class T>
struct problem {
  qkv<const T> x;  // in whole aligned chunks, and the keys are turned already
  attention_mask mask;
  head_rotations of_queries;  // what the queries still need
  int group_heads;
  float scale;
  float dropout;
  stochastic noise;

  // The number of a query among sequences, heads and positions.
  LOWPREC_DETAIL_DEVICE index_t row_number(int sequence, int head, int query) const {
    return (sequence * x.q.extent(2) + head) * x.q.extent(1) + query;
  }
  // That of a score, which is its place in dropout's noise.
  LOWPREC_DETAIL_DEVICE index_t score_number(int sequence, int head, int query, int key) const {
    return row_number(sequence, head, query) * x.k.extent(1) + key;
  }
};

// `Owned` tiles of the block's rows, and then two stages. A stage is two tiles of streamed rows,
// with `Extra` bytes for each row.
template <class T, class Tiling, int Owned, int Extra = 0>
struct shared_layout {
  using own_tile = head_tile<T, Tiling, Tiling::rows>;
  using streamed_tile = head_tile<T, Tiling, Tiling::step>;

  static constexpr int stage_bytes = 2 * streamed_tile::bytes + Extra * Tiling::step;
  static constexpr int tile_bytes = Owned * own_tile::bytes + 2 * stage_bytes;
  static constexpr int bytes =
      tile_bytes > staged_sums<Tiling>::bytes ? tile_bytes : staged_sums<Tiling>::bytes;

  LOWPREC_DETAIL_DEVICE static own_tile own(int which) {
    return {device::shared_memory() + which * own_tile::bytes};
  }
  // The extra bytes start where a third tile would.
  LOWPREC_DETAIL_DEVICE static streamed_tile streamed(int stage, int which) {
    return {own(Owned).memory + stage * stage_bytes + which * streamed_tile::bytes};
  }
};

// Ends a turn of the pipeline: what was fetched has arrived, and all have left the other stage.
LOWPREC_DETAIL_DEVICE void await_tiles() {
  device::wait_for_copies<0>();
  device::barrier();  // between the stages
}

// What a block's rows see of the other side, and what each of this lane's rows does.
template <class Tiling>
class visible_ranges {
 public:
  static constexpr int count = Tiling::warp_rows / 8;

  // `range_of(row)` is a `position_range`.
  template <class RangeOf>
  LOWPREC_DETAIL_DEVICE visible_ranges(const block_task& task, const RangeOf& range_of)
      : begin(static_cast<int>(range_of(task.first).begin)),
        end(static_cast<int>(range_of(task.end - 1).end)) {
    unroll<count>([&](int i) {
      const position_range own = range_of(position(task, i));
      begins_[i] = static_cast<int>(own.begin), ends_[i] = static_cast<int>(own.end);
    });
  }

  // A row past the end repeats the last one, and is not stored.
  LOWPREC_DETAIL_DEVICE static int position(const block_task& task, int i) {
    return lane::min(task.first + Tiling::warp_row() + row_of(own_lane(), i), task.end - 1);
  }

  // Sets to `value` what is hidden in the step from `first`. Most steps hide nothing.
  LOWPREC_DETAIL_DEVICE void hide(warp_sums<Tiling::warp_rows, Tiling::step>& scores, int first,
                                  float value, const std::uint8_t* padding = nullptr) const {
    const int own_first = first + column_of(own_lane(), 0);
    if (first < begins_[count - 1] || first + Tiling::step > ends_[0]) {
      unroll<count>([&](int i) {
        const int low = begins_[i] - own_first;
        const int high = ends_[i] - own_first;
        scores.each_in_row(i, [&](int j, float& score) {
          if (column_of(0, j) < low || column_of(0, j) >= high) score = value;
        });
      });
    }
    if (padding == nullptr) return;
    unroll<Tiling::step / 4>([&](int j) {
      const int key = lane::min(own_first + column_of(0, j), end - 1);
      if (padding[key] == 0) unroll<count>([&](int i) { scores(i, j) = value; });
    });
  }

  int begin;
  int end;

 private:
  int begins_[count];
  int ends_[count];
};

// A block of queries, and the keys and values that stream past it.
template <class T, class Tiling, class Layout>
class key_stream {
 public:
  // It starts to fetch the first step, along with whatever the caller has asked for.
  LOWPREC_DETAIL_DEVICE key_stream(const problem<T>& p, const block_task& task)
      : p_(p),
        task_(task),
        keys_(p.x.k, task.sequence, task.head / p.group_heads),
        values_(p.x.v, task.sequence, task.head / p.group_heads),
        seen_(task, [&](int query) { return p.mask.keys_seen_by(task.sequence, query); }) {
    fetch(0, seen_.begin);
  }

  // f(first key, keys, values), while the next step is on its way.
  template <class F>
  LOWPREC_DETAIL_DEVICE void each_step(const F& f) const {
    LOWPREC_DETAIL_UNROLL(1)
    for (int first = seen_.begin, stage = 0; first < seen_.end; first += Tiling::step, stage ^= 1) {
      fetch(stage ^ 1, first + Tiling::step);
      f(first, Layout::streamed(stage, 0), Layout::streamed(stage, 1));
      await_tiles();
    }
  }

  LOWPREC_DETAIL_DEVICE void hide(warp_sums<Tiling::warp_rows, Tiling::step>& scores, int first,
                                  float value) const {
    seen_.hide(scores, first, value, p_.mask.padding_of(task_.sequence));
  }

  LOWPREC_DETAIL_DEVICE void drop_out(warp_sums<Tiling::warp_rows, Tiling::step>& scores,
                                      int first) const {
    if (!(p_.dropout > 0)) return;
    const dropout_mask dropout(p_.dropout, p_.noise);
    unroll<Tiling::warp_rows / 8>([&](int i) {
      const index_t number = p_.score_number(task_.sequence, task_.head, seen_.position(task_, i),
                                             first + column_of(own_lane(), 0));
      scores.each_in_row(
          i, [&](int j, float& score) { score *= dropout.factor(number + column_of(0, j)); });
    });
  }

 private:
  LOWPREC_DETAIL_DEVICE void fetch(int stage, int first) const {
    if (first < seen_.end) {
      const std::uint8_t* const padding = p_.mask.padding_of(task_.sequence);
      Layout::streamed(stage, 0).fetch(keys_, first, seen_.end, padding);
      Layout::streamed(stage, 1).fetch(values_, first, seen_.end, padding);
    }
    device::commit_copies();
  }

  const problem<T>& p_;
  block_task task_;
  head_rows<T> keys_;
  head_rows<T> values_;
  visible_ranges<Tiling> seen_;
};

}  // namespace lowprec::detail::cuda::attention
