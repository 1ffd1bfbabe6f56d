// The matrix product on cuBLASLt, where that can do the whole job and is the faster.
#pragma once

#include <cublasLt.h>

#include <concepts>
#include <cstdint>
#include <optional>

#include "lowprec/cuda/cublaslt_plans.cuh"
#include "lowprec/cuda/runtime.cuh"
#include "lowprec/ops/gemm.hpp"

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

inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % alignment == 0;
}

struct column_major {
  const void* data;
  matrix_shape shape;
  const float* scale = nullptr;

  template <class T>
  static std::optional<column_major> of(const array_view<T, 2>& matrix, index_t batch_stride) {
    const bool as_it_is = matrix.stride(0) == 1;
    const array_view<T, 2> stored = as_it_is ? matrix : transposed(matrix);
    constexpr index_t most = 0x7fffffff;
    if (stored.stride(0) != 1 || stored.stride(1) < stored.extent(0) || stored.stride(1) > most ||
        stored.extent(1) > most || stored.stride(1) * index_t{sizeof(T)} % alignment != 0 ||
        !is_aligned(stored.data()) || batch_stride < 0 ||
        batch_stride * index_t{sizeof(T)} % alignment != 0) {
      return std::nullopt;
    }
    return column_major{stored.data(),
                        {data_type<std::remove_const_t<T>>, stored.extent(0), stored.extent(1),
                         stored.stride(1), as_it_is ? CUBLAS_OP_N : CUBLAS_OP_T, batch_stride}};
  }
};

// The epilogues that it has. Its ReLU is left out, because nothing says that it keeps NaN.
struct finish {
  axpby scales;
  const void* bias = nullptr;
};

template <class Epilogue>
inline constexpr bool is_optional_bias = false;
template <class T>
inline constexpr bool is_optional_bias<optional_bias<T>> = true;

template <class C, class Epilogue>
std::optional<finish> finish_for(const Epilogue& epilogue) {
  if constexpr (std::same_as<Epilogue, axpby>) {
    // With alpha at zero, BLAS need not read the operands, and would miss their NaN.
    if (epilogue.alpha != 0) return finish{epilogue};
  } else if constexpr (std::same_as<Epilogue, bias<C>> ||
                       std::same_as<Epilogue, optional_bias<C>>) {
    if (epilogue.values.size() == 0) return finish{};
    if (epilogue.values.stride(0) == 1 && is_aligned(epilogue.values.data()))
      return finish{{}, epilogue.values.data()};
  } else if constexpr (is_optional_bias<Epilogue>) {
    if (epilogue.values.size() == 0) return finish{};
  }
  return std::nullopt;
}

// A row-major result is the column-major product of the transposes, in the other order.
struct planned_result {
  void* data;
  column_major matrix;
  bool turns;
  finish then;
  index_t batch;

  product_shape of(const matrix_shape& a, const matrix_shape& b,
                   std::size_t max_workspace_bytes) const {
    return {a, b, matrix.shape, batch, then.bias != nullptr, max_workspace_bytes};
  }
};

// Nothing, if the product has under `min_work` multiply-adds or the output does not suit.
template <class C, class Epilogue>
std::optional<planned_result> plan_result(index_t min_work, const array_view<C, 2>& c,
                                          index_t depth, const Epilogue& epilogue,
                                          const batch_strides& batch = {}) {
  constexpr index_t max_batch = 65535;  // a grid's third axis
  const bool turns = c.stride(0) != 1;
  const auto matrix = column_major::of(turns ? transposed(c) : c, batch.c);
  const auto then = finish_for<C>(epilogue);
  if (depth < ceil_div(min_work, batch.count * c.size()) || batch.count > max_batch || !matrix ||
      !then || matrix->shape.operation != CUBLAS_OP_N || (!turns && then->bias != nullptr)) {
    return std::nullopt;
  }
  return planned_result{c.data(), *matrix, turns, *then, batch.count};
}

// c = a * b. The heuristic saw no real pointer, so the product itself may still decline.
inline bool multiply(const context& on, library& lt, plan& chosen, const column_major& a,
                     const column_major& b, const planned_result& c, void* workspace) {
  chosen.point_at(c.then.bias, a.scale, b.scale);
  const cublasStatus_t done =
      cublasLtMatmul(lt.handle(), &chosen.operation, &c.then.scales.alpha, a.data, &chosen.a,
                     b.data, &chosen.b, &c.then.scales.beta, c.data, &chosen.c, c.data, &chosen.c,
                     &chosen.algorithm, workspace, chosen.workspace_bytes, on.stream());
  if (done == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  check("cublasLtMatmul", done);
  ++lt.products;
  return true;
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
  // On an H100 its kernels are the faster at any size, but a call takes the host 3 us longer than a
  // launch of ours. Under this size they save too little to make up for that.
  constexpr index_t min_work = index_t{1} << 22;
  const auto result = plan_result(min_work, c, a.extent(1), stage.epilogue, batch);
  if (!result) return false;
  const auto left =
      result->turns ? column_major::of(transposed(b), batch.b) : column_major::of(a, batch.a);
  const auto right =
      result->turns ? column_major::of(transposed(a), batch.a) : column_major::of(b, batch.b);
  if (!left || !right) return false;
  auto& lt = on.shared<library>();
  auto chosen = lt.plan_for(result->of(left->shape, right->shape, on.workspace_bytes()));
  return chosen && on.with_scratch(chosen->workspace_bytes, [&](void* workspace) {
    return multiply(on, lt, *chosen, *left, *right, *result, workspace);
  });
}

}  // namespace lowprec::detail::cuda::cublaslt
