// An output layer fused with its loss, for a vocabulary whose logits would fill the memory.
#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "lowprec/nn/machinery/affine.hpp"
#include "lowprec/nn/machinery/counted_rows.hpp"
#include "lowprec/nn/machinery/loss.hpp"
#include "lowprec/nn/machinery/softmax_loss.hpp"
#include "lowprec/ops/elementwise.hpp"

namespace lowprec::nn {

struct linear_cross_entropy_settings {
  bool bias = false;
  counter seed = 0;
  extent ignore_index = -100;
  float label_smoothing = 0;
};

/// `cross_entropy(linear(x), labels)`. The logits are floats, and exist only for some classes at a
/// time. The backward pass computes them again, which takes no longer than summing the weights'
/// gradient over chunks of rows would, and needs no float copy of it.
template <class P, class Exec = parallel>
class linear_cross_entropy : public detail::loss_function<linear_cross_entropy<P, Exec>, P, Exec>,
                             public detail::softmax_loss<Exec>,
                             public detail::layer_arithmetic<detail::arithmetic_of<P>, Exec>,
                             public module<linear_cross_entropy<P, Exec>> {
  using base = detail::loss_function<linear_cross_entropy, P, Exec>;
  using arithmetic = detail::arithmetic_of<P>;
  // A logit's error is exponentiated. In int8 it is 0.17 for GPT-2, whose logits are about -100.
  // The input's gradient reaches every layer, and in int8 makes SmolLM2 forget more of other texts.
  using finer_arithmetic =
      std::conditional_t<std::same_as<arithmetic, block_int8>, block_int16, arithmetic>;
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

  /// `x` has shape {rows, inputs}. `labels` holds one integer for each row. A CPU leaves out the
  /// rows whose label is ignored. A GPU does so if it is told that at most `max_counted` labels are
  /// not ignored. If there are more, a CPU throws, and a GPU gives NaN before it would drop one.
  template <class X, class Label>
  void forward(const array_view<X, 2>& x, const array_view<Label, 1>& labels,
               phase now = phase::training, std::optional<index_t> max_counted = {}) {
    check_input(x);
    this->check_labels(name_, labels, x.extent(0), classes());
    const index_t kept = counted_.rows_to_keep(name_, labels, this->ignore_index(), max_counted);
    this->saved().begin(now);
    this->begin_pass(now);
    rows_ = x.extent(0);
    this->reserve_rows(rows_);
    if (kept < rows_) {
      x_ = counted_.gather(x, labels, this->ignore_index(), kept);
      this->take_labels(counted_.labels(), classes());
    } else {
      x_ = this->saved().save_input(array_view<const activation, 2>(x));
      this->take_labels(labels, classes());
    }
    this->saved().save_weights(weight_);
    logits_.shaped({largest_chunk()});
    for_each_chunk([&](index_t first, index_t count) {
      this->take_logits(logits_of(x_, first, count, {.is_first = first == 0}));
    });
    this->summarize();
    this->saved().end();
  }

  /// All logits of a few rows, as generation needs them. They are valid until the next call of
  /// any kind.
  template <class X>
  array_view<const float, 2> logits(const array_view<X, 2>& x) {
    check_input(x);
    const detail::scoped_value own_pass(this->pass_, this->choices_for(phase::evaluation));
    return view(logits_of(x, 0, classes(), {}).values, x.extent(0), classes());
  }

  using base::backward;
  /// With options for the weight and the bias. `scale` and `weight` are as in the other losses.
  array_view<const activation, 2> backward(const float* scale, float weight,
                                           const backward_options& options) {
    if (options.input != write::overwrite)
      detail::fail(name_, "the input's gradient can only be overwritten");
    const detail::scoped_value chosen(options_, options);
    return base::backward(scale, weight);
  }

  const std::string& name() const { return name_; }
  auto parts() { return std::tie(weight_, bias_); }

  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... group) {
    nn::module<linear_cross_entropy>::add_to(optimizer, group...);
    this->share_arithmetic(optimizer, name_);
  }
  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    nn::module<linear_cross_entropy>::list_state(state);
    this->list_arithmetic(state.table(), name_);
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
        detail::softmax_loss<Exec>(name, {settings.ignore_index, settings.label_smoothing},
                                   weight.executor()),
        name_(name),
        weight_(std::move(weight)),
        bias_(name + ".bias", {settings.bias ? classes() : 0}, this->executor()),
        counted_(this->executor()),
        scratch_(0, this->executor()),
        float_bias_(0, this->executor()),
        logits_(0, this->executor()),
        d_logits_(0, this->executor()),
        dx_sums_(0, this->executor()),
        dx_(0, this->executor()) {
    detail::draw_affine(weight_, bias_, settings.seed);
    weight_.record().settings["loss"] = detail::training_setting(
        "ignore_index ", settings.ignore_index, ", label_smoothing ", settings.label_smoothing);
  }

