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
namespace detail {

template <class P, bool IsCentred, class Exec>
class row_norm : public norm_layer<row_norm<P, IsCentred, Exec>, P, Exec> {
  using base = norm_layer<row_norm, P, Exec>;
  friend nn::layer<row_norm, P, Exec>;

 public:
  using typename base::activation;

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    this->checked_rows(x);
    const auto y = this->begin_forward(x, x.shape());
    x_ = as_rows(this->save_input(x));
    normalize(x_, as_rows(y), {});
    return this->end_forward(y);
  }

  /// The same for a stream. It adds the stream's branch in the same pass, and leaves `x` as the
  /// sum, which is valid until the next forward too.
  template <std::size_t Rank>
  array_view<const activation, Rank> forward(nn::residual_stream<P, Rank>& x) {
    if (!x.has_branch()) return forward(x.skip());
    const auto skip = x.skip();
    const auto branch = x.branch();
    this->checked_rows(skip);
    this->check_second_input("the branch", branch);
    for (const auto& each : {skip, branch})
      detail::check_apart(this->name(), "x", each, "the layer's own sum", sum_.own());
    const auto y = this->begin_forward(skip, skip.shape());
    const auto sum = sum_.shaped(skip.shape());
    normalize(as_rows(skip), as_rows(y), {as_rows(branch), as_rows(sum)});
    x_ = as_rows(this->save_input(sum));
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
    const scoped_value<matrix> given(d_skip_, as_rows(d_skip));
    return this->backward(dy, options);
  }

 protected:
  row_norm(const std::string& name, index_t width, float eps, const Exec& exec)
      : base(name, width, eps, IsCentred, exec),
        sum_(exec),
        statistics_memory_(exec),
        workspace_(0, exec) {}

 private:
  using matrix = array_view<const activation, 2>;

  void normalize(const matrix& x, const array_view<activation, 2>& y,
                 const norm_residual<activation>& residual) {
    statistics_ = statistics_memory_.shaped({x.extent(0)});
    checked_norm<IsCentred>(this->name(), this->executor(), x, this->save_weights(this->weight()),
                            std::as_const(this->bias()).values(), this->eps(), y, statistics_,
                            residual);
  }

  void propagate(const auto& dy, const auto& dx, const nn::backward_options& options) {
    checked_norm_backward<IsCentred, Exec, activation>(
        this->name(), this->executor(), x_, std::as_const(this->weight()).values(), statistics_,
        as_rows(dy),
        {gradient_for(as_rows(dx), options.input), this->weight().gradient_for(options.weight),
         this->bias().gradient_for(options.bias)},
        workspace_or(workspace_), d_skip_);
  }

  pass_buffer<activation, Exec> sum_;
  pass_buffer<row_statistics, Exec> statistics_memory_;
  buffer<std::byte, Exec> workspace_;
  matrix x_;
  array_view<row_statistics, 1> statistics_;
  matrix d_skip_;  // during `backward_and_add`
};

}  // namespace detail

namespace nn {

struct layer_norm_settings {
  float eps = 1e-5F;
};

/// Gives each row along the last axis a mean of 0 and a variance of 1, and then a gain and a bias.
template <class P, class Exec = parallel>
class layer_norm : public detail::row_norm<P, true, Exec> {
 public:
  layer_norm(const std::string& name, extent width, const layer_norm_settings& settings = {},
             const Exec& exec = {})
      : detail::row_norm<P, true, Exec>(name, width, settings.eps, exec) {}
};

struct rms_norm_settings {
  float eps = FLT_EPSILON;
};

/// `y = x / sqrt(mean(x^2) + eps) * weight`, along the last axis.
template <class P, class Exec = parallel>
class rms_norm : public detail::row_norm<P, false, Exec> {
 public:
  rms_norm(const std::string& name, extent width, const rms_norm_settings& settings = {},
           const Exec& exec = {})
      : detail::row_norm<P, false, Exec>(name, width, settings.eps, exec) {}
};

}  // namespace nn
}  // namespace lowprec
