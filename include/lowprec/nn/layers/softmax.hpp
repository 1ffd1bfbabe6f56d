// The softmax as a layer.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/ops/machinery/softmax_rows.hpp"

namespace lowprec {
namespace detail {

// An item is a row.
template <class T>
struct softmax_kernel {
  const T* x;
  T* y;
  index_t columns;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const T* const source = x + row * columns;
    const float largest = largest_in(team, source, columns);
    const float factor = 1 / sum_of_exponentials(team, source, columns, largest);
    team.each(0, columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(y + row * columns, exp_of_nonpositive(at.load(source) - largest) * factor);
    });
  }
};

template <class T>
struct softmax_backward_kernel {
  const T* y;
  const T* dy;
  nn::gradient_target<T> dx;
  index_t columns;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const index_t first = row * columns;
    typename Team::lanes products = 0.0F;
    team.each(first, first + columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      products = lane::mul_add(at.load(y), at.load(dy), products);
    });
    const float mean = team_sum(team, products);
    team.each(first, first + columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      dx.put(at, at.load(y) * (at.load(dy) - mean));
    });
  }
};

}  // namespace detail

namespace nn {

/// Along the last axis, for any rank.
template <class P, class Exec = parallel>
class softmax : public layer<softmax<P, Exec>, P, Exec> {
  using base = layer<softmax, P, Exec>;
  friend base;

 public:
  using typename base::activation;

  explicit softmax(std::string name = "softmax", const Exec& exec = {})
      : base(std::move(name), exec) {}

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    const auto y = this->begin_forward(x, x.shape());
    const auto [rows, columns] = detail::row_shape::of(x);
    launch(this->executor(), rows, columns,
           detail::softmax_kernel<activation>{x.data(), y.data(), columns});
    return this->end_forward(y);
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input == write::skip) return;
    const auto [rows, columns] = detail::row_shape::of(dy);
    launch(
        this->executor(), rows, columns,
        detail::softmax_backward_kernel<activation>{
            this->output().data(), dy.data(), {dx.data(), options.input == write::add}, columns});
  }
};

}  // namespace nn
}  // namespace lowprec