  index_t classes() const { return weight_.shape()[0]; }
  index_t inputs() const { return weight_.shape()[1]; }

  template <class X>
  auto check_input(const array_view<X, 2>& x) const {
    detail::check_activations<activation>(name_, this->executor(), "x", x);
    detail::check_shape(name_, "x", x, {x.extent(0), inputs()});
  }

  auto weights_of(index_t first, index_t count) const {
    return view(weight_.values().data() + first * inputs(), count, inputs());
  }

  template <product Which, class Matmul = arithmetic>
  void multiply_matrices(const auto& a, const auto& b, const auto& result, const auto& epilogue,
                         detail::product_part part) {
    const auto operands = detail::product_of<Which>(detail::matrix_products{}, a, b);
    this->template multiply<Matmul>(this->executor(), operands, operands, result, epilogue, part);
  }

  detail::logit_chunk<float> logits_of(const array_view<const activation, 2>& x, index_t first,
                                       index_t count, detail::product_part part) {
    // cuBLASLt takes only an epilogue whose bias has the type of the result.
    detail::optional_bias<float> bias;
    if (bias_.size() > 0) {
      const auto floats = view(float_bias_.shaped({classes()}).data() + first, count);
      convert(this->executor(), view(std::as_const(bias_).values().data() + first, count), floats);
      bias.values = floats;
    }
    const auto logits = logits_.shaped({x.extent(0), count});
    multiply_matrices<product::forward, finer_arithmetic>(x, weights_of(first, count), logits, bias,
                                                          part);
    return {logits.data(), first, count};
  }

  // On a CPU a chunk stays in the last cache. On a GPU each costs six launches.
  static constexpr index_t wanted_logits = index_t{1}
                                           << (detail::backend<Exec>::is_host_memory ? 20 : 26);
  static constexpr index_t unit = 384;  // classes that make whole tiles on every back end

  // However many rows count, so that a batch of the same shape allocates nothing.
  index_t largest_chunk() const {
    return detail::smaller(rows_ * classes(), detail::larger(wanted_logits, rows_ * 2 * unit));
  }

  template <class F>
  void for_each_chunk(const F& f) {
    const index_t step =
        detail::larger(wanted_logits / detail::larger(x_.extent(0), 1) / unit, 2) * unit;
    for (index_t first = 0; first < classes(); first += step) {
      f(first, detail::smaller(classes() - first, step));
    }
  }

  array_view<const activation, 2> gradient(float factor, const float* scale) {
    const Exec& exec = this->executor();
    const auto dw = weight_.target(options_.weight);
    const auto db = bias_.target(options_.bias);
    const auto dx_sums = view(dx_sums_.shaped({rows_, inputs()}).data(), x_.extent(0), inputs());
    d_logits_.shaped({largest_chunk()});
    for_each_chunk([&](index_t first, index_t count) {
      const array_view<const activation, 2> d_logits = d_logits_.shaped({x_.extent(0), count});
      this->find_gradient(logits_of(x_, first, count, detail::repeated_product), factor, scale,
                          d_logits_.data());
      // The guard judges the sum over all chunks, because it is there that the weights' mean
      // cancels.
      multiply_matrices<product::input_gradient, finer_arithmetic>(
          d_logits, weights_of(first, count), dx_sums, detail::epilogue_for(first > 0),
          {.is_first = first == 0, .is_last = first + count == classes()});
      if (!dw.is_skipped()) {
        multiply_matrices<product::weight_gradient>(
            d_logits, x_, view(dw.data + first * inputs(), count, inputs()),
            detail::epilogue_for(dw.adds), {.is_first = first == 0});
      }
      if (!db.is_skipped()) detail::find_bias_gradient(scratch_, d_logits, db.from(first));
    });
    const auto dx = dx_.shaped({rows_, inputs()});
    if (x_.extent(0) < rows_) {
      counted_.scatter(dx_sums.data(), dx);
    } else {
      detail::transform_arrays(exec, dx.size(), detail::identity{}, nearest_even{}, no_saturate{},
                               dx.data(), std::as_const(dx_sums_).data());
    }
    return dx;
  }

  std::string name_;
  parameter<P, 2, Exec> weight_;
  parameter<P, 1, Exec> bias_;
  backward_options options_;
  index_t rows_ = 0;
  array_view<const activation, 2> x_;  // the rows that were kept
  detail::counted_rows<activation, Exec> counted_;
  buffer<float, Exec> scratch_;
  buffer<float, Exec> float_bias_;
  buffer<float, Exec> logits_;
  buffer<activation, Exec> d_logits_;
  buffer<float, Exec> dx_sums_;
  buffer<activation, Exec> dx_;
};

}  // namespace lowprec::nn
