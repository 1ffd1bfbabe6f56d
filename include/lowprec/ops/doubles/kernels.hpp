// The kernels of a product that accumulates in double.
#pragma once

#include "lowprec/ops/launch.hpp"

namespace lowprec::detail::doubles {

// Row-major doubles in scratch memory.
struct block {
  double* data;
  index_t rows;
  index_t columns;
  index_t stride;

  LOWPREC_HOST_DEVICE double* row(index_t i) const { return data + i * stride; }
};

// Widens a row of a matrix of any strides for each item.
template <class T>
struct widen_kernel {
  array_view<const T, 2> source;
  block target;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const index_t step = source.stride(1);
    team.each(0, target.columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(target.row(row),
               gather_lanes<typename Team::isa>(&source(row, at.index), step, at.count));
    });
  }
};

// sums += a * b. An item is a band of rows, and a member holds one register of each in turn.
struct tile_kernel {
  static constexpr int tile_rows = 6;

  block a;
  block b;
  block sums;
  bool adds;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t band) const {
    using lanes = double_lanes<typename Team::isa>;
    // Past the end, the last row is repeated.
    index_t rows[tile_rows];
    unroll<tile_rows>([&](int i)
                          LOWPREC_INLINE { rows[i] = smaller(band * tile_rows + i, a.rows - 1); });
    team.each(0, sums.columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      lanes tile[tile_rows];
      unroll<tile_rows>(
          [&](int i) LOWPREC_INLINE { tile[i] = adds ? at.load(sums.row(rows[i])) : lanes(0.0); });
      for (index_t k = 0; k < a.columns; ++k) {
        const lanes right = at.load(b.row(k));
        unroll<tile_rows>([&](int i) LOWPREC_INLINE {
          tile[i] = lane::mul_add(right, a.row(rows[i])[k], tile[i]);
        });
      }
      unroll<tile_rows>([&](int i) LOWPREC_INLINE { at.store(sums.row(rows[i]), tile[i]); });
    });
  }
};

// sums += x * b for one row `x`, where the columns of `b` are contiguous. An item is a few columns,
// which are so many streams for the prefetcher.
template <class T>
struct dots_kernel {
  static constexpr int together = 4;

  const double* x;
  array_view<const T, 2> b;
  double* sums;
  bool adds;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using isa = typename Team::isa;
    const T* columns[together];
    double_lanes<isa> shares[together];
    unroll<together>([&](int j) LOWPREC_INLINE {
      columns[j] = &b(0, smaller(item * together + j, b.extent(1) - 1));
      shares[j] = 0.0;
    });
    team.each(0, b.extent(0), [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const auto left = at.load(x);
      unroll<together>([&](int j) LOWPREC_INLINE {
        shares[j] = lane::mul_add(left, as_doubles<isa>(at.load(columns[j])), shares[j]);
      });
    });
    unroll<together>([&](int j) LOWPREC_INLINE {
      const double total = team.reduce(sum_of_lanes<isa>(shares[j]), plus{});
      const index_t column = item * together + j;
      if (team.leads() && column < b.extent(1)) sums[column] = adds ? sums[column] + total : total;
    });
  }
};

// The same where the rows of `b` are contiguous. An item is a strip of the columns in a slab of the
// rows, and each slab has its own row of sums.
template <class T>
struct slabs_kernel {
  static constexpr int together = 4;
  static constexpr index_t strip_columns = 2048;

  const double* x;
  array_view<const T, 2> b;
  block sums;
  bool adds;

  LOWPREC_HOST_DEVICE index_t strips() const { return ceil_div(sums.columns, strip_columns); }
  LOWPREC_HOST_DEVICE index_t slab_rows() const { return ceil_div(b.extent(0), sums.rows); }

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const index_t slab = item / strips();
    const index_t begin = item % strips() * strip_columns;
    const index_t end = smaller(begin + strip_columns, sums.columns);
    double* const own = sums.row(slab);
    if (!adds) {
      team.each(begin, end,
                [&](const typename Team::cursor& at) LOWPREC_INLINE { at.store(own, 0.0F); });
    }
    index_t k = slab * slab_rows();
    const index_t last = smaller(k + slab_rows(), b.extent(0));
    for (; k + together <= last; k += together) add_rows<together>(team, k, own, begin, end);
    for (; k < last; ++k) add_rows<1>(team, k, own, begin, end);
  }

  template <int Rows, class Team>
  LOWPREC_LANEWISE void add_rows(const Team& team, index_t k, double* own, index_t begin,
                                 index_t end) const {
    using isa = typename Team::isa;
    double factors[Rows];
    unroll<Rows>([&](int i) LOWPREC_INLINE { factors[i] = x[k + i]; });
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      auto sum = at.load(own);
      unroll<Rows>([&](int i) LOWPREC_INLINE {
        sum = lane::mul_add(as_doubles<isa>(at.load(&b(k + i, 0))), factors[i], sum);
      });
      at.store(own, sum);
    });
  }
};

}  // namespace lowprec::detail::doubles
