#include <cstdint>
#include <vector>

#include "support/training.hpp"

TEST_CASE("memory that the device cannot reach is refused by name" *
          doctest::skip(test::attribute(cudaDevAttrPageableMemoryAccessUsesHostPageTables) != 0)) {
  const auto exec = test::exec();
  std::vector<float> host_memory(16);
  auto memory = test::filled<float>(16, 1);
  auto more_memory = test::filled<float>(16, 7);
  const auto host = lp::view(host_memory, 4, 4);
  const auto x = lp::view(memory, 4, 4);
  const auto y = lp::view(more_memory, 4, 4);
  const std::int64_t step = 0;
  CHECK_REFUSED("convert: the device cannot reach the memory of an input",
                lp::convert(exec, host, y));
  CHECK_REFUSED("memory of the output", lp::convert(exec, x, host));
  CHECK_REFUSED("memory of the rounding's step",
                lp::convert(exec, x, y, lp::stochastic{.step = &step}));
  CHECK_REFUSED("gemm: the device cannot reach the memory of b", lp::gemm(exec, x, host, y));
  CHECK_REFUSED("the workspace", lp::gpu(test::stream(), lp::view(host_memory)));
  CHECK(test::same_numbers(more_memory, test::filled<float>(16, 7)));

  test::optimizer<lp::fp32, lp::sgd> opt;
  CHECK_REFUSED("memory of the gradient", opt.add("w", x, host));
  CHECK_REFUSED("memory of the learning rate", opt.read_lr_from(host.data()));
  lp::nn::relu<lp::fp32, test::executor> relu;
  CHECK_REFUSED("relu: the device cannot reach the memory of x", relu.forward(host));
}

TEST_CASE("a failed call is named, and leaves no error behind") {
  CHECK_REFUSED("cudaMalloc: out of memory (cudaErrorMemoryAllocation)",
                lp::buffer<float, lp::gpu>(lp::index_t{1} << 45));
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("a buffer starts as zeros, and reading it waits for the stream") {
  const lp::gpu exec(test::stream());
  lp::buffer<float, lp::gpu> source(3, exec);
  lp::buffer<float, lp::gpu> target(3, exec);
  std::vector<float> values = {5, 6};
  source.copy_from(values.data(), 2);
  lp::convert(exec, lp::view(source), lp::view(target));
  values.resize(3, 1);
  target.copy_to(values.data(), 3);
  CHECK(values == std::vector<float>{5, 6, 0});
}
