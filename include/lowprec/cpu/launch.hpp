// Runs the kernels of ops/launch.hpp, with one core as the team.
#pragma once

#include <type_traits>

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

  template <index_t Lines, class T, class F>
  LOWPREC_INLINE void each_piece(T* output, index_t begin, index_t end, bool streams,
                                 const F& f) const {
    write_in_pieces<Lines>(output, begin, end, streams, f);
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
};

template <class Kernel>
concept tolerates_flushing = Kernel::may_flush_subnormals;

template <class Dispatch, class Kernel>
compiled_kernel select_kernel() {
  compiled_kernel found{nullptr, tolerates_flushing<Kernel>};
  Dispatch::visit([&]<class Isa>(Isa) { found.run = run_items<Isa, Kernel>; });
  return found;
}

[[gnu::noinline]] inline void launch(const thread_pool& pool, index_t items, index_t item_size,
                                     compiled_kernel code, const void* kernel) {
  // A few microseconds of work: less than this does not repay waking a thread.
  constexpr index_t smallest_task = 16384;
  // Long tasks keep the prefetchers going; several for each thread even out their speeds.
  constexpr index_t tasks_per_thread = 8;
  const index_t per_task = larger(ceil_div(smallest_task, larger(item_size, 1)),
                                  ceil_div(items, tasks_per_thread * pool.size()));
  pool.share(ceil_div(items, per_task), items / per_task, [&](task_queue& queue) {
    const flushed_subnormals mode(code.flushes_subnormals);
    for (index_t task = 0; queue.take(task);)
      code.run(kernel, task * per_task, smaller((task + 1) * per_task, items));
  });
}

}  // namespace lowprec::detail::cpu
