// Adafactor's passes. A tensor is a stack of matrices, cut into tiles that fit a core's cache:
//   1. each tile sums its squared gradients along its rows and along its columns;
//   2. each matrix averages those sums into its moments;
//   3. each tile sums the squares of its weights and of their updates;
//   4. each tensor turns these into the size of its step;
//   5. each tile takes that step.
#pragma once

#include <cfloat>
#include <cmath>

#include "lowprec/train/update_job.hpp"

namespace lowprec::detail {

// A vector is one row, and only its columns' moments count.
struct factored_shape {
  static constexpr index_t tile_rows = 64;
  static constexpr index_t tile_columns = 1024;

  index_t matrices;
  index_t rows;
  index_t columns;
  bool is_vector;

  LOWPREC_HOST_DEVICE index_t bands() const { return ceil_div(rows, tile_rows); }
  LOWPREC_HOST_DEVICE index_t strips() const { return ceil_div(columns, tile_columns); }
  LOWPREC_HOST_DEVICE index_t tiles() const { return matrices * bands() * strips(); }
};

struct factored_tile {
  index_t matrix;
  index_t band;
  index_t strip;
  index_t first_row;  // counted through the stack
  index_t rows;
  index_t first_column;
  index_t columns;

  LOWPREC_HOST_DEVICE factored_tile(const factored_shape& shape, index_t number)
      : matrix(number / shape.strips() / shape.bands()),
        band(number / shape.strips() % shape.bands()),
        strip(number % shape.strips()),
        first_row(matrix * shape.rows + band * factored_shape::tile_rows),
        rows(smaller(shape.rows - band * factored_shape::tile_rows, factored_shape::tile_rows)),
        first_column(strip * factored_shape::tile_columns),
        columns(smaller(shape.columns - first_column, factored_shape::tile_columns)) {}
};

struct factored_slot {
  factored_shape shape;
  float* row_moments;
  float* column_moments;
  // Scratch, within a step.
  float* row_parts;     // for each row, a part of its mean from each strip
  float* column_parts;  // likewise from each band, if there are several
  float* row_means;     // of each matrix's row moments
  float* tile_squares;  // of each tile's weights, and then of its updates
  float* tile_doubts;   // 1 for each tile whose weights may have been overwritten
  float* step_size;

  // Where the elements of `at` lie in a row of the tile.
  template <class Cursor>
  LOWPREC_LANEWISE Cursor in_row(const factored_tile& tile, index_t row, const Cursor& at) const {
    return {(tile.first_row + row) * shape.columns + tile.first_column + at.index, at.count};
  }

  // f(at, gradient over the root of its estimated second moment)
  template <class Team, class Tensor, class F>
  LOWPREC_LANEWISE void for_each_update(const Team& team, const Tensor& tensor,
                                        const factored_tile& tile, const F& f) const {
    const float* const columns = column_moments + tile.matrix * shape.columns + tile.first_column;
    const float least = lane::max(tensor.rule.eps1 * tensor.rule.eps1, FLT_MIN);
    team.each_in_rows(tile.rows, tile.columns, [&](index_t row) LOWPREC_INLINE {
      const float share =
          shape.is_vector ? 1 : row_moments[tile.first_row + row] / row_means[tile.matrix];
      return [&, row, share](const typename Team::cursor& column) LOWPREC_INLINE {
        const auto at = in_row(tile, row, column);
        const auto estimate = lane::max(finite_in<float>(column.load(columns) * share), least);
        f(at, squarable(tensor.gradient(at) / lane::sqrt(estimate)));
      };
    });
  }

  // Small enough for a tile of its squares to have a finite sum.
  template <class Lane>
  LOWPREC_LANEWISE static Lane squarable(const Lane& x) {
    return lane::clamp_magnitude(x, 0x1p55F);
  }
};

template <class Lane>
LOWPREC_LANEWISE Lane averaged(const Lane& old, const Lane& sample, const adafactor_terms& terms) {
  return lane::mul_add(sample, terms.novelty, old * (1 - terms.novelty));
}

enum class factored_stage { sum_gradients, average, sum_updates, size_step };

template <class Job>
struct factored_pass {
  Job job;
  const factored_slot* slots;
  work_span work;

