// cuBLASLt by its manual: D = alpha * op(A) * op(B) + beta * C + a bias for each row, in columns.
#include <cublasLt.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "lowprec/numbers.hpp"

namespace {

// f(typed pointer)
template <class F>
auto with_type(cudaDataType_t type, const void* data, const F& f) {
  void* const memory = const_cast<void*>(data);
  if (type == CUDA_R_8F_E4M3) return f(static_cast<lowprec::float8_e4m3fn*>(memory));
  if (type == CUDA_R_8F_E5M2) return f(static_cast<lowprec::float8_e5m2*>(memory));
  if (type == CUDA_R_16F) return f(static_cast<lowprec::half*>(memory));
  return type == CUDA_R_16BF ? f(static_cast<lowprec::bfloat16*>(memory))
                             : f(static_cast<float*>(memory));
}

struct column_matrix {
  const void* data;
  cublasLtMatrixLayoutOpaque_t layout;
  cublasOperation_t operation = CUBLAS_OP_N;
  std::int64_t number = 0;  // within the batch

  std::int64_t rows() const { return operation == CUBLAS_OP_N ? layout.rows : layout.columns; }
  std::int64_t columns() const { return operation == CUBLAS_OP_N ? layout.columns : layout.rows; }
  std::int64_t offset(std::int64_t i, std::int64_t j) const {
    return number * layout.batch_stride +
           (operation == CUBLAS_OP_N ? i + j * layout.leading : j + i * layout.leading);
  }
  float at(std::int64_t i, std::int64_t j) const {
    return with_type(layout.type, data,
                     [&](const auto* values) -> float { return values[offset(i, j)]; });
  }
  void set(std::int64_t i, std::int64_t j, double value) const {
    with_type(layout.type, data, [&]<class T>(T* values) { values[offset(i, j)] = T(value); });
  }
};

// The manual's conditions for fp8. Other types have no scales.
bool are_supported(const column_matrix& a, const column_matrix& b, bool are_scaled) {
  if (a.layout.type < CUDA_R_8F_E4M3) return a.layout.type == b.layout.type && !are_scaled;
  const auto is_aligned = [](const column_matrix& each) {
    return each.layout.rows % 16 == 0 && each.layout.leading % 16 == 0 &&
           reinterpret_cast<std::uintptr_t>(each.data) % 16 == 0;
  };
  return a.operation == CUBLAS_OP_T && b.operation == CUBLAS_OP_N && is_aligned(a) &&
         is_aligned(b) && (a.layout.type == CUDA_R_8F_E4M3 || b.layout.type == CUDA_R_8F_E4M3);
}

bool suits(const cublasLtMatmulAlgo_t& algorithm, const cublasLtMatmulDescOpaque_t& now,
           const column_matrix& a, const column_matrix& b, const column_matrix& d) {
  const auto& then = algorithm.operation;
  return algorithm.layouts[0] == a.layout && algorithm.layouts[1] == b.layout &&
         algorithm.layouts[2] == d.layout && then.on_a == now.on_a && then.on_b == now.on_b &&
         then.epilogue == now.epilogue && (then.a_scale == nullptr) == (now.a_scale == nullptr) &&
         (then.b_scale == nullptr) == (now.b_scale == nullptr);
}

double scale_at(const float* scale) { return scale != nullptr ? double{*scale} : 1; }

template <class T>
cublasStatus_t set_from(T& field, const void* value, std::size_t bytes) {
  if (bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "an invalid value"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  model::count_call();
  *handle = new cublasLtContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  model::count_call();
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutInit(cublasLtMatrixLayout_t layout, cudaDataType_t type,
                                        std::uint64_t rows, std::uint64_t columns,
                                        std::int64_t leading) {
  model::count_call();
  *layout = {type, static_cast<std::int64_t>(rows), static_cast<std::int64_t>(columns), leading};
  return leading >= layout->rows ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t which,
                                                const void* value, std::size_t bytes) {
  model::count_call();
  return which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? set_from(layout->batch, value, bytes)
                                                     : set_from(layout->batch_stride, value, bytes);
}

cublasStatus_t cublasLtMatmulDescInit(cublasLtMatmulDesc_t operation, cublasComputeType_t /*sums*/,
                                      cudaDataType_t /*scales*/) {
  model::count_call();
  *operation = {};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t which,
                                              const void* value, std::size_t bytes) {
  model::count_call();
  switch (which) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return set_from(operation->on_a, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return set_from(operation->on_b, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return set_from(operation->a_scale, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return set_from(operation->b_scale, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return set_from(operation->epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return set_from(operation->bias, value, bytes);
  }
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulPreferenceInit(cublasLtMatmulPreference_t /*wishes*/) {
  model::count_call();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void* value, std::size_t bytes) {
  model::count_call();
  if (which == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return set_from(wishes->max_workspace_bytes, value, bytes);
  return bytes == 4 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t wishes, int /*wanted*/, cublasLtMatmulHeuristicResult_t* results,
    int* found) {
  model::count_call();
  const auto bytes =
      std::min<std::size_t>(model::machine().wanted_workspace_bytes, wishes->max_workspace_bytes);
  *results = {{{*a, *b, *d}, *operation, bytes}, bytes};
  *found = 1;
  return model::is_to_fail("cublasLtMatmulAlgoGetHeuristic") ? CUBLAS_STATUS_NOT_SUPPORTED
                                                             : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              std::size_t workspace_bytes, cudaStream_t stream) {
  model::count_call();
  column_matrix left{a, *a_layout, operation->on_a};
  column_matrix right{b, *b_layout, operation->on_b};
  column_matrix old{c, *c_layout};
  column_matrix result{d, *d_layout};
  const column_matrix bias{
      operation->epilogue == CUBLASLT_EPILOGUE_BIAS ? operation->bias : nullptr, *d_layout};
  const float* const a_scale = operation->a_scale;
  const float* const b_scale = operation->b_scale;
  if (!suits(*algorithm, *operation, left, right, result) ||
      workspace_bytes < algorithm->workspace_bytes ||
      reinterpret_cast<std::uintptr_t>(workspace) % 256 != 0) {
    model::fault("cuBLASLt's algorithm was chosen for another product or workspace");
  }
  if (model::is_to_fail("cublasLtMatmul") ||
      !are_supported(left, right, a_scale != nullptr || b_scale != nullptr) ||
      left.columns() != right.rows() || left.rows() != result.rows() ||
      right.columns() != result.columns() || a_layout->batch != d_layout->batch ||
      b_layout->batch != d_layout->batch ||
      (reinterpret_cast<std::uintptr_t>(a_scale) | reinterpret_cast<std::uintptr_t>(b_scale)) %
              16 !=
          0) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  if (std::exchange(model::machine().declining_call, "") == "cublasLtMatmul")
    return CUBLAS_STATUS_NOT_SUPPORTED;

  ++model::machine().library_products;
  model::machine().library_workspace = workspace;
  const double on_sum = *static_cast<const float*>(alpha);
  const double on_old = *static_cast<const float*>(beta);
  const auto multiply = [=, used_bytes = algorithm->workspace_bytes]() mutable {
    if (used_bytes > 0) std::memset(workspace, 0xff, used_bytes);
    for (std::int64_t row = 0; row < result.layout.batch * result.rows(); ++row) {
      const std::int64_t i = row % result.rows();
      left.number = right.number = old.number = result.number = row / result.rows();
      for (std::int64_t j = 0; j < result.columns(); ++j) {
        double sum = 0;
        for (std::int64_t k = 0; k < left.columns(); ++k)
          sum += double{left.at(i, k)} * double{right.at(k, j)};
        result.set(i, j,
                   on_sum * scale_at(a_scale) * scale_at(b_scale) * sum +
                       (on_old != 0 ? on_old * double{old.at(i, j)} : 0) +
                       (bias.data != nullptr ? double{bias.at(i, 0)} : 0));
      }
    }
  };
  model::enqueue(stream, multiply, "cuBLASLt");
  return CUBLAS_STATUS_SUCCESS;
}
