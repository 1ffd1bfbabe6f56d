// The rectifier as a layer.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/ops/epilogue.hpp"

namespace lowprec {
namespace detail {

template <class T>
struct relu_body {
  const T* x;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(y, relu{}(at.load(x)), exact{});
    });
  }
};

template <class T>
struct relu_backward_body {
  const T* y;
  const T* dy;
  nn::gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const auto is_off = lane::to_bits(at.load(y)) == 0U;
      dx.put(at, lane::select(is_off, typename Team::lanes(0.0F), at.load(dy)), exact{});
    });
  }
};

}  // namespace detail

namespace nn {

/// `y = max(x, 0)`, for any rank.
template <class P, class Exec = parallel>
class relu : public layer<relu<P, Exec>, P, Exec> {
  using base = layer<relu, P, Exec>;
  friend base;

 public:
  using typename base::activation;

  explicit relu(std::string name = "relu", const Exec& exec = {}) : base(std::move(name), exec) {}

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    const auto y = this->begin_forward(x, x.shape());
    y_ = y.data();
    launch_ranges(this->executor(), x.size(), detail::relu_body<activation>{x.data(), y.data()});
    return this->end_forward(y);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    state.table().add_setting(this->name() + "@function", {"relu"});
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input == write::skip) return;
    launch_ranges(this->executor(), dy.size(),
                  detail::relu_backward_body<activation>{
                      y_, dy.data(), {dx.data(), options.input == write::add}});
  }

  const activation* y_ = nullptr;
};

}  // namespace nn
}  // namespace lowprec
