// Adafactor's state, and the sums of its stages. It uses what any `tensor_rule` can.
#pragma once

#include <cfloat>
#include <cmath>
#include <vector>

#include "lowprec/ops/launch.hpp"
#include "lowprec/train/rules/tensor_memory.hpp"
#include "lowprec/train/storage/finite.hpp"

namespace lowprec::detail {

struct adafactor_terms {
  float one_minus_beta2;
  float max_lr;
};

// A vector is one row, and only its columns' moments count.
struct factored_shape {
  static constexpr index_t tile_rows = 64;
  static constexpr index_t tile_columns = 1024;
  static constexpr index_t strip_columns = 64;

  index_t matrices;
  index_t rows;
  index_t columns;
  bool is_vector;

  LOWPREC_HOST_DEVICE index_t tiles_down() const { return ceil_div(rows, tile_rows); }
  LOWPREC_HOST_DEVICE index_t tiles_across() const { return ceil_div(columns, tile_columns); }
  LOWPREC_HOST_DEVICE index_t tiles() const { return matrices * tiles_down() * tiles_across(); }
  // Of a matrix, whose columns' parts are added up together.
  LOWPREC_HOST_DEVICE index_t strips() const {
    return tiles_down() > 1 ? ceil_div(columns, strip_columns) : 0;
  }
};

struct factored_tile {
  index_t matrix;
  index_t down;
  index_t across;
  index_t first_row;  // counted through the stack
  index_t rows;
  index_t first_column;
  index_t columns;

  LOWPREC_HOST_DEVICE factored_tile(const factored_shape& shape, index_t number)
      : matrix(number / shape.tiles_across() / shape.tiles_down()),
        down(number / shape.tiles_across() % shape.tiles_down()),
        across(number % shape.tiles_across()),
        first_row(matrix * shape.rows + down * factored_shape::tile_rows),
        rows(smaller(shape.rows - down * factored_shape::tile_rows, factored_shape::tile_rows)),
        first_column(across * factored_shape::tile_columns),
        columns(smaller(shape.columns - first_column, factored_shape::tile_columns)) {}
};

struct factored_state {
  factored_shape shape;
  float* row_moments = nullptr;
  float* column_moments = nullptr;
  // Scratch, within a step.
  float* row_parts = nullptr;     // for each row, a part of its mean from each tile across
  float* column_parts = nullptr;  // likewise from each tile down, if there are several
  float* row_means = nullptr;     // of each matrix's row moments
  float* tile_squares = nullptr;  // of each tile's weights, and then of its updates
  float* step_size = nullptr;

  static factored_state in(tensor_memory& memory) {
    const std::vector<index_t>& extents = memory.shape();
    const bool is_vector = extents.size() < 2;
    if (memory.size() == 0) return {{0, 1, 1, is_vector}};
    const index_t columns = extents.back();
    const index_t rows = is_vector ? 1 : extents[extents.size() - 2];
    const factored_shape shape{memory.size() / (rows * columns), rows, columns, is_vector};

    const auto moments = [&](const char* name, std::size_t summed_from_end) {
      std::vector<index_t> reduced = extents;
      if (!is_vector) reduced[reduced.size() - summed_from_end] = 1;
      return memory.saved(name, reduced, tensor_memory::values::non_negative);
    };
    return {
        shape,
        is_vector ? nullptr : moments("row_moment", 1),
        moments("column_moment", 2),
        memory.scratch(is_vector ? 0 : shape.matrices * rows * shape.tiles_across()),
        memory.scratch(shape.tiles_down() > 1 ? shape.matrices * columns * shape.tiles_down() : 0),
        memory.scratch(shape.matrices),
        memory.scratch(2 * shape.tiles()),
        memory.scratch(1)};
  }

