// The operands of a layer's three products, under each `matmul` policy. Every form has
//   input(x, phase), weights(w, phase)        for the forward pass
//   take_gradient(dy, phase)                  to start a backward pass
//   saved_input(), gradient_for_weights()     for the weights' gradient
//   gradient_for_input(), saved_weights()     for the input's
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include "lowprec/ops/elementwise.hpp"
#include "lowprec/ops/quantize_blocks.hpp"
#include "lowprec/train/fp8/quantizer.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::detail {

template <class Matmul, class P, std::size_t Rank, class Exec>
class matmul_operands {
  using activation = typename P::activation;
  // As under autocast, so that float weights do not keep a product from the 16-bit kernels.
  static constexpr bool narrows_weights =
      std::same_as<typename P::weight, float> && !std::same_as<activation, float>;
  using factor = std::conditional_t<narrows_weights, activation, typename P::weight>;

 public:
  static constexpr bool copies_input = false;

  matmul_operands(const fp8_settings& /*settings*/, const Exec& exec) : narrowed_(exec) {}

  auto input(const array_view<const activation, Rank>& x, phase /*now*/) { return input_ = x; }

  auto weights(const array_view<const typename P::weight, Rank>& w, phase /*now*/) {
    if constexpr (narrows_weights) {
      const auto narrowed = narrowed_.shaped(w.shape());
      convert(narrowed_.executor(), w, narrowed, nearest_even{}, saturate_keep_inf{});
      return weights_ = narrowed;
    } else {
      return weights_ = w;
    }
  }

  void take_gradient(const array_view<const activation, Rank>& dy, phase /*now*/) {
    gradient_ = dy;
  }
  auto gradient_for_weights() const { return gradient_; }
  auto gradient_for_input() const { return gradient_; }
  auto saved_input() const { return input_; }
  auto saved_weights() const { return weights_; }

  static std::int64_t clamped() { return 0; }
  LOWPREC_DETAIL_SETUP static void list_state(state_table& /*table*/, const std::string& /*name*/) {
  }

 private:
  pass_buffer<activation, Exec> narrowed_;
  array_view<const activation, Rank> input_;
  array_view<const factor, Rank> weights_;
  array_view<const activation, Rank> gradient_;
};

// Gradients need range more than precision, so they take e5m2.
template <fp8_recipe Recipe, class P, std::size_t Rank, class Exec>
class matmul_operands<Recipe, P, Rank, Exec> {
 public:
  static constexpr bool copies_input = true;

  matmul_operands(const fp8_settings& settings, const Exec& exec)
      : of_input_(settings, exec), of_weights_(settings, exec), of_gradient_(settings, exec) {}

  auto input(const auto& x, phase now) { return input_ = of_input_.quantize(x, now); }
  auto weights(const auto& w, phase now) { return weights_ = of_weights_.quantize(w, now); }
  void take_gradient(const auto& dy, phase now) { gradient_ = of_gradient_.quantize(dy, now); }
  auto gradient_for_weights() const { return gradient_; }
  auto gradient_for_input() const { return gradient_; }
  auto saved_input() const { return input_; }
  auto saved_weights() const { return weights_; }

  std::int64_t clamped() const {
    return of_input_.clamped() + of_weights_.clamped() + of_gradient_.clamped();
  }

  LOWPREC_DETAIL_SETUP void list_state(state_table& table, const std::string& name) {
    of_input_.list_state(table, name + "@input");
    of_weights_.list_state(table, name + "@weight");
    of_gradient_.list_state(table, name + "@gradient");
  }

 private:
  quantizer<float8_e4m3fn, Recipe, Exec> of_input_;
  quantizer<float8_e4m3fn, Recipe, Exec> of_weights_;
  quantizer<float8_e5m2, Recipe, Exec> of_gradient_;
  scaled_view<const float8_e4m3fn, Rank> input_;
  scaled_view<const float8_e4m3fn, Rank> weights_;
  scaled_view<const float8_e5m2, Rank> gradient_;
};

// A tensor in mxfp8, valid until the next one.
template <class Exec>
class block_copy {
 public:
  explicit block_copy(const Exec& exec) : values_(exec), scales_(exec) {}

  // `source` is contiguous.
  template <class T, std::size_t Rank>
  auto of(const array_view<const T, Rank>& source, blocks direction) {
    const auto copy = block_scaled(
        values_.shaped(source.shape()),
        scales_.shaped({scale_grid<block_length>::of(source.shape(), direction).scales()}),
        direction);
    const block_units<block_length> units{scale_grid<block_length>::of(source.shape(), direction)};
    units.launch_over(
        values_.executor(),
        quantize_blocks_kernel<float8_e4m3fn, mx_blocks, const T*, float8_e4m3fn*, nearest_even>{
            units,
            source.data(),
            values_.latest().data(),
            scales_.latest().data(),
            {.scales = block_scaling::fitted},
            {}});
    return copy;
  }

 private:
  pass_buffer<float8_e4m3fn, Exec> values_;
  pass_buffer<float8_e8m0fnu, Exec> scales_;
};

// Each tensor meets two products, which sum over different axes, so it is quantised for each from
// its own values. With a scale for each block, e4m3 has the range for gradients too.
template <class P, std::size_t Rank, class Exec>
class matmul_operands<mxfp8, P, Rank, Exec> {
  using activations = array_view<const typename P::activation, Rank>;

 public:
  static constexpr bool copies_input = true;

  matmul_operands(const fp8_settings& /*settings*/, const Exec& exec)
      : kept_(exec), left_(exec), right_(exec) {}

  auto input(const activations& x, phase /*now*/) {
    input_ = kept_.of(x, blocks::down_columns);
    return left_.of(x, blocks::along_rows);
  }
  auto weights(const auto& w, phase /*now*/) { return right_.of(weights_ = w, blocks::along_rows); }
  void take_gradient(const activations& dy, phase /*now*/) { gradient_ = dy; }
  auto gradient_for_weights() { return left_.of(gradient_, blocks::down_columns); }
  auto gradient_for_input() { return left_.of(gradient_, blocks::along_rows); }
  auto saved_input() const { return input_; }
  auto saved_weights() { return right_.of(weights_, blocks::down_columns); }

  static std::int64_t clamped() { return 0; }
  LOWPREC_DETAIL_SETUP static void list_state(state_table& /*table*/, const std::string& /*name*/) {
  }

 private:
  block_copy<Exec> kept_;
  block_copy<Exec> left_;
  block_copy<Exec> right_;
  block_scaled_view<array_view<float8_e4m3fn, Rank>, float8_e8m0fnu> input_;
  array_view<const typename P::weight, Rank> weights_;
  activations gradient_;
};

}  // namespace lowprec::detail
