// Looks up rows of a table by their numbers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/fill.hpp"
#include "lowprec/ops/machinery/band_sums.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"

namespace lowprec {

struct embedding_options {
  std::optional<index_t> padding_idx = {};  ///< An entry that gets no gradient.
};

namespace detail {

// A use is `entry * rows + row`. Sorting the uses lets each entry's gradient be summed in a fixed
// order and in float, which atomic additions to a narrow array would not be.
using table_use = std::uint64_t;

// Returns -1 for none.
inline index_t checked_padding(std::string_view name, std::optional<index_t> entry,
                               index_t entries) {
  if (entry && (*entry < 0 || *entry >= entries))
    fail(name, "padding_idx is ", *entry, ", but there are ", entries, " entries");
  return entry.value_or(-1);
}

// Writes the uses. A row that gives no gradient counts as a use of the entry past the last.
template <class Index>
struct table_uses_body {
  const Index* indices;
  index_t rows;
  index_t entries;
  index_t padding = -1;
  table_use* uses = nullptr;

  // Only a device gets here with a wrong index.
  LOWPREC_HOST_DEVICE bool is_known(index_t entry) const { return entry >= 0 && entry < entries; }

  LOWPREC_HOST_DEVICE void note(index_t row) const {
    const auto entry = static_cast<index_t>(indices[row]);
    const bool counts = is_known(entry) && entry != padding;
    uses[row] = static_cast<table_use>((counts ? entry : entries) * rows + row);
  }

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each_index(end - begin, [&](index_t i) LOWPREC_INLINE { note(begin + i); });
  }
};

// An item is a row of the output. It can write its use too, which saves the backward a launch.
template <class Index, class Weight, class T>
struct look_up_kernel {
  table_uses_body<Index> of;
  const Weight* table;
  index_t columns;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const auto entry = static_cast<index_t>(of.indices[row]);
    if (of.uses != nullptr && team.leads()) of.note(row);
    const bool is_known = of.is_known(entry);
    const Weight* const source = table + (is_known ? entry * columns : 0);
    if constexpr (std::is_same_v<Weight, T> && requires { Team::can_stream; }) {
      // A CPU has checked the indices.
      return void(std::copy_n(source, columns, y + row * columns));
    }
    team.each(0, columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      // A wrong index gives NaN, so that the optimizer skips the step.
      const typename Team::lanes nan = lane::from_bits(0x7fc00000U);
      at.store(y + row * columns, is_known ? at.load(source) : nan, nearest_even{},
               saturate_keep_inf{});
    });
  }
};

// An item is a use. The first of each entry sums them all, and the others have nothing to do.
template <class T, class Gradient>
struct embedding_backward_kernel {
  const table_use* uses;  // sorted
  index_t rows;
  const T* dy;
  row_shape shape;
  gradient_target<Gradient> gradient;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t first) const {
    const index_t entry = static_cast<index_t>(uses[first]) / rows;
    if (entry == shape.rows || (first > 0 && row_of(first - 1, entry) >= 0)) return;
    const index_t end = end_of(entry, first);
    const index_t columns = shape.columns;
    each_in_row(team, columns, are_aligned(dy, gradient.data), [&](const auto& at) LOWPREC_INLINE {
      const auto use = [&](index_t i)
                           LOWPREC_INLINE { return at.load(dy + row_of(i, entry) * columns); };
      typename Team::lanes sum = 0.0F;
      index_t i = first;
      // Padding can be half of a batch, and a GPU would wait for each of those rows in turn.
      constexpr int together = 8;
      for (; i + together <= end; i += together)
        unroll<together>([&](int j) LOWPREC_INLINE { sum = sum + use(i + j); });
      for (; i < end; ++i) sum = sum + use(i);
      gradient.from(entry * columns).put(at, sum);
    });
  }

 private:
  LOWPREC_HOST_DEVICE index_t row_of(index_t use, index_t entry) const {
    return static_cast<index_t>(uses[use]) - entry * rows;
  }

  // A binary search, whose first probe settles it for an entry that is used once.
  LOWPREC_HOST_DEVICE index_t end_of(index_t entry, index_t first) const {
    index_t low = first + 1;
    for (index_t high = rows, middle = low; low < high; middle = (low + high) / 2)
      row_of(middle, entry) < rows ? low = middle + 1 : high = middle;
    return low;
  }
};