  template <bool Stores, class Team, class Take>
  LOWPREC_LANEWISE void for_each_change(const Team& team, index_t item, const Take& take) const {
    const work_item tile = work.items[item];
    const auto tensor = job[tile.tensor];
    const factored_slot slot = slots[tile.tensor];
    const float step_size = *slot.step_size;
    const float decay = tensor.rule.lr * tensor.rule.weight_decay;
    const auto step = [&](const typename Team::cursor& at,
                          const typename Team::lanes& update) LOWPREC_INLINE {
      const auto weight = tensor.kept.unchecked(at);
      take(tensor, at, weight, lane::mul_add(weight, -decay, update * -step_size));
    };
    if (slot.tile_doubts[tile.number] == 0)
      return slot.for_each_update(team, tensor, {slot.shape, tile.number}, step);
    slot.for_each_update(team, tensor, {slot.shape, tile.number},
                         [&](const typename Team::cursor& at, const typename Team::lanes& update)
                             LOWPREC_INLINE {
                               const auto before = settle_doubt(tensor.kept, at);
                               step(at, update);
                               restore_non_finite(tensor.kept, at, before);
                             });
  }
};

// The first four passes. Items are tiles, matrices, tiles and tensors in turn.
template <class Job>
struct factored_kernel {
  Job job;
  const factored_slot* slots;
  const work_item* items;
  factored_stage stage;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    if (job.is_skipped()) return;
    const work_item own = items[item];
    const auto tensor = job[own.tensor];
    const factored_slot slot = slots[own.tensor];
    switch (stage) {
      case factored_stage::sum_gradients: return sum_gradients(team, tensor, slot, own.number);
      case factored_stage::average: return average(team, tensor, slot, own.number);
      case factored_stage::sum_updates: return sum_updates(team, tensor, slot, own.number);
      case factored_stage::size_step: return size_step(team, tensor, slot);
    }
  }

 private:
  template <class Team, class Tensor>
  LOWPREC_LANEWISE static void sum_gradients(const Team& team, const Tensor& tensor,
                                             const factored_slot& slot, index_t number) {
    using lanes = typename Team::lanes;
    using cursor = typename Team::cursor;
    const factored_shape& shape = slot.shape;
    const factored_tile tile(shape, number);
    const auto add_square = [&](lanes& sum, index_t row, const cursor& at) LOWPREC_INLINE {
      const lanes g = factored_slot::squarable(tensor.gradient(slot.in_row(tile, row, at)));
      sum = lane::mul_add(g, g, sum);
    };

    for (index_t row = 0; row < tile.rows && !shape.is_vector; ++row) {
      lanes shares = 0.0F;
      team.each(0, tile.columns,
                [&](const cursor& at) LOWPREC_INLINE { add_square(shares, row, at); });
      const float part = team_sum(team, shares) / static_cast<float>(shape.columns);
      if (team.leads()) slot.row_parts[(tile.first_row + row) * shape.strips() + tile.strip] = part;
    }

    const bool is_whole = shape.bands() == 1;
    float* const target = (is_whole ? slot.column_moments : slot.column_parts) +
                          (tile.matrix * shape.bands() + tile.band) * shape.columns +
                          tile.first_column;
    team.each(0, tile.columns, [&](const cursor& at) LOWPREC_INLINE {
      lanes sum = 0.0F;
      for (index_t row = 0; row < tile.rows; ++row) add_square(sum, row, at);
      const lanes part = sum / static_cast<float>(shape.rows);
      at.store(target, is_whole ? averaged(at.load(target), part, tensor.terms) : part);
    });
  }

