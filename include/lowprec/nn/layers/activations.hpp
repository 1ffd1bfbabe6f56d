// The smooth activations. Each is x times a gate between 0 and 1.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/number/lane_math.hpp"
#include "lowprec/ops/machinery/rows.hpp"

namespace lowprec {
namespace detail {

// A function at one point. What a kernel does not use costs it nothing.
template <class Lane>
struct value_and_slope {
  Lane value;
  Lane slope;
};

// From the side on which the exponential cannot overflow.
template <class Lane>
LOWPREC_LANEWISE value_and_slope<Lane> sigmoid_at(const Lane& x) {
  const Lane tail = exp_of_nonpositive(-lane::abs(x));
  const Lane upper = Lane(1.0F) / (tail + 1.0F);
  return {lane::select(x < 0.0F, tail * upper, upper), tail * upper * upper};
}

struct silu_function {
  static constexpr const char* name = "silu";

  template <class Lane>
  LOWPREC_LANEWISE static value_and_slope<Lane> at(const Lane& x) {
    const auto gate = sigmoid_at(x);
    return {x * gate.value, lane::mul_add(x, gate.slope, gate.value)};
  }
};

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which keeps its digits in the tail.
struct gelu_tanh_function {
  static constexpr const char* name = "gelu_tanh";

  template <class Lane>
  LOWPREC_LANEWISE static value_and_slope<Lane> at(const Lane& x) {
    constexpr float linear = 1.59576912F;  // sqrt(8 / pi)
    constexpr float cubic = linear * 0.044715F;
    const Lane near = lane::clamp_magnitude(x, 16.0F);  // so that its cube is finite
    const auto gate = sigmoid_at(near * lane::mul_add(near * near, cubic, linear));
    const Lane inner_slope = lane::mul_add(near * near, 3 * cubic, linear);
    return {x * gate.value, lane::mul_add(x * gate.slope, inner_slope, gate.value)};
  }
};

// The gate is the normal distribution. Its tail comes from erfc, where 1 + erf would cancel.
struct gelu_function {
  static constexpr const char* name = "gelu";

  template <class Lane>
  LOWPREC_LANEWISE static value_and_slope<Lane> at(const Lane& x) {
    constexpr float peak = 0.398942280F;  // of the density
    // Further out, products with the tail would be subnormal, and slow.
    const Lane z = lane::min(lane::abs(x) * 0.707106781F, 8.5F);
    const auto [mantissa, n] = split_exponential<Lane>::of(-(z * z));
    const Lane bell =
        lane::select(z < 8.5F, Lane(lane::from_bits(lane::to_bits(mantissa) + (n << 23))), 0.0F);
    const Lane tail = scaled_erfc(z) * 0.5F * bell;
    const Lane gate = lane::select(x < 0.0F, tail, Lane(1.0F) - tail);
    return {x * gate, lane::mul_add(x * peak, bell, gate)};
  }
};

template <class Function, class T>
struct activation_body {
  const T* x;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(y, Function::at(at.load(x)).value);
    });
  }
};

template <class Function, class T>
struct activation_backward_body {
  const T* x;
  const T* dy;
  nn::gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      dx.put(at, at.load(dy) * Function::at(at.load(x)).slope);
    });
  }
};

template <class Function, class P, class Exec>
class activation_layer : public nn::layer<activation_layer<Function, P, Exec>, P, Exec> {
  using base = nn::layer<activation_layer, P, Exec>;
  friend base;

 public:
  using typename base::activation;
  static constexpr bool lends_output = true;

  explicit activation_layer(std::string name = Function::name, const Exec& exec = {})
      : base(std::move(name), exec) {}

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    const auto y = this->begin_forward(x, x.shape());
    x_ = this->save_input(x).data();
    launch_ranges(this->executor(), x.size(), activation_body<Function, activation>{x_, y.data()});
    return this->end_forward(y);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    state.table().add_setting(this->name() + "@function", {Function::name});
  }

 private:
  void propagate(const auto& dy, const auto& dx, const nn::backward_options& options) {
    if (options.input == nn::write::skip) return;
    launch_ranges(this->executor(), dy.size(),
                  activation_backward_body<Function, activation>{
                      x_, dy.data(), {dx.data(), options.input == nn::write::add}});
  }

  const activation* x_ = nullptr;
};

// An item is a row of the output.
template <class T>
struct swiglu_kernel {
  const T* x;
  index_t width;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const T* const gate = x + 2 * row * width;
    each_in_row(team, width, are_aligned(x, y), [&](const auto& at) LOWPREC_INLINE {
      const auto up = at.load(gate + width);
      at.store(y + row * width, silu_function::at(at.load(gate)).value * up);
    });
  }
};

template <class T>
struct swiglu_backward_kernel {
  const T* x;
  index_t width;
  const T* dy;
  nn::gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const index_t gate = 2 * row * width;
    const index_t up = gate + width;
    each_in_row(team, width, are_aligned(x, dy, dx.data), [&](const auto& at) LOWPREC_INLINE {
      const auto gradient = at.load(dy + row * width);
      const auto through_up = gradient * at.load(x + up);
      const auto silu = silu_function::at(at.load(x + gate));
      dx.from(gate).put(at, through_up * silu.slope);
      dx.from(up).put(at, gradient * silu.value);
    });
  }
};

}  // namespace detail

namespace nn {

/// `y = x * (1 + erf(x / sqrt(2))) / 2`, for any rank.
template <class P, class Exec = parallel>
class gelu : public detail::activation_layer<detail::gelu_function, P, Exec> {
 public:
  using detail::activation_layer<detail::gelu_function, P, Exec>::activation_layer;
};

/// PyTorch's `GELU(approximate="tanh")`, as GPT-2 has it.
template <class P, class Exec = parallel>
class gelu_tanh : public detail::activation_layer<detail::gelu_tanh_function, P, Exec> {
 public:
  using detail::activation_layer<detail::gelu_tanh_function, P, Exec>::activation_layer;
};

/// `y = x * sigmoid(x)`, for any rank.
template <class P, class Exec = parallel>
class silu : public detail::activation_layer<detail::silu_function, P, Exec> {
 public:
  using detail::activation_layer<detail::silu_function, P, Exec>::activation_layer;
};

/// `y = silu(gate) * up`, where `gate` and `up` are the two halves of the last axis.
template <class P, class Exec = parallel>
class swiglu : public layer<swiglu<P, Exec>, P, Exec> {
  using base = layer<swiglu, P, Exec>;
  friend base;

 public:
  using typename base::activation;
  static constexpr bool lends_output = true;

  explicit swiglu(std::string name = "swiglu", const Exec& exec = {})
      : base(std::move(name), exec) {}

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    if (x.extent(Rank - 1) % 2 != 0)
      detail::fail(this->name(), "x ", detail::shape_text(x), " must end in two equal halves");
    index_t shape[Rank];
    for (std::size_t axis = 0; axis < Rank; ++axis)
      shape[axis] = x.extent(axis) / (axis == Rank - 1 ? 2 : 1);
    const auto y = this->begin_forward(x, shape);
    x_ = this->save_input(x).data();
    const auto [rows, width] = detail::row_shape::of(y);
    launch(this->executor(), rows, width, detail::swiglu_kernel<activation>{x_, width, y.data()});
    return this->end_forward(y);
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input == write::skip) return;
    const auto [rows, width] = detail::row_shape::of(dy);
    launch(this->executor(), rows, width,
           detail::swiglu_backward_kernel<activation>{
               x_, width, dy.data(), {dx.data(), options.input == write::add}});
  }

  const activation* x_ = nullptr;
};

}  // namespace nn
}  // namespace lowprec
