// Runs the kernels of ops/launch.hpp, with one core as the team.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "lowprec/cpu/range.hpp"
#include "lowprec/cpu/streaming.hpp"
#include "lowprec/cpu/subnormals.hpp"
#include "lowprec/cpu/workers.hpp"
#include "lowprec/ops/machinery/cursor.hpp"

namespace lowprec::detail::cpu {

// Stores cannot alias a local copy, so its members stay in registers. A user's functor that owns
// memory is not worth copying.
template <class T>
using local_copy = std::conditional_t<std::is_trivially_copy_constructible_v<T>, T, const T&>;

// f(index, count) for each register of a range. The main loop's count is a constant, so that only
// the last call pays for masks.
template <class Isa, int PerLane = 1, class F>
LOWPREC_INLINE inline void for_each_register(index_t begin, index_t end, const F& f) {
  constexpr int size = Isa::width * PerLane;
  index_t index = begin;
  if constexpr (requires { Isa::has_cheap_ends; }) {
    for (; index < end; index += size) f(index, static_cast<int>(smaller(end - index, size)));
  } else {
    for (; index + size <= end; index += size) f(index, size);
    if (index < end) f(index, static_cast<int>(end - index));
  }
}

template <class Isa>
struct one_core {
  using isa = Isa;
  using cursor = detail::cursor<Isa>;
  using lanes = typename Isa::f32;
  using bits = typename Isa::u32;
  // A few arrays of this length stay in L1, and the prefetchers still see steady streams.
  static constexpr int register_block_length = 256;
  static constexpr bool can_stream = true;

  template <class F>
  LOWPREC_INLINE void each(index_t begin, index_t end, const F& f) const {
    for_each_register<Isa>(begin, end, [&](index_t index, int count) LOWPREC_INLINE {
      f(cursor{index, count});
    });
  }

  template <index_t Lines, index_t Places, class T, class F>
  LOWPREC_INLINE void each_piece(T* output, index_t begin, index_t end, bool streams,
                                 const F& f) const {
    write_in_pieces<Lines, Places>(output, begin, end, streams, f);
  }

  template <class F>
  LOWPREC_INLINE void each_in_rows(index_t rows, index_t columns, const F& f) const {
    for (index_t row = 0; row < rows; ++row) each(0, columns, f(row));
  }

  template <class F>
  LOWPREC_INLINE void each_index(index_t count, const F& f) const {
    for (index_t i = 0; i < count; ++i) f(i);
  }

  template <class T, class Combine>
  LOWPREC_INLINE T reduce(const T& value, Combine /*combine*/) const {
    return value;
  }

  LOWPREC_INLINE bool leads() const { return true; }

  // NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes through it
  static void raise_to(float* largest, float magnitude) {
    float old = 0;
    __atomic_load(largest, &old, __ATOMIC_RELAXED);
    while (lane::to_bits(old) < lane::to_bits(magnitude) &&
           !__atomic_compare_exchange(largest, &old, &magnitude, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
    }
  }

  // NOLINTNEXTLINE(readability-non-const-parameter)
  static void add_to(std::int64_t* total, std::int64_t count) {
    __atomic_fetch_add(total, count, __ATOMIC_RELAXED);
  }
};

template <class Isa, class Kernel>
void run_items(const void* kernel, index_t begin, index_t end) {
  Isa::run([&]() LOWPREC_INLINE {
    const local_copy<Kernel> local = *static_cast<const Kernel*>(kernel);
    for (index_t item = begin; item < end; ++item) local(one_core<Isa>{}, item);
  });
}

// A kernel's code for this CPU.
struct compiled_kernel {
  void (*run)(const void* kernel, index_t begin, index_t end);
  bool flushes_subnormals;
  std::string_view signature;  // in which a profiler finds the kernel's name
};

template <class Kernel>
concept tolerates_flushing = Kernel::may_flush_subnormals;

template <class Dispatch, class Kernel>
compiled_kernel select_kernel() {
  compiled_kernel found{nullptr, tolerates_flushing<Kernel>, __PRETTY_FUNCTION__};
  Dispatch::visit([&]<class Isa>(Isa) { found.run = run_items<Isa, Kernel>; });
  return found;
}

// Each worker has a share of neighbouring items, so that it meets the same rows in one kernel after
// another. A share is cut into tasks that get ever shorter: long ones keep the prefetchers going,
// and short ones let the workers end together.
struct launch_plan {
  // A few microseconds of work: less than this does not repay waking a thread.
  static constexpr index_t smallest_share = 16384;

  index_t items;
  index_t workers = 1;
  index_t rounds = 1;  // the tasks in a share

  launch_plan(index_t count, index_t item_size, int threads) : items(count) {
    constexpr index_t mean_task = smallest_share / 2;
    constexpr index_t max_rounds = 16;
    const index_t size = larger(item_size, 1);
    workers = larger(smaller(items / ceil_div(smallest_share, size), threads), 1);
    if (workers > 1) rounds = smaller(items / workers / ceil_div(mean_task, size), max_rounds);
  }

  // Where a round of a worker's share starts. What is left falls as the square of the rounds left.
  index_t start(index_t worker, index_t round) const {
    const range own = even_share(items, workers, worker);
    const index_t left = rounds - round;
    return own.end - left - (own.size() - rounds) * left * left / (rounds * rounds);
  }
};

[[gnu::noinline]] inline void launch(const thread_pool& pool, index_t items, index_t item_size,
                                     const compiled_kernel& code, const void* kernel) {
  // Planning would take a tenth of the time of a small launch.
  const double elements = static_cast<double>(items) * static_cast<double>(item_size);
  if (elements < launch_plan::smallest_share && active_recorder == nullptr) {
    const flushed_subnormals mode(code.flushes_subnormals);
    return code.run(kernel, 0, items);
  }
  // Unless an outer part knows better, each element is read and written once, in 16 bits.
  const profile_part part(code.signature, {static_cast<index_t>(std::min(4 * elements, 0x1p62))});
  const launch_plan plan(items, item_size, pool.size());
  const auto work = [&](task_queue& queue) {
    const flushed_subnormals mode(code.flushes_subnormals);
    for (index_t task = 0; queue.take(task);) {
      const index_t worker = task % plan.workers;
      const index_t round = task / plan.workers;
      code.run(kernel, plan.start(worker, round), plan.start(worker, round + 1));
    }
  };
  pool.share(plan.workers * plan.rounds, plan.workers, work, dealing::by_worker);
}

}  // namespace lowprec::detail::cpu
