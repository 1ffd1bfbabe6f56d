// Products of dense, aligned matrices, which take a GPU's fastest paths.
#pragma once

#include <cstdint>

#include "lowprec/cuda/cublaslt_plans.cuh"
#include "support/products.hpp"

namespace test {

// Of a ragged square with large tiles enough for the multiprocessors that the tests assume.
inline constexpr index_t busy_side = 136;

// How many products cuBLASLt ran during `work`.
template <class Work>
std::int64_t products_on_cublaslt(const Work& work) {
  namespace cuda = lp::detail::cuda;
  const auto& products = cuda::context(nullptr).shared<cuda::cublaslt::library>().products;
  const std::int64_t before = products;
  work();
  return products - before;
}

// By column if the lowest bit of `transposes` is set.
template <class T>
lp::array_view<T, 2> stored_matrix(vector<T>& memory, index_t rows, index_t columns,
                                   unsigned transposes) {
  return (transposes & 1U) != 0 ? lp::transposed(lp::view(memory.data(), columns, rows))
                                : lp::view(memory.data(), rows, columns);
}

// Bits 0, 1 and 2 of `transposes` say which of A, B and C are stored by column.
template <class In, class Out>
void try_aligned_gemm(const executor& exec, index_t m, index_t n, index_t k, unsigned transposes,
                      float beta = 0) {
  random draw(transposes);
  auto a = draw.values<In>(m * k);
  auto b = draw.values<In>(k * n);
  auto c = draw.values<Out>(m * n);
  check_gemm(exec, stored_matrix(a, m, k, transposes), stored_matrix(b, k, n, transposes >> 1U),
             stored_matrix(c, m, n, transposes >> 2U), beta);
}

// The same in fp8 under per-tensor scales. The values are whole and small, so that all sums are
// exact, even on fp8 tensor cores. It must be large enough for cuBLASLt.
inline void try_fp8_gemm(index_t m, index_t n, index_t k, unsigned transposes) {
  random draw(transposes);
  auto a = filled<lp::float8_e5m2>(m * k, 0);
  auto b = filled<lp::float8_e4m3fn>(k * n, 0);
  auto c = filled<lp::bfloat16>(m * n, nan);
  for (auto& each : a) each = lp::float8_e5m2(draw.between(-2, 2));
  for (auto& each : b) each = lp::float8_e4m3fn(draw.between(-2, 2));
  const auto left = stored_matrix(a, m, k, transposes);
  const auto right = stored_matrix(b, k, n, transposes >> 1U);
  const auto result = stored_matrix(c, m, n, transposes >> 2U);
  std::vector<exact_sum> sums(c.size());
  for (index_t i = 0; i < m * n; ++i) {
    for (index_t p = 0; p < k; ++p) sums.begin()[i].add(left(i / n, p) * 2.0F, right(p, i % n));
  }
  const vector<float> scales = {8, 0.25F};
  CHECK(products_on_cublaslt([&] {
          lp::gemm(exec(), lp::scaled(left, scales.data()), lp::scaled(right, scales.data() + 1),
                   result);
        }) == (has_fp8_cores() ? 1 : 0));
  CHECK(count_wrong(sums, result) == 0);
}

}  // namespace test
