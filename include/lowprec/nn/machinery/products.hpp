// The three products of a linear layer and of a convolution, behind one interface.
//
//                    a    b    result
//   forward          x    w    y
//   input_gradient   dy   w    dx
//   weight_gradient  dy   x    dw
#pragma once

#include <cstddef>
#include <string_view>

#include "lowprec/ops/conv.hpp"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/train/diagnostics/product_errors.hpp"

namespace lowprec::detail {

struct matrix_products {
  static constexpr std::size_t rank = 2;

  template <class X, class W>
  static void output_shape(std::string_view name, const X& x, const W& w, index_t (&shape)[2]) {
    check_shape(name, "x", x, {x.extent(0), w.extent(1)});
    shape[0] = x.extent(0);
    shape[1] = w.extent(0);
  }

  template <nn::product Which, class Matmul>
  static void multiply(const auto& exec, const auto& a, const auto& b, const auto& result,
                       const auto& epilogue) {
    if constexpr (Which == nn::product::forward) {
      gemm<Matmul>(exec, a, transposed(b), result, epilogue);
    } else if constexpr (Which == nn::product::input_gradient) {
      gemm<Matmul>(exec, a, b, result, epilogue);
    } else {
      gemm<Matmul>(exec, transposed(a), b, result, epilogue);
    }
  }

  static constexpr bool has_groups() { return false; }
};

struct convolution_products {
  static constexpr std::size_t rank = 4;
  conv2d_options options;

  template <class X, class W>
  void output_shape(std::string_view name, const X& x, const W& w, index_t (&shape)[4]) const {
    const conv_geometry geometry = checked_geometry(name, x, w, options);
    shape[0] = x.extent(0), shape[1] = geometry.vertical.positions;
    shape[2] = geometry.horizontal.positions, shape[3] = w.extent(0);
  }

  template <nn::product Which, class Matmul>
  void multiply(const auto& exec, const auto& a, const auto& b, const auto& result,
                const auto& epilogue) const {
    if constexpr (Which == nn::product::forward) {
      conv2d<Matmul>(exec, a, b, result, options, epilogue);
    } else if constexpr (Which == nn::product::input_gradient) {
      conv2d_backward_data<Matmul>(exec, a, b, result, options, epilogue);
    } else {
      conv2d_backward_weights<Matmul>(exec, b, a, result, options, epilogue);
    }
  }

  bool has_groups() const { return options.groups > 1; }
};

// A product with its operands.
template <nn::product Which, class Products, class A, class B>
struct bound_product {
  static constexpr nn::product which = Which;
  // The axis of `a` that becomes the first axis of the result.
  static constexpr std::size_t outer_axis =
      Which == nn::product::weight_gradient ? Products::rank - 1 : 0;

  Products products;
  A a;
  B b;

  template <class Matmul>
  void compute(const auto& exec, const auto& result, const auto& epilogue) const {
    products.template multiply<Which, Matmul>(exec, a, b, result, epilogue);
  }
};

template <nn::product Which, class Products, class A, class B>
bound_product<Which, Products, A, B> product_of(const Products& products, const A& a, const B& b) {
  return {products, a, b};
}

inline axpby epilogue_for(bool adds) { return {.beta = adds ? 1.0F : 0.0F}; }

}  // namespace lowprec::detail
