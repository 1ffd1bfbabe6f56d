// The functions that a net applies to each element between its products, and their gradients.
#pragma once

#include <concepts>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/number/lane_math.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"
#include "lowprec/ops/machinery/rows.hpp"

namespace lowprec {

/// `f(x)` is the value and `f.slope(x)` its derivative, both templates over the lane type.
/// Checkpoints record `F::name`. Such a function is also an epilogue and a functor for `transform`.
template <class F>
concept activation_function = lanewise_functor<F> && requires(const F& f, float x) {
  { f(x) } -> std::same_as<float>;
  { f.slope(x) } -> std::same_as<float>;
  std::string_view{F::name};
};

/// `max(x, 0)`. NaN stays NaN, so that an overflow is seen.
struct relu {
  static constexpr bool lanewise = true;
  static constexpr const char* name = "relu";

  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& x) const {
    const auto negative_number = (lane::to_bits(x) ^ 0x80000000U) < 0x7f800001U;
    return lane::select(negative_number, Lane(0.0F), x);
  }
  template <class Lane>
  LOWPREC_LANEWISE Lane slope(const Lane& x) const {
    return lane::select(x <= 0.0F, Lane(0.0F), 1.0F);
  }
};

/// `a + b`. The sum of a residual connection is `transform(exec, add{}, x, branch, sum)`.
struct add : detail::plus {
  static constexpr bool lanewise = true;
};

namespace detail {

template <class Lane>
struct value_and_slope {
  Lane value;
  Lane slope;
};

// For a function in two stages, whose result is rounded to `T`: `first_stage<T>(x)`, and then
// `at<T>(x, staged)`, which finds both at once. The compiler drops the one that is not used.
template <class Function>
struct smooth_activation {
  static constexpr bool lanewise = true;

  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& x) const {
    return Function::template at<float>(x, Function::template first_stage<float>(x)).value;
  }
  template <class Lane>
  LOWPREC_LANEWISE Lane slope(const Lane& x) const {
    return Function::template at<float>(x, Function::template first_stage<float>(x)).slope;
  }
};

// `tail` is the exponential of -|x|, which cannot overflow.
template <class Lane>
LOWPREC_LANEWISE value_and_slope<Lane> sigmoid_at(const Lane& x, const Lane& tail) {
  const Lane upper = Lane(1.0F) / (tail + 1.0F);
  return {lane::select(x < 0.0F, tail * upper, upper), tail * upper * upper};
}

template <class Lane>
LOWPREC_LANEWISE value_and_slope<Lane> silu_at(const Lane& x, const value_and_slope<Lane>& gate) {
  return {x * gate.value, lane::mul_add(x, gate.slope, gate.value)};
}

template <class F>
concept is_smooth = std::derived_from<F, smooth_activation<F>>;

// finish(cursor, value_and_slope) for `size` elements of `x`.
template <class F, class Team, class T, class Finish>
LOWPREC_LANEWISE void each_smooth(const Team& team, const T* x, index_t size, bool is_aligned,
                                  const Finish& finish) {
  each_in_row_staged(
      team, size, is_aligned,
      [&](const auto& at) LOWPREC_INLINE {
        prefetch_ahead(at, x);
        return F::template first_stage<T>(at.load(x));
      },
      [&](const auto& at, const auto& staged)
          LOWPREC_INLINE { finish(at, F::template at<T>(at.load(x), staged)); });
}

template <class F, class T>
struct smooth_activation_body {
  const T* x;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    each_smooth<F>(team, x + begin, end - begin, are_aligned(x, y),
                   [&](const auto& at, const auto& found) LOWPREC_INLINE {
                     prefetch_ahead(at, y + begin);
                     at.store(y + begin, found.value);
                   });
  }
};

template <class F, class T>
struct activation_backward_body {
  F f;
  const T* x;
  const T* dy;
  gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    if constexpr (is_smooth<F>) {
      each_smooth<F>(team, x + begin, end - begin, are_aligned(x, dy, dx.data),
                     [&](const auto& at, const auto& found) LOWPREC_INLINE {
                       prefetch_ahead(at, dy + begin), prefetch_ahead(at, dx.data + begin);
                       dx.from(begin).put(at, at.load(dy + begin) * found.slope);
                     });
    } else {
      team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
        if constexpr (std::same_as<F, relu>) {
          // Selecting needs no rounding, and stops even an infinite dy, as PyTorch does.
          const auto is_off = at.load(x) <= 0.0F;
          dx.put(at, lane::select(is_off, typename Team::lanes(0.0F), at.load(dy)), exact{});
        } else {
          dx.put(at, at.load(dy) * f.slope(at.load(x)));
        }
      });
    }
  }
};

template <class Exec, class F, class T>
void run_activate(const Exec& exec, [[maybe_unused]] const F& f, index_t size, const T* x, T* y) {
  if constexpr (is_smooth<F>) {
    launch_ranges(exec, size, smooth_activation_body<F, T>{x, y});
  } else {
    using rounding = std::conditional_t<std::same_as<F, relu>, exact, nearest_even>;
    transform_arrays(exec, size, f, rounding{}, no_saturate{}, y, x);
  }
}

template <class Exec, class F, class T>
void run_activate_backward(const Exec& exec, const F& f, index_t size, const T* x, const T* dy,
                           gradient_target<T> dx) {
  launch_ranges(exec, size, activation_backward_body<F, T>{f, x, dy, dx});
}

}  // namespace detail

