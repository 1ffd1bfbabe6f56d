// cuBLASLt's descriptors and its choice of algorithm, kept for each shape of product.
#pragma once

#include <cublasLt.h>

#include <atomic>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string_view>

#include "lowprec/core/integer.hpp"
#include "lowprec/cuda/errors.cuh"

namespace lowprec::detail::cuda::cublaslt {

inline void check(std::string_view call, cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail(call, cublasLtGetStatusString(status));
}

// cuBLASLt's fastest kernels need every row aligned to this many bytes. We promise it no more.
inline constexpr std::uint32_t alignment = 16;

// How cuBLAS stores a matrix: in contiguous columns.
struct matrix_shape {
  cudaDataType_t type;
  index_t rows;
  index_t columns;
  index_t leading;
  cublasOperation_t operation;  // turns what is stored into the operand
  index_t batch_stride = 0;
  bool has_scale = false;

  // NOLINTNEXTLINE(modernize-use-nullptr,readability-implicit-bool-conversion): in generated code
  auto operator<=>(const matrix_shape&) const = default;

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

// All that the choice of an algorithm depends on.
struct product_shape {
  matrix_shape a;
  matrix_shape b;
  matrix_shape c;
  index_t batch;
  bool has_bias;
  std::size_t max_workspace_bytes;

  // NOLINTNEXTLINE(modernize-use-nullptr,readability-implicit-bool-conversion): in generated code
  auto operator<=>(const product_shape&) const = default;
};

struct plan {
  cublasLtMatrixLayoutOpaque_t a;
  cublasLtMatrixLayoutOpaque_t b;
  cublasLtMatrixLayoutOpaque_t c;
  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatmulAlgo_t algorithm{};
  std::size_t workspace_bytes = 0;

  void set(cublasLtMatmulDescAttributes_t which, auto value) {
    check("cublasLtMatmulDescSetAttribute",
          cublasLtMatmulDescSetAttribute(&operation, which, &value, sizeof value));
  }

  void point_at(const void* bias, const void* a_scale, const void* b_scale) {
    if (bias != nullptr) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    if (a_scale != nullptr) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a_scale);
    if (b_scale != nullptr) set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, b_scale);
  }
};

inline cublasLtMatmulPreferenceOpaque_t preferences(std::uint64_t workspace_bytes) {
  cublasLtMatmulPreferenceOpaque_t made{};
  check("cublasLtMatmulPreferenceInit", cublasLtMatmulPreferenceInit(&made));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t which, auto value) {
    check("cublasLtMatmulPreferenceSetAttribute",
          cublasLtMatmulPreferenceSetAttribute(&made, which, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // cuBLASLt's other ways to split a sum round the pieces to the output's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto which :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(which, alignment);
  }
  return made;
}

// cuBLASLt on one device, for all threads and streams.
class library {
 public:
  // About 3 MB. A step has some dozens of shapes, and each length of a batch has its own.
  static constexpr std::size_t max_plans = 4096;

  explicit library(int device) {
    const device_scope scope(device);
    const outside_capture permitted;
    check("cublasLtCreate", cublasLtCreate(&handle_));
  }

  cublasLtHandle_t handle() const { return handle_; }

  // A copy, which the caller points at its own arrays. Nothing, if cuBLASLt has no kernel.
  std::optional<plan> plan_for(const product_shape& shape) {
    const std::lock_guard lock(mutex_);
    if (const auto known = plans_.find(shape); known != plans_.end()) return known->second;
    // A shape gets the same algorithm each time, so forgetting the plans changes no result.
    if (plans_.size() == max_plans) plans_.clear();
    return plans_.emplace(shape, make_plan(shape)).first->second;
  }

  // How many products it has run. Our kernel silently takes the rest, so tests look here.
  std::atomic<std::int64_t> products = 0;

 private:
  static bool is_short(const product_shape& shape) {
    const index_t depth = shape.a.operation == CUBLAS_OP_N ? shape.a.columns : shape.a.rows;
    return shape.batch * shape.c.rows * shape.c.columns < (index_t{1} << 35) / depth;
  }

  std::optional<plan> make_plan(product_shape shape) const {
    plan made{shape.a.layout(shape.batch), shape.b.layout(shape.batch),
              shape.c.layout(shape.batch)};
    check("cublasLtMatmulDescInit",
          cublasLtMatmulDescInit(&made.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    made.set(CUBLASLT_MATMUL_DESC_TRANSA, shape.a.operation);
    made.set(CUBLASLT_MATMUL_DESC_TRANSB, shape.b.operation);
    if (shape.has_bias) made.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    // The plan must suit any later pointers, so the heuristic sees the least aligned that can be.
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is not read
    const auto* const any = reinterpret_cast<const void*>(std::uintptr_t{alignment});
    made.point_at(shape.has_bias ? any : nullptr, shape.a.has_scale ? any : nullptr,
                  shape.b.has_scale ? any : nullptr);

    auto wishes = preferences(shape.max_workspace_bytes);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_, &made.operation, &made.a, &made.b, &made.c, &made.c, &wishes, 1, &best, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check("cublasLtMatmulAlgoGetHeuristic", status);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || found == 0) return std::nullopt;
    // So small a workspace is a counter of tiles, which a launch of its own must first clear. On an
    // H100 that takes 2 us, and a short product does not gain them back.
    constexpr std::size_t counter_bytes = 16;
    if (best.workspaceSize > 0 && best.workspaceSize <= counter_bytes && is_short(shape)) {
      shape.max_workspace_bytes = 0;
      if (auto simpler = make_plan(shape)) return simpler;
    }
    made.algorithm = best.algo;
    made.workspace_bytes = best.workspaceSize;
    return made;
  }

  cublasLtHandle_t handle_ = nullptr;
  std::mutex mutex_;
  std::map<product_shape, std::optional<plan>> plans_;
};

}  // namespace lowprec::detail::cuda::cublaslt
