// Takes sums in double through an epilogue, and stores them.
#pragma once

#include <concepts>

#include "lowprec/ops/doubles/kernels.hpp"
#include "lowprec/ops/epilogue.hpp"

namespace lowprec::detail::doubles {

// An epilogue for one sum. `old` is the element of the output.

template <class Epilogue, class C>
LOWPREC_LANEWISE double finished(const Epilogue& f, double sum, [[maybe_unused]] index_t row,
                                 [[maybe_unused]] index_t column, const C& /*old*/) {
  static_assert(!lanewise_functor<Epilogue>,
                "lowprec: a product in double takes axpby, bias, chain, or a functor of one double "
                "at a time");
  if constexpr (std::invocable<const Epilogue&, double, index_t, index_t>) {
    return static_cast<double>(call_functor(f, sum, row, column));
  } else {
    return static_cast<double>(call_functor(f, sum));
  }
}

template <class C>
LOWPREC_LANEWISE double finished(const axpby& f, double sum, index_t /*row*/, index_t /*column*/,
                                 const C& old) {
  return f.beta == 0 ? f.alpha * sum : f.alpha * sum + f.beta * static_cast<double>(old);
}

template <class T, class C>
LOWPREC_LANEWISE double finished(const bias<T>& f, double sum, index_t /*row*/, index_t column,
                                 const C& /*old*/) {
  return sum + static_cast<double>(f.values(column));
}

template <class First, class Second, class C>
LOWPREC_LANEWISE double finished(const chain<First, Second>& f, double sum, index_t row,
                                 index_t column, const C& old) {
  return finished(f.second, finished(f.first, sum, row, column, old), row, column, old);
}

// An item is a row of `c`, which is a block of the output that starts at this row and column.
template <class C, class Epilogue, class Rounding, class Overflow>
struct output_kernel {
  output_stage<Epilogue, Rounding, Overflow> stage;
  array_view<C, 2> c;
  index_t first_row;
  index_t first_column;
  bool is_column;  // the output is one column, and `c` is a part of it as a row
  block sums;      // with as many rows for each of `c` as there are slabs

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    using isa = typename Team::isa;
    const auto prepared = prepare(stage.rounding);
    const index_t slabs = sums.rows / c.extent(0);
    team.each(0, c.extent(1), [&](const typename Team::cursor& at) LOWPREC_INLINE {
      auto total = at.load(sums.row(row * slabs));
      for (index_t slab = 1; slab < slabs; ++slab)
        total = total + at.load(sums.row(row * slabs + slab));
      const auto each = lane_array<isa, double>::rounded(total);
      const auto results = lane_array<isa, double>::of(at.count, [&](int i) LOWPREC_INLINE {
        const index_t column = first_column + at.index + i;
        return finished(stage.epilogue, each.lane[i], first_row + (is_column ? column : row),
                        is_column ? 0 : column, c(row, at.index + i));
      });
      const index_t number = (first_row + row) * stage.columns + first_column + at.index;
      scatter_lanes<isa>(&c(row, at.index), c.stride(1), results.widened(), at.count,
                         draw<typename isa::u32>(prepared, number), Overflow{});
    });
  }
};

}  // namespace lowprec::detail::doubles
