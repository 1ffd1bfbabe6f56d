// The fully connected layer.
#pragma once

#include <string>
#include <string_view>

#include "lowprec/nn/affine.hpp"
#include "lowprec/ops/gemm.hpp"

namespace lowprec {
namespace detail {

template <class P>
struct matrix_products {
  static constexpr std::size_t rank = 2;

  template <class X, class W>
  static void output_shape(std::string_view name, const X& x, const W& w, index_t (&shape)[2]) {
    check_shape(name, "x", x, {x.extent(0), w.extent(1)});
    shape[0] = x.extent(0);
    shape[1] = w.extent(0);
  }

  template <class Matmul = arithmetic_of<P>>
  static void forward(const auto& exec, const auto& x, const auto& w, const auto& y,
                      const auto& epilogue) {
    gemm<Matmul>(exec, x, transposed(w), y, epilogue);
  }

  template <class Matmul = arithmetic_of<P>>
  static void backward_data(const auto& exec, const auto& dy, const auto& w, const auto& dx,
                            axpby epilogue) {
    gemm<Matmul>(exec, dy, w, dx, epilogue);
  }

  template <class Matmul = arithmetic_of<P>>
  static void backward_weights(const auto& exec, const auto& x, const auto& dy, const auto& dw,
                               axpby epilogue) {
    gemm<Matmul>(exec, transposed(dy), x, dw, epilogue);
  }
};

}  // namespace detail

namespace nn {

struct linear_settings {
  bool bias = true;
  counter seed = 0;
  fp8_settings fp8 = {};
};

/// `y = x * transposed(weight) + bias`, for `x` of shape {rows, inputs}.
/// `forward` and the backward pass, `propagate`, are in affine.hpp.
template <class P, class Exec = parallel>
class linear : public detail::affine_layer<detail::matrix_products<P>, P, Exec> {
  using base = detail::affine_layer<detail::matrix_products<P>, P, Exec>;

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

}  // namespace nn
}  // namespace lowprec
