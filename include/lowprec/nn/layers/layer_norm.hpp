// Layer normalisation, and RMS normalisation, which is the same about a mean of zero.
#pragma once

#include <cfloat>
#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/nn/layers/residual_stream.hpp"
#include "lowprec/nn/machinery/norm.hpp"
#include "lowprec/ops/norm.hpp"

namespace lowprec {
namespace nn {

struct layer_norm_settings {
  float eps = 1e-5F;
};

struct rms_norm_settings {
  float eps = FLT_EPSILON;
  bool zero_centered =
      false;  ///< The gain is `1 + weight`, as in Gemma, and the weight starts at 0.
};

}  // namespace nn

namespace detail {

struct plus_one_body {
  const float* x;
  float* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const auto& at) LOWPREC_INLINE { at.store(y, at.load(x) + 1.0F); });
  }
};

template <class P, bool IsCentred, class Exec>
class row_norm : public norm_layer<row_norm<P, IsCentred, Exec>, P, Exec> {
  using base = norm_layer<row_norm, P, Exec>;
  friend nn::layer<row_norm, P, Exec>;

 public:
  using typename base::activation;
  using settings_type =
      std::conditional_t<IsCentred, nn::layer_norm_settings, nn::rms_norm_settings>;

  LOWPREC_DETAIL_SETUP row_norm(const std::string& name, extent width,
                                const settings_type& settings = {}, const Exec& exec = {})
      : base(name, width, settings.eps, IsCentred, exec),
        sum_(exec),
        statistics_memory_(exec),
        shifted_weight_(0, exec) {
    if constexpr (!IsCentred) {
      this->weight().record().settings["zero_centered"] = {settings.zero_centered ? "true"
                                                                                  : "false"};
      if (!settings.zero_centered) return;
      this->weight().fill(0);
      shifted_weight_.shaped({this->columns()});
    }
  }

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    const index_t rows = this->checked_rows(x).rows;
    const auto y = this->begin_forward(x, x.shape());
    x_ = this->save_input(x).data();
    normalize(rows, x_, y.data());
    return this->end_forward(y);
  }

  /// The same for a stream. It adds the stream's branch in the same pass, and leaves `x` as the
  /// sum, which is valid until the next forward too.
  template <std::size_t Rank>
  array_view<const activation, Rank> forward(nn::residual_stream<P, Rank>& x) {
    if (!x.has_branch()) return forward(x.skip());
    const auto skip = x.skip();
    const auto branch = x.branch();
    const index_t rows = this->checked_rows(skip).rows;
    this->check_second_input("the branch", branch);
    for (const auto& each : {skip, branch})
      detail::check_apart(this->name(), "x", each, "the layer's own sum", sum_.own());
    const auto y = this->begin_forward(skip, skip.shape());
    const auto sum = sum_.shaped(skip.shape());
    normalize(rows, skip.data(), y.data(), branch.data(), sum.data());
    x_ = this->save_input(sum).data();
    x = sum;
    return this->end_forward(y);
  }

  template <std::size_t Rank>
  array_view<const activation, Rank> forward(nn::residual_stream<P, Rank>&& x) {
    return forward(x);
  }

  /// `backward(dy) + d_skip` in one pass, where `d_skip` is the gradient that passes the norm on
  /// the skip path. The result is valid until the next backward.
  template <class Dy, class Skip, std::size_t Rank>
  array_view<const activation, Rank> backward_and_add(const array_view<Dy, Rank>& dy,
                                                      const array_view<Skip, Rank>& d_skip,
                                                      const nn::backward_options& options = {}) {
    if (options.input == nn::write::add)
      fail(this->name(), "backward_and_add adds d_skip, and cannot add to dx as well");
    this->check_second_gradient("d_skip", d_skip);
    check_shape(this->name(), "d_skip", d_skip, dy.shape());
    const scoped_value<const activation*> given(d_skip_, d_skip.data());
    return this->backward(dy, options);
  }

 private:
  void normalize(index_t rows, const activation* x, activation* y,
                 const activation* branch = nullptr, activation* sum = nullptr) {
    statistics_ = statistics_memory_.shaped({rows}).data();
    gain_ = this->save_weights(this->weight()).data();
    if (!IsCentred && shifted_weight_.size() > 0) {
      launch_ranges(this->executor(), this->columns(),
                    plus_one_body{gain_, shifted_weight_.data()});
      gain_ = shifted_weight_.data();
    }
    run_norm(this->executor(), rows,
             row_norm_kernel<activation, IsCentred>{x, branch, sum, this->columns(), gain_,
                                                    std::as_const(this->bias()).values().data(),
                                                    this->eps(), y, statistics_});
  }

  void propagate(const auto& dy, const auto& dx, const nn::backward_options& options) {
    run_norm_backward<IsCentred>(this->executor(), row_shape::of(dy), x_, gain_, statistics_,
                                 dy.data(), d_skip_,
                                 gradient_target<activation>::of(dx.data(), options.input),
                                 this->weight().target(options.weight),
                                 this->bias().target(options.bias), this->workspace());
  }

  pass_buffer<activation, Exec> sum_;
  pass_buffer<row_statistics, Exec> statistics_memory_;
  buffer<float, Exec> shifted_weight_;  // empty unless the weight is zero-centred
  const float* gain_ = nullptr;
  const activation* x_ = nullptr;
  row_statistics* statistics_ = nullptr;
  const activation* d_skip_ = nullptr;  // during `backward_and_add`
};

}  // namespace detail

namespace nn {

/// Gives each row along the last axis a mean of 0 and a variance of 1, and then a gain and a bias.
template <class P, class Exec = parallel>
using layer_norm = detail::row_norm<P, true, Exec>;

/// `y = x / sqrt(mean(x^2) + eps) * weight`, along the last axis.
template <class P, class Exec = parallel>
using rms_norm = detail::row_norm<P, false, Exec>;

}  // namespace nn
}  // namespace lowprec
