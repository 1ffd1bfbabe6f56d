// The matrix product on cuBLASLt, where that can do the whole job and is the faster.
#pragma once

#include <cublasLt.h>

#include <concepts>
#include <cstddef>
#include <optional>
#include <utility>

#include "lowprec/cuda/cublaslt_plans.cuh"
#include "lowprec/cuda/runtime.cuh"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/ops/machinery/rows.hpp"

namespace lowprec::detail::cuda::cublaslt {

template <class T>
inline constexpr cudaDataType_t data_type = CUDA_R_32F;
template <>
inline constexpr cudaDataType_t data_type<half> = CUDA_R_16F;
template <>
inline constexpr cudaDataType_t data_type<bfloat16> = CUDA_R_16BF;
template <>
inline constexpr cudaDataType_t data_type<float8_e4m3fn> = CUDA_R_8F_E4M3;
template <>
inline constexpr cudaDataType_t data_type<float8_e5m2> = CUDA_R_8F_E5M2;

// An operand that cuBLASLt reads where it lies, so `multiply` has nothing to stage.
struct column_major {
  static constexpr std::size_t staged_bytes = 0;

  const void* data;
  matrix_shape shape;
  const float* scale = nullptr;

  column_major staged(const context& /*on*/, std::byte* /*memory*/) const { return *this; }

  template <class T>
  static std::optional<column_major> of(const array_view<T, 2>& matrix, index_t batch_stride) {
    const bool as_it_is = matrix.stride(0) == 1;
    const array_view<T, 2> stored = as_it_is ? matrix : transposed(matrix);
    constexpr index_t most = 0x7fffffff;
    if (stored.stride(0) != 1 || stored.stride(1) < stored.extent(0) || stored.stride(1) > most ||
        stored.extent(1) > most || stored.stride(1) * index_t{sizeof(T)} % alignment != 0 ||
        !are_aligned(stored.data()) || batch_stride < 0 ||
        batch_stride * index_t{sizeof(T)} % alignment != 0) {
      return std::nullopt;
    }
    return column_major{stored.data(),
                        {data_type<std::remove_const_t<T>>, stored.extent(0), stored.extent(1),
                         stored.stride(1), as_it_is ? CUBLAS_OP_N : CUBLAS_OP_T, batch_stride}};
  }
};

// Where the product goes, and its epilogue. cuBLASLt's ReLU is not used, since it may drop a NaN.
struct result {
  void* data;
  matrix_shape shape;
  // A row-major result is the column-major product of the transposes, in the other order.
  bool is_transposed;
  index_t batch;
  float_factors scales = {};
  const void* bias = nullptr;
};

template <class Epilogue>
inline constexpr bool is_optional_bias = false;
template <class T>
inline constexpr bool is_optional_bias<optional_bias<T>> = true;

// Nothing, if the product has under `min_work` multiply-adds, or cuBLASLt cannot write this output
// or apply this epilogue.
template <class C, class Epilogue>
std::optional<result> result_for(index_t min_work, const array_view<C, 2>& c, index_t depth,
                                 const Epilogue& epilogue, const batch_strides& batch = {}) {
  constexpr index_t max_batch = 65535;  // a grid's third axis
  const bool is_transposed = c.stride(0) != 1;
  const auto matrix = column_major::of(is_transposed ? transposed(c) : c, batch.c);
  if (depth < ceil_div(min_work, batch.count * c.size()) || batch.count > max_batch || !matrix ||
      matrix->shape.operation != CUBLAS_OP_N) {
    return std::nullopt;
  }
  result made{c.data(), matrix->shape, is_transposed, batch.count};
  if constexpr (std::same_as<Epilogue, axpby>) {
    made.scales = float_factors::of(epilogue);
    // With alpha at zero, BLAS need not read the operands, and would miss their NaN.
    if (made.scales.alpha != 0) return made;
  } else if constexpr (std::same_as<Epilogue, bias<C>> || is_optional_bias<Epilogue>) {
    const auto& values = epilogue.values;
    if (values.size() == 0) return made;
    made.bias = values.data();
    if (std::same_as<decltype(values.data()), const C*> && is_transposed && values.stride(0) == 1 &&
        are_aligned(values.data())) {
      return made;
    }
  }
  return std::nullopt;
}

// c = a * b. Says whether cuBLASLt took it. An operand may first copy itself to scratch memory.
template <class Operand>
bool multiply(context& on, const Operand& a, const Operand& b, const result& c) {
  const std::size_t copies = a.staged_bytes + b.staged_bytes;
  const auto room = on.workspace_beside(copies);
  if (!room) return false;
  auto& lt = on.shared<library>();
  const product_shape shape{a.shape, b.shape, c.shape, c.batch, c.bias != nullptr, *room};
  auto chosen = lt.plan_for(shape);
  return chosen && on.with_scratch(copies + chosen->workspace_bytes, [&](void* scratch) {
    auto* const memory = static_cast<std::byte*>(scratch);
    const column_major right = b.staged(on, memory + a.staged_bytes);
    const column_major left = a.staged(on, memory);
    chosen->point_at(c.bias, left.scale, right.scale);
    const cublasStatus_t status = cublasLtMatmul(
        lt.handle(), &chosen->operation, &c.scales.alpha, left.data, &chosen->a, right.data,
        &chosen->b, &c.scales.beta, c.data, &chosen->c, c.data, &chosen->c, &chosen->algorithm,
        memory + copies, chosen->workspace_bytes, on.stream());
    // The heuristic saw no real pointer, so the product itself may still decline.
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    check("cublasLtMatmul", status);
    ++lt.products;
    return true;
  });
}

template <class T>
concept has_dense_kernels =
    std::same_as<T, float> || std::same_as<T, half> || std::same_as<T, bfloat16>;

// Says whether it took the product.
template <has_dense_kernels T, class C, class Epilogue>
requires std::same_as<C, T> || std::same_as<C, float>
bool try_gemm(context& on, const array_view<const T, 2>& a, const array_view<const T, 2>& b,
              const array_view<C, 2>& c,
              const output_stage<Epilogue, nearest_even, no_saturate>& stage,
              const batch_strides& batch = {}) {
  // On an H100 cuBLASLt's kernels beat ours at any size, but a call takes the host 3 us longer than
  // a launch of ours. Under this size they save too little to make up for that.
  constexpr index_t min_work = index_t{1} << 22;
  const auto to = result_for(min_work, c, a.extent(1), stage.epilogue, batch);
  if (!to) return false;
  auto left = column_major::of(to->is_transposed ? transposed(a) : a, batch.a);
  auto right = column_major::of(to->is_transposed ? transposed(b) : b, batch.b);
  if (to->is_transposed) std::swap(left, right);
  return left && right && multiply(on, *left, *right, *to);
}

}  // namespace lowprec::detail::cuda::cublaslt
