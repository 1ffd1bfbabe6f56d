// LU factorisation with partial pivoting, whose matrix products take their operands in `T`.
#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <memory>
#include <utility>
#include <vector>

#include "lowprec/ops.hpp"

namespace examples::solver {

namespace lp = lowprec;
using lp::index_t;

// The factors are floats. They share one row-major matrix, without the unit diagonal of L.
template <class T>
class lu_factors {
  using matrix = lp::array_view<float, 2>;

  // The indices from `first` to `first + count - 1`.
  struct range {
    index_t first;
    index_t count;

    index_t end() const { return first + count; }
    // Both halves start at a multiple of the panel's width.
    range front() const {
      return {first, (count + panel_width - 1) / panel_width / 2 * panel_width};
    }
    range back() const { return {front().end(), count - front().count}; }
  };

 public:
  lu_factors(const lp::parallel& exec, const lp::array_view<const double, 2>& a)
      : exec_(exec),
        size_(a.extent(0)),
        factors_(uninitialised<float>(size_ * size_)),
        panel_(uninitialised<float>(size_ * panel_width)),
        left_(uninitialised<T>(size_ * max_depth)),
        right_(uninitialised<T>(size_ * max_depth)),
        pivots_(static_cast<std::size_t>(size_)) {
    lp::convert(exec_, a, block({0, size_}, {0, size_}));
    factor({0, size_});
  }

  // Replaces `b` by the solution of `L U x = P b`.
  void solve(std::vector<float>& b) const {
    const auto x = lp::view(b);
    for (index_t i = 0; i < size_; ++i) std::swap(x(i), x(pivots_.begin()[i]));
    const auto subtract = [&](range rows, range columns) {
      lp::gemm(exec_, block(rows, columns), lp::view(x.data() + columns.first, columns.count),
               lp::view(x.data() + rows.first, rows.count), minus);
    };
    for (index_t first = 0; first < size_; first += panel_width) {
      const range rows{first, std::min(panel_width, size_ - first)};
      subtract(rows, {0, first});
      for (index_t i = first; i < rows.end(); ++i) {
        for (index_t j = first; j < i; ++j) x(i) -= at(i, j) * x(j);
      }
    }
    for (index_t end = size_; end > 0; end -= panel_width) {
      const range rows{std::max<index_t>(end - panel_width, 0), std::min(panel_width, end)};
      subtract(rows, {end, size_ - end});
      for (index_t i = end - 1; i >= rows.first; --i) {
        for (index_t j = i + 1; j < end; ++j) x(i) -= at(i, j) * x(j);
        x(i) /= at(i, i);
      }
    }
  }

 private:
  static constexpr index_t panel_width = 32;
  static constexpr index_t max_depth = 1024;  // of one product, which bounds its operands' copies
  static constexpr lp::axpby minus{.alpha = -1, .beta = 1};

  // Toledo's recursion: nearly all of the work is in the two products that it makes at each level.
  void factor(range columns) {
    if (columns.count <= panel_width) return factor_panel(columns);
    const range left = columns.front();
    const range right = columns.back();
    factor(left);
    solve_lower(left, right);
    subtract_product({left.end(), size_ - left.end()}, left, right);
    factor(right);
  }

  // Turns the block of these rows and columns into a block of U.
  void solve_lower(range rows, range columns) {
    if (rows.count > panel_width) {
      solve_lower(rows.front(), columns);
      subtract_product(rows.back(), rows.front(), columns);
      return solve_lower(rows.back(), columns);
    }
    for (index_t i = 1; i < rows.count; ++i) {
      lp::gemm(exec_, block({rows.first + i, 1}, {rows.first, i}), block({rows.first, i}, columns),
               block({rows.first + i, 1}, columns), minus);
    }
  }

  // A(rows, columns) -= L(rows, inner) * U(inner, columns)
  void subtract_product(range rows, range inner, range columns) {
    for (index_t first = inner.first; first < inner.end(); first += max_depth) {
      const range some{first, std::min(max_depth, inner.end() - first)};
      lp::gemm(exec_, narrowed(block(rows, some), left_.get()),
               narrowed(block(some, columns), right_.get()), block(rows, columns), minus);
    }
  }

