// SwiGLU, the gated activation of Llama's feed-forward blocks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/activation.hpp"
#include "lowprec/ops/machinery/rows.hpp"

namespace lowprec {

/// What SwiGLU's backward writes. It skips each that is left out.
template <class T, std::size_t Rank>
struct swiglu_gradients {
  gradient_view<T, Rank> gate = {};
  gradient_view<T, Rank> up = {};
};

namespace detail {

// The output's `size` elements are cut into rows of `width`, of which the last may be shorter. The
// rows of `gate` and `up`, and of their gradients, are `stride` apart.
template <class T>
struct swiglu_inputs {
  const T* gate;
  const T* up;
  index_t size;
  index_t width = chunk_size;
  index_t stride = chunk_size;
  index_t columns = width;  // that are computed in each row

  index_t rows() const { return size == 0 ? 0 : ceil_div(size, width); }
  LOWPREC_HOST_DEVICE index_t length(index_t row) const {
    return smaller(size - row * width, columns);
  }

  // The first stage of both passes.
  template <class Cursor>
  LOWPREC_LANEWISE auto tail(const Cursor& at, index_t first) const {
    at.prefetch(gate + first, stride), at.prefetch(up + first, stride);
    return exp_of_nonpositive_for<T>(-lane::abs(at.load(gate + first)));
  }

  template <class Cursor, class Lanes>
  LOWPREC_LANEWISE auto silu(const Cursor& at, index_t first, const Lanes& tail) const {
    const Lanes x = at.load(gate + first);
    return silu_at(x, sigmoid_at(x, tail));
  }
};

// The two halves of each row of `x`, beside an output `y` or its gradient.
template <class T, class View>
swiglu_inputs<T> halves_of(const T* x, const View& y) {
  const index_t width = y.extent(View::rank - 1);
  return {x, x + width, y.size(), width, 2 * width};
}

template <class T>
struct swiglu_kernel {
  swiglu_inputs<T> x;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const index_t first = row * x.stride;
    const bool is_aligned = are_aligned(x.gate, x.up, y);
    each_in_row_staged(
        team, x.length(row), is_aligned,
        [&](const auto& at) LOWPREC_INLINE { return x.tail(at, first); },
        [&](const auto& at, const auto& tail) LOWPREC_INLINE {
          at.prefetch(y + row * x.width, x.width);
          const auto up = at.load(x.up + first);
          at.store(y + row * x.width, x.silu(at, first, tail).value * up);
        });
  }
};

// For the halves of one array, `d_gate` takes both gradients, so the loop has fewer branches.
template <class T, bool AreHalves>
struct swiglu_backward_kernel {
  swiglu_inputs<T> x;
  const T* dy;
  gradient_target<T> d_gate;
  gradient_target<T> d_up;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const index_t first = row * x.stride;
    const bool is_aligned = are_aligned(x.gate, x.up, dy, d_gate.data, d_up.data);
    each_in_row_staged(
        team, x.length(row), is_aligned,
        [&](const auto& at) LOWPREC_INLINE { return x.tail(at, first); },
        [&](const auto& at, const auto& tail) LOWPREC_INLINE {
          at.prefetch(dy + row * x.width, x.width);
          if constexpr (AreHalves) {
            at.prefetch(d_gate.data + first, x.stride);
            at.prefetch(d_gate.data + first, x.stride + x.width);
          }
          const auto gradient = at.load(dy + row * x.width);
          const auto through_up = gradient * at.load(x.up + first);
          const auto gate = x.silu(at, first, tail);
          if (AreHalves || !d_gate.is_skipped())
            d_gate.from(first).put(at, through_up * gate.slope);
          if constexpr (AreHalves) d_gate.from(first + x.width).put(at, gradient * gate.value);
          if (!AreHalves && !d_up.is_skipped()) d_up.from(first).put(at, gradient * gate.value);
        });
  }
};

