// Max and average pooling, for `x` of shape {images, height, width, channels}.
#pragma once

#include <cstdint>
#include <string>

#include "lowprec/nn/layer.hpp"
#include "lowprec/ops/pool2d.hpp"

namespace lowprec {
namespace nn {

struct pool2d_settings {
  extent2d stride = {0, 0};  ///< 0 for the window's own size.
  extent2d padding = {0, 0};
};

}  // namespace nn

namespace detail {

template <class P, bool IsMax, class Exec>
class pool_layer : public nn::layer<pool_layer<P, IsMax, Exec>, P, Exec> {
  using base = nn::layer<pool_layer, P, Exec>;
  friend base;

 public:
  using typename base::activation;
  static constexpr bool lends_output = true;

  LOWPREC_DETAIL_SETUP pool_layer(const std::string& name, extent2d window,
                                  const nn::pool2d_settings& settings = {}, const Exec& exec = {})
      : base(name, exec), options_{window, settings.stride, settings.padding}, winners_(exec) {
    const auto pool = checked_pool(name, {0, window.height, window.width, 0}, options_, IsMax);
    options_.stride = {pool.down.stride, pool.across.stride};
  }

  /// The result is valid until the next forward.
  template <class X>
  array_view<const activation, 4> forward(const array_view<X, 4>& x) {
    const auto pool = checked_pool(this->name(), x.shape(), options_);
    const auto y = this->begin_forward(x, pool.pooled);
    pool_ = pool;
    if constexpr (IsMax) {
      std::uint16_t* const winners = winners_.shaped(pool.pooled).data();
      run_pool<false>(this->executor(), pool,
                      max_pool_job<activation>{x.data(), y.data(), winners});
    } else {
      run_pool<false>(this->executor(), pool,
                      avg_pool_job<activation>{x.data(), {y.data(), false}});
    }
    return this->end_forward(y);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    state.table().add_setting(
        this->name() + "@window",
        {text_of("the ", IsMax ? "max" : "mean", " of ", extent_text(options_.window),
                 " at a stride of ", extent_text(options_.stride), " with a padding of ",
                 extent_text(options_.padding))});
  }

 private:
  void propagate(const auto& dy, const auto& dx, const nn::backward_options& options) {
    const auto target = gradient_target<activation>::of(dx.data(), options.input);
    if (target.is_skipped()) return;
    if constexpr (IsMax) {
      run_pool<true>(
          this->executor(), pool_,
          max_pool_backward_job<activation>{winners_.latest().data(), dy.data(), target});
    } else {
      run_pool<true>(this->executor(), pool_, avg_pool_job<activation>{dy.data(), target});
    }
  }

  pool2d_options options_;
  pool_geometry pool_{};
  pass_buffer<std::uint16_t, Exec> winners_;
};

}  // namespace detail

namespace nn {

/// The largest value in each window. NaN wins, and of equal values the first.
template <class P, class Exec = parallel>
using max_pool2d = detail::pool_layer<P, true, Exec>;

/// The mean of each window. Padding counts as zeros.
template <class P, class Exec = parallel>
using avg_pool2d = detail::pool_layer<P, false, Exec>;

}  // namespace nn
}  // namespace lowprec
