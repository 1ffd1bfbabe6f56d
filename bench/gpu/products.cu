// Matrix products, beside cuBLASLt.
#include <limits>

#include "gpu/device_work.cuh"
#include "gpu/vendor.cuh"

namespace gpu_bench {

// c = a * transposed(b), by the fastest of the kernels that cuBLASLt suggests.
template <class Operand, class Result>
std::function<void()> best_of_cublaslt(device_work& w, const Operand& a, const Operand& b,
                                       const Result& c) {
  auto& product = w.keep<vendor_gemm>(w.gpu, a.extent(0), b.extent(0), a.extent(1), a.data(),
                                      b.data(), c.data());
  std::function<void()> best;
  double best_ms = std::numeric_limits<double>::infinity();
  for (const auto& candidate : product.candidates()) {
    const std::function<void()> call = [&product, kernel = &candidate] { product.run(*kernel); };
    w.mean_ms(call, 1);
    if (const double ms = w.mean_ms(call, static_cast<int>(w.shrunk(20))); ms < best_ms)
      best_ms = ms, best = call;
  }
  if (!best) throw std::runtime_error("cuBLASLt has no kernel for this product");
  return best;
}

void square_product(device_work& w) {
  const index_t n = w.shrunk(4096);
  const auto a = w.uniform<lp::bfloat16>(n, n);
  const auto b = w.uniform<lp::bfloat16>(n, n);
  const auto c = w.uniform<lp::bfloat16>(n, n);
  w.contenders["lowprec gemm"] = [=, &w] { lp::gemm(w.gpu, a, lp::transposed(b), c); };
  w.contenders["lowprec with ReLU"] = [=, &w] {
    lp::gemm(w.gpu, a, lp::transposed(b), c, lp::relu{});
  };
  w.contenders["cuBLASLt"] = best_of_cublaslt(w, a, b, c);
}

void fp8_product(device_work& w) {
  const index_t n = w.shrunk(4096);
  const auto a = w.uniform<lp::float8_e4m3fn>(n, n);
  const auto b = w.uniform<lp::float8_e4m3fn>(n, n);
  const auto c = w.uniform<lp::bfloat16>(n, n);
  const float* const scale = w.uniform<float>(1).data();
  w.contenders["lowprec gemm"] = [=, &w] {
    lp::gemm(w.gpu, lp::scaled(a, scale), lp::transposed(lp::scaled(b, scale)), c);
  };
  w.contenders["cuBLASLt"] = best_of_cublaslt(w, a, b, c);
}

void stochastic_product(device_work& w) {
  const index_t n = w.shrunk(8192);
  const index_t k = w.shrunk(512);
  const auto a = w.uniform<lp::bfloat16>(n, k);
  const auto b = w.uniform<lp::bfloat16>(n, k);
  const auto c = w.uniform<lp::bfloat16>(n, n);
  const auto sums = w.uniform<float>(n, n);
  w.contenders["lowprec gemm"] = [=, &w] {
    lp::gemm(w.gpu, a, lp::transposed(b), c, lp::axpby{}, lp::stochastic{});
  };
  w.contenders["cuBLASLt, then a cast"] = [=, &w, multiply = best_of_cublaslt(w, a, b, sums)] {
    multiply();
    lp::convert(w.gpu, sums, c, lp::stochastic{});
  };
}

const entry product_works[] = {{"gemm 4096x4096x4096, bf16", square_product},
                               {"gemm 4096x4096x4096, e4m3", fp8_product},
                               {"gemm 8192x8192x512, stochastic", stochastic_product}};

}  // namespace gpu_bench