  // From columns of a tile to elements of the tensor.
  template <class Cursor>
  LOWPREC_LANEWISE Cursor in_row(const factored_tile& tile, index_t row, const Cursor& at) const {
    return {(tile.first_row + row) * shape.columns + tile.first_column + at.index, at.count};
  }
};

// Small enough for a tile of its squares to have a finite sum.
template <class Lane>
LOWPREC_LANEWISE Lane squarable(const Lane& x) {
  return lane::clamp_magnitude(x, 0x1p55F);
}

template <class Lane>
LOWPREC_LANEWISE Lane averaged(const Lane& old, const Lane& sample, const adafactor_terms& terms) {
  return lane::mul_add(sample, terms.one_minus_beta2, old * (1 - terms.one_minus_beta2));
}

// f(at, gradient over the root of its estimated second moment)
template <class Team, class Tensor, class F>
LOWPREC_LANEWISE void for_each_update(const Team& team, const Tensor& tensor,
                                      const factored_tile& tile, float eps1, const F& f) {
  const factored_state& state = tensor.state;
  const float* const columns =
      state.column_moments + tile.matrix * state.shape.columns + tile.first_column;
  const float least = lane::max(eps1 * eps1, FLT_MIN);
  team.each_in_rows(tile.rows, tile.columns, [&](index_t row) LOWPREC_INLINE {
    const float share = state.shape.is_vector ? 1
                                              : state.row_moments[tile.first_row + row] /
                                                    state.row_means[tile.matrix];
    return [&, row, share](const typename Team::cursor& column) LOWPREC_INLINE {
      const auto at = state.in_row(tile, row, column);
      const auto estimate = lane::max(clamp_to_finite<float>(column.load(columns) * share), least);
      f(at, squarable(tensor.gradient(at) / lane::sqrt(estimate)));
    };
  });
}

template <class Team, class Tensor>
LOWPREC_LANEWISE void sum_squared_gradients(const Team& team, const Tensor& tensor,
                                            index_t number) {
  using lanes = typename Team::lanes;
  using cursor = typename Team::cursor;
  const factored_state& state = tensor.state;
  const factored_shape& shape = state.shape;
  const factored_tile tile(shape, number);
  const auto add_square = [&](lanes& sum, index_t row, const cursor& at) LOWPREC_INLINE {
    const lanes g = squarable(tensor.gradient(state.in_row(tile, row, at)));
    sum = lane::mul_add(g, g, sum);
  };

  for (index_t row = 0; row < tile.rows && !shape.is_vector; ++row) {
    lanes shares = 0.0F;
    team.each(0, tile.columns,
              [&](const cursor& at) LOWPREC_INLINE { add_square(shares, row, at); });
    const float part = team_sum(team, shares) / static_cast<float>(shape.columns);
    if (team.leads())
      state.row_parts[(tile.first_row + row) * shape.tiles_across() + tile.across] = part;
  }

  const bool is_whole = shape.tiles_down() == 1;
  float* const target = (is_whole ? state.column_moments : state.column_parts) +
                        (tile.matrix * shape.tiles_down() + tile.down) * shape.columns +
                        tile.first_column;
  team.each(0, tile.columns, [&](const cursor& at) LOWPREC_INLINE {
    lanes sum = 0.0F;
    for (index_t row = 0; row < tile.rows; ++row) add_square(sum, row, at);
    const lanes part = sum / static_cast<float>(shape.rows);
    at.store(target, is_whole ? averaged(at.load(target), part, tensor.terms) : part);
  });
}

template <class Team, class Tensor>
LOWPREC_LANEWISE void average_rows(const Team& team, const Tensor& tensor, index_t matrix,
                                   float eps1) {
  const factored_state& state = tensor.state;
  const factored_shape& shape = state.shape;
  if (shape.is_vector) return;
  double share = 0;
  team.each_index(shape.rows, [&](index_t i) LOWPREC_INLINE {
    const index_t row = matrix * shape.rows + i;
    float mean = 0;
    for (index_t j = 0; j < shape.tiles_across(); ++j)
      mean += state.row_parts[row * shape.tiles_across() + j];
    state.row_moments[row] = averaged(state.row_moments[row], mean, tensor.terms);
    share += double{state.row_moments[row]};
  });
  const auto mean =
      static_cast<float>(team.reduce(share, plus{}) / static_cast<double>(shape.rows));
  if (team.leads()) state.row_means[matrix] = lane::max(mean, lane::max(eps1, FLT_MIN));
}

template <class Team, class Tensor>
LOWPREC_LANEWISE void average_columns(const Team& team, const Tensor& tensor, index_t matrix,
                                      index_t strip) {
  constexpr index_t width = Team::isa::width;
  const factored_state& state = tensor.state;
  const factored_shape& shape = state.shape;
  float* const moments = state.column_moments + matrix * shape.columns;
  const index_t end = smaller((strip + 1) * factored_shape::strip_columns, shape.columns);
  for (index_t column = strip * factored_shape::strip_columns; column < end; column += width) {
    const typename Team::cursor at{column, static_cast<int>(smaller(end - column, width))};
    typename Team::lanes share = 0.0F;
    team.each_index(shape.tiles_down(), [&](index_t i) LOWPREC_INLINE {
      share =
          share + at.load(state.column_parts + (matrix * shape.tiles_down() + i) * shape.columns);
    });
    const auto sum = team.reduce(share, plus{});
    if (team.leads()) at.store(moments, averaged(at.load(moments), sum, tensor.terms));
  }
}

// A matrix has an item for its rows, and one for each strip of columns.
template <class Team, class Tensor>
LOWPREC_LANEWISE void average_moments(const Team& team, const Tensor& tensor, index_t item,
                                      float eps1) {
  const index_t per_matrix = 1 + tensor.state.shape.strips();
  if (item % per_matrix == 0) return average_rows(team, tensor, item / per_matrix, eps1);
  average_columns(team, tensor, item / per_matrix, item % per_matrix - 1);
}

template <class Team, class Tensor>
LOWPREC_LANEWISE void sum_squared_updates(const Team& team, const Tensor& tensor, index_t tile,
                                          float eps1) {
  using lanes = typename Team::lanes;
  constexpr index_t rows_at_once = 8;  // one running sum over a whole tile would lose digits
  const factored_tile whole(tensor.state.shape, tile);
  lanes weights = 0.0F;
  lanes updates = 0.0F;
  for (index_t row = 0; row < whole.rows; row += rows_at_once) {
    factored_tile part = whole;
    part.first_row += row;
    part.rows = smaller(whole.rows - row, rows_at_once);
    lanes squares[] = {0.0F, 0.0F};
    for_each_update(team, tensor, part, eps1,
                    [&](const typename Team::cursor& at, const lanes& update) LOWPREC_INLINE {
                      const lanes weight = squarable(tensor.weight(at));
                      squares[0] = lane::mul_add(weight, weight, squares[0]);
                      squares[1] = lane::mul_add(update, update, squares[1]);
                    });
    weights = weights + squares[0];
    updates = updates + squares[1];
  }
  const float sums[] = {team_sum(team, weights), team_sum(team, updates)};
  if (!team.leads()) return;
  tensor.state.tile_squares[2 * tile] = sums[0];
  tensor.state.tile_squares[2 * tile + 1] = sums[1];
}

// Of the tensor's weights (0) or their updates (1).
template <class Team, class Tensor>
LOWPREC_LANEWISE float root_mean_square(const Team& team, const Tensor& tensor, index_t which) {
  double share = 0;
  team.each_index(tensor.state.shape.tiles(), [&](index_t tile) LOWPREC_INLINE {
    share += double{tensor.state.tile_squares[2 * tile + which]};
  });
  return static_cast<float>(
      std::sqrt(team.reduce(share, plus{}) / static_cast<double>(tensor.size)));
}

}  // namespace lowprec::detail
