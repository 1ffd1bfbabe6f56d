// What only the model can stage or see.
#include "cuda/model/model.hpp"
#include "cuda/aligned.hpp"

namespace {

// How much a counter of the model grows during `f`.
template <class F>
std::int64_t growth_of(const std::int64_t& counter, const F& f) {
  const std::int64_t before = counter;
  f();
  return counter - before;
}

}  // namespace

TEST_CASE("no driver and no device are each one line") {
  model::machine().device_count_status = cudaErrorInsufficientDriver;
  CHECK(test::error_of([] { return lp::gpu{}; }) ==
        "gpu: there is no NVIDIA driver, or it is older than this program's CUDA runtime");
  model::machine().device_count_status = cudaErrorNoDevice;
  CHECK(test::error_of([] { return lp::gpu{}; }) == "gpu: there is no CUDA device");
  model::machine().device_count_status = cudaSuccess;
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("a failed launch, wait or library call is named") {
  for (const char* call : {"cudaLaunchKernel", "cudaStreamSynchronize"}) {
    model::machine().failing_call = call;
    CHECK_REFUSED(call, test::try_aligned_gemm<float, float>(test::exec(), 8, 8, 8, 0));
  }
  model::machine().failing_call = "cublasLtMatmul";
  CHECK_REFUSED("cublasLtMatmul: ",
                test::try_aligned_gemm<float, float>(test::exec(), 136, 136, 256, 0));
}

TEST_CASE("cuBLASLt gets the large, aligned products, unless it declines") {
  const auto taken = [](lp::index_t side, lp::index_t depth) {
    return growth_of(model::machine().library_products, [&] {
      test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), side, side, depth, 0);
    });
  };
  CHECK(taken(136, 256) == 1);
  CHECK(taken(136, 136) == 0);
  CHECK(taken(136, 257) == 0);
  model::machine().declining_call = "cublasLtMatmul";
  CHECK(taken(136, 256) == 0);
  CHECK(taken(136, 256) == 1);  // since that answer may have been about the pointers
  // A shape without a kernel is not asked about again. No other case has this one.
  model::machine().failing_call = "cublasLtMatmulAlgoGetHeuristic";
  CHECK(taken(128, 264) == 0);
  CHECK(taken(128, 264) == 0);

  const auto x = test::filled<lp::bfloat16>(lp::index_t{20} * 64 * 64, 1);
  auto y = test::filled<float>(std::ssize(x), 0);
  CHECK(growth_of(model::machine().library_products, [&] {
          lp::gemm(test::exec(), lp::view(x, 20, 64, 64), lp::view(x, 20, 64, 64),
                   lp::view(y, 20, 64, 64));
        }) == 1);
}

TEST_CASE("an executor works on its own device, whichever is current") {
  CUDA_CALL(cudaSetDevice(1));
  cudaStream_t stream = nullptr;
  CUDA_CALL(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const lp::gpu second(stream);
  CUDA_CALL(cudaSetDevice(0));

  lp::buffer<float, lp::gpu> there(4, second);
  lp::fill(second, lp::view(there), 3);
  CHECK(lp::detail::fetch(second, there.data()) == 3);
  CHECK_REFUSED("cannot reach", lp::fill(test::exec(), lp::view(there), 3));
  CHECK(lp::detail::cuda::current_device() == 0);
}

TEST_CASE("cuBLASLt gets large fp8 products, however their operands are stored") {
  for (unsigned transposes = 0; transposes < 8; ++transposes) {
    CHECK(growth_of(model::machine().library_products,
                    [&] { test::try_fp8_gemm(144, 144, 259, transposes); }) == 1);
  }
}

TEST_CASE("all but float by float reaches the tensor cores, with no bank conflict") {
  test::random draw(62);
  const auto& loads = model::machine().matrix_loads;
  CHECK(growth_of(loads, [&] {
          test::try_gemm<lp::bfloat16, float, lp::half>(test::exec(), draw, 9, 9, 9);
        }) > 0);
  CHECK(growth_of(loads,
                  [&] { test::try_gemm<float, float, float>(test::exec(), draw, 9, 9, 9); }) == 0);
  for (unsigned transposes = 0; transposes < 4; ++transposes) {
    test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), 128, 128, 64, transposes);
  }
  CHECK(model::machine().bank_conflicts == 0);
}
