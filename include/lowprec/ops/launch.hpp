// Kernels: the primitive under everything but the products. docs/kernels.md is their manual.
//
// A kernel is a functor with `operator()(team, item)`. A team is one core with SIMD lanes on a CPU,
// and a block of threads on a GPU. It has
//   each(begin, end, f)      f(cursor) over the elements of a range, shared among the members
//   each_in_rows(n, m, f)    f(row)(cursor) over the m columns of each of n rows
//   each_index(count, f)     f(i), one number at a time
//   reduce(value, combine)   the members' values combined in a fixed order, given to all
//   leads()                  true for one member, which writes what they found
//   raise_to(p, x), add_to(p, n)   atomic maximum of magnitudes, and atomic sum of integers
//   each_piece<Lines>(output, begin, end, streams, f)   where `can_stream`: f(first, count, place)
//                            leaves at `place` what goes to `output`, past the caches if it streams
#pragma once

#include "lowprec/core/executor.hpp"
#include "lowprec/ops/cursor.hpp"
#include "lowprec/ops/functor.hpp"

namespace lowprec {
namespace detail {

// Neighbouring registers that one member of a team takes through several stages. A CPU pipelines
// the iterations of short loops far better than those of one long loop.
template <class Isa, int Length>
struct register_block {
  using isa = Isa;
  static constexpr int registers = Length / Isa::width;

  index_t first;
  int size;

  // f(register's number, cursor)
  template <class F>
  LOWPREC_LANEWISE void each(const F& f) const {
    if constexpr (registers <= 4) {  // a constant count, which keeps a GPU's arrays in registers
      for (int i = 0; i < registers; ++i) {
        if (i * Isa::width < size)
          f(i, at(i, static_cast<int>(smaller(size - i * Isa::width, Isa::width))));
      }
    } else if constexpr (requires { Isa::has_cheap_ends; }) {
      for (int i = 0; i * Isa::width < size; ++i)
        f(i, at(i, static_cast<int>(smaller(size - i * Isa::width, Isa::width))));
    } else {
      const int whole = size / Isa::width;
      for (int i = 0; i < whole; ++i) f(i, at(i, Isa::width));
      if (whole * Isa::width < size) f(whole, at(whole, size - whole * Isa::width));
    }
  }

  LOWPREC_LANEWISE cursor<Isa> at(int i, int count) const {
    return {first + index_t{i} * Isa::width, count};
  }
};

// f(register_block) over a range, in blocks whose length is a multiple of `Unit`, a power of two.
template <int Unit, class Team, class F>
LOWPREC_LANEWISE void each_register_block(const Team& team, index_t begin, index_t end,
                                          const F& f) {
  constexpr int length = Team::register_block_length > Unit ? Team::register_block_length : Unit;
  team.each_index(ceil_div(end - begin, length), [&](index_t i) LOWPREC_INLINE {
    const index_t first = begin + i * length;
    f(register_block<typename Team::isa, length>{first,
                                                 static_cast<int>(smaller(end - first, length))});
  });
}

// Long arrays are cut into items of this many elements: enough to hide the cost of starting one,
// and few enough to stay in cache between two passes.
inline constexpr index_t chunk_size = 8192;

template <class Body>
struct map_kernel {
  Body body;
  index_t size;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t chunk) const {
    call_functor(body, team, chunk * chunk_size, smaller((chunk + 1) * chunk_size, size));
  }
};

}  // namespace detail

/// Runs `kernel(team, item)` for each item from 0 to `items - 1`, in any order. `item_size` is
/// about how many elements an item touches, and sizes the tasks or the blocks.
template <class Exec, class Kernel>
void launch(const Exec& exec, index_t items, index_t item_size, const Kernel& kernel) {
  if (items < 0 || item_size < 0)
    detail::fail("launch", "cannot run ", items, " items of size ", item_size);
  if (items > 0) detail::backend<Exec>::launch(exec, items, item_size, kernel);
}

/// Runs `kernel(team, begin, end)` over ranges that cover the elements from 0 to `size - 1`.
template <class Exec, class Kernel>
void launch_ranges(const Exec& exec, index_t size, const Kernel& kernel) {
  lowprec::launch(exec, detail::ceil_div(size, detail::chunk_size),
                  detail::smaller(size, detail::chunk_size),
                  detail::map_kernel<Kernel>{kernel, size});
}

/// The sum of all lanes of all members, in a fixed order. Every member calls it, and gets the
/// result.
template <class Team>
LOWPREC_LANEWISE float team_sum(const Team& team, const typename Team::lanes& shares) {
  return team.reduce(detail::fold_lanes<typename Team::isa>(shares, detail::plus{}),
                     detail::plus{});
}

/// The same for their largest.
template <class Team>
LOWPREC_LANEWISE float team_max(const Team& team, const typename Team::lanes& shares) {
  return team.reduce(detail::fold_lanes<typename Team::isa>(shares, detail::maximum{}),
                     detail::maximum{});
}

}  // namespace lowprec
