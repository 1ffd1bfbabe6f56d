#include <lowprec/cuda.cuh>

int main() {
  namespace lp = lowprec;
  const lp::gpu gpu;
  const lp::buffer<lp::bfloat16, lp::gpu> a(64, gpu);
  lp::buffer<float, lp::gpu> c(64, gpu);
  lp::gemm(gpu, lp::view(a.data(), 8, 8), lp::view(a.data(), 8, 8), lp::view(c.data(), 8, 8));
  gpu.wait();
}
