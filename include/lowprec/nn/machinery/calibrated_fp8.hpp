// A calibrated layer's forward pass in fp8: the input's scale is fixed, and the weights are
// quantised only when they may have changed.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/linear/products.hpp"
#include "lowprec/ops/quantize/quantize.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::detail {

// An interface, so that only a program that calls `freeze_to_fp8` compiles these products.
template <class P, std::size_t Rank>
class calibrated_pass {
 public:
  using input = array_view<const typename P::activation, Rank>;
  using output = array_view<typename P::activation, Rank>;
  using epilogue = optional_bias<typename P::weight>;

  virtual ~calibrated_pass() = default;
  virtual void quantize_weights(const array_view<const typename P::weight, Rank>& weights) = 0;
  virtual void forward(const input& x, const output& y, const epilogue& bias) = 0;
  virtual std::int64_t clamped() const = 0;
};

template <class Products, class P, class Exec>
class calibrated_products final : public calibrated_pass<P, Products::rank> {
  static constexpr std::size_t rank = Products::rank;
  using base = calibrated_pass<P, rank>;
  using fp8 = float8_e4m3fn;

 public:
  calibrated_products(const Products& products,
                      const array_view<const typename P::weight, rank>& weights, float input_scale,
                      const Exec& exec)
      : products_(products),
        state_(cell(exec, state{input_scale, 1, 0})),
        input_memory_(0, exec),
        weight_memory_(0, exec),
        weights_(scaled(weight_memory_.shaped(weights.shape()), &state_.data()->weight_scale)) {
    narrow(weights, weights_, {});
  }

  void quantize_weights(const array_view<const typename P::weight, rank>& weights) override {
    narrow(weights, weights_, {});
  }

  void forward(const typename base::input& x, const typename base::output& y,
               const typename base::epilogue& bias) override {
    const auto narrowed = scaled(input_memory_.shaped(x.shape()), &state_.data()->input_scale);
    narrow(x, narrowed, {.scales = scaling::given, .clamped = &state_.data()->clamped});
    products_.template multiply<product::forward, arithmetic_of<P>>(state_.executor(), narrowed,
                                                                    weights_, y, bias);
  }

  std::int64_t clamped() const override {
    return fetch(state_.executor(), &state_.data()->clamped);
  }

 private:
  template <class T>
  void narrow(const array_view<const T, rank>& source, const scaled_view<fp8, rank, float>& target,
              const quantize_options& options) {
    quantize_arrays<fp8>(state_.executor(), source.size(), {source.size(), 1}, source.data(),
                         target.values.data(), target.scales, options, nearest_even{});
  }

  struct state {
    float input_scale;
    alignas(16) float weight_scale;  // as cuBLASLt likes its pointers
    std::int64_t clamped;
  };

  Products products_;
  buffer<state, Exec> state_;
  buffer<fp8, Exec> input_memory_;
  buffer<fp8, Exec> weight_memory_;
  scaled_view<fp8, rank, float> weights_;
};

}  // namespace lowprec::detail
