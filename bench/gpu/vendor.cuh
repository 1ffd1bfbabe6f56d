// cuBLASLt at its best: described once, with every kernel that it suggests on offer.
#pragma once

#include <cublasLt.h>

#include <concepts>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>

#include "gpu/device_work.cuh"

namespace gpu_bench {

inline void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasLtGetStatusString(status));
}

// c = a * transposed(b), all row-major. To cuBLAS that is transposed(b) * a, in columns.
class vendor_gemm {
 public:
  using candidate = cublasLtMatmulHeuristicResult_t;

  template <class In, class Out>
  vendor_gemm(const lp::gpu& gpu, std::int64_t m, std::int64_t n, std::int64_t k, const In* a,
              const In* b, Out* c)
      : workspace_(32 << 20, gpu),
        a_(a),
        b_(b),
        c_(c),
        a_layout_(columns_of<In>(k, m)),
        b_layout_(columns_of<In>(k, n)),
        c_layout_(columns_of<Out>(n, m)) {
    cublasLtHandle_t made = nullptr;
    check(cublasLtCreate(&made));
    handle_.reset(made);
    const cublasOperation_t transposed = CUBLAS_OP_T;
    check(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    check(cublasLtMatmulDescSetAttribute(&operation_, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                         sizeof transposed));
  }

  // Not a vector, because one of this unnamed C struct crashes nvcc 13.0.
  std::span<const candidate> candidates() {
    const std::uint64_t bytes = workspace_.bytes();
    cublasLtMatmulPreferenceOpaque_t wishes{};
    check(cublasLtMatmulPreferenceInit(&wishes));
    check(cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                               &bytes, sizeof bytes));

    int count = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle_.get(), &operation_, &b_layout_, &a_layout_,
                                         &c_layout_, &c_layout_, &wishes, max_candidates, found_,
                                         &count));
    return {found_, found_ + count};
  }

  void run(const candidate& kernel) {
    const float alpha = 1;
    const float beta = 0;
    check(cublasLtMatmul(handle_.get(), &operation_, &alpha, b_, &b_layout_, a_, &a_layout_, &beta,
                         c_, &c_layout_, c_, &c_layout_, &kernel.algo, workspace_.data(),
                         workspace_.bytes(), workspace_.executor().stream()));
  }

 private:
  static constexpr int max_candidates = 8;

  template <class T>
  static cublasLtMatrixLayoutOpaque_t columns_of(std::int64_t rows, std::int64_t columns) {
    cudaDataType_t type = CUDA_R_32F;
    if constexpr (std::same_as<T, lp::bfloat16>) type = CUDA_R_16BF;
    if constexpr (std::same_as<T, lp::float8_e4m3fn>) type = CUDA_R_8F_E4M3;
    cublasLtMatrixLayoutOpaque_t layout{};
    check(cublasLtMatrixLayoutInit(&layout, type, static_cast<std::uint64_t>(rows),
                                   static_cast<std::uint64_t>(columns), rows));
    return layout;
  }

  std::unique_ptr<cublasLtContext, decltype(&cublasLtDestroy)> handle_{nullptr, cublasLtDestroy};
  lp::buffer<char, lp::gpu> workspace_;
  const void* a_;
  const void* b_;
  void* c_;
  cublasLtMatrixLayoutOpaque_t a_layout_;
  cublasLtMatrixLayoutOpaque_t b_layout_;
  cublasLtMatrixLayoutOpaque_t c_layout_;
  cublasLtMatmulDescOpaque_t operation_{};
  candidate found_[max_candidates]{};
};

}  // namespace gpu_bench
