// Gathers the rows whose labels count, so that an output layer can leave out the others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/machinery/checks.hpp"
#include "lowprec/ops/machinery/rows.hpp"

namespace lowprec::detail {

// A row's number, plus the number of rows if it is ignored. Sorted, those that count come first.
using row_key = std::uint64_t;

template <class Label>
struct row_keys_body {
  const Label* labels;
  index_t rows;
  index_t ignore_index;
  row_key* keys;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each_index(end - begin, [&](index_t i) LOWPREC_INLINE {
      const bool is_ignored = static_cast<index_t>(labels[begin + i]) == ignore_index;
      keys[begin + i] = static_cast<row_key>(begin + i + (is_ignored ? rows : 0));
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
  const Label* labels;
  index_t ignore_index;
  T* kept_x;
  index_t* kept_labels;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t place) const {
    const auto row = static_cast<index_t>(order[place]);
    const bool counts = row < shape.rows;
    if (team.leads()) {
      // If a row that counts is left out, a label that is out of range makes the loss NaN.
      const bool drops_one = place == 0 && static_cast<index_t>(order[kept]) < shape.rows;
      const index_t label = counts ? static_cast<index_t>(labels[row]) : ignore_index;
      kept_labels[place] = drops_one ? (ignore_index == -1 ? -2 : -1) : label;
    }
    team.each(0, shape.columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(kept_x + place * shape.columns,
               counts ? at.load(x + row * shape.columns) : typename Team::lanes(0.0F), exact{});
    });
  }
};

// An item is a place among all rows.
template <class T>
struct scatter_rows_kernel {
  const row_key* order;
  row_shape shape;
  index_t kept;
  const float* kept_dx;
  T* dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t place) const {
    const auto key = static_cast<index_t>(order[place]);
    const bool counts = key < shape.rows;
    T* const row = dx + (counts ? key : key - shape.rows) * shape.columns;
    team.each(0, shape.columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(row, counts && place < kept ? at.load(kept_dx + place * shape.columns)
                                           : typename Team::lanes(0.0F));
    });
  }
};

// Its memory fits all rows, so that a batch with more labels allocates nothing.
template <class T, class Exec>
class counted_rows {
 public:
  explicit counted_rows(const Exec& exec)
      : keys_(0, exec), order_(0, exec), scratch_(0, exec), x_(0, exec), labels_(0, exec) {}

  template <class Label>
  static index_t rows_to_keep(std::string_view layer, const array_view<Label, 1>& labels,
                              [[maybe_unused]] index_t ignore_index,
                              std::optional<index_t> max_counted) {
    const index_t rows = labels.size();
    const index_t most = smaller(max_counted.value_or(rows), rows);
    check_at_least(layer, "max_counted", most, 0);
    if constexpr (backend<Exec>::is_host_memory) {
      index_t counted = 0;
      for (index_t row = 0; row < rows; ++row)
        counted += static_cast<index_t>(labels(row)) != ignore_index ? 1 : 0;
      if (counted > most) fail(layer, counted, " labels count, but max_counted is ", most);
      return smaller(larger(counted, 1), rows);
    } else {
      // Whole tiles cost no more time, and leave cuBLASLt few shapes to choose a kernel for.
      return smaller(round_up(larger(most, 1), 128), rows);
    }
  }

  // `kept` is less than the number of rows.
  template <class Label>
  array_view<const T, 2> gather(const array_view<const T, 2>& x, const array_view<Label, 1>& labels,
                                index_t ignore_index, index_t kept) {
    using label = std::remove_const_t<Label>;
    const Exec& exec = x_.executor();
    const index_t rows = x.extent(0);
    shape_ = {rows, x.extent(1)}, kept_ = kept;
    launch_ranges(
        exec, rows,
        row_keys_body<label>{labels.data(), rows, ignore_index, keys_.shaped({rows}).data()});
    backend<Exec>::sort(exec, std::as_const(keys_).data(), order_.shaped({rows}).data(), rows,
                        static_cast<row_key>(2 * rows), scratch_);
    launch(exec, kept, shape_.columns,
           gather_rows_kernel<label, T>{order_.data(), shape_, kept, x.data(), labels.data(),
                                        ignore_index, x_.shaped(x.shape()).data(),
                                        labels_.shaped({rows}).data()});
    return view(x_.data(), kept, shape_.columns);
  }

  // Of the rows that were gathered.
  array_view<const index_t, 1> labels() const { return view(labels_.data(), kept_); }

  // Puts their gradients back in their rows, and zeros in the others.
  void scatter(const float* kept_dx, const array_view<T, 2>& dx) const {
    launch(x_.executor(), shape_.rows, shape_.columns,
           scatter_rows_kernel<T>{order_.data(), shape_, kept_, kept_dx, dx.data()});
  }

 private:
  buffer<row_key, Exec> keys_;
  buffer<row_key, Exec> order_;
  buffer<std::byte, Exec> scratch_;
  buffer<T, Exec> x_;
  buffer<index_t, Exec> labels_;
  row_shape shape_;
  index_t kept_ = 0;
};

}  // namespace lowprec::detail
