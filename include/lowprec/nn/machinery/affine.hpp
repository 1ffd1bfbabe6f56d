// What linear and conv2d share: weights, a bias, and three products.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/nn/machinery/arithmetic.hpp"
#include "lowprec/nn/machinery/block_operands.hpp"
#include "lowprec/nn/machinery/calibrated_fp8.hpp"
#include "lowprec/nn/machinery/held_weights.hpp"
#include "lowprec/nn/machinery/recomputation_check.hpp"
#include "lowprec/nn/parameter.hpp"
#include "lowprec/ops/column_sums.hpp"
#include "lowprec/ops/linear/int8_products.hpp"

namespace lowprec::detail {

// As PyTorch does. Tied weights stay as they are.
template <class Weight, class Bias>
LOWPREC_DETAIL_SETUP void draw_affine(Weight& weight, Bias& bias, counter seed) {
  const index_t fan_in = weight.size() / weight.shape()[0];
  const float bound = 1 / std::sqrt(static_cast<float>(fan_in));
  if (!weight.is_tied()) weight.fill_uniform(bound, seed);
  bias.fill_uniform(bound, seed);
}

// `Products` is `matrix_products` or `convolution_products`. The first axis of the weights is the
// last of the output.
template <class Products, class P, class Exec>
class affine_layer : public nn::layer<affine_layer<Products, P, Exec>, P, Exec>,
                     public layer_arithmetic<typename matmul_of<P>::type, Exec>,
                     public omittable_output<typename P::activation, Exec> {
  using base = nn::layer<affine_layer, P, Exec>;
  friend base;
  static constexpr std::size_t rank = Products::rank;
  using operands_type = matmul_operands<typename P::matmul, P, rank, Exec>;
  static constexpr bool is_int8_linear = rank == 2 && takes_int8<typename P::matmul, Exec>;
  using factor = typename decltype(operands_type::weights)::value_type;

 public:
  using typename base::activation;
  static constexpr bool lends_output = true;

  /// The result is valid until the next forward.
  template <class X>
  array_view<const activation, rank> forward(const array_view<X, rank>& x,
                                             phase now = phase::training) {
    return forward_within(x, now, [](const auto& /*y*/, const auto& compute) { compute(nullptr); });
  }

  // These two are for an activation that fuses itself to the layer. `around(result, compute)` gets
  // the result's memory, and calls `compute` with a `fused_stage` or with null.
  static constexpr bool takes_fused_stages = is_int8_linear;

  template <class Dy>
  void backward_within(const array_view<Dy, rank>& dy, const auto& around) {
    this->backward_by(dy, {}, [&](const auto& checked, const auto& dx) {
      around(dx, [&](fused_stage* then) { propagate(checked, dx, {}, then); });
    });
  }

  template <class X>
  array_view<const activation, rank> forward_within(const array_view<X, rank>& x, phase now,
                                                    const auto& around) {
    index_t shape[rank];
    products_.output_shape(this->name(), x, std::as_const(weight_).values(), shape);
    const auto y = this->begin_forward(x, shape, now);
    const optional_bias<typename P::weight> epilogue{std::as_const(bias_).values()};
    phase_ = now;
    ran_calibrated_ = calibrated_ && now != phase::calibration;
    if (now == phase::calibration) {
      launch_ranges(this->executor(), x.size(),
                    measure_body<activation>{x.data(), input_range_.data()});
    }
    around(y, [&](fused_stage* then) {
      if (ran_calibrated_) return calibrated_->forward(*calibrated_, x, weight_, y, epilogue);
      multiply_forward(x, y, epilogue, then);
    });
    return this->end_forward(y);
  }

  /// From now on the forward pass runs in e4m3, with the range that the inputs had in
  /// `phase::calibration`.
  LOWPREC_DETAIL_SETUP void freeze_to_fp8() {
    const float range = fetch(this->executor(), input_range_.data());
    if (lane::to_bits(range) == 0)
      fail(this->name(), "freeze_to_fp8 first needs a forward in phase::calibration, ",
           "with an input that is not all zero");
    calibrated_ = std::make_unique<calibrated_fp8<Products, P, Exec>>(
        products_, weight_, fitted_scale<float8_e4m3fn>(range, margin_));
  }

  /// Undoes `freeze_to_fp8`, and forgets the calibration.
  void thaw() {
    const float none = 0;
    input_range_.copy_from(&none, 1);
    calibrated_.reset();
  }

  /// How many finite values quantising has clamped, in all passes or since `freeze_to_fp8`.
  std::int64_t clamped() const {
    return calibrated_ ? calibrated_->clamped() : operands_.clamped();
  }

  auto parts() { return std::tie(weight_, bias_); }

  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... group) {
    base::add_to(optimizer, group...);
    this->share_arithmetic(optimizer, this->name());
    operands_.share(optimizer, this->name());
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    base::list_state(state);
    state_table& table = state.table();
    this->list_arithmetic(state, this->name());
    operands_.list_state(state, this->name());
    table.add(state_entry::of(this->name() + "@calibration", this->executor(), input_range_.data())
                  .or_zeros()
                  .checked_by(is_magnitude));
    // A load undoes `freeze_to_fp8`, so it is not exact for a file that was saved after one.
    const char* const mode = calibrated_ && !table.is_loading ? ", frozen" : "";
    table.add_setting(this->name() + "@fp8", training_setting("margin ", margin_, mode));
    table.after_loading.emplace_back([this] { calibrated_.reset(); });
  }

