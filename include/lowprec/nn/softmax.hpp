// The softmax as a layer.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/nn/softmax_rows.hpp"

namespace lowprec::nn {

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
           detail::softmax_kernel<activation, activation>{x.data(), y.data(), columns, false});
    return this->end_forward(y);
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input == write::skip) return;
    const auto [rows, columns] = detail::row_shape::of(dy);
    launch(this->executor(), rows, columns,
           detail::softmax_backward_kernel<activation, activation>{
               this->output().data(),
               dy.data(),
               {dx.data(), options.input == write::add},
               columns,
               1});
  }
};

}  // namespace lowprec::nn
