// What the three kernels of the fused attention share: their arguments, their shared memory, and
// the loop that streams one side past the rows that a block owns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lowprec/cuda/attention/fragments.cuh"
#include "lowprec/ops/machinery/dropout_mask.hpp"

namespace lowprec::detail::cuda::attention {

inline constexpr float log2_e = 1.44269504F;

template <class T>
struct problem {
  qkv<const T> x;  // in whole aligned chunks, and the keys are rotated already
  attention_mask mask;
  head_rotations of_queries;  // the rotations that the queries still need
  int group_heads;
  float scale;
  float dropout;
  stochastic noise;

  // The number of a query among sequences, heads and positions.
  LOWPREC_DETAIL_DEVICE index_t row_number(int sequence, int head, int query) const {
    return (sequence * x.q.extent(2) + head) * x.q.extent(1) + query;
  }
};

// What the main loop needs only now and then. It waits in shared memory, because the compiler would
// otherwise keep it, and all that follows from it, in the registers that the sums need.
template <class Tiling>
struct alignas(128) block_notes {
  struct range {
    int begin;
    int end;
  };

  block_task task;
  const std::uint8_t* padding;
  dropout_mask dropout;
  // A score's place in dropout's noise is linear in its own row and its streamed one.
  index_t first_score;
  index_t own_stride;
  index_t streamed_stride;
  range seen_by[Tiling::rows];
  std::uint8_t is_padding[2][Tiling::step];  // for each stage

  LOWPREC_DETAIL_DEVICE static block_notes& get() {
    return *reinterpret_cast<block_notes*>(device::shared_memory());
  }

  // f(i, j, dropout's factor) for each of this lane's scores in the step from `first`.
  template <class F>
  LOWPREC_DETAIL_DEVICE void each_factor(index_t first, const F& f) const {
    const index_t number = first_score + (first + column_of(own_lane(), 0)) * streamed_stride +
                           (Tiling::warp_row() + row_of(own_lane(), 0)) * own_stride;
    unroll<Tiling::lane_rows>([&](int i) {
      unroll<Tiling::step / 4>([&](int j) {
        f(i, j,
          dropout.factor(number + row_of(0, i) * own_stride + column_of(0, j) * streamed_stride));
      });
    });
  }
};

// After the notes come `Owned` tiles of the block's rows, and then two stages. A stage is two tiles
// of streamed rows, with `Extra` bytes for each row. At the end the sums take the tiles' place.
template <class T, class Tiling, int Owned, int Extra = 0>
struct shared_layout {
  using notes = block_notes<Tiling>;
  using own_tile = head_tile<T, Tiling, Tiling::rows>;
  using streamed_tile = head_tile<T, Tiling, Tiling::step>;

  static constexpr int stage_bytes = 2 * streamed_tile::bytes + Extra * Tiling::step;
  static constexpr int tile_bytes = Owned * own_tile::bytes + 2 * stage_bytes;
  static constexpr int bytes = sizeof(notes) + larger(tile_bytes, staged_sums<Tiling>::bytes);

  LOWPREC_DETAIL_DEVICE static own_tile own(int which) {
    return {device::shared_memory() + (int{sizeof(notes)} + which * own_tile::bytes)};
  }
  // The extra bytes start where a third tile would.
  LOWPREC_DETAIL_DEVICE static streamed_tile streamed(int stage, int which) {
    return {own(Owned).memory + (stage * stage_bytes + which * streamed_tile::bytes)};
  }

  template <class Sums>
  LOWPREC_DETAIL_DEVICE static void store(const Sums& sums, const head_target<T>& target) {
    staged_sums<Tiling>::store(sums, reinterpret_cast<float*>(own(0).memory), target,
                               block_task(notes::get().task));
  }
};

// The position of this lane's `i`th row. It may lie past the task's end, and is then not stored.
template <class Tiling>
LOWPREC_DETAIL_DEVICE int own_position(const block_task& task, int i) {
  return task.first + Tiling::warp_row() + row_of(own_lane(), i);
}

// What a block's rows see of the other side.
template <class Tiling>
class visible_range {
 public:
  // `range_of(position)` is a `position_range`. It writes the notes, for after the next barrier.
  template <class T, class RangeOf>
  LOWPREC_DETAIL_DEVICE visible_range(const problem<T>& p, const block_task& task,
                                      const RangeOf& range_of) {
    const auto of_row = [&](int row) -> typename block_notes<Tiling>::range {
      const position_range seen = range_of(lane::min(task.first + row, task.end - 1));
      return {static_cast<int>(seen.begin), static_cast<int>(seen.end)};
    };
    const auto first = of_row(0);
    const auto last = of_row(Tiling::rows - 1);
    begin = first.begin, end = last.end;
    clear_begin_ = last.begin, clear_end_ = first.end;

    auto& notes = block_notes<Tiling>::get();
    if (device::thread() < Tiling::rows) notes.seen_by[device::thread()] = of_row(device::thread());
    if (device::thread() != 0) return;
    notes.task = task;
    notes.padding = p.mask.padding_of(task.sequence);
    if (p.dropout > 0) notes.dropout = dropout_mask(p.dropout, p.noise);
  }

