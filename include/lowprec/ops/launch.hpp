// The primitive under everything but the products: a team of threads for each item of work.
//
// A kernel is a functor with `operator()(team, item)`. A team is one core with SIMD lanes on a CPU.
// Kernels assume only this of it, so that it can as well be a warp or a block:
//   team.each(begin, end, f)      f(cursor) over the elements of a range, shared among the members
//   team.each_streamed(output, begin, end, f)   where `can_stream`: f(cursor, place) leaves at
//                                 `place` what then goes to `output`, past the caches
//   team.each_in_rows(n, m, f)    f(row)(cursor) over the m columns of each of n rows
//   team.each_index(count, f)     f(i), one number at a time
//   team.reduce(value, combine)   the members' values combined in a fixed order, given to all
//   team.leads()                  true for one member, which writes what they found
//   team.raise_to(p, x), add_to(p, n)   atomic among all teams, for a magnitude and an integer
#pragma once

#include "lowprec/core/executor.hpp"
#include "lowprec/ops/cursor.hpp"

namespace lowprec::detail {

// `item_size` is about how many elements an item touches, and guides only the scheduling.
template <class Exec, class Kernel>
void launch(const Exec& exec, index_t items, index_t item_size, const Kernel& kernel) {
  if (items > 0) backend<Exec>::launch(exec, items, item_size, kernel);
}

// Neighbouring registers that one member of a team takes through several stages. A CPU overlaps
// the turns of a short loop far better than those of one long chain of operations.
template <class Isa, int Length>
struct strip {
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

// f(strip) over a range, in strips whose length is a multiple of `Unit`, a power of two.
template <int Unit, class Team, class F>
LOWPREC_LANEWISE void each_strip(const Team& team, index_t begin, index_t end, const F& f) {
  constexpr int length = Team::strip_length > Unit ? Team::strip_length : Unit;
  team.each_index(ceil_div(end - begin, length), [&](index_t i) LOWPREC_INLINE {
    const index_t first = begin + i * length;
    f(strip<typename Team::isa, length>{first, static_cast<int>(smaller(end - first, length))});
  });
}

// The sum of every member's lanes, given to all.
template <class Team>
LOWPREC_LANEWISE float team_sum(const Team& team, const typename Team::lanes& shares) {
  return team.reduce(fold_lanes<typename Team::isa>(shares, plus{}), plus{});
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
    body(team, chunk * chunk_size, smaller((chunk + 1) * chunk_size, size));
  }
};

// Runs `body(team, begin, end)` over ranges that cover 0 ... size - 1.
template <class Exec, class Body>
void map(const Exec& exec, index_t size, const Body& body) {
  launch(exec, ceil_div(size, chunk_size), smaller(size, chunk_size), map_kernel<Body>{body, size});
}

}  // namespace lowprec::detail
