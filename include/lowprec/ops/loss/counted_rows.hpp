// Gathers the rows whose labels count, so that an output layer can leave out the others.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "lowprec/ops/loss/kernels.hpp"
#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec::detail {

// How many rows the products get. Only a CPU can count the labels.
template <class Exec, class Label>
index_t rows_to_keep(std::string_view name, [[maybe_unused]] const label_reader<Label>& labels,
                     index_t rows, std::optional<index_t> max_counted) {
  const index_t most = smaller(max_counted.value_or(rows), rows);
  check_at_least(name, "max_counted", most, 0);
  if constexpr (backend<Exec>::is_host_memory) {
    index_t counted = 0;
    for (index_t row = 0; row < rows; ++row) counted += labels.counts(row) ? 1 : 0;
    if (counted > most) fail(name, counted, " labels are not ignored, but max_counted is ", most);
    return smaller(larger(counted, 1), rows);
  } else {
    // Whole tiles cost no more time, and leave cuBLASLt few shapes to choose a kernel for.
    return smaller(round_up(larger(most, 1), 128), rows);
  }
}

// A row's number, plus the number of rows if it is ignored. Sorted, those that count come first.
using row_key = std::uint64_t;

template <class Label>
struct row_keys_body {
  label_reader<Label> labels;
  index_t rows;
  row_key* keys;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each_index(end - begin, [&](index_t i) LOWPREC_INLINE {
      keys[begin + i] = static_cast<row_key>(begin + i + (labels.counts(begin + i) ? 0 : rows));
    });
  }
};

// An item is a place among the rows that are kept. One that no counted row fills gets zeros.
template <class Label, class T>
struct gather_rows_kernel {
  const row_key* order;
  row_shape shape;
  index_t kept;
  const T* x;
  label_reader<Label> labels;
  T* kept_x;
  softmax_row* kept_rows;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t place) const {
    const auto row = static_cast<index_t>(order[place]);
    const bool counts = row < shape.rows;
    if (team.leads()) {
      // The loss must be NaN rather than leave out a row that counts.
      const bool drops_one = place == 0 && static_cast<index_t>(order[kept]) < shape.rows;
      kept_rows[place] =
          drops_one ? softmax_row::invalid() : labels.start_of(counts ? row : row - shape.rows);
    }
    team.each(0, shape.columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(kept_x + place * shape.columns,
               counts ? at.load(x + row * shape.columns) : typename Team::lanes(0.0F), exact{});
    });
  }
};

// Puts each kept row's gradient back in its row, and zeros in the others. An item is a place among
// all rows.
template <class T>
struct scatter_rows_kernel {
  const row_key* order;  // null if all rows were kept
  row_shape shape;
  index_t kept;
  const float* kept_dx;
  gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t place) const {
    const index_t key = order == nullptr ? place : static_cast<index_t>(order[place]);
    const bool counts = key < shape.rows;
    const auto row = dx.from((counts ? key : key - shape.rows) * shape.columns);
    team.each(0, shape.columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      row.put(at, counts && place < kept ? at.load(kept_dx + place * shape.columns)
                                         : typename Team::lanes(0.0F));
    });
  }
};

}  // namespace lowprec::detail
