// Runs the kernels of ops/launch.hpp, with a block of threads as the team.
#pragma once

#include "lowprec/cuda/lanes.cuh"
#include "lowprec/cuda/runtime.cuh"
#include "lowprec/ops/launch.hpp"

namespace lowprec::detail::cuda {

template <int Width, bool IsWhole>
struct block_team {
  using isa = vector_lanes<Width, IsWhole>;
  using cursor = detail::cursor<isa>;
  using lanes = typename isa::f32;
  using bits = typename isa::u32;

  // The same threads, for whole and aligned registers. With no branch between its loads, a thread
  // waits for memory once and not for each of them.
  using whole = block_team<Width, true>;
  // The same threads with four lanes. Eight floats take two stores, each to half of every sector.
  using for_floats = block_team<4, IsWhole>;

  static constexpr bool is_whole = IsWhole;
  static constexpr int register_block_length = isa::width;
  static constexpr int max_threads = 256;
  static constexpr int bytes_per_warp = 32;

  template <class F>
  LOWPREC_DETAIL_DEVICE void each(index_t begin, index_t end, const F& f) const {
    const int stride = device::threads() * isa::width;
    for (index_t i = begin + device::thread() * isa::width; i < end; i += stride)
      f(cursor_at(i, end));
  }

  // f(lanes) for the same registers of an array, in the same order, with several on their way.
  template <class T, class F>
  LOWPREC_DETAIL_DEVICE void read_each(const T* array, index_t begin, index_t end,
                                       const F& f) const {
    constexpr int at_once = 4;
    const int stride = device::threads() * isa::width;
    index_t i = begin + device::thread() * isa::width;
    LOWPREC_DETAIL_UNROLL(1)
    for (; i + (at_once - 1) * stride < end; i += at_once * stride)
      unroll<at_once>([&](int j) { f(cursor_at(i + j * stride, end).load(array)); });
    LOWPREC_DETAIL_UNROLL(1)
    for (; i < end; i += stride) f(cursor_at(i, end).load(array));
  }

  template <class F>
  LOWPREC_DETAIL_DEVICE void each_in_rows(index_t rows, index_t columns, const F& f) const {
    const index_t per_row = ceil_div(columns, isa::width);
    each_index(rows * per_row,
               [&](index_t i) { f(i / per_row)(cursor_at(i % per_row * isa::width, columns)); });
  }

  template <class F>
  LOWPREC_DETAIL_DEVICE void each_index(index_t count, const F& f) const {
    for (index_t i = device::thread(); i < count; i += device::threads()) f(i);
  }

  template <class T>
  LOWPREC_DETAIL_DEVICE void prefetch(const T* array, index_t begin, index_t end) const {
    constexpr int per_line = 128 / sizeof(T);  // of the cache, which fetches it whole
    const auto count = static_cast<int>(end - begin);
    LOWPREC_DETAIL_UNROLL(1)
    for (int i = device::thread() * per_line; i < count; i += device::threads() * per_line)
      device::prefetch(array + begin + i);
  }

  LOWPREC_DETAIL_DEVICE static void request(const void* address) { device::prefetch(address); }

  template <class T, class Combine>
  LOWPREC_DETAIL_DEVICE T reduce(const T& value, Combine combine) const {
    static_assert(sizeof(T) <= bytes_per_warp);
    auto* const of_warps = reinterpret_cast<T*>(device::shared_memory());
    const T of_this_warp = device::warp_reduce(value, combine);
    if (device::thread() % warp_size == 0) of_warps[device::thread() / warp_size] = of_this_warp;
    device::barrier();
    T all = of_warps[0];
    for (int warp = 1; warp < device::threads() / warp_size; ++warp)
      all = combine(all, of_warps[warp]);
    device::barrier();  // before the next reduction overwrites them
    return all;
  }

  LOWPREC_DETAIL_DEVICE static bool leads() { return device::thread() == 0; }

  LOWPREC_DETAIL_DEVICE static void raise_to(float* largest, float magnitude) {
    device::atomic_max(reinterpret_cast<std::uint32_t*>(largest), lane::to_bits(magnitude));
  }

  LOWPREC_DETAIL_DEVICE static void add_to(std::int64_t* total, std::int64_t count) {
    device::atomic_add(total, count);
  }

 private:
  LOWPREC_DETAIL_DEVICE static cursor cursor_at(index_t index, index_t end) {
    return {index, IsWhole ? isa::width : static_cast<int>(smaller(end - index, isa::width))};
  }
};

using one_block = block_team<thread_lanes::width, false>;

template <class Kernel>
struct item_per_block {
  static constexpr int max_threads = one_block::max_threads;
  static constexpr int min_resident_blocks = resident_teams_of<Kernel>;
  Kernel kernel;

  LOWPREC_DETAIL_DEVICE void operator()() const { kernel(one_block{}, device::block()); }
};

template <class Kernel>
void launch(const context& on, index_t items, index_t item_size, const Kernel& kernel) {
  const index_t wanted = round_up(larger(ceil_div(item_size, thread_lanes::width), 1), warp_size);
  const auto threads = static_cast<int>(smaller(wanted, one_block::max_threads));
  on.launch(items, threads, threads / warp_size * one_block::bytes_per_warp,
            item_per_block<Kernel>{kernel});
}

}  // namespace lowprec::detail::cuda
