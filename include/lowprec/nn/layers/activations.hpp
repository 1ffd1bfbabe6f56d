// The activations as layers. Each takes arrays of any rank.
#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/ops/activation.hpp"
#include "lowprec/ops/softmax.hpp"

namespace lowprec {
namespace detail {

// It works on whole rows, so it is no `activation_function`, but it shares their layer.
struct softmax_of_rows {
  static constexpr const char* name = "softmax";
};

}  // namespace detail

namespace nn {

/// `y = f(x)` for each element, where `F` is an `activation_function`: ours or a user's.
template <class F, class P, class Exec = parallel>
class activation_layer : public layer<activation_layer<F, P, Exec>, P, Exec> {
  using base = layer<activation_layer, P, Exec>;
  friend base;
  static constexpr bool is_softmax = std::same_as<F, detail::softmax_of_rows>;

 public:
  using typename base::activation;
  // The backward of a ReLU or a softmax reads the output, so they need not save their input.
  static constexpr bool lends_output = !std::same_as<F, lowprec::relu> && !is_softmax;

  explicit activation_layer(std::string name = F::name, const Exec& exec = {})
      : base(std::move(name), exec) {}
  /// For a function that has settings.
  activation_layer(std::string name, const F& f,
                   const Exec& exec = {}) requires(!std::is_empty_v<F>)
      : base(std::move(name), exec), f_(f) {}

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    const Exec& exec = this->executor();
    const auto y = this->begin_forward(x, x.shape());
    saved_ = lends_output ? this->save_input(x).data() : y.data();
    if constexpr (is_softmax) {
      detail::run_softmax(exec, detail::row_shape::of(x), x.data(), y.data());
    } else {
      detail::run_activate(exec, f_, x.size(), x.data(), y.data());
    }
    return this->end_forward(y);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    if (activation_function<F>) state.table().add_setting(this->name() + "@function", {F::name});
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input == write::skip) return;
    const Exec& exec = this->executor();
    const auto target = gradient_target<activation>::of(dx.data(), options.input);
    if constexpr (is_softmax) {
      detail::run_softmax_backward(exec, detail::row_shape::of(dy), saved_, dy.data(), target);
    } else {
      detail::run_activate_backward(exec, f_, dy.size(), saved_, dy.data(), target);
    }
  }

  F f_{};
  const activation* saved_ = nullptr;
};

template <class P, class Exec = parallel>
using relu = activation_layer<lowprec::relu, P, Exec>;
template <class P, class Exec = parallel>
using gelu = activation_layer<lowprec::gelu, P, Exec>;
template <class P, class Exec = parallel>
using gelu_tanh = activation_layer<lowprec::gelu_tanh, P, Exec>;
template <class P, class Exec = parallel>
using silu = activation_layer<lowprec::silu, P, Exec>;
/// Along the last axis.
template <class P, class Exec = parallel>
using softmax = activation_layer<detail::softmax_of_rows, P, Exec>;

}  // namespace nn
}  // namespace lowprec