  nn::parameter<P, rank, Exec>& weight() { return weight_; }
  const nn::parameter<P, rank, Exec>& weight() const { return weight_; }

  /// Empty in a layer without one.
  nn::parameter<P, 1, Exec>& bias() { return bias_; }
  const nn::parameter<P, 1, Exec>& bias() const { return bias_; }

 protected:
  template <class Settings>
  LOWPREC_DETAIL_SETUP affine_layer(const std::string& name, const Products& products,
                                    nn::parameter<P, rank, Exec> weight, const Settings& settings)
      : base(name, weight.executor()),
        products_(products),
        weight_(std::move(weight)),
        bias_(name + ".bias", {settings.bias ? weight_.shape()[0] : 0}, this->executor()),
        operands_({name, settings.seed, checked(name, settings.fp8)}, this->executor()),
        margin_(settings.fp8.margin),
        input_range_(1, this->executor()) {
    weight_.record().holds_filters = rank == 4;
    draw_affine(weight_, bias_, settings.seed);
  }

 private:
  // `quantized` is the pair of operands that the policy has made of `a` and `b`.
  template <product Which>
  void multiply_either(const auto& a, const auto& b, const auto& quantized, const auto& result,
                       const auto& epilogue) {
    this->multiply(this->executor(), product_of<Which>(a, b, products_), result, epilogue, {},
                   product_of<Which>(quantized.first, quantized.second, products_));
  }

  void multiply_forward(array_view<const activation, rank> x, const array_view<activation, rank>& y,
                        const optional_bias<typename P::weight>& epilogue,
                        [[maybe_unused]] fused_stage* then) {
    this->begin_pass(phase_);
    if (!operands_type::copies_input || this->keeps(product::weight_gradient)) {
      x = input_ = this->save_input(x);
    } else if (this->measures(product::weight_gradient)) {
      // Saving x would also watch it, which could make a run fail only under diagnostics.
      input_ = copy_into(measured_input_, x);
    }
    const auto quantized = operands_.for_forward(x, this->save_weights(weight_), phase_);
    if constexpr (is_int8_linear) held_.begin_forward(std::as_const(weight_), phase_);
    if (this->omits_output(x.data(), x.size())) return;
    if constexpr (is_int8_linear) {
      const auto operands = product_of<product::forward>(x, operands_.weights);
      if (!this->template allows<block_int8>(this->executor(), operands, y))
        return operands.template compute<as_stored>(this->executor(), y, epilogue);
      const auto* held = held_.template operand_for<product::forward>(x, operands_.weights);
      run_int8_product(this->executor(),
                       int8_product_of(this->executor(), x, transposed(operands_.weights), held, y,
                                       epilogue, then));
    } else {
      multiply_either<product::forward>(x, operands_.weights, quantized, y, epilogue);
    }
  }

  void propagate(const array_view<const activation, rank>& dy,
                 const array_view<activation, rank>& dx, const nn::backward_options& options,
                 fused_stage* then = nullptr) {
    if (ran_calibrated_)
      fail(this->name(),
           "a forward after freeze_to_fp8 has no backward; call thaw(), and run the forward again");
    if (const auto db = bias_.target(options.bias); !db.is_skipped())
      run_column_sums(this->executor(), row_shape::of(dy), dy.data(), db, this->workspace());
    const auto dw = weight_.gradient_for(options.weight);
    const bool skips_dx = options.input == nn::write::skip;
    if (dw.is_skipped() && skips_dx) return;
    multiply_backward(dy,
                      skips_dx
                          ? gradient_view<activation, rank>{}
                          : gradient_view<activation, rank>{dx, options.input == nn::write::add},
                      dw, then);
  }

  void multiply_backward(const array_view<const activation, rank>& dy,
                         const gradient_view<activation, rank>& dx,
                         const gradient_view<typename P::gradient, rank>& dw,
                         [[maybe_unused]] fused_stage* then) {
    if constexpr (is_int8_linear) {
      multiply_int8_gradients(
          this->executor(), *this, dy, input_, operands_.weights, dx, dw,
          [&] {
            return held_.template operand_for<product::input_gradient>(dy, operands_.weights);
          },
          then);
      held_.note_backward();
    } else {
      operands_.begin_backward(dy, phase_);
      if (!dw.is_skipped())
        multiply_either<product::weight_gradient>(dy, input_,
                                                  operands_.for_weight_gradient(dy, input_),
                                                  dw.values, epilogue_for(dw.accumulates));
      if (!dx.is_skipped())
        multiply_either<product::input_gradient>(dy, operands_.weights,
                                                 operands_.for_input_gradient(dy), dx.values,
                                                 epilogue_for(dx.accumulates));
    }
  }

  Products products_;
  nn::parameter<P, rank, Exec> weight_;
  nn::parameter<P, 1, Exec> bias_;
  operands_type operands_;
  std::conditional_t<is_int8_linear, held_weights<typename P::weight, factor, Exec>,
                     no_held_weights>
      held_{this->executor()};
  array_view<const activation, rank> input_;
  pass_buffer<activation, Exec> measured_input_{this->executor()};
  phase phase_ = phase::training;

  index_t margin_;
  buffer<float, Exec> input_range_;
  std::unique_ptr<calibrated_fp8<Products, P, Exec>> calibrated_;
  bool ran_calibrated_ = false;
};

}  // namespace lowprec::detail
