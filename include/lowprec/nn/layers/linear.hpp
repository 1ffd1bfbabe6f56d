// The fully connected layer.
#pragma once

#include <string>

#include "lowprec/nn/machinery/affine.hpp"

namespace lowprec::nn {

struct linear_settings {
  bool bias = true;
  counter seed = 0;
  fp8_settings fp8 = {};
};

/// `y = x * transposed(weight) + bias`, for `x` of shape {rows, inputs}.
/// `forward` and the backward pass, `propagate`, are in affine.hpp.
template <class P, class Exec = parallel>
class linear : public detail::affine_layer<detail::matrix_products, P, Exec> {
  using base = detail::affine_layer<detail::matrix_products, P, Exec>;

 public:
  LOWPREC_DETAIL_SETUP linear(const std::string& name, extent inputs, extent outputs,
                              const linear_settings& settings = {}, const Exec& exec = {})
      : base(
            name, {},
            {name + ".weight",
             {detail::positive(name, "outputs", outputs), detail::positive(name, "inputs", inputs)},
             exec},
            settings) {}

  /// Shares its weights with another layer, such as an embedding.
  LOWPREC_DETAIL_SETUP linear(const std::string& name, parameter<P, 2, Exec>& tied,
                              const linear_settings& settings = {})
      : base(name, {}, {name + ".weight", tied}, settings) {}
};

}  // namespace lowprec::nn
