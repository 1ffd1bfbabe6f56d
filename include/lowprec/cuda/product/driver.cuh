// Chooses a product's tile and how far to split its sum, and launches it.
#pragma once

#include <concepts>

#include "lowprec/cuda/launch.cuh"
#include "lowprec/cuda/product/kernel.cuh"

namespace lowprec::detail::cuda {

template <int Size, class Packed, class A, class B, class Output>
void launch_product(context& on, const A& a, const B& b, const Output& c) {
  const index_t groups = c.target.groups.count;
  const index_t row_tiles = ceil_div(a.lines(), Size);
  const index_t column_tiles = ceil_div(b.lines(), Size);
  const index_t tiles = groups * row_tiles * column_tiles;
  const index_t depth_tiles = ceil_div(a.depth(), tile_depth<Packed>);

  // A small output cannot fill the device, so its sum is split until there are blocks enough.
  constexpr index_t min_tiles_per_split = 4;
  partial_sums partials{nullptr, 1, groups, a.lines(), round_up(b.lines(), thread_lanes::width)};
  const index_t room =
      static_cast<index_t>(on.workspace_bytes() / sizeof(float)) / partials.split_size();
  const index_t splits =
      smaller(smaller(2 * on.multiprocessors() / tiles, depth_tiles / min_tiles_per_split), room);
  const index_t tiles_per_split = ceil_div(depth_tiles, larger(splits, 1));

  const auto multiply = [&] {
    const block_grid grid{static_cast<int>(row_tiles), static_cast<int>(column_tiles),
                          static_cast<int>(groups), depth_tiles, tiles_per_split};
    on.launch(tiles * partials.splits, product_threads, product_shared_bytes(Size),
              product_kernel<Size, Packed, A, B, Output>{a, b, c, grid, partials});
  };
  if (splits <= 1) return multiply();
  partials.splits = ceil_div(depth_tiles, tiles_per_split);
  const auto sums = static_cast<std::size_t>(partials.splits * partials.split_size());
  on.with_scratch(sums * sizeof(float), [&](void* workspace) {
    partials.values = static_cast<float*>(workspace);
    multiply();
    merge(on, partials, c);
  });
}

// f(always<flag>{})
template <class Flag, class F>
void with_constant(Flag flag, const F& f) {
  if constexpr (std::same_as<Flag, bool>) {
    flag ? f(always<true>{}) : f(always<false>{});
  } else {
    f(flag);
  }
}

// c = a * transposed(b), if both have a row for each line. Each flag is a `bool` or an `always`.
template <class A, class AByLine, class B, class BByLine, class Output>
void compute(context& on, const A& a, AByLine a_by_line, const B& b, BByLine b_by_line,
             const Output& c) {
  using packed = packed_type<typename A::value_type, typename B::value_type>;
  const auto general = []<class Source, class ByLine>(const Source& source, ByLine by_line) {
    operand<packed, Source, ByLine, bool> made{source, by_line,
                                               source.has_chunks_of(chunk_length<packed>)};
    made.in_chunks =
        made.in_chunks && made.is_stored_by_line() == by_line && source.span() < folded_axis::most;
    return made;
  };
  const auto any_a = general(a, a_by_line);
  const auto any_b = general(b, b_by_line);

  if constexpr (sizeof(packed) == 2 && std::same_as<typename A::value_type, packed> &&
                std::same_as<typename B::value_type, packed> && !A::is_decoded && !B::is_decoded) {
    const index_t tiles = c.target.groups.count * ceil_div(any_a.lines(), large_tile) *
                          ceil_div(any_b.lines(), large_tile);
    if (any_a.in_chunks && any_b.in_chunks && smaller(any_a.lines(), any_b.lines()) > small_tile &&
        2 * tiles >= on.multiprocessors() &&
        product_shared_bytes(large_tile) <= on.max_shared_bytes()) {
      return with_constant(a_by_line, [&]<class FixedA>(FixedA) {
        with_constant(b_by_line, [&]<class FixedB>(FixedB) {
          launch_product<large_tile, packed>(
              on, operand<packed, A, FixedA, always<true>>{a, {}, {}},
              operand<packed, B, FixedB, always<true>>{b, {}, {}}, c);
        });
      });
    }
  }
  launch_product<small_tile, packed>(on, any_a, any_b, c);
}

}  // namespace lowprec::detail::cuda
