// Gemma's gated activation: `y = gelu_tanh(gate) * up`, where those are the two halves of each row.
#pragma once

#include <string>

#include "finetune/model.hpp"

namespace finetune {

template <class T>
struct geglu_forward {
  const T* x;
  lp::index_t width;  // of each half
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, lp::index_t row) const {
    const T* const gate = x + 2 * row * width;
    team.each(0, width, [&](const auto& at) LOWPREC_INLINE {
      at.store(y + row * width, lp::gelu_tanh{}(at.load(gate)) * at.load(gate + width));
    });
  }
};

template <class T>
struct geglu_backward {
  const T* x;
  lp::index_t width;
  const T* dy;
  nn::gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, lp::index_t row) const {
    const lp::index_t first = 2 * row * width;
    team.each(0, width, [&](const auto& at) LOWPREC_INLINE {
      const auto gate = at.load(x + first);
      const auto gradient = at.load(dy + row * width);
      const auto d_gate = gradient * at.load(x + first + width) * lp::gelu_tanh{}.slope(gate);
      const auto d_up = gradient * lp::gelu_tanh{}(gate);
      dx.from(first).put(at, d_gate);
      dx.from(first + width).put(at, d_up);
    });
  }
};

template <class P, class Exec>
class geglu : public nn::layer<geglu<P, Exec>, P, Exec> {
  using T = typename P::activation;

 public:
  static constexpr bool lends_output = true;

  geglu(const std::string& name, const Exec& exec) : geglu::layer(name, exec) {}

  activations<P> forward(const activations<P>& x) {
    const auto y = this->begin_forward(x, {x.extent(0), x.extent(1) / 2});
    x_ = this->save_input(x).data();
    lp::launch(this->executor(), y.extent(0), y.extent(1),
               geglu_forward<T>{x_, y.extent(1), y.data()});
    return this->end_forward(y);
  }

  void propagate(const activations<P>& dy, const lp::array_view<T, 2>& dx,
                 const nn::backward_options& options) {
    if (options.input == nn::write::skip) return;
    const auto target = nn::gradient_target<T>::of(dx.data(), options.input);
    lp::launch(this->executor(), dy.extent(0), dy.extent(1),
               geglu_backward<T>{x_, dy.extent(1), dy.data(), target});
  }

 private:
  const T* x_ = nullptr;
};

}  // namespace finetune
