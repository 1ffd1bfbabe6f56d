// The three products of a linear layer, behind an interface that a convolution shares.
//
//                    a    b    result
//   forward          x    w    y
//   input_gradient   dy   w    dx
//   weight_gradient  dy   x    dw
#pragma once

#include <cstddef>
#include <string_view>

#include "lowprec/ops/gemm.hpp"

namespace lowprec {

enum class product { forward, input_gradient, weight_gradient };

namespace detail {

struct matrix_products {
  static constexpr std::size_t rank = 2;

  template <class X, class W>
  static void output_shape(std::string_view name, const X& x, const W& w, index_t (&shape)[2]) {
    check_shape(name, "x", x, {x.extent(0), w.extent(1)});
    shape[0] = x.extent(0), shape[1] = w.extent(0);
  }

  template <product Which, class Matmul>
  static void multiply(const auto& exec, const auto& a, const auto& b, const auto& result,
                       const auto& epilogue) {
    if constexpr (Which == product::forward) {
      gemm<Matmul>(exec, a, transposed(b), result, epilogue);
    } else if constexpr (Which == product::input_gradient) {
      gemm<Matmul>(exec, a, b, result, epilogue);
    } else {
      gemm<Matmul>(exec, transposed(a), b, result, epilogue);
    }
  }

  static constexpr bool has_groups() { return false; }
};

// A product with its operands.
template <product Which, class Products, class A, class B>
struct bound_product {
  static constexpr product which = Which;
  // The axis of `a` that becomes the first axis of the result.
  static constexpr std::size_t outer_axis =
      Which == product::weight_gradient ? Products::rank - 1 : 0;

  Products products;
  A a;
  B b;

  template <class Matmul>
  void compute(const auto& exec, const auto& result, const auto& epilogue) const {
    products.template multiply<Which, Matmul>(exec, a, b, result, epilogue);
  }
};

template <product Which, class A, class B, class Products = matrix_products>
auto product_of(const A& a, const B& b, const Products& products = {}) {
  return bound_product<Which, Products, A, B>{products, a, b};
}

inline axpby epilogue_for(bool adds) { return {.beta = adds ? 1.0F : 0.0F}; }

}  // namespace detail
}  // namespace lowprec
