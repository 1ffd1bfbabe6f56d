// The matrix product.
#pragma once

#include <cstddef>
#include <string_view>

#include "lowprec/core/executor.hpp"
#include "lowprec/ops/doubles/gemm.hpp"
#include "lowprec/ops/machinery/checks.hpp"
#include "lowprec/ops/matmul.hpp"
#include "lowprec/ops/quantize/scaled.hpp"

namespace lowprec {
namespace detail {

// Whether a matrix is best read row by row.
template <class Matrix>
bool runs_along_rows(const Matrix& matrix) {
  if (matrix.stride(1) == 1 && matrix.extent(1) > 1) return true;
  if (matrix.stride(0) == 1 && matrix.extent(0) > 1) return false;
  return matrix.extent(0) == 1 || magnitude(matrix.stride(1)) <= magnitude(matrix.stride(0));
}

// A batch is `count` products of one shape. Each operand's matrices lie these strides apart.
struct batch_strides {
  index_t count = 1;
  index_t a = 0;
  index_t b = 0;
  index_t c = 0;
};

template <class T, std::size_t Rank>
array_view<T, 2> first_matrix(const array_view<T, Rank>& batch) {
  return {batch.data(),
          {batch.extent(Rank - 2), batch.extent(Rank - 1)},
          {batch.stride(Rank - 2), batch.stride(Rank - 1)}};
}

template <class T, std::size_t Rank>
index_t batch_stride(std::string_view name, const array_view<T, Rank>& operand, index_t count) {
  static_assert(Rank == 2 || Rank == 3, "lowprec: an operand of a batched gemm has rank 2 or 3");
  if (Rank == 2 || operand.extent(0) == 1) return 0;
  if (operand.extent(0) != count) {
    fail("gemm", name, " ", shape_text(operand), " must have 1 matrix, or ", count, " as c has");
  }
  return operand.stride(0);
}

template <class A, class B>
void check_depths(const A& a, const B& b) {
  if (a.extent(A::rank - 1) != b.extent(B::rank - 2)) {
    fail("gemm", "a ", shape_text(a), " must have as many columns as b ", shape_text(b),
         " has rows");
  }
}

struct fused_stage;

// A product that a CPU may run together with another, or with the stage that follows it.
template <class A, class B, class C, class Stage>
struct gemm_arguments {
  A a;
  B b;
  C c;
  Stage stage;
  bool b_is_int8;     // it is an `int8_operand`
  fused_stage* then;  // or null
};
template <class A, class B, class C, class Stage>
gemm_arguments(A, B, C, Stage, bool, fused_stage*) -> gemm_arguments<A, B, C, Stage>;

// Checks the arguments, and returns the epilogue together with its rounding.
template <bool InDouble = false, class Exec, class A, class B, class C, std::size_t Rank,
          class... Policies>
[[gnu::always_inline]] inline auto checked_gemm(const Exec& exec, const A& a, const B& b,
                                                const array_view<C, Rank>& c,
                                                const Policies&... policies) {
  if constexpr (!InDouble) check_element_types<C>();
  check_depths(a, b);
  if constexpr (Rank == 3) {
    check_shape("gemm", "c", c, {c.extent(0), a.extent(A::rank - 2), b.extent(B::rank - 1)});
  } else if (c.extent(0) != a.extent(0) || c.extent(1) != b.extent(1)) [[unlikely]] {
    check_shape("gemm", "c", c, {a.extent(0), b.extent(1)});
  }
  detail::check_operand("gemm", exec, "a", a, "c", c);
  detail::check_operand("gemm", exec, "b", b, "c", c);
  return checked_output_stage("gemm", exec, c, c.extent(Rank - 1), policies...);
}

template <class T, std::size_t Rank>
array_view<T, 2> matrix_at(const array_view<T, Rank>& batch, index_t offset) {
  const array_view<T, 2> first = first_matrix(batch);
  return {first.size() == 0 ? first.data() : first.data() + offset, first.shape(), first.strides()};
}

template <class Array>
concept holds_doubles = is_view<Array> && is_double<typename Array::element_type>;

// A product sums in double if any of its arrays holds doubles.
template <class Exec, class A, class B, class C, std::size_t Rank, class... Policies>
void gemm_in_double(const Exec& exec, const A& a, const B& b, const array_view<C, Rank>& c,
                    const batch_strides& batch, const Policies&... policies) {
  static_assert(is_view<A> && is_view<B>,
                "lowprec: a product in double takes plain views; convert or dequantize the others");
  check_real_types<C, typename A::element_type, typename B::element_type>();
  const auto stage = checked_gemm<true>(exec, a, b, c, policies...);
  for (index_t i = 0; c.size() > 0 && i < batch.count; ++i) {
    doubles::gemm(exec, matrix_at(with_any_strides(a), i * batch.a),
                  matrix_at(with_any_strides(b), i * batch.b), matrix_at(c, i * batch.c), stage,
                  i * c.extent(Rank - 2));
  }
}

}  // namespace detail

/// `c = epilogue(a * b)`, summed in fp32 and rounded once. Each matrix has its own element type and
/// any strides. The operands may be `packed` or `block_scaled`. If any matrix holds doubles, the
/// sums are doubles too.
template <class Matmul = as_stored, class Exec, detail::operand_of_rank<2> A,
          detail::operand_of_rank<2> B, class C, class Epilogue = axpby,
          class Rounding = nearest_even, class Overflow = no_saturate>
void gemm(const Exec& exec, const A& left, const B& right, const array_view<C, 2>& c,
          const Epilogue& epilogue = {}, const Rounding& rounding = {}, Overflow overflow = {}) {
  if constexpr (detail::holds_doubles<A> || detail::holds_doubles<B> || detail::is_double<C>) {
    detail::gemm_in_double(exec, left, right, c, {}, epilogue, rounding, overflow);
  } else {
    const auto a = detail::readable(left);
    const auto b = detail::readable(right);
    const auto stage = detail::checked_gemm(exec, a, b, c, epilogue, rounding, overflow);
    if (c.size() > 0) detail::backend_for<Matmul, Exec>::gemm(exec, a, b, c, stage);
  }
}

/// A product for each index of the first axis. An operand of one matrix, or of rank 2, serves all.
/// Epilogues and noise count the rows of `c` through the whole batch.
template <class Matmul = as_stored, class Exec, class A, std::size_t RankA, class B,
          std::size_t RankB, class C, class Epilogue = axpby, class Rounding = nearest_even,
          class Overflow = no_saturate>
void gemm(const Exec& exec, const array_view<A, RankA>& a, const array_view<B, RankB>& b,
          const array_view<C, 3>& c, const Epilogue& epilogue = {}, const Rounding& rounding = {},
          Overflow overflow = {}) {
  detail::check_real_types<C, A, B>();
  const index_t count = c.extent(0);
  const detail::batch_strides batch{count, detail::batch_stride("a", a, count),
                                    detail::batch_stride("b", b, count), c.stride(0)};
  if constexpr (detail::is_double<A> || detail::is_double<B> || detail::is_double<C>) {
    detail::gemm_in_double(exec, a, b, c, batch, epilogue, rounding, overflow);
  } else {
    const auto stage = detail::checked_gemm(exec, a, b, c, epilogue, rounding, overflow);
    if (c.size() == 0) return;
    detail::backend_for<Matmul, Exec>::gemm(exec, detail::readable(detail::first_matrix(a)),
                                            detail::readable(detail::first_matrix(b)),
                                            detail::first_matrix(c), stage, batch);
  }
}

/// A product with one or both operands `scaled`: per tensor, per row of `a` or per column of `b`.
template <class Matmul = as_stored, class Exec, class A, class B, class C, class Epilogue = axpby,
          class... Policies>
requires detail::either_scaled<A, B>
void gemm(const Exec& exec, const A& a, const B& b, const array_view<C, 2>& c,
          const Epilogue& epilogue = {}, const Policies&... policies) {
  gemm<Matmul>(exec, detail::values_of(a), detail::values_of(b), c,
               detail::rescaled(detail::checked_scales("gemm", exec, "a", a, 0, c),
                                detail::checked_scales("gemm", exec, "b", b, 1, c), epilogue),
               policies...);
}

}  // namespace lowprec
