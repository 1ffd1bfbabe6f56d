// The operands of a layer's three products, under each `matmul` policy. In every form, the members
// `for_forward`, `for_weight_gradient` and `for_input_gradient` return the pair that a product
// multiplies, and `weights` is what a product that is kept as stored takes in their place.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

#include "lowprec/nn/pass_info.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/train/fp8/quantizer.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::detail {

struct operand_settings {
  const std::string& layer;
  counter seed;
  fp8_settings fp8;
};

template <class Matmul, class P, std::size_t Rank, class Exec>
class matmul_operands {
  using activation = typename P::activation;
  // As under autocast, so that float weights do not keep a product from the 16-bit kernels.
  static constexpr bool narrows_weights =
      std::same_as<typename P::weight, float> && !std::same_as<activation, float>;
  using factor = std::conditional_t<narrows_weights, activation, typename P::weight>;

 public:
  static constexpr bool copies_input = false;
  array_view<const factor, Rank> weights;

  matmul_operands(const operand_settings& /*settings*/, const Exec& exec) : narrowed_(exec) {}

  auto for_forward(const auto& x, const array_view<const typename P::weight, Rank>& w,
                   phase /*now*/) {
    if constexpr (narrows_weights) {
      const auto narrowed = narrowed_.shaped(w.shape());
      transform_arrays(narrowed_.executor(), w.size(), identity{}, nearest_even{},
                       saturate_keep_inf{}, narrowed.data(), w.data());
      return std::pair(x, weights = narrowed);
    } else {
      return std::pair(x, weights = w);
    }
  }
  static void begin_backward(const auto& /*dy*/, phase /*now*/) {}
  static auto for_weight_gradient(const auto& dy, const auto& x) { return std::pair(dy, x); }
  auto for_input_gradient(const auto& dy) const { return std::pair(dy, weights); }

  static std::int64_t clamped() { return 0; }
  static void list_state(state_list& /*state*/, const std::string& /*name*/) {}
  static void share(auto& /*optimizer*/, const std::string& /*name*/) {}

 private:
  pass_buffer<activation, Exec> narrowed_;
};

// Gradients need range more than precision, so they take e5m2.
template <fp8_recipe Recipe, class P, std::size_t Rank, class Exec>
class matmul_operands<Recipe, P, Rank, Exec> {
 public:
  static constexpr bool copies_input = true;
  array_view<const typename P::weight, Rank> weights;

  matmul_operands(const operand_settings& settings, const Exec& exec)
      : of_input_(settings.fp8, exec),
        of_weights_(settings.fp8, exec),
        of_gradient_(settings.fp8, exec),
        input_memory_(exec),
        weight_memory_(exec, lifetime::weights),
        gradient_memory_(0, exec) {}

  auto for_forward(const auto& x, const auto& w, phase now) {
    input_ = quantize_with(of_input_, input_memory_.shaped(x.shape()), x, now);
    weights_ = quantize_with(of_weights_, weight_memory_.shaped(w.shape()), weights = w, now);
    return std::pair(input_, weights_);
  }
  void begin_backward(const auto& dy, phase now) {
    void* const memory = workspace_or(gradient_memory_).shaped({dy.size()}).data();
    gradient_ =
        of_gradient_.quantize_into({static_cast<float8_e5m2*>(memory), dy.shape()}, dy, now);
  }
  auto for_weight_gradient(const auto& /*dy*/, const auto& /*x*/) const {
    return std::pair(gradient_, input_);
  }
  auto for_input_gradient(const auto& /*dy*/) {
    // A stack may have lent the quantised weights' memory to another layer since the forward.
    if (weight_memory_.latest().size() == 0)
      weights_ = of_weights_.requantize_into(weight_memory_.shaped(weights.shape()), weights);
    return std::pair(gradient_, weights_);
  }

  std::int64_t clamped() const {
    return of_input_.clamped() + of_weights_.clamped() + of_gradient_.clamped();
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state, const std::string& name) {
    for_each_quantizer(
        [&](auto& each, const char* suffix) { each.list_state(state.table(), name + suffix); });
  }
  LOWPREC_DETAIL_SETUP void share(auto& optimizer, const std::string& name) {
    for_each_quantizer(
        [&](auto& each, const char* suffix) { each.add_to(optimizer, name + suffix); });
  }

 private:
  // A recomputation takes the scale of the first forward, and adds nothing to the history.
  static auto quantize_with(auto& recipe, const auto& result, const auto& source, phase now) {
    return nn::current_pass().is_recomputation ? recipe.requantize_into(result, source)
                                               : recipe.quantize_into(result, source, now);
  }

  void for_each_quantizer(const auto& f) {
    f(of_input_, "@input"), f(of_weights_, "@weight"), f(of_gradient_, "@gradient");
  }

  quantizer<float8_e4m3fn, Recipe, Exec> of_input_;
  quantizer<float8_e4m3fn, Recipe, Exec> of_weights_;
  quantizer<float8_e5m2, Recipe, Exec> of_gradient_;
  pass_buffer<float8_e4m3fn, Exec> input_memory_;
  pass_buffer<float8_e4m3fn, Exec> weight_memory_;
  buffer<std::byte, Exec> gradient_memory_;
  scaled_view<const float8_e4m3fn, Rank> input_;
  scaled_view<const float8_e4m3fn, Rank> weights_;
  scaled_view<const float8_e5m2, Rank> gradient_;
};

}  // namespace lowprec::detail
