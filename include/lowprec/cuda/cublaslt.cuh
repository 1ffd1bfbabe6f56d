// The matrix product on cuBLASLt, where that can do the whole job and is the faster.
#pragma once

#include <cublasLt.h>

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "lowprec/cuda/runtime.cuh"
#include "lowprec/ops/gemm.hpp"

namespace lowprec::detail::cuda::cublaslt {

inline void check(std::string_view call, cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail(call, cublasLtGetStatusString(status));
}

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

// Its fastest kernels need this of every row, and we tell it no more.
inline constexpr std::uint32_t alignment = 16;

inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % alignment == 0;
}

// A matrix as cuBLAS stores one: in contiguous columns.
struct column_major {
  const void* data;
  cudaDataType_t type;
  index_t rows;
  index_t columns;
  index_t leading;
  cublasOperation_t operation;  // that makes it the view again
  const float* scale = nullptr;
  index_t batch_stride = 0;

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
    return column_major{
        stored.data(),    data_type<std::remove_const_t<T>>,    stored.extent(0), stored.extent(1),
        stored.stride(1), as_it_is ? CUBLAS_OP_N : CUBLAS_OP_T, nullptr,          batch_stride};
  }

  cublasLtMatrixLayoutOpaque_t layout(index_t batch) const {
    cublasLtMatrixLayoutOpaque_t made{};
    check("cublasLtMatrixLayoutInit",
          cublasLtMatrixLayoutInit(&made, type, static_cast<std::uint64_t>(rows),
                                   static_cast<std::uint64_t>(columns), leading));
    const auto set = [&](cublasLtMatrixLayoutAttribute_t which, auto value) {
      check("cublasLtMatrixLayoutSetAttribute",
            cublasLtMatrixLayoutSetAttribute(&made, which, &value, sizeof value));
    };
    if (batch > 1) {
      set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(batch));
      set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, std::int64_t{batch_stride});
    }
    return made;
  }
};

// The epilogues that it has. Its ReLU is left out, because nothing says that it keeps NaN.
struct finish {
  axpby scales;
  const void* bias = nullptr;
};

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
  }
  return std::nullopt;
}

inline cublasLtHandle_t handle_of(context& on) {
  if (!on.library_handle()) {
    cublasLtHandle_t made = nullptr;
    check("cublasLtCreate", cublasLtCreate(&made));
    on.library_handle() =
        std::shared_ptr<void>(made, [](cublasLtHandle_t handle) { (void)cublasLtDestroy(handle); });
  }
  return static_cast<cublasLtHandle_t>(on.library_handle().get());
}

inline cublasLtMatmulDescOpaque_t describe(const column_major& a, const column_major& b,
                                           const void* bias) {
  cublasLtMatmulDescOpaque_t made{};
  check("cublasLtMatmulDescInit", cublasLtMatmulDescInit(&made, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t which, auto value) {
    check("cublasLtMatmulDescSetAttribute",
          cublasLtMatmulDescSetAttribute(&made, which, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, a.operation);
  set(CUBLASLT_MATMUL_DESC_TRANSB, b.operation);
  if (a.scale != nullptr) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a.scale);
  if (b.scale != nullptr) set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, b.scale);
  if (bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }
  return made;
}

inline cublasLtMatmulPreferenceOpaque_t preferences(std::uint64_t workspace_bytes) {
  cublasLtMatmulPreferenceOpaque_t made{};
  check("cublasLtMatmulPreferenceInit", cublasLtMatmulPreferenceInit(&made));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t which, auto value) {
    check("cublasLtMatmulPreferenceSetAttribute",
          cublasLtMatmulPreferenceSetAttribute(&made, which, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // Its other ways to split a sum round the pieces to the output's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto which :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(which, alignment);
  }
  return made;
}

// A row-major result is the column-major product of the transposes, in the other order.
struct planned_result {
  void* data;
  column_major matrix;
  bool turns;
  finish then;
  index_t batch;
};

// Nothing, if the product is too small or the output does not suit.
template <class C, class Epilogue>
std::optional<planned_result> plan_result(const context& on, const array_view<C, 2>& c,
                                          index_t depth, const Epilogue& epilogue,
                                          const batch_strides& batch = {}) {
  // With less work for each multiprocessor, our kernel is done while the host consults cuBLASLt.
  constexpr index_t min_work = index_t{1} << 21;
  constexpr index_t max_batch = 65535;  // a grid's third axis
  const bool turns = c.stride(0) != 1;
  const auto matrix = column_major::of(turns ? transposed(c) : c, batch.c);
  const auto then = finish_for<C>(epilogue);
  if (depth < ceil_div(min_work * on.multiprocessors(), batch.count * c.size()) ||
      batch.count > max_batch || !matrix || !then || matrix->operation != CUBLAS_OP_N ||
      (!turns && then->bias != nullptr)) {
    return std::nullopt;
  }
  return planned_result{c.data(), *matrix, turns, *then, batch.count};
}

// c = a * b, unless it has no kernel for them.
inline bool multiply(context& on, const column_major& a, const column_major& b,
                     const planned_result& c, scratch workspace) {
  auto operation = describe(a, b, c.then.bias);
  auto wishes = preferences(workspace.bytes);
  auto a_layout = a.layout(c.batch);
  auto b_layout = b.layout(c.batch);
  auto c_layout = c.matrix.layout(c.batch);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_of(on), &operation, &a_layout, &b_layout, &c_layout,
                                     &c_layout, &wishes, 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check("cublasLtMatmulAlgoGetHeuristic", status);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || found == 0) return false;
  // The heuristic sees no pointer, so the product itself may still decline.
  const cublasStatus_t done =
      cublasLtMatmul(handle_of(on), &operation, &c.then.scales.alpha, a.data, &a_layout, b.data,
                     &b_layout, &c.then.scales.beta, c.data, &c_layout, c.data, &c_layout,
                     &best.algo, workspace.memory, workspace.bytes, on.stream());
  if (done != CUBLAS_STATUS_NOT_SUPPORTED) check("cublasLtMatmul", done);
  return done == CUBLAS_STATUS_SUCCESS;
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
  const auto result = plan_result(on, c, a.extent(1), stage.epilogue, batch);
  if (!result) return false;
  const auto left =
      result->turns ? column_major::of(transposed(b), batch.b) : column_major::of(a, batch.a);
  const auto right =
      result->turns ? column_major::of(transposed(a), batch.a) : column_major::of(b, batch.b);
  return left && right && on.with_workspace([&](void* workspace) {
    return multiply(on, *left, *right, *result, {workspace, on.workspace_bytes()});
  });
}

}  // namespace lowprec::detail::cuda::cublaslt