  lp::array_view<T, 2> narrowed(const matrix& source, [[maybe_unused]] T* memory) const {
    if constexpr (std::same_as<T, float>) {
      return source;
    } else {
      const auto copy = lp::view(memory, source.extent(0), source.extent(1));
      lp::convert(exec_, source, copy);
      return copy;
    }
  }

  // A column at a time, in a transposed copy, where a column is contiguous.
  void factor_panel(range columns) {
    const index_t top = columns.first;
    const index_t height = size_ - top;
    const matrix in_place = block({top, height}, columns);
    const matrix panel = lp::view(panel_.get(), columns.count, height);
    copy_by_rows(in_place, lp::transposed(panel));
    for (index_t j = 0; j < columns.count; ++j) {
      float* const column = &panel(j, 0);
      for (index_t i = 1; i < j; ++i) {
        for (index_t k = 0; k < i; ++k) column[i] -= panel(k, i) * column[k];
      }
      lp::gemm(lp::serial{}, lp::view(column, j),
               lp::strided(&panel(0, j), {j, height - j}, {height, 1}),
               lp::view(column + j, height - j), minus);

      const index_t pivot = std::ranges::max_element(column + j, column + height, {},
                                                     [](float x) { return std::abs(x); }) -
                            column;
      pivots_.begin()[top + j] = top + pivot;
      for (index_t k = 0; k < columns.count; ++k) std::swap(panel(k, j), panel(k, pivot));
      const auto below = lp::view(column + j + 1, height - j - 1);
      lp::transform(lp::serial{}, divided_by{column[j]}, below, below);
    }
    swap_rows(columns);
    copy_by_rows(lp::transposed(panel), in_place);
  }

  struct divided_by {
    static constexpr bool lanewise = true;
    float pivot;

    template <class Lane>
    LOWPREC_LANEWISE Lane operator()(const Lane& x) const {
      return x / pivot;
    }
  };

  // Each thread exchanges its own part of each pair of whole rows.
  void swap_rows(range rows) {
    in_parts(size_, [&](range columns) {
      for (index_t i = rows.first; i < rows.end(); ++i) {
        float* const row = &at(i, columns.first);
        if (pivots_.begin()[i] != i)
          std::swap_ranges(row, row + columns.count, &at(pivots_.begin()[i], columns.first));
      }
    });
  }

  void copy_by_rows(const matrix& source, const matrix& target) const {
    in_parts(source.extent(0), [&](range rows) {
      for (index_t i = rows.first; i < rows.end(); ++i) {
        for (index_t j = 0; j < source.extent(1); ++j) target(i, j) = source(i, j);
      }
    });
  }

  void in_parts(index_t count, const auto& work) const {
    const auto parts = static_cast<int>(std::clamp<index_t>(count / 512, 1, exec_.concurrency()));
    exec_.run(parts, [&](int part) {
      const index_t first = count * part / parts;
      work(range{first, count * (part + 1) / parts - first});
    });
  }

  float& at(index_t row, index_t column) const { return factors_.get()[row * size_ + column]; }

  matrix block(range rows, range columns) const {
    return lp::strided(factors_.get() + rows.first * size_ + columns.first,
                       {rows.count, columns.count}, {size_, 1});
  }

  // The threads that first write it then share the page faults.
  template <class Element>
  static std::unique_ptr<Element[]> uninitialised(index_t count) {
    return std::unique_ptr<Element[]>(new Element[static_cast<std::size_t>(count)]);
  }

  lp::parallel exec_;
  index_t size_;
  std::unique_ptr<float[]> factors_;
  std::unique_ptr<float[]> panel_;
  std::unique_ptr<T[]> left_;
  std::unique_ptr<T[]> right_;
  std::vector<index_t> pivots_;  // the row that was exchanged with each
};

}  // namespace examples::solver
