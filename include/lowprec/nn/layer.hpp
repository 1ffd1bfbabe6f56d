// The base of every layer, ours and users'. docs/kernels.md shows how to write one.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "lowprec/nn/machinery/layer_state.hpp"
#include "lowprec/nn/module.hpp"
#include "lowprec/nn/parameter.hpp"
#include "lowprec/ops/machinery/band_sums.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::nn {

using lowprec::phase;

/// Owns a layer's results, checks its arguments, and makes sure that a backward gets its own
/// forward. `Derived` has a `forward` between `begin_forward` and `end_forward`, `parts()` if it
/// has parameters, and `propagate(dy, dx, options)`, which may assume that the shapes are right.
template <class Derived, class P, class Exec = parallel>
class layer : public module<Derived> {
  static_assert(detail::check_precision<P>());

 public:
  using activation = typename P::activation;

  /// A layer whose backward pass never reads its output may redeclare this as true. A `stack` can
  /// then give that memory to the next block.
  static constexpr bool lends_output = false;

  /// Takes the gradient of the latest output and writes that of its input to `dx`.
  template <class Dy, std::size_t Rank>
  void backward(const array_view<Dy, Rank>& dy, const array_view<activation, Rank>& dx,
                const backward_options& options = {}) {
    check_backward(dy, options);
    if (options.input != write::skip) {
      detail::check_activations<activation>(name(), executor(), "dx", dx);
      state_.check_dx(dx, dy);
    }
    static_cast<Derived&>(*this).propagate(array_view<const activation, Rank>(dy), dx, options);
    state_.saved.note_backward();
  }

  /// The same into the layer's own memory, which is valid until the next backward. If the input's
  /// gradient is skipped, the result is empty.
  template <class Dy, std::size_t Rank>
  array_view<const activation, Rank> backward(const array_view<Dy, Rank>& dy,
                                              const backward_options& options = {}) {
    return backward_by(dy, options, [&](const auto& checked, const auto& dx) {
      static_cast<Derived&>(*this).propagate(checked, dx, options);
    });
  }

  const std::string& name() const { return state_.name; }
  const Exec& executor() const { return state_.workspace.executor(); }

  /// The latest output, and the latest gradient that `backward` returned, as flat arrays. They are
  /// empty once a `stack` has lent their memory to another layer.
  array_view<const activation, 1> output() const { return state_.output.latest(); }
  array_view<const activation, 1> input_gradient() const {
    return state_.has_input_gradient ? state_.input_gradient.latest() : array_view<activation, 1>{};
  }

 protected:
  LOWPREC_DETAIL_SETUP layer(std::string name, const Exec& exec)
      : state_(std::move(name), Derived::lends_output, exec) {}

  /// Checks `x`, and returns the memory for an output of that shape.
  template <class X, std::size_t Rank>
  auto begin_forward(const array_view<X, Rank>& x, const index_t (&shape)[Rank],
                     phase now = phase::training) {
    detail::check_activations<activation>(name(), executor(), "x", x);
    const index_t size = detail::size_of<activation>(shape);
    return array_view<activation, Rank>(state_.begin_forward(x, shape, size, now), shape);
  }

  /// Returns where the backward pass finds `x`: in place if the library can see it change, and
  /// otherwise in a copy. Call it once for each input.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> save_input(const array_view<X, Rank>& x) {
    return state_.saved.save_input(array_view<const activation, Rank>(x));
  }

  /// Returns the weights, and makes a backward for `dx` throw if they have changed by then.
  template <class Parameter>
  auto save_weights(const Parameter& weights) {
    state_.saved.save_weights(weights);
    return weights.values();
  }

  template <std::size_t Rank>
  array_view<const activation, Rank> end_forward(const array_view<activation, Rank>& y) {
    state_.saved.end();
    return y;
  }

  /// In `propagate`: false if this forward has had a backward already.
  bool is_first_backward() const { return state_.saved.is_waiting(); }

  /// Sums down each column, as a gain's gradient needs. band_sums.hpp describes `job`.
  template <class Job>
  void sum_columns(index_t rows, index_t columns, const Job& job) {
    detail::sum_columns(executor(), {rows, columns}, job, workspace());
  }

  // For the library's own layers.
  buffer<std::byte, Exec>& workspace() { return detail::workspace_or(state_.workspace); }

  // `backward`, with `compute(dy, dx)` in the place of `propagate`.
  template <class Dy, std::size_t Rank>
  array_view<const activation, Rank> backward_by(const array_view<Dy, Rank>& dy,
                                                 const backward_options& options,
                                                 const auto& compute) {
    check_backward(dy, options);
    array_view<activation, Rank> dx;
    if (options.input != write::skip) {
      index_t shape[Rank];
      std::copy_n(state_.input_shape.begin(), Rank, shape);
      dx = {state_.own_dx(dy, options.input), shape};
      state_.check_dx(dx, dy);
    }
    compute(array_view<const activation, Rank>(dy), dx);
    state_.saved.note_backward();
    state_.has_input_gradient = dx.size() > 0;
    return dx;
  }

  // Call these two before the pass begins, because it may move the memory that they compare with.
  template <class X, std::size_t Rank>
  auto check_second_input(std::string_view role, const array_view<X, Rank>& x) const {
    detail::check_activations<activation>(name(), executor(), role, x);
    detail::check_apart(name(), role, x, "the layer's own output", state_.output.own());
  }
  template <class Dy, std::size_t Rank>
  auto check_second_gradient(std::string_view role, const array_view<Dy, Rank>& dy) const {
    detail::check_activations<activation>(name(), executor(), role, dy);
    detail::check_apart(name(), "dx", state_.input_gradient.own(), role, dy);
  }

 private:
  template <class Dy, std::size_t Rank>
  auto check_backward(const array_view<Dy, Rank>& dy, const backward_options& options) {
    detail::check_activations<activation>(name(), executor(), "dy", dy);
    state_.check_backward(dy, options);
  }

  detail::layer_state<activation, Exec> state_;
};

}  // namespace lowprec::nn
