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
//   each_piece<Lines, Places>(output, begin, end, streams, f)   where `can_stream`: f(first, count,
//   place)
//                            leaves at `place` what goes to `output`, past the caches if it streams
//   prefetch(array, begin, end)   where `has_whole_form`: asks for all of a range at once
//   request(address)         there too: asks for one member's register
//   read_each(array, begin, end, f)   there too: f(lanes) as `each` would load them, but sooner
#pragma once

#include <type_traits>

#include "lowprec/core/executor.hpp"
#include "lowprec/ops/machinery/cursor.hpp"
#include "lowprec/ops/machinery/functor.hpp"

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

// How many teams of 256 threads a kernel wants on a multiprocessor. More have fewer registers each.
template <class Kernel>
inline constexpr int resident_teams_of = 2;
template <class Kernel>
requires(Kernel::resident_teams >
         0) inline constexpr int resident_teams_of<Kernel> = Kernel::resident_teams;

// A GPU's team has a faster form, `Team::whole`, for ranges of whole and aligned registers.
template <class Team>
concept has_whole_form = requires {
  typename Team::whole;
};

template <class Team>
concept is_whole_form = requires {
  requires Team::is_whole;
};

// A GPU's thread waits for each load of a loop in turn, so it pays to ask for a range first.
template <class Team, class Array>
LOWPREC_LANEWISE void prefetch_range([[maybe_unused]] const Team& team,
                                     [[maybe_unused]] const Array& array,
                                     [[maybe_unused]] index_t begin, [[maybe_unused]] index_t end) {
  if constexpr (has_whole_form<Team> && std::is_pointer_v<Array>) team.prefetch(array, begin, end);
}

// On a GPU, neighbouring threads share a unit of more than a register. They talk by shuffles, which
// take whole warps. This is the multiple of elements that a team then covers.
template <class Team, int Unit>
inline constexpr int warp_multiple =
    Unit > Team::isa::width ? Team::isa::warp_elements : Team::isa::width;

// Whether `Team::whole` can take `count` elements of each array, from a multiple of 32 on.
template <class Team, int Unit = 1, class... T>
LOWPREC_LANEWISE bool suits_whole_form(index_t count, const T*... arrays) {
  return count % warp_multiple<Team, Unit> == 0 && (Team::isa::is_aligned(arrays) && ...);
}

// f(register_block) over a range, in blocks whose length is a multiple of `Unit`, a power of two.
// On a GPU a block is one register, and those that only fill a warp have a size of 0 or less.
template <int Unit, class Team, class F>
LOWPREC_LANEWISE void each_register_block(const Team& team, index_t begin, index_t end,
                                          const F& f) {
  constexpr int length = Team::register_block_length > Unit || has_whole_form<Team>
                             ? Team::register_block_length
                             : Unit;
  index_t count = ceil_div(end - begin, length);
  if constexpr (length < Unit) count = round_up(count, warp_multiple<Team, Unit> / length);
  team.each_index(count, [&](index_t i) LOWPREC_INLINE {
    const index_t first = begin + i * length;
    f(register_block<typename Team::isa, length>{
        first, is_whole_form<Team> ? length : static_cast<int>(smaller(end - first, length))});
  });
}

// Long arrays are cut into items of this many elements: enough to hide the cost of starting one,
// and few enough to stay in cache between two passes.
inline constexpr index_t chunk_size = 8192;

// For a kernel that reads an array from end to end. It does nothing for a strided or a packed one.
template <class Cursor, class Array>
LOWPREC_LANEWISE void prefetch_ahead([[maybe_unused]] const Cursor& at,
                                     [[maybe_unused]] const Array& array) {
  constexpr index_t bytes_ahead = 4096;
  if constexpr (std::is_pointer_v<Array>) at.prefetch(array, bytes_ahead / index_t{sizeof *array});
}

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