// Scratch memory as the back end's sort asks for it. Given none, a GPU only says how much it needs.
struct sort_scratch {
  void* memory = nullptr;
  index_t bytes = 0;

  sort_scratch& shaped(const index_t (&shape)[1]) { return bytes = shape[0], *this; }
  void* data() const { return memory; }
};

// `shape` is the table's. `find_uses(room)` returns the uses, and may write them to `room`.
template <class Exec, class T, class Gradient, class FindUses>
void run_embedding_backward(const Exec& exec, index_t rows, const T* dy, row_shape shape,
                            gradient_target<Gradient> d_table, buffer<std::byte, Exec>& workspace,
                            const FindUses& find_uses) {
  if (!d_table.adds) fill(exec, view(d_table.data, shape.rows * shape.columns), 0);
  if (rows == 0) return;
  const auto limit = static_cast<table_use>((shape.rows + 1) * rows);
  table_use* sorted = nullptr;
  sort_scratch scratch;
  if (!backend<Exec>::is_host_memory)
    backend<Exec>::sort(exec, sorted, sorted, rows, limit, scratch);
  sorted = array_in<table_use>(workspace, 2 * rows + ceil_div(scratch.bytes, sizeof(table_use)));
  scratch.memory = sorted + 2 * rows;
  backend<Exec>::sort(exec, find_uses(sorted + rows), sorted, rows, limit, scratch);
  launch(exec, rows, shape.columns,
         embedding_backward_kernel<T, Gradient>{sorted, rows, dy, shape, d_table});
}

}  // namespace detail

/// Row `i` of `y` is row `indices(i)` of `table`, in the type of `y`. All arrays are contiguous. An
/// index that is out of range throws on a CPU, and gives a row of NaN on a GPU.
template <class Exec, class Weight, class Index, class T>
void embedding(const Exec& exec, const array_view<Weight, 2>& table,
               const array_view<Index, 1>& indices, const array_view<T, 2>& y) {
  detail::check_element_types<T, Weight>();
  const auto [entries, width] = table.shape();
  detail::check_indices("embedding", exec, "index", indices, entries, "entries");
  detail::dense_arguments call("embedding", exec);
  call.reads("the table", table);
  call.reads("the indices", indices);
  call.writes("y", y, {indices.size(), width});
  launch(exec, indices.size(), width,
         detail::look_up_kernel<std::remove_const_t<Index>, std::remove_const_t<Weight>, T>{
             {indices.data(), indices.size(), entries}, table.data(), width, y.data()});
}

/// Each row of `d_table` is the sum, in float, of the rows of `dy` that have its index. `d_table`
/// is a view or a `gradient_view`, of any type.
template <class Exec, class Index, class Dy, class Table = gradient_view<float, 2>>
void embedding_backward(const Exec& exec, const array_view<Index, 1>& indices,
                        const array_view<Dy, 2>& dy, const Table& d_table,
                        buffer<std::byte, Exec>& workspace, const embedding_options& options = {}) {
  constexpr std::string_view name = "embedding_backward";
  detail::check_element_types<typename Table::element_type, Dy>();
  const gradient_view output(d_table);
  if (output.is_skipped()) return;
  const auto [entries, width] = output.values.shape();
  const index_t padding = detail::checked_padding(name, options.padding_idx, entries);
  detail::check_indices(name, exec, "index", indices, entries, "entries");
  detail::dense_arguments call(name, exec);
  call.reads("the indices", indices);
  call.reads("dy", dy, {indices.size(), width});
  call.writes("the table's gradient", output, {entries, width});
  detail::table_uses_body<std::remove_const_t<Index>> body{indices.data(), indices.size(), entries,
                                                           padding};
  const auto find_uses = [&](detail::table_use* room) {
    body.uses = room;
    launch_ranges(exec, indices.size(), body);
    return room;
  };
  detail::run_embedding_backward(exec, indices.size(), dy.data(), {entries, width}, output.target(),
                                 workspace, find_uses);
}

}  // namespace lowprec
