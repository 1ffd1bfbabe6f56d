// One description for every matrix that a product reads or writes, be it a strided view or the
// patches of an image. A plain matrix is one band with one run; the rest is for implicit im2col.
//
// Rows come in bands. Within a band, a row's offset is affine in up to three indices (image, pixel
// row, pixel), and all rows have elements in the same runs of columns. Columns outside the runs are
// zero. That is how padding appears, so no loop tests a bound and no multiplication is spent on it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "lowprec/cpu/range.hpp"

namespace lowprec::detail::cpu {

// `pointer += step`, out of the compiler's sight. In an unrolled loop it would keep each value in a
// register of its own, and run out of them.
template <class T>
LOWPREC_INLINE inline void advance(T*& pointer, index_t step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

struct run {
  index_t column;
  index_t length;
  index_t offset;  // of its first element, from the row's
};

struct affine_map {
  index_t base;
  index_t strides[3];

  index_t operator()(const index_t (&at)[3]) const {
    return base + at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2];
  }
};

struct band {
  index_t extents[3];
  affine_map offsets;
  affine_map numbers;  // of the rows as the user counts them, for epilogues and noise
  range rows{};
  range runs{};

  // f(i, offset, number) for some of this band's rows, with `i` counted from the first of them.
  template <class F>
  void for_each_row(range wanted, const F& f) const {
    const index_t first = wanted.begin - rows.begin;
    index_t at[] = {0, 0, first};
    if (first >= extents[2]) {  // which spares a plain matrix the divisions
      const index_t rest = first / extents[2];
      at[0] = rest / extents[1], at[1] = rest % extents[1], at[2] = first % extents[2];
    }
    const index_t offset_step = offsets.strides[2];
    const index_t number_step = numbers.strides[2];
    for (index_t i = 0; i < wanted.size(); at[2] = 0) {
      index_t offset = offsets(at);
      index_t number = numbers(at);
      for (const index_t end = smaller(wanted.size(), i + extents[2] - at[2]); i < end; ++i) {
        f(i, offset, number);
        offset += offset_step;
        number += number_step;
      }
      if (++at[1] == extents[1]) {
        at[1] = 0;
        ++at[0];
      }
    }
  }

  // Whether these rows follow each other at the innermost stride.
  bool spaces_evenly(range wanted) const {
    const index_t* const strides = offsets.strides;
    const bool is_dense = (extents[1] == 1 || strides[1] == extents[2] * strides[2]) &&
                          (extents[0] == 1 || strides[0] == extents[1] * extents[2] * strides[2]);
    return wanted.end <= rows.end &&
           (is_dense || (wanted.begin - rows.begin) % extents[2] + wanted.size() <= extents[2]);
  }

  index_t offset_of(index_t row) const {
    index_t offset = 0;
    for_each_row({row, row + 1},
                 [&](index_t /*i*/, index_t found, index_t /*number*/) { offset = found; });
    return offset;
  }
};

class layout {
 public:
  // The batch stride of a GEMM, or the group stride of a convolution.
  struct group_shift {
    index_t offset = 0;
    index_t rows = 0;
    index_t columns = 0;
  };

  index_t columns = 0;
  index_t step = 1;  // between the elements of a run
  group_shift per_group;
  // Offsets grow along rows and columns, and all between them may be read.
  bool lies_in_dense_memory = false;

  // Starts over, keeping the memory.
  void reset(index_t width, index_t spacing, group_shift shift) {
    bands_.clear();
    runs_.clear();
    columns = width, step = spacing, per_group = shift, lies_in_dense_memory = false;
  }

  void add_band(band added) {
    const index_t count = added.extents[0] * added.extents[1] * added.extents[2];
    added.rows = {rows(), rows() + count};
    added.runs = {std::ssize(runs_), std::ssize(runs_)};
    bands_.push_back(added);
  }

  // Adds to the last band, in order of column. A run that continues the one before joins it.
  void add_run(const run& added) {
    range& own = bands_.back().runs;
    if (own.size() > 0) {
      run& last = runs_.back();
      if (last.column + last.length == added.column &&
          last.offset + last.length * step == added.offset) {
        last.length += added.length;
        return;
      }
    }
    runs_.push_back(added);
    ++own.end;
  }

  void set_matrix(index_t height, index_t width, index_t row_stride, index_t column_stride,
                  group_shift shift) {
    reset(width, width == 1 ? 1 : column_stride, shift);
    add_band({{1, 1, height}, {0, {0, 0, row_stride}}, {0, {0, 0, 1}}});
    add_run({0, width, 0});
  }

  index_t rows() const { return bands_.empty() ? 0 : bands_.back().rows.end; }
  bool has_contiguous_rows() const {
    return step == 1 && runs_.size() == bands_.size() &&
           std::all_of(runs_.begin(), runs_.end(),
                       [&](const run& each) { return each.length == columns; });
  }

  const band& band_of(index_t row) const {
    return *std::partition_point(bands_.begin(), bands_.end(),
                                 [row](const band& each) { return each.rows.end <= row; });
  }

  // f(band, rows) for pieces of `wanted` that lie in one band and have at most `most` rows.
  template <class F>
  void for_each_piece(range wanted, index_t most, const F& f) const {
    for (index_t row = wanted.begin; row < wanted.end;) {
      const band& owner = band_of(row);
      const range piece = wanted.piece(row, smaller(most, owner.rows.end - row));
      f(owner, piece);
      row = piece.end;
    }
  }

  // f(run) for the parts of a band's runs that lie within `wanted`.
  template <class F>
  void for_each_run(const band& owner, range wanted, const F& f) const {
    for (index_t i = owner.runs.begin; i < owner.runs.end; ++i) {
      const run& whole = runs_[static_cast<std::size_t>(i)];
      const index_t begin = larger(whole.column, wanted.begin);
      const index_t end = smaller(whole.column + whole.length, wanted.end);
      if (begin < end) f(run{begin, end - begin, whole.offset + (begin - whole.column) * step});
    }
  }

  // Evenly spaced stretches of memory, in elements.
  struct stretches {
    index_t first = 0;
    index_t length = 0;
    index_t stride = 0;
    index_t count = 0;
  };

  // Roughly where a block lies, as far as its first band goes; or nowhere, if it is scattered.
  stretches locate(index_t group, range wanted_rows, range wanted_columns) const {
    if (step != 1 || wanted_rows.size() <= 0) return {};
    const band& owner = band_of(wanted_rows.begin);
    const index_t count = smaller(wanted_rows.end, owner.rows.end) - wanted_rows.begin;
    range row{};
    index_t used = 0;
    for_each_run(owner, wanted_columns, [&](const run& part) {
      row = {used == 0 ? part.offset : row.begin, part.offset + part.length};
      used += part.length;
    });
    const index_t first = owner.offset_of(wanted_rows.begin);
    const index_t last = owner.offset_of(wanted_rows.begin + count - 1);

    const index_t start = group * per_group.offset + first + row.begin;
    const index_t whole = last - first + row.size();
    if (whole > 0 && whole <= 2 * count * used) return {start, whole, 0, 1};
    return {start, used, owner.offsets.strides[2], used == row.size() ? count : 0};
  }

 private:
  std::vector<band> bands_;
  std::vector<run> runs_;
};

}  // namespace lowprec::detail::cpu
