// Batch normalisation.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/nn/machinery/norm.hpp"
#include "lowprec/nn/pass_info.hpp"
#include "lowprec/ops/batch_norm.hpp"
#include "lowprec/train/optimizer/running_statistics.hpp"

namespace lowprec::nn {

struct batch_norm_settings {
  float eps = 1e-5F;
  float momentum = 0.1F;  ///< A batch's weight in the running statistics.
};

/// Gives each channel, along the last axis, a mean of 0 and a variance of 1 over all other axes,
/// and then a gain and a bias. Outside training it takes the running statistics for the batch's.
template <class P, class Exec = parallel>
class batch_norm : public detail::norm_layer<batch_norm<P, Exec>, P, Exec> {
  using base = detail::norm_layer<batch_norm, P, Exec>;
  friend layer<batch_norm, P, Exec>;

 public:
  using typename base::activation;

  LOWPREC_DETAIL_SETUP batch_norm(const std::string& name, extent channels,
                                  const batch_norm_settings& settings = {}, const Exec& exec = {})
      : base(name, channels, settings.eps, true, exec),
        momentum_(settings.momentum),
        arrays_(exec) {
    detail::check_fraction(name, "momentum", momentum_);
    first_ = arrays_.for_parameter({latest + batch_statistics::count, channels}).data();
    for (const int kind : {kept, proposed}) fill(exec, row_view(kind + 1), 1);
    for (auto* parameter : {&this->weight(), &this->bias()})
      parameter->record().statistics = {statistic(0), statistic(1)};
  }

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x,
                                             phase now = phase::training) {
    const index_t rows = this->checked_rows(x).rows;
    if (now == phase::training) detail::check_training_batch(this->name(), x);
    const auto y = this->begin_forward(x, x.shape(), now);
    const float* const gain = this->save_weights(this->weight()).data();
    x_ = this->save_input(x).data();
    has_measured_ = now == phase::training && rows > 0;
    const bool counts = has_measured_ && !current_pass().is_recomputation;
    detail::run_batch_norm(
        this->executor(), rows,
        {x_, has_measured_ ? rows : 0, this->columns(), gain, row(kept), row(kept + 1), this->eps(),
         row(latest), average_if(counts, has_pending_ ? pending : proposed, pending)},
        std::as_const(this->bias()).values().data(), y.data(), this->workspace());
    has_pending_ = has_pending_ || counts;
    return this->end_forward(y);
  }

  /// Also registers the running statistics, which then change when that optimizer applies a step.
  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... group) {
    for (const auto& each : {statistic(0), statistic(1)})
      optimizer.add_statistics(this->name() + each.suffix, each.committed, each.proposed);
    base::add_to(optimizer, group...);
  }

  /// Makes all training passes so far count now, the latest ones that had no backward included.
  void keep_statistics() {
    for (const int i : {0, 1}) {
      const float* const accepted = row((has_pending_ ? pending : proposed) + i);
      launch(this->executor(), 1, this->columns(), detail::keep_kernel{running(i), accepted});
    }
    has_pending_ = false;
  }

  array_view<const float, 1> running_mean() const { return row_view(kept); }
  array_view<const float, 1> running_variance() const { return row_view(kept + 1); }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    base::list_state(state);
    for (const int i : {0, 1})
      running(i).list_state(state.table(), this->executor(), this->name() + statistic(i).suffix);
    state.table().after_loading.emplace_back([this] { has_pending_ = false; });
  }

 private:
  // The rows of `arrays_`. Each of the first three is a mean, and the next row is its variance.
  enum : int {
    kept = 0,      // the running statistics
    proposed = 2,  // what the next applied step keeps: the passes that had a backward
    pending = 4,   // those, and the training forwards since the last backward
    latest = 6     // the `batch_statistics` of the latest forward
  };

  float* row(int number) const { return first_ + number * this->columns(); }
  array_view<float, 1> row_view(int number) const { return view(row(number), this->columns()); }

  // Statistic 0 is the mean and 1 is the variance, under PyTorch's names.
  detail::attached_statistic statistic(int i) const {
    return {i == 0 ? ".running_mean" : ".running_var", row_view(kept + i), row_view(proposed + i)};
  }
  detail::running_statistic running(int i) const {
    return {row(kept + i), row(proposed + i), this->columns()};
  }

  detail::moving_average average_if(bool counts, int from, int to) const {
    if (!counts) return {};
    return {{row(from), row(from + 1)}, {row(to), row(to + 1)}, momentum_};
  }

  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    const bool proposes = has_measured_ && this->is_first_backward();
    detail::run_batch_norm_backward(
        this->executor(), detail::row_shape::of(dy), x_, row(latest), dy.data(),
        gradient_target<activation>::of(dx.data(), options.input),
        this->weight().target(options.weight), this->bias().target(options.bias), this->workspace(),
        average_if(proposes, proposed, proposed));
    if (proposes) has_pending_ = false;
    // With no optimizer of ours, no step will commit them.
    if (proposes && arrays_.record()->parameter->optimizers == 0) keep_statistics();
  }

  float momentum_;
  detail::tracked_buffer<float, Exec> arrays_;
  float* first_ = nullptr;
  const activation* x_ = nullptr;
  bool has_measured_ = false;
  bool has_pending_ = false;
};

}  // namespace lowprec::nn
