// Times lowprec and its peers on a GPU, and prints milliseconds by "work/contender" as JSON.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "gpu/vendor.cuh"
#include "lowprec/cuda.cuh"
#include "mnist/net.hpp"

namespace bench {

namespace lp = lowprec;
using lp::index_t;

class gpu_suite {
 public:
  // Every size is divided by `shrink`, so that the host model can rehearse this program.
  explicit gpu_suite(index_t shrink) : shrink_(shrink) {}

  void conversions() {
    const index_t count = (index_t{1} << 27) / shrink_ / shrink_;
    const auto source = uniform<float>(count);
    const auto narrow = [&]<class T>(const std::string& work, T, auto rounding) {
      auto target = uniform<T>(count);
      time(work + "/lowprec convert",
           [&] { lp::convert(gpu_, lp::view(source), lp::view(target), rounding); });
      time_copy(work, source.bytes() + target.bytes());
    };
    narrow("fp32 to bf16", lp::bfloat16{}, lp::nearest_even{});
    narrow("fp32 to bf16, stochastic", lp::bfloat16{}, lp::stochastic{});
    narrow("fp32 to e4m3", lp::float8_e4m3fn{}, lp::nearest_even{});
  }

  // `traffic` is the bytes that a step must read and write for each parameter.
  template <class P>
  void optimizer_step(const std::string& preset, std::size_t traffic) {
    const index_t count = (index_t{1} << 26) / shrink_ / shrink_;
    auto w = uniform<typename P::weight>(count);
    const auto g = uniform<typename P::gradient>(count);
    lp::optimizer<P, lp::adamw, lp::gpu> opt({}, {}, gpu_);
    opt.add("w", lp::view(w), lp::view(g));
    time("AdamW, " + preset + "/lowprec step", [&] { opt.step(); });
    time_copy("AdamW, " + preset, static_cast<std::size_t>(count) * traffic);
  }

  void square_product() {
    const index_t n = 4096 / shrink_;
    const auto a = uniform<lp::bfloat16>(n * n);
    const auto b = uniform<lp::bfloat16>(n * n);
    auto c = uniform<lp::bfloat16>(n * n);
    const auto multiply = [&](auto epilogue) {
      lp::gemm(gpu_, lp::view(a.data(), n, n), lp::transposed(lp::view(b.data(), n, n)),
               lp::view(c.data(), n, n), epilogue);
    };
    const std::string work = "gemm 4096x4096x4096, bf16";
    time(work + "/lowprec gemm", [&] { multiply(lp::axpby{}); });
    time(work + "/lowprec own kernel (ReLU)", [&] { multiply(lp::relu{}); });
    time_vendor(work, vendor_gemm(gpu_, n, n, n, a.data(), b.data(), c.data()), [] {});
  }

  void fp8_product() {
    const index_t n = 4096 / shrink_;
    const auto a = uniform<lp::float8_e4m3fn>(n * n);
    const auto b = uniform<lp::float8_e4m3fn>(n * n);
    const auto scale = uniform<float>(1);
    auto c = uniform<lp::bfloat16>(n * n);
    const std::string work = "gemm 4096x4096x4096, e4m3";
    time(work + "/lowprec gemm", [&] {
      lp::gemm(gpu_, lp::scaled(lp::view(a.data(), n, n), scale.data()),
               lp::transposed(lp::scaled(lp::view(b.data(), n, n), scale.data())),
               lp::view(c.data(), n, n));
    });
    time_vendor(work, vendor_gemm(gpu_, n, n, n, a.data(), b.data(), c.data()), [] {});
  }

  void stochastic_product() {
    const index_t n = 8192 / shrink_;
    const index_t k = 512 / shrink_;
    const auto a = uniform<lp::bfloat16>(n * k);
    const auto b = uniform<lp::bfloat16>(n * k);
    auto c = uniform<lp::bfloat16>(n * n);
    auto sums = uniform<float>(n * n);
    const std::string work = "gemm 8192x8192x512, stochastic";
    time(work + "/lowprec fused", [&] {
      lp::gemm(gpu_, lp::view(a.data(), n, k), lp::transposed(lp::view(b.data(), n, k)),
               lp::view(c.data(), n, n), lp::axpby{}, lp::stochastic{});
    });
    time_vendor(work, vendor_gemm(gpu_, n, n, k, a.data(), b.data(), sums.data()),
                [&] { lp::convert(gpu_, lp::view(sums), lp::view(c), lp::stochastic{}); });
  }

