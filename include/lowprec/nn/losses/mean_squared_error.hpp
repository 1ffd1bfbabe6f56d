// The loss for regression.
#pragma once

#include <cstddef>
#include <type_traits>

#include "lowprec/nn/machinery/loss.hpp"
#include "lowprec/ops/launch.hpp"

namespace lowprec {
namespace detail {

// Keeps the differences, in float: in half, their squares overflow from 256 on.
template <class T, class Target>
struct squared_error_body {
  const T* predictions;
  const Target* targets;
  float* errors;
  float* chunk_sums;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    typename Team::lanes squares = 0.0F;
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const auto error = at.load(predictions) - at.load(targets);
      at.store(errors, error);
      squares = lane::mul_add(error, error, squares);
    });
    const float sum = team_sum(team, squares);
    if (team.leads()) chunk_sums[begin / chunk_size] = sum;
  }
};

struct mean_of_chunks_kernel {
  const float* chunk_sums;
  index_t size;
  float* mean;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    double share = 0;
    team.each_index(ceil_div(size, chunk_size),
                    [&](index_t i) LOWPREC_INLINE { share += double{chunk_sums[i]}; });
    const double sum = team.reduce(share, plus{});
    if (team.leads()) *mean = static_cast<float>(sum / static_cast<double>(larger(size, 1)));
  }
};

template <class T>
struct error_gradient_body {
  const float* errors;
  float factor;
  const float* scale;  // a further factor, unless it is null
  T* gradient;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const float weight = scale == nullptr ? factor : factor * *scale;
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(gradient, at.load(errors) * weight);
    });
  }
};

}  // namespace detail

namespace nn {

/// The mean over all elements of `(prediction - target)^2`.
template <class P, class Exec = parallel>
class mean_squared_error : public detail::loss_function<mean_squared_error<P, Exec>, P, Exec> {
  using base = detail::loss_function<mean_squared_error, P, Exec>;
  friend base;

 public:
  using typename base::activation;

  explicit mean_squared_error(const Exec& exec = {})
      : base(exec), errors_(0, exec), chunk_sums_(0, exec), mean_(1, exec), gradient_(0, exec) {}

  /// Both are contiguous and have one shape, {rows, columns}. The targets may be of any type.
  template <class Prediction, class Target>
  void forward(const array_view<Prediction, 2>& predictions, const array_view<Target, 2>& targets) {
    detail::check_element_types<activation, Target>();
    detail::check_activations<activation>(name(), executor(), "the predictions", predictions);
    detail::check_shape(name(), "the targets", targets, predictions.shape());
    detail::check_contiguous(name(), "the targets", targets);
    detail::check_reach(name(), executor(), "the targets", targets);

    this->saved().begin(phase::training);
    const index_t size = predictions.size();
    float* const sums = chunk_sums_.shaped({detail::ceil_div(size, detail::chunk_size)}).data();
    latest_ = errors_.shaped(predictions.shape());
    launch_ranges(executor(), size,
                  detail::squared_error_body<activation, std::remove_const_t<Target>>{
                      predictions.data(), targets.data(), latest_.data(), sums});
    launch(executor(), 1, chunk_sums_.size(),
           detail::mean_of_chunks_kernel{sums, size, mean_.data()});
    this->saved().end();
  }

  /// The latest loss, which no scale touches. It is 0 for no elements.
  float value() const { return detail::fetch(executor(), value_ptr()); }
  const float* value_ptr() const { return mean_.data(); }

 private:
  static const char* name() { return "mean_squared_error"; }

  const Exec& executor() const { return mean_.executor(); }

  array_view<const activation, 2> gradient(float weight, const float* scale) {
    const auto result = gradient_.shaped(latest_.shape());
    const float factor = 2 * weight / static_cast<float>(detail::larger(result.size(), 1));
    launch_ranges(
        executor(), result.size(),
        detail::error_gradient_body<activation>{latest_.data(), factor, scale, result.data()});
    return result;
  }

  buffer<float, Exec> errors_;
  buffer<float, Exec> chunk_sums_;
  buffer<float, Exec> mean_;
  buffer<activation, Exec> gradient_;
  array_view<float, 2> latest_;
};

}  // namespace nn
}  // namespace lowprec
