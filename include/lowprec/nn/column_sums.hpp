// Two sums down each column of a matrix, in pieces that its shape alone fixes.
//
// A job has `add(at, row, first, second)`, which adds a row's terms for the columns of `at` to two
// lanes, and `finish(column, first, second)`, which is given that column's totals. It may have
// `widen(column, band, first, second)`, which makes a band's sums into what the totals add up.
#pragma once

#include "lowprec/core/buffer.hpp"
#include "lowprec/nn/layer.hpp"
#include "lowprec/ops/launch.hpp"

namespace lowprec::detail {

// Floats sum a band of rows, and doubles sum the bands.
inline constexpr index_t band_rows = 64;

template <class Job>
struct band_sums_kernel {
  Job job;
  row_shape shape;
  index_t bands_per_item;
  float* parts;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const index_t first = item * bands_per_item;
    const index_t bands = smaller(ceil_div(shape.rows, band_rows) - first, bands_per_item);
    team.each_in_rows(bands, shape.columns, [&](index_t i) LOWPREC_INLINE {
      return [band = first + i, this](const typename Team::cursor& at) LOWPREC_INLINE {
        typename Team::lanes sums[] = {0.0F, 0.0F};
        const index_t end = smaller((band + 1) * band_rows, shape.rows);
        for (index_t row = band * band_rows; row < end; ++row) job.add(at, row, sums[0], sums[1]);
        at.store(parts + 2 * band * shape.columns, sums[0]);
        at.store(parts + (2 * band + 1) * shape.columns, sums[1]);
      };
    });
  }
};

struct sum_pair {
  double first = 0;
  double second = 0;

  LOWPREC_HOST_DEVICE friend sum_pair operator+(const sum_pair& a, const sum_pair& b) {
    return {a.first + b.first, a.second + b.second};
  }
};

template <class Job>
struct column_totals_kernel {
  Job job;
  row_shape shape;
  const float* parts;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t column) const {
    sum_pair share;
    team.each_index(ceil_div(shape.rows, band_rows), [&](index_t band) LOWPREC_INLINE {
      const float* const part = parts + 2 * band * shape.columns + column;
      if constexpr (requires { &Job::widen; }) {
        share = share + job.widen(column, band, part[0], part[shape.columns]);
      } else {
        share = share + sum_pair{double{part[0]}, double{part[shape.columns]}};
      }
    });
    const sum_pair total = team.reduce(share, plus{});
    if (team.leads()) job.finish(column, total.first, total.second);
  }
};

template <class Exec, class Job>
void sum_columns(buffer<float, Exec>& scratch, row_shape shape, const Job& job) {
  const index_t bands = ceil_div(shape.rows, band_rows);
  const index_t band_size = band_rows * shape.columns;
  const index_t bands_per_item = ceil_div(4 * chunk_size, band_size);
  float* const parts = scratch.shaped({bands, 2, shape.columns}).data();
  launch(scratch.executor(), ceil_div(bands, bands_per_item), bands_per_item * band_size,
         band_sums_kernel<Job>{job, shape, bands_per_item, parts});
  launch(scratch.executor(), shape.columns, bands, column_totals_kernel<Job>{job, shape, parts});
}

}  // namespace lowprec::detail