  void mnist_step() {
    const index_t batch = std::max<index_t>(64 / shrink_, 1);
    const auto images = uniform<lp::bfloat16>(batch * 28 * 28);
    const lp::buffer<std::uint8_t, lp::gpu> labels(batch, gpu_);
    examples::digit_learner<lp::mixed_bf16, lp::gpu> learner({.lr = 1e-6F}, gpu_);
    const auto step = [&] {
      learner.find_gradients(lp::view(images.data(), batch, 28, 28, 1), lp::view(labels));
      learner.optimizer.step();
    };
    time("mnist step/lowprec mixed_bf16", step);

    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    check(cudaStreamBeginCapture(gpu_.stream(), cudaStreamCaptureModeGlobal));
    step();
    check(cudaStreamEndCapture(gpu_.stream(), &graph));
    check(cudaGraphInstantiate(&replay, graph));
    time("mnist step/lowprec mixed_bf16, replayed",
         [&] { check(cudaGraphLaunch(replay, gpu_.stream())); });
    check(cudaGraphExecDestroy(replay));
    check(cudaGraphDestroy(graph));
  }

  const std::map<std::string, double>& times() const { return times_; }

 private:
  static lp::gpu on_new_stream() {
    (void)lp::gpu{};  // which explains a missing device
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return lp::gpu(stream);
  }

  // Random, because tensor cores draw less power on zeros and then run faster.
  template <class T>
  lp::buffer<T, lp::gpu> uniform(index_t count) {
    lp::buffer<T, lp::gpu> values(count, gpu_);
    lp::fill_uniform(gpu_, lp::view(values), 1, {.seed = ++draws_});
    return values;
  }

  // By the host's clock, so that the cost of launching counts. A name keeps its best time.
  template <class Work>
  void time(const std::string& name, const Work& work) {
    const int calls = shrink_ > 1 ? 1 : 50;
    work();
    gpu_.wait();
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) work();
    gpu_.wait();
    const std::chrono::duration<double, std::milli> all = std::chrono::steady_clock::now() - start;
    double& best = times_.try_emplace(name, all.count()).first->second;
    best = std::min(best, all.count() / calls);
  }

  void time_copy(const std::string& work, std::size_t traffic) {
    const lp::buffer<char, lp::gpu> source(traffic / 2, gpu_);
    lp::buffer<char, lp::gpu> target(traffic / 2, gpu_);
    time(work + "/a copy of as many bytes", [&] {
      check(cudaMemcpyAsync(target.data(), source.data(), source.bytes(), cudaMemcpyDefault,
                            gpu_.stream()));
    });
  }

  template <class Then>
  void time_vendor(const std::string& work, vendor_gemm product, const Then& then) {
    for (const auto& candidate : product.candidates()) {
      time(work + "/cuBLASLt", [&] {
        product.run(candidate);
        then();
      });
    }
  }

  index_t shrink_;
  lp::gpu gpu_ = on_new_stream();
  int draws_ = 0;
  std::map<std::string, double> times_;
};

}  // namespace bench

int main(int argc, char** argv) try {
  bench::gpu_suite all(argc > 1 ? std::stoi(argv[1]) : 1);
  all.conversions();
  all.optimizer_step<lowprec::mixed_bf16>("mixed_bf16", 30);
  all.optimizer_step<lowprec::pure_bf16>("pure_bf16", 16);
  all.square_product();
  all.fp8_product();
  all.stochastic_product();
  all.mnist_step();
  std::cout << nlohmann::json(all.times()) << '\n';
  return EXIT_SUCCESS;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return EXIT_FAILURE;
}
