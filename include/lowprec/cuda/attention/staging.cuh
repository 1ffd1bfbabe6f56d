// Copies of the arrays that the fused attention cannot read where they lie.
#pragma once

#include <cstddef>
#include <limits>

#include "lowprec/cuda/attention/tile.cuh"
#include "lowprec/ops/machinery/rows.hpp"

namespace lowprec::detail::cuda::attention {

// Whether the kernels can read it where it lies, as `head_rows`.
template <class T>
bool is_in_chunks(const array_view<const T, 4>& array) {
  bool fits = are_aligned(array.data()) && array.extent(3) % chunk_elements == 0 &&
              array.stride(1) >= 0 &&
              array.extent(1) * array.stride(1) <= std::numeric_limits<int>::max();
  // The rows past the end are not read, but their addresses must be aligned too.
  for (std::size_t axis = 0; axis < 3; ++axis)
    fits = fits &&
           (array.stride(axis) % chunk_elements == 0 || (axis != 1 && array.extent(axis) == 1));
  return fits;
}

// Each head of the target is the sum of as many neighbouring heads of the source as fall to it,
// rotated if it must be. Zeros pad it to the target's width.
template <class From, class T>
struct copy_heads_kernel {
  array_view<const From, 4> source;
  head_target<T> target;
  int positions_per_item;

  template <class Team>
  LOWPREC_DETAIL_DEVICE void operator()(const Team& team, index_t item) const {
    const auto length = static_cast<int>(source.extent(1));
    const auto heads = static_cast<int>(target.array.extent(2));
    const int terms = static_cast<int>(source.extent(2)) / heads;
    const int across = (length + positions_per_item - 1) / positions_per_item;
    const int sequence = static_cast<int>(item) / across;
    const int first = static_cast<int>(item) % across * positions_per_item;
    const int rows = lane::min(length - first, positions_per_item) * heads;
    team.each_in_rows(rows, target.rotations.columns(source.extent(3)), [&](index_t row) {
      return [=, this](const typename Team::cursor& at) {
        const int position = first + static_cast<int>(row) / heads;
        const int head = static_cast<int>(row) % heads;
        const From* const from = &source(sequence, position, head * terms, 0);
        T* const to = &target.array(sequence, position, head, 0);
        const auto sum = [&](index_t offset) {
          thread_lanes::f32 all = at.load(from + offset);
          for (int i = 1; i < terms; ++i) all = all + at.load(from + i * source.stride(2) + offset);
          return all;
        };
        const auto put = [&](index_t offset, const thread_lanes::f32& values) {
          gradient_target<T>{to + offset, target.adds}.put(at, values);
        };
        target.rotations.at(sequence, position).apply(at, sum, put);
        for (index_t i = source.extent(3); at.index == 0 && i < target.array.extent(3); ++i)
          to[i] = T{};
      };
    });
  }
};

template <class From, class T>
void copy_heads(context& on, const array_view<const From, 4>& source,
                const head_target<T>& target) {
  if (source.size() == 0) return;
  constexpr index_t item_size = one_block::max_threads * chunk_elements;
  const index_t columns = round_up(target.rotations.columns(source.extent(3)), chunk_elements);
  const index_t positions = larger(item_size / (target.array.extent(2) * columns), 1);
  launch(on, source.extent(0) * ceil_div(source.extent(1), positions), item_size,
         copy_heads_kernel<From, T>{source, target, static_cast<int>(positions)});
}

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

  // Head after head, so that each spans as little as it can.
  template <class U>
  array_view<U, 4> take_heads(index_t sequences, index_t length, index_t heads, index_t width) {
    U* const place = take<U>(sequences * length * heads * width);
    if (place == nullptr) return {};
    return {place,
            {sequences, length, heads, width},
            {heads * length * width, width, length * width, 1}};
  }

  template <class T>
  array_view<T, 4> like(const array_view<const T, 4>& array) {
    return take_heads<T>(array.extent(0), array.extent(1), array.extent(2),
                         round_up(array.extent(3), chunk_elements));
  }

  template <class T>
  array_view<const T, 4> in_chunks(const array_view<const T, 4>& array,
                                   const head_rotations& rotations = {}) {
    if (rotations.table == nullptr && is_in_chunks(array)) return array;
    const array_view<T, 4> copy = like(array);
    if (memory_ != nullptr) copy_heads(on_, array, head_target<T>{copy, rotations});
    return copy;
  }

 private:
  context& on_;
  std::byte* memory_;
  index_t bytes_ = 0;
};

}  // namespace lowprec::detail::cuda::attention