  template <class Team, class Tensor>
  LOWPREC_LANEWISE static void average(const Team& team, const Tensor& tensor,
                                       const factored_slot& slot, index_t matrix) {
    const factored_shape& shape = slot.shape;
    if (shape.is_vector) return;
    double share = 0;
    team.each_index(shape.rows, [&](index_t i) LOWPREC_INLINE {
      const index_t row = matrix * shape.rows + i;
      float mean = 0;
      for (index_t strip = 0; strip < shape.strips(); ++strip) {
        mean += slot.row_parts[row * shape.strips() + strip];
      }
      slot.row_moments[row] = averaged(slot.row_moments[row], mean, tensor.terms);
      share += double{slot.row_moments[row]};
    });
    const auto mean =
        static_cast<float>(team.reduce(share, plus{}) / static_cast<double>(shape.rows));
    if (team.leads())
      slot.row_means[matrix] = lane::max(mean, lane::max(tensor.rule.eps1, FLT_MIN));

    if (shape.bands() == 1) return;
    float* const moments = slot.column_moments + matrix * shape.columns;
    team.each(0, shape.columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      typename Team::lanes sum = 0.0F;
      for (index_t band = 0; band < shape.bands(); ++band) {
        sum = sum + at.load(slot.column_parts + (matrix * shape.bands() + band) * shape.columns);
      }
      at.store(moments, averaged(at.load(moments), sum, tensor.terms));
    });
  }

  template <class Team, class Tensor>
  LOWPREC_LANEWISE static void sum_updates(const Team& team, const Tensor& tensor,
                                           const factored_slot& slot, index_t tile) {
    using lanes = typename Team::lanes;
    constexpr index_t rows_at_once = 8;  // one running sum over a whole tile would lose digits
    const factored_tile whole(slot.shape, tile);
    lanes weights = 0.0F;
    lanes updates = 0.0F;
    typename Team::bits doubt = 0U;
    for (index_t row = 0; row < whole.rows; row += rows_at_once) {
      factored_tile part = whole;
      part.first_row += row;
      part.rows = smaller(whole.rows - row, rows_at_once);
      lanes squares[] = {0.0F, 0.0F};
      slot.for_each_update(
          team, tensor, part,
          [&](const typename Team::cursor& at, const lanes& update) LOWPREC_INLINE {
            const lanes weight = factored_slot::squarable(tensor.kept.unchecked(at));
            doubt = lane::max(doubt, tensor.kept.doubt(at));
            squares[0] = lane::mul_add(weight, weight, squares[0]);
            squares[1] = lane::mul_add(update, update, squares[1]);
          });
      weights = weights + squares[0];
      updates = updates + squares[1];
    }
    const bool is_in_doubt = team.reduce(fold_lanes<typename Team::isa>(doubt, maximum{}),
                                         maximum{}) > decltype(tensor.kept)::most_doubt;
    if (is_in_doubt) weights = checked_squares(team, tensor.kept, slot, whole);
    const float sums[] = {team_sum(team, weights), team_sum(team, updates)};
    if (!team.leads()) return;
    slot.tile_doubts[tile] = is_in_doubt ? 1 : 0;
    slot.tile_squares[2 * tile] = sums[0];
    slot.tile_squares[2 * tile + 1] = sums[1];
  }

  // For a tile that somebody else has written to.
  template <class Team, class Kept>
  LOWPREC_LANEWISE static auto checked_squares(const Team& team, const Kept& kept,
                                               const factored_slot& slot,
                                               const factored_tile& tile) {
    typename Team::lanes squares = 0.0F;
    team.each_in_rows(tile.rows, tile.columns, [&](index_t row) LOWPREC_INLINE {
      return [&, row](const typename Team::cursor& column) LOWPREC_INLINE {
        const auto weight =
            factored_slot::squarable(finite_or_zero(kept.value(slot.in_row(tile, row, column))));
        squares = lane::mul_add(weight, weight, squares);
      };
    });
    return squares;
  }

  template <class Team, class Tensor>
  LOWPREC_LANEWISE static void size_step(const Team& team, const Tensor& tensor,
                                         const factored_slot& slot) {
    const auto root_mean_square = [&](index_t which) LOWPREC_INLINE {
      double share = 0;
      team.each_index(slot.shape.tiles(), [&](index_t tile) LOWPREC_INLINE {
        share += double{slot.tile_squares[2 * tile + which]};
      });
      const double sum = team.reduce(share, plus{});
      return static_cast<float>(std::sqrt(sum / static_cast<double>(tensor.source.size)));
    };
    const adafactor& rule = tensor.rule;
    const float size =
        lane::max(root_mean_square(0), rule.eps2) * lane::min(rule.lr, tensor.terms.largest_rate);
    const float excess = lane::max(root_mean_square(1) / rule.d, 1);
    if (team.leads()) *slot.step_size = size / excess;
  }
};

}  // namespace lowprec::detail
