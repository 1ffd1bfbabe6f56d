// The Gaussian error linear unit.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/number/lane_math.hpp"
#include "lowprec/ops/launch.hpp"

namespace lowprec {
namespace detail {

// The normal distribution at x. Its tail comes from erfc, where 1 + erf would cancel.
template <class Lane>
struct normal_at {
  Lane bell;  // e^(-x * x / 2)
  Lane share_below;

  LOWPREC_LANEWISE static normal_at of(const Lane& x) {
    // Further out, products with the tail would be subnormal, and slow.
    const Lane z = lane::min(lane::abs(x) * 0.707106781F, 8.5F);
    const auto [mantissa, n] = split_exponential<Lane>::of(-(z * z));
    const Lane bell =
        lane::select(z < 8.5F, Lane(lane::from_bits(lane::to_bits(mantissa) + (n << 23))), 0.0F);
    const Lane tail = scaled_erfc(z) * 0.5F * bell;
    return {bell, lane::select(x < 0.0F, tail, Lane(1.0F) - tail)};
  }
};

template <class T>
struct gelu_body {
  const T* x;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const auto value = at.load(x);
      at.store(y, value * normal_at<typename Team::lanes>::of(value).share_below);
    });
  }
};

template <class T>
struct gelu_backward_body {
  const T* x;
  const T* dy;
  nn::gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      constexpr float peak = 0.398942280F;  // of the density
      const auto value = at.load(x);
      const auto [bell, share_below] = normal_at<typename Team::lanes>::of(value);
      dx.put(at, at.load(dy) * lane::mul_add(value * peak, bell, share_below));
    });
  }
};

}  // namespace detail

namespace nn {

/// `y = x * (1 + erf(x / sqrt(2))) / 2`, for any rank.
template <class P, class Exec = parallel>
class gelu : public layer<gelu<P, Exec>, P, Exec> {
  using base = layer<gelu, P, Exec>;
  friend base;

 public:
  using typename base::activation;

  explicit gelu(std::string name = "gelu", const Exec& exec = {}) : base(std::move(name), exec) {}

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    const auto y = this->begin_forward(x, x.shape());
    x_ = this->save_input(x).data();
    launch_ranges(this->executor(), x.size(), detail::gelu_body<activation>{x_, y.data()});
    return this->end_forward(y);
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input == write::skip) return;
    launch_ranges(this->executor(), dy.size(),
                  detail::gelu_backward_body<activation>{
                      x_, dy.data(), {dx.data(), options.input == write::add}});
  }

  const activation* x_ = nullptr;
};

}  // namespace nn
}  // namespace lowprec