/// `x * sigmoid(x)`.
struct silu : detail::smooth_activation<silu> {
  static constexpr const char* name = "silu";

  template <class T, class Lane>
  LOWPREC_LANEWISE static Lane first_stage(const Lane& x) {
    return detail::exp_of_nonpositive_for<T>(-lane::abs(x));
  }
  template <class T, class Lane>
  LOWPREC_LANEWISE static detail::value_and_slope<Lane> at(const Lane& x, const Lane& tail) {
    return detail::silu_at(x, detail::sigmoid_at(x, tail));
  }
};

/// `x * (1 + erf(x / sqrt(2))) / 2`.
struct gelu : detail::smooth_activation<gelu> {
  static constexpr const char* name = "gelu";

  // The gate comes from the normal distribution's tail, because 1 + erf would cancel there. A float
  // gets that tail from erfc and the bell curve, and sixteen bits from a fit of its logarithm.
  template <class T, class Lane>
  LOWPREC_LANEWISE static Lane first_stage(const Lane& x) {
    if constexpr (sizeof(T) < sizeof(float)) {
      const Lane z = lane::abs(x);
      return lane::select(z < farthest / root_half, detail::log_normal_tail(z), -200.0F);
    } else {
      const Lane z = distance(x);
      const auto [mantissa, n] = detail::split_exponential<Lane>::of(-(z * z));
      return lane::select(z < float{farthest},
                          Lane(lane::from_bits(lane::to_bits(mantissa) + (n << 23))), 0.0F);
    }
  }

  template <class T, class Lane>
  LOWPREC_LANEWISE static detail::value_and_slope<Lane> at(const Lane& x, const Lane& staged) {
    if constexpr (sizeof(T) < sizeof(float)) {
      const Lane exponent = lane::select(staged > -200.0F, x * x * -0.5F, staged);
      return gated(x, detail::fast_exp_of_nonpositive(staged),
                   detail::fast_exp_of_nonpositive(exponent));
    } else {
      return gated(x, detail::scaled_erfc(distance(x)) * 0.5F * staged, staged);
    }
  }

 private:
  static constexpr float root_half = 0.707106781F;
  // Further out, products with the tail would be subnormal, and slow.
  static constexpr float farthest = 8.5F;

  template <class Lane>
  LOWPREC_LANEWISE static Lane distance(const Lane& x) {
    return lane::min(lane::abs(x) * float{root_half}, float{farthest});
  }

  template <class Lane>
  LOWPREC_LANEWISE static detail::value_and_slope<Lane> gated(const Lane& x, const Lane& tail,
                                                              const Lane& bell) {
    constexpr float peak = 0.398942280F;  // of the normal density
    const Lane gate = lane::select(x < 0.0F, tail, Lane(1.0F) - tail);
    return {x * gate, lane::mul_add(x * peak, bell, gate)};
  }
};

/// PyTorch's `GELU(approximate="tanh")`, which GPT-2 uses.
struct gelu_tanh : detail::smooth_activation<gelu_tanh> {
  static constexpr const char* name = "gelu_tanh";

  template <class T, class Lane>
  LOWPREC_LANEWISE static Lane first_stage(const Lane& x) {
    return silu::first_stage<T>(twice_inner(limited(x)));
  }

  // (1 + tanh(u)) / 2 is the sigmoid of 2u, which keeps its digits in the tail. u has x's sign.
  template <class T, class Lane>
  LOWPREC_LANEWISE static detail::value_and_slope<Lane> at(const Lane& x, const Lane& tail) {
    const Lane near = limited(x);
    const auto gate = detail::sigmoid_at(x, tail);
    const Lane inner_slope = lane::mul_add(near * near, 3 * cubic, float{linear});
    return {x * gate.value, lane::mul_add(x * gate.slope, inner_slope, gate.value)};
  }

 private:
  static constexpr float linear = 1.59576912F;  // sqrt(8 / pi)
  static constexpr float cubic = linear * 0.044715F;

  // So that its cube is finite.
  template <class Lane>
  LOWPREC_LANEWISE static Lane limited(const Lane& x) {
    return lane::clamp_magnitude(x, 16.0F);
  }
  template <class Lane>
  LOWPREC_LANEWISE static Lane twice_inner(const Lane& x) {
    return x * lane::mul_add(x * x, float{cubic}, float{linear});
  }
};

/// `y = f(x)` for each element. The arrays are contiguous, and `y` may be `x`.
template <class Exec, activation_function F, class T, std::size_t Rank>
void activate(const Exec& exec, const F& f, const detail::input<T, Rank>& x,
              const array_view<T, Rank>& y) {
  detail::check_one_shape("activate", exec, "y", y, {"x"}, x);
  detail::run_activate(exec, f, x.size(), x.data(), y.data());
}

/// `dx = dy * f.slope(x)`. `dx` may be `x` or `dy`. For `relu`, the forward's `y` serves as `x`.
template <class Exec, activation_function F, class X, std::size_t Rank,
          class T = std::remove_const_t<X>>
void activate_backward(const Exec& exec, const F& f, const array_view<X, Rank>& x,
                       const detail::input<T, Rank>& dy, const detail::gradient_of<T, Rank>& dx) {
  if (!detail::check_one_shape("activate_backward", exec, "dx", dx, {"x", "dy"}, x, dy)) return;
  detail::run_activate_backward(exec, f, x.size(), x.data(), dy.data(), dx.target());
}

}  // namespace lowprec