template <class Exec, class T>
void run_swiglu(const Exec& exec, const swiglu_inputs<T>& x, T* y) {
  const profile_part part("activations", {3 * x.rows() * x.length(0) * index_t{sizeof(T)}});
  launch(exec, x.rows(), x.length(0), swiglu_kernel<T>{x, y});
}

template <bool AreHalves, class Exec, class T>
void run_swiglu_backward(const Exec& exec, const swiglu_inputs<T>& x, const T* dy,
                         gradient_target<T> d_gate, gradient_target<T> d_up = {}) {
  const profile_part part("activations", {5 * x.rows() * x.length(0) * index_t{sizeof(T)}});
  launch(exec, x.rows(), x.length(0), swiglu_backward_kernel<T, AreHalves>{x, dy, d_gate, d_up});
}

// The shape of `y`, for an `x` whose last axis holds both `gate` and `up`.
template <std::size_t Rank>
struct halved {
  index_t shape[Rank];

  halved(std::string_view operation, const index_t (&whole)[Rank]) {
    if (whole[Rank - 1] % 2 != 0)
      fail(operation, "x ", list_text(whole), " must end in two equal halves, for gate and up");
    std::copy_n(whole, Rank, shape);
    shape[Rank - 1] /= 2;
  }
};

}  // namespace detail

/// `y = silu(gate) * up`. The arrays are contiguous, and `y` may be `gate` or `up`.
template <class Exec, class T, std::size_t Rank>
void swiglu(const Exec& exec, const detail::input<T, Rank>& gate, const detail::input<T, Rank>& up,
            const array_view<T, Rank>& y) {
  detail::check_one_shape("swiglu", exec, "y", y, {"gate", "up"}, gate, up);
  detail::run_swiglu(exec, {gate.data(), up.data(), y.size()}, y.data());
}

/// The same where `gate` and `up` are the two halves of the last axis of `x`.
template <class Exec, class T, std::size_t Rank>
void swiglu(const Exec& exec, const detail::input<T, Rank>& x, const array_view<T, Rank>& y) {
  detail::check_element_types<T>();
  detail::dense_arguments call("swiglu", exec);
  call.reads("x", x);
  call.writes("y", y, detail::halved("swiglu", x.shape()).shape);
  detail::run_swiglu(exec, detail::halves_of(x.data(), y), y.data());
}

/// Each gradient may be `gate`, `up` or `dy`.
template <class Exec, class X, std::size_t Rank, class T = std::remove_const_t<X>>
void swiglu_backward(const Exec& exec, const array_view<X, Rank>& gate,
                     const detail::input<T, Rank>& up, const detail::input<T, Rank>& dy,
                     const std::type_identity_t<swiglu_gradients<T, Rank>>& gradients) {
  constexpr const char* name = "swiglu_backward";
  const auto& [d_gate, d_up] = gradients;
  detail::check_one_shape(name, exec, "d_gate", d_gate, {"gate", "up", "dy"}, gate, up, dy);
  detail::check_one_shape(name, exec, "d_up", d_up, {"gate", "up", "dy"}, gate, up, dy);
  detail::check_apart(name, "d_gate", d_gate.values, "d_up", d_up.values);
  detail::run_swiglu_backward<false>(exec, {gate.data(), up.data(), dy.size()}, dy.data(),
                                     d_gate.target(), d_up.target());
}

/// For the two halves of `x`. `dx` may be `x`.
template <class Exec, class X, std::size_t Rank, class T = std::remove_const_t<X>>
void swiglu_backward(const Exec& exec, const array_view<X, Rank>& x,
                     const detail::input<T, Rank>& dy, const detail::gradient_of<T, Rank>& dx) {
  detail::check_element_types<T>();
  detail::dense_arguments call("swiglu_backward", exec);
  call.reads("x", x);
  call.reads("dy", dy, detail::halved("swiglu_backward", x.shape()).shape);
  if (!call.writes("dx", dx, x.shape(), {"x"})) return;
  detail::run_swiglu_backward<true>(exec, detail::halves_of(x.data(), dy), dy.data(), dx.target());
}

}  // namespace lowprec
