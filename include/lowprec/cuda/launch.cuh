// Runs the kernels of ops/launch.hpp, with a block of threads as the team.
#pragma once

#include "lowprec/cuda/lanes.cuh"
#include "lowprec/cuda/runtime.cuh"
#include "lowprec/ops/cursor.hpp"

namespace lowprec::detail::cuda {

inline constexpr int warp_size = 32;

struct one_block {
  using isa = thread_lanes;
  using cursor = detail::cursor<isa>;
  using lanes = isa::f32;
  using bits = isa::u32;

  static constexpr int register_block_length = isa::width;
  static constexpr int max_threads = 256;
  static constexpr int bytes_per_warp = 32;

  template <class F>
  LOWPREC_DETAIL_DEVICE void each(index_t begin, index_t end, const F& f) const {
    const int stride = device::threads() * isa::width;
    for (index_t i = begin + device::thread() * isa::width; i < end; i += stride)
      f(cursor_at(i, end));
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
    return {index, static_cast<int>(smaller(end - index, isa::width))};
  }
};

template <class Kernel>
struct item_per_block {
  static constexpr int max_threads = one_block::max_threads;
  static constexpr int min_resident_blocks = 2;
  Kernel kernel;

  LOWPREC_DETAIL_DEVICE void operator()() const { kernel(one_block{}, device::block()); }
};

template <class Kernel>
void launch(const context& on, index_t items, index_t item_size, const Kernel& kernel) {
  const index_t wanted = round_up(larger(ceil_div(item_size, thread_lanes::width), 1), warp_size);
  const auto threads = static_cast<int>(smaller(wanted, one_block::max_threads));
  on.launch({items, threads, threads / warp_size * one_block::bytes_per_warp},
            item_per_block<Kernel>{kernel});
}

}  // namespace lowprec::detail::cuda
