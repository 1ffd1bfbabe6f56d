// A calibrated layer's forward pass in fp8: the input's scale is fixed, and the weights are
// quantised only when they may have changed.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lowprec/nn/parameter.hpp"
#include "lowprec/ops/linear/products.hpp"
#include "lowprec/ops/quantize/quantize.hpp"

namespace lowprec::detail {

template <class Products, class P, class Exec>
class calibrated_fp8 {
  static constexpr std::size_t rank = Products::rank;
  using weights = nn::parameter<P, rank, Exec>;
  using fp8 = float8_e4m3fn;
  using input = array_view<const typename P::activation, rank>;
  using output = array_view<typename P::activation, rank>;
  using epilogue = optional_bias<typename P::weight>;
  using function = void(calibrated_fp8&, const input&, const weights&, const output&,
                        const epilogue&);

 public:
  calibrated_fp8(const Products& products, const weights& weight, float input_scale)
      : forward(&run),
        products_(products),
        state_(cell(weight.executor(), state{input_scale, 1, 0})),
        input_memory_(0, weight.executor()),
        weight_memory_(0, weight.executor()),
        weights_(scaled(weight_memory_.shaped(weight.shape()), &state_.data()->weight_scale)),
        stamp_(weight.stamp()) {
    narrow(weight.values(), weights_, {});
  }

  // `run` is called through this pointer, so that only a program that calls `freeze_to_fp8`
  // compiles the fp8 product.
  function* const forward;

  std::int64_t clamped() const { return fetch(state_.executor(), &state_.data()->clamped); }

 private:
  static void run(calibrated_fp8& self, const input& x, const weights& weight, const output& y,
                  const epilogue& bias) {
    if (weight.may_differ_from(self.stamp_)) self.narrow(weight.values(), self.weights_, {});
    self.stamp_ = weight.stamp();
    state* const own = self.state_.data();
    const auto narrowed = scaled(self.input_memory_.shaped(x.shape()), &own->input_scale);
    self.narrow(x, narrowed, {.scales = scaling::given, .clamped = &own->clamped});
    self.products_.template multiply<product::forward, arithmetic_of<P>>(
        weight.executor(), narrowed, self.weights_, y, bias);
  }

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
  version_stamp stamp_;
};

}  // namespace lowprec::detail
