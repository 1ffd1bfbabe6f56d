// How the blocks of an array are shared out among items and the members of a team.
#pragma once

#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/quantize/blocks.hpp"

namespace lowprec::detail {

// A unit is a block along a row, or a register's width of blocks down columns, and one member takes
// it. A square is an item, and the whole team takes it.
template <index_t Length>
struct block_units {
  static constexpr index_t per_item = chunk_size / Length;
  scale_grid<Length> grid;

  struct unit {
    index_t row;
    index_t column;
    index_t rows;
    index_t columns;
    index_t scale;  // its first
  };

  LOWPREC_HOST_DEVICE bool are_squares() const { return grid.direction == blocks::squares; }

  template <class Exec, class Kernel>
  void launch_over(const Exec& exec, const Kernel& kernel) const {
    if (are_squares()) return launch(exec, grid.scales(), Length * Length, kernel);
    // A GPU starts a thread for each 8 of an item's size, and down columns a thread has 8 scales.
    const bool has_few_units = !backend<Exec>::is_host_memory && !grid.spans_columns();
    launch(exec, ceil_div(grid.scales(), per_item), has_few_units ? per_item : chunk_size, kernel);
  }

  // Whether each `Length` neighbours in memory are a block, so that an item is a plain range.
  LOWPREC_HOST_DEVICE static bool is_flat(const scale_grid<Length>& of) {
    return of.direction == blocks::along_rows && of.columns % Length == 0;
  }
  LOWPREC_HOST_DEVICE index_t end_of_range(index_t item) const {
    return smaller((item + 1) * chunk_size, grid.rows * grid.columns);
  }

  LOWPREC_HOST_DEVICE unit square(index_t item) const {
    const index_t row = item / grid.scale_columns() * Length;
    const index_t column = item % grid.scale_columns() * Length;
    return {row, column, smaller(grid.rows - row, Length), smaller(grid.columns - column, Length),
            item};
  }

  // f(unit) for those whose first scale belongs to the item.
  template <class Team, class F>
  LOWPREC_LANEWISE void for_each(const Team& team, index_t item, const F& f) const {
    const bool along = grid.spans_columns();
    const index_t height = along ? 1 : Length;
    const index_t width = along ? Length : Team::isa::width;
    const index_t scales_per_unit = along ? 1 : width;
    const index_t across = grid.scale_columns();
    const index_t per_band = ceil_div(across, scales_per_unit);
    const auto units_before = [&](index_t scale) LOWPREC_INLINE {
      return scale / across * per_band + ceil_div(scale % across, scales_per_unit);
    };
    const index_t first = units_before(item * per_item);
    const index_t end = units_before(smaller((item + 1) * per_item, grid.scales()));
    team.each_index(end - first, [&](index_t i) LOWPREC_INLINE {
      const index_t band = (first + i) / per_band;
      const index_t place = (first + i) % per_band;
      f(unit{band * height, place * width, smaller(grid.rows - band * height, height),
             smaller(grid.columns - place * width, width),
             band * across + place * scales_per_unit});
    });
  }

  // f(row, column, cursor) for each register of a unit.
  template <class Isa, class F>
  LOWPREC_LANEWISE void for_each_register(const unit& own, const F& f) const {
    for (index_t row = own.row; row < own.row + own.rows; ++row) {
      for (index_t i = 0; i < own.columns; i += Isa::width) {
        const auto count = static_cast<int>(smaller(own.columns - i, Isa::width));
        f(row, own.column + i, cursor<Isa>{row * grid.columns + own.column + i, count});
      }
    }
  }

  // f(cursor) for this member's registers of a square.
  template <class Team, class F>
  LOWPREC_LANEWISE void for_each_shared(const Team& team, const unit& own, const F& f) const {
    constexpr index_t width = Team::isa::width;
    team.each_index(own.rows * (Length / width), [&](index_t i) LOWPREC_INLINE {
      const index_t row = own.row + i / (Length / width);
      const index_t offset = i % (Length / width) * width;
      if (offset < own.columns)
        f(typename Team::cursor{row * grid.columns + own.column + offset,
                                static_cast<int>(smaller(own.columns - offset, width))});
    });
  }
};

}  // namespace lowprec::detail
