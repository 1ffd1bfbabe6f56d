// `lp::linear_cross_entropy` with weights and memory of its own.
#pragma once

#include <cmath>
#include <cstddef>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "lowprec/nn/machinery/affine.hpp"
#include "lowprec/nn/machinery/loss.hpp"
#include "lowprec/nn/machinery/sampling_noise.hpp"
#include "lowprec/ops/linear_cross_entropy.hpp"

namespace lowprec::nn {

struct linear_cross_entropy_settings {
  bool bias = false;
  counter seed = 0;
  extent ignore_index = -100;
  float label_smoothing = 0;
  bool recompute_logits = true;  ///< As in `linear_cross_entropy_options`.
};

/// `cross_entropy(linear(x), labels)`, for a vocabulary whose logits would fill the memory.
template <class P, class Exec = parallel>
class linear_cross_entropy : public detail::loss_function<linear_cross_entropy<P, Exec>, P, Exec>,
                             public saved_linear_cross_entropy<typename P::activation, Exec>,
                             public detail::layer_arithmetic<detail::arithmetic_of<P>, Exec>,
                             public module<linear_cross_entropy<P, Exec>> {
  using base = detail::loss_function<linear_cross_entropy, P, Exec>;
  using arithmetic = detail::arithmetic_of<P>;
  static constexpr bool may_sample = detail::has_sparse_path<arithmetic, Exec>;
  using all_gradients = linear_gradients<typename P::activation, typename P::gradient>;
  friend base;

 public:
  using typename base::activation;

  linear_cross_entropy(const std::string& name, extent inputs, extent classes,
                       const linear_cross_entropy_settings& settings = {}, const Exec& exec = {})
      : linear_cross_entropy(
            {name + ".weight",
             {detail::positive(name, "classes", classes), detail::positive(name, "inputs", inputs)},
             exec},
            name, settings) {}

  /// Shares its weights with another layer, such as an embedding.
  linear_cross_entropy(const std::string& name, parameter<P, 2, Exec>& tied,
                       const linear_cross_entropy_settings& settings = {})
      : linear_cross_entropy({name + ".weight", tied}, name, settings) {}

  /// `x` has shape {rows, inputs}. `labels` holds one integer for each row.
  /// `linear_cross_entropy_options` describes `max_counted`.
  template <class X, class Label>
  void forward(const array_view<X, 2>& x, const array_view<Label, 1>& labels,
               phase now = phase::training, std::optional<index_t> max_counted = {}) {
    check_input(x);
    const Exec& exec = this->executor();
    const index_t rows = x.extent(0);
    const auto reader = detail::checked_labels(name_, exec, labels, rows, classes(), settings_);
    const index_t kept = detail::rows_to_keep<Exec>(name_, reader, rows, max_counted);
    this->saved().begin(now);
    this->begin_pass(now);
    x_ = x;
    // If rows are left out, the forward copies the others, and the backward never reads `x_`.
    if (kept == rows) x_ = this->saved().save_input(x_);
    this->saved().save_weights(weight_);
    const bool trains = now == phase::training;
    detail::logit_options of_logits{settings_.label_smoothing,
                                    trains && !settings_.recompute_logits};
    if (trains && this->pass_.kept == 0 &&
        detail::samples_classes<arithmetic, Exec>(rows, weights()))
      of_logits.noise = noise_.next();
    detail::run_linear_cross_entropy<arithmetic>(exec, *this, x_, weights(),
                                                 std::as_const(bias_).values(), reader, kept,
                                                 of_logits, *this, workspace_);
    this->saved().end();
  }

  /// All logits of a few rows, as generation needs them. They are valid until the next call of
  /// any kind.
  template <class X>
  array_view<const float, 2> logits(const array_view<X, 2>& x) {
    check_input(x);
    const detail::scoped_value own_pass(this->pass_, this->choices_for(phase::evaluation));
    const Exec& exec = this->executor();
    const auto bias = detail::as_floats(exec, std::as_const(bias_).values(), this->bias_memory);
    auto* const memory = detail::array_in<float>(workspace_, x.extent(0) * classes());
    detail::find_logits<arithmetic>(exec, *this, detail::input<activation>(x), weights(), bias, 0,
                                    classes(), memory);
    return view(memory, x.extent(0), classes());
  }

  using base::backward;
  /// With options for the weight and the bias. `scale` and `weight` are as in the other losses.
  array_view<const activation, 2> backward(const float* scale, float weight,
                                           const backward_options& options) {
    if (options.input != write::overwrite)
      detail::fail(name_, "the option `input` must be write::overwrite");
    const detail::scoped_value chosen(options_, options);
    return base::backward(scale, weight);
  }

  const std::string& name() const { return name_; }
  auto parts() { return std::tie(weight_, bias_); }

  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... group) {
    nn::module<linear_cross_entropy>::add_to(optimizer, group...);
    this->share_arithmetic(optimizer, name_);
    if constexpr (may_sample) noise_.add_to(optimizer, name_);
  }
  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    nn::module<linear_cross_entropy>::list_state(state);
    this->list_arithmetic(state, name_);
    if constexpr (may_sample) noise_.list_state(state, name_);
  }

  parameter<P, 2, Exec>& weight() { return weight_; }
  const parameter<P, 2, Exec>& weight() const { return weight_; }
  /// Empty in a layer without one.
  parameter<P, 1, Exec>& bias() { return bias_; }
  const parameter<P, 1, Exec>& bias() const { return bias_; }

 private:
  LOWPREC_DETAIL_SETUP linear_cross_entropy(parameter<P, 2, Exec> weight, const std::string& name,
                                            const linear_cross_entropy_settings& settings)
      : base(weight.executor()),
        saved_linear_cross_entropy<activation, Exec>(weight.executor()),
        name_(name),
        settings_(settings),
        weight_(std::move(weight)),
        bias_(name + ".bias", {settings.bias ? classes() : 0}, this->executor()),
        noise_(name, settings.seed),
        workspace_(0, this->executor()),
        dx_(0, this->executor()) {
    detail::check_fraction(name, "label_smoothing", settings.label_smoothing);
    detail::draw_affine(weight_, bias_, settings.seed);
    weight_.record().settings["loss"] = detail::training_setting(
        "ignore_index ", settings.ignore_index, ", label_smoothing ", settings.label_smoothing);
  }

  index_t classes() const { return weight_.shape()[0]; }
  array_view<const typename P::weight, 2> weights() const { return weight_.values(); }

  template <class X>
  auto check_input(const array_view<X, 2>& x) const {
    detail::check_activations<activation>(name_, this->executor(), "x", x);
    detail::check_shape(name_, "x", x, {x.extent(0), weight_.shape()[1]});
  }

  array_view<const activation, 2> gradient(const gradient_scale& scale) {
    const auto dx = dx_.shaped(x_.shape());
    const all_gradients gradients{dx, weight_.gradient_for(options_.weight),
                                  bias_.gradient_for(options_.bias)};
    run_backward(scale, gradients);
    if constexpr (may_sample) {
      if (this->is_sparse() && this->measures(product::forward))
        measure_sampling(scale, !gradients.weight.is_skipped());
    }
    return dx;
  }

  void run_backward(const gradient_scale& scale, const all_gradients& gradients) {
    detail::run_linear_cross_entropy_backward<arithmetic>(this->executor(), *this, x_, weights(),
                                                          *this, scale, gradients, workspace_);
  }

  // For diagnostics: finds the dense gradients as stored, and takes the sparse ones from them.
  LOWPREC_DETAIL_SETUP void measure_sampling(gradient_scale scale, bool has_dw) {
    buffer<activation, Exec> dx(0, this->executor());
    buffer<typename P::gradient, Exec> dw(0, this->executor());
    all_gradients trial{dx.shaped(x_.shape())};
    if (has_dw) trial.weight = dw.shaped(weights().shape());
    detail::error_samples& errors = this->product_errors();
    {
      const detail::scoped_value dense(this->logits_are, detail::saved_logits::none);
      const detail::scoped_value all_kept(this->pass_.kept, ~0U);
      const detail::scoped_value unnoted(errors, errors);
      run_backward(scale, trial);
    }
    const double exact[] = {detail::euclidean_norm(dx), detail::euclidean_norm(dw)};
    scale.factor = -scale.factor;
    trial.dx.accumulates = trial.weight.accumulates = true;
    run_backward(scale, trial);
    errors.set(product::forward, this->sparse.logit_error);
    errors.set(product::input_gradient, detail::euclidean_norm(dx) / exact[0]);
    if (has_dw) errors.set(product::weight_gradient, detail::euclidean_norm(dw) / exact[1]);
  }

  std::string name_;
  linear_cross_entropy_settings settings_;
  parameter<P, 2, Exec> weight_;
  parameter<P, 1, Exec> bias_;
  detail::sampling_noise noise_;
  backward_options options_;
  array_view<const activation, 2> x_;
  buffer<std::byte, Exec> workspace_;
  buffer<activation, Exec> dx_;
};

}  // namespace lowprec::nn
