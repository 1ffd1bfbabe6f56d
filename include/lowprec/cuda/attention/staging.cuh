// Copies of the arrays that the fused attention cannot read where they lie.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "lowprec/cuda/attention/tile.cuh"
#include "lowprec/ops/launch.hpp"

namespace lowprec::detail::cuda::attention {

template <class T>
bool is_in_chunks(const array_view<const T, 4>& array) {
  bool fits = reinterpret_cast<std::uintptr_t>(array.data()) % chunk_bytes == 0 &&
              array.extent(3) % chunk_elements == 0 &&
              magnitude(array.stride(1)) <= std::numeric_limits<int>::max();
  for (std::size_t axis = 0; axis < 3; ++axis)
    fits = fits && (array.extent(axis) == 1 || array.stride(axis) % chunk_elements == 0);
  return fits;
}

// Turns the heads if it must, and pads each to whole chunks with zeros.
template <class T>
struct staging_kernel {
  array_view<const T, 4> source;
  head_rotations rotations;
  array_view<T, 4> target;
  index_t positions_per_item;

  template <class Team>
  LOWPREC_DETAIL_DEVICE void operator()(const Team& team, index_t item) const {
    const index_t across = ceil_div(source.extent(1), positions_per_item);
    const index_t sequence = item / across;
    const index_t first = item % across * positions_per_item;
    const index_t heads = source.extent(2);
    const index_t width = source.extent(3);
    const index_t rows = smaller(source.extent(1) - first, positions_per_item) * heads;
    team.each_in_rows(rows, rotations.columns(width), [&](index_t row) {
      return [=, this](const typename Team::cursor& at) {
        const index_t position = first + row / heads;
        T* const to = &target(sequence, position, row % heads, 0);
        rotations.at(sequence, position).copy(at, &source(sequence, position, row % heads, 0), to);
        for (index_t i = width; at.index == 0 && i < target.extent(3); ++i) to[i] = T{};
      };
    });
  }
};

// Hands out the workspace. With no memory it only counts the bytes, and launches nothing.
class staging_area {
 public:
  staging_area(context& on, std::byte* memory) : on_(on), memory_(memory) {}

  index_t bytes() const { return bytes_; }

  template <class U>
  U* take(index_t count) {
    void* const place = memory_ == nullptr ? nullptr : memory_ + bytes_;
    bytes_ += round_up(count * index_t{sizeof(U)}, context::workspace_alignment);
    return static_cast<U*>(place);
  }

  template <class T>
  array_view<T, 4> like(const array_view<const T, 4>& array) {
    const index_t shape[] = {array.extent(0), array.extent(1), array.extent(2),
                             round_up(array.extent(3), chunk_elements)};
    T* const place = take<T>(shape[0] * shape[1] * shape[2] * shape[3]);
    return place == nullptr ? array_view<T, 4>{} : array_view<T, 4>(place, shape);
  }

  template <class T>
  array_view<const T, 4> in_chunks(const array_view<const T, 4>& array,
                                   const head_rotations& rotations = {}) {
    if (rotations.table == nullptr && is_in_chunks(array)) return array;
    const array_view<T, 4> copy = like(array);
    if (copy.size() == 0) return copy;
    constexpr index_t item_size = one_block::max_threads * chunk_elements;
    const index_t positions =
        larger(item_size / (array.extent(2) * rotations.columns(copy.extent(3))), 1);
    launch(on_, array.extent(0) * ceil_div(array.extent(1), positions), item_size,
           staging_kernel<T>{array, rotations, copy, positions});
    return copy;
  }

 private:
  context& on_;
  std::byte* memory_;
  index_t bytes_ = 0;
};

}  // namespace lowprec::detail::cuda::attention
