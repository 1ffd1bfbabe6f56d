// What the example finetune asks of a GPU, which only the model can count.
#include <cstddef>
#include <string>
#include <string_view>

#include "cuda/counted.hpp"
#include "cuda/llama_trainer.hpp"
#include "support/checks.hpp"

TEST_CASE("a warm step of SmolLM2-135M has at most 900 launches, few calls and one wait") {
  cudaStream_t stream = nullptr;
  CUDA_CALL(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const lp::gpu exec(stream);
  lp::detail::backend<lp::gpu>::context_of(exec).assume_multiprocessors(132);  // an H100's
  const lp::detail::scoped_value counting(model::machine().only_counts, true);

  test::llama_trainer run(test::smollm2_135m(), exec);
  const auto step = [&] {
    run.stage_batch(8, 1024, 0);
    run.launch_step();
    run.outcome();
  };
  step();
  const auto [launches, calls] = test::counted(step);
  const std::string counts = "launches: " + launches.text() + "\ncalls: " + calls.text();
  INFO(counts);

  CHECK(launches.total() <= 900);
  CHECK(launches["cuBLASLt"] >= 30 * 4 * 3);  // each linear layer's three products
  CHECK(calls["cudaStreamSynchronize"] == 1);
  CHECK(launches["copies"] == 3);  // the batch, the loss and the decision
  // The launch, and a look at the current device and at a capture. Scratch memory adds two.
  CHECK(calls.total() <= 3 * launches.total() + 2 * calls["cudaEventRecord"] + 2);
  for (const std::string_view once :
       {"cudaMalloc", "cudaMallocHost", "cudaFree", "cudaDeviceSynchronize",
        "cudaPointerGetAttributes", "cudaFuncSetAttribute", "cudaGetDeviceCount",
        "cublasLtMatmulAlgoGetHeuristic", "cublasLtMatrixLayoutInit"}) {
    CHECK(calls[once] == 0);
  }
}

TEST_CASE("finetune's budget is what its ranks can take from the devices that CUDA shows them") {
  const lp::detail::scoped_value first(model::machine().memory_bytes[0], std::size_t{900});
  const lp::detail::scoped_value second(model::machine().memory_bytes[1], std::size_t{600});
  CHECK(examples::gpu_device::free_bytes(1) == 900);
  CHECK(examples::gpu_device::free_bytes(2) == 2 * 600);
  CHECK(examples::gpu_device::free_bytes(3) == 3 * 450);  // two share the first

  const lp::detail::scoped_value none(model::machine().device_count_status, int{cudaErrorNoDevice});
  CHECK_REFUSED("there is no CUDA device", examples::gpu_device::free_bytes(1));
}
