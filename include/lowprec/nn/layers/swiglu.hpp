// SwiGLU as a layer, alone or fused to the linear layers on either side of it.
#pragma once

#include <cstddef>
#include <string>
#include <type_traits>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/ops/linear/fused_stage.hpp"
#include "lowprec/ops/swiglu.hpp"

namespace lowprec::nn {

/// `y = silu(gate) * up`, where `gate` and `up` are the two halves of the last axis.
template <class P, class Exec = parallel>
class swiglu : public layer<swiglu<P, Exec>, P, Exec> {
  using base = layer<swiglu, P, Exec>;
  friend base;

 public:
  using base::backward;
  using typename base::activation;
  static constexpr bool lends_output = true;

  explicit swiglu(std::string name = "swiglu", const Exec& exec = {})
      : base(std::move(name), exec) {}

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    const auto y = begin(x);
    detail::run_swiglu(this->executor(), inputs_, y.data());
    return this->end_forward(y);
  }

  /// `forward(gate_up.forward(x, now))`, with the same bits. If that layer multiplies in int8,
  /// SwiGLU takes each tile of its result while the tile is in the cache.
  template <class Linear, class X>
  array_view<const activation, 2> forward(Linear& gate_up, const array_view<X, 2>& x,
                                          phase now = phase::training) {
    if constexpr (detail::takes_fused_stages<Linear>) {
      array_view<activation, 2> y;
      gate_up.forward_within(x, now, [&](const auto& product, const auto& multiply) {
        y = begin(product);
        const auto work = [&](const auto& exec, const detail::fused_stage::tile& own) {
          detail::run_swiglu(exec, inputs_of(own), y.data() + own.offset(1));
        };
        detail::multiply_then(this->executor(), multiply, work, y.shape(), 2, {y.data(), 1});
      });
      return this->end_forward(y);
    } else {
      return forward(gate_up.forward(x, now));
    }
  }

  /// `backward(down.backward(dy))`, fused in the same way.
  template <class Linear, class Dy>
  requires(!detail::is_view<std::remove_const_t<Linear>>)
      array_view<const activation, 2> backward(Linear& down, const array_view<Dy, 2>& dy) {
    if constexpr (detail::takes_fused_stages<Linear>) {
      array_view<const activation, 2> result;
      down.backward_within(dy, [&](const auto& product, const auto& multiply) {
        result = this->backward_by(product, {}, [&](const auto& dh, const auto& dx) {
          const auto work = [&](const auto& exec, const detail::fused_stage::tile& own) {
            detail::run_swiglu_backward<true>(exec, inputs_of(own), dh.data() + own.offset(1),
                                              {dx.data() + own.offset(2), false});
          };
          detail::multiply_then(this->executor(), multiply, work, dh.shape(), 1, {inputs_.gate, 2},
                                {dx.data(), 2});
        });
      });
      return result;
    } else {
      return backward(down.backward(dy));
    }
  }

 private:
  template <class X, std::size_t Rank>
  array_view<activation, Rank> begin(const array_view<X, Rank>& x) {
    const auto y = this->begin_forward(x, detail::halved(this->name(), x.shape()).shape);
    inputs_ = detail::halves_of(this->save_input(x).data(), y);
    return y;
  }

  detail::swiglu_inputs<activation> inputs_of(const detail::fused_stage::tile& own) const {
    return {inputs_.gate + own.offset(2),
            inputs_.up + own.offset(2),
            own.rows * own.width,
            own.width,
            2 * own.width,
            own.columns};
  }

  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input == write::skip) return;
    detail::run_swiglu_backward<true>(this->executor(), inputs_, dy.data(),
                                      gradient_target<activation>::of(dx.data(), options.input));
  }

  detail::swiglu_inputs<activation> inputs_{};
};

}  // namespace lowprec::nn