  // Sets to `value` what is hidden in the step from `first`. Most steps hide nothing.
  LOWPREC_DETAIL_DEVICE void hide(warp_sums<Tiling::warp_rows, Tiling::step>& scores, int first,
                                  float value) const {
    if (first >= clear_begin_ && first + Tiling::step <= clear_end_) return;
    unroll<Tiling::lane_rows>([&](int i) {
      const auto own =
          block_notes<Tiling>::get().seen_by[Tiling::warp_row() + row_of(own_lane(), i)];
      const int low = own.begin - first - column_of(own_lane(), 0);
      const int high = own.end - first - column_of(own_lane(), 0);
      scores.each_in_row(i, [&](int j, float& score) {
        if (column_of(0, j) < low || column_of(0, j) >= high) score = value;
      });
    });
  }

  int begin;
  int end;

 private:
  int clear_begin_;  // all rows see this range
  int clear_end_;
};

// A block of queries, and the keys and values that stream past it.
template <class T, class Tiling, class Layout>
class key_stream {
 public:
  using scores = warp_sums<Tiling::warp_rows, Tiling::step>;

  struct step {
    int first;
    int stage;
  };

  // It starts to fetch the first step, along with whatever the caller has asked for.
  LOWPREC_DETAIL_DEVICE key_stream(const problem<T>& p, const block_task& task)
      : p_(p),
        keys_(p.x.k, task.sequence, task.head / p.group_heads),
        values_(p.x.v, task.sequence, task.head / p.group_heads),
        seen_(p, task, [&](int query) { return p.mask.keys_seen_by(task.sequence, query); }) {
    fetch(0, seen_.begin);
    if (device::thread() != 0) return;
    notes().first_score = p.row_number(task.sequence, task.head, task.first) * p.x.k.extent(1);
    notes().own_stride = p.x.k.extent(1);
    notes().streamed_stride = 1;
  }

  LOWPREC_DETAIL_DEVICE void await_first(const block_task& task) const {
    await(0, seen_.begin, [&] { return p_.mask.padding_of(task.sequence); });
  }

  // f(step, keys, values), while the next step is on its way.
  template <class F>
  LOWPREC_DETAIL_DEVICE void each_step(const F& f) const {
    LOWPREC_DETAIL_UNROLL(1)
    for (int first = seen_.begin, stage = 0; first < seen_.end; first += Tiling::step, stage ^= 1) {
      fetch(stage ^ 1, first + Tiling::step);
      f(step{first, stage}, Layout::streamed(stage, 0), Layout::streamed(stage, 1));
      await(stage ^ 1, first + Tiling::step, [] { return notes().padding; });
    }
  }

  LOWPREC_DETAIL_DEVICE void hide(scores& x, step now, float value) const {
    seen_.hide(x, now.first, value);
    if (!has_padding()) return;
    const std::uint8_t* const is_padding = notes().is_padding[now.stage] + column_of(own_lane(), 0);
    unroll<scores::own_columns>([&](int j) {
      unroll<scores::own_rows>([&](int i) {
        if (is_padding[column_of(0, j)] != 0) x(i, j) = value;
      });
    });
  }

  LOWPREC_DETAIL_DEVICE void drop_out(scores& x, step now) const {
    if (p_.dropout > 0)
      notes().each_factor(now.first, [&](int i, int j, float factor) { x(i, j) *= factor; });
  }

 private:
  LOWPREC_DETAIL_DEVICE static block_notes<Tiling>& notes() { return block_notes<Tiling>::get(); }
  LOWPREC_DETAIL_DEVICE bool has_padding() const { return p_.mask.padding_of(0) != nullptr; }

  LOWPREC_DETAIL_DEVICE void fetch(int stage, int first) const {
    if (first < seen_.end) {
      Layout::streamed(stage, 0).fetch(keys_, first, seen_.end);
      Layout::streamed(stage, 1).fetch(values_, first, seen_.end);
    }
    device::commit_copies();
  }

  // Padding may hold NaN, which a weight of zero would not remove. So each thread clears its own
  // chunks of it, once they have arrived.
  template <class Padding>
  LOWPREC_DETAIL_DEVICE void await(int stage, int first, const Padding& padding_of_sequence) const {
    device::wait_for_copies<0>();
    if (has_padding()) {
      const std::uint8_t* const padding = padding_of_sequence() + first;
      Layout::streamed(stage, 0).each_own_chunk([&](int row, int, std::uint32_t, std::byte* place) {
        const bool is_padding = first + row < seen_.end && padding[row] == 0;
        if (device::thread() % row_chunks == 0) notes().is_padding[stage][row] = is_padding;
        if (!is_padding) return;
        *reinterpret_cast<chunk*>(place) = {};
        *reinterpret_cast<chunk*>(place + Layout::streamed_tile::bytes) = {};
      });
    }
    device::barrier();  // between the stages of keys
  }

  const problem<T>& p_;
  head_rows keys_;
  head_rows values_;
  visible_range<Tiling> seen_;
};

}  // namespace lowprec::detail::cuda::attention
