// `gemm` with a vector on one side.
#pragma once

#include <concepts>

#include "lowprec/ops/gemm.hpp"

namespace lowprec {
namespace detail {

template <class T>
array_view<T, 2> as_row(const array_view<T, 1>& vector) {
  return {vector.data(), {1, vector.extent(0)}, {vector.extent(0), vector.stride(0)}};
}

// Through any scales.
template <class Matrix>
const auto& shape_of(const Matrix& matrix) {
  if constexpr (requires { matrix.shape(); }) {
    return matrix.shape();
  } else {
    return shape_of(matrix.values);
  }
}

template <class T>
concept not_a_vector = !requires {
  requires T::rank == 1;
};

}  // namespace detail

/// `y = epilogue(x * b)` for vectors `x` and `y`, which count as one row each.
template <class Matmul = as_stored, class Exec, class X, detail::not_a_vector B, class Y,
          class Epilogue = axpby, class Rounding = nearest_even, class Overflow = no_saturate>
void gemm(const Exec& exec, const array_view<X, 1>& x, const B& b, const array_view<Y, 1>& y,
          const Epilogue& epilogue = {}, const Rounding& rounding = {}, Overflow overflow = {}) {
  if constexpr (std::same_as<Matmul, as_stored>) {  // a prepacked `b` takes no arithmetic
    gemm(exec, detail::as_row(x), b, detail::as_row(y), epilogue, rounding, overflow);
  } else {
    gemm<Matmul>(exec, detail::as_row(x), b, detail::as_row(y), epilogue, rounding, overflow);
  }
}

/// `y = epilogue(a * x)`. Here too an epilogue sees `y` as one row, so a `bias` has a value for
/// each of its elements.
template <class Matmul = as_stored, class Exec, detail::not_a_vector A, class X, class Y,
          class Epilogue = axpby, class Rounding = nearest_even, class Overflow = no_saturate>
void gemm(const Exec& exec, const A& a, const array_view<X, 1>& x, const array_view<Y, 1>& y,
          const Epilogue& epilogue = {}, const Rounding& rounding = {}, Overflow overflow = {}) {
  const auto& shape = detail::shape_of(a);
  if (x.extent(0) != shape[1] || y.extent(0) != shape[0]) {
    detail::fail("gemm", "a ", detail::list_text(shape), " needs an x of length ", shape[1],
                 " and a y of length ", shape[0], ", not ", x.extent(0), " and ", y.extent(0));
  }
  gemm<Matmul>(exec, x, transposed(a), y, epilogue, rounding, overflow);
}

}  // namespace lowprec
