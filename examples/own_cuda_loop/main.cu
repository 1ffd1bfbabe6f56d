// A CUDA loop that is not ours: its own memory, stream and kernels fit a linear model in half.
// lowprec adds the optimizer and the loss scaler, and the whole step replays as one graph.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <stdexcept>
#include <vector>

#include <lowprec/cuda.cuh>

namespace lp = lowprec;

using precision = lp::mixed_fp16;

constexpr int features = 64;
constexpr int batch = 128;
constexpr int steps = 400;

// The weights that the model is to find.
LOWPREC_HOST_DEVICE float truth(int feature) { return static_cast<float>(feature % 9 - 4) / 4; }

// Each step has a batch of its own, uniform from -1 to 1.
__device__ float input(const std::int64_t* step, int sample, int feature) {
  const std::uint32_t bits = lp::random_bits({.step = step, .index = sample * features + feature});
  return static_cast<float>(bits >> 8U) * 0x1p-23F - 1;
}

// A thread for each sample.
__global__ void forward(const std::int64_t* step, const precision::weight* w, float* errors) {
  const auto sample = static_cast<int>(threadIdx.x);
  float error = 0;
  for (int i = 0; i < features; ++i) error += (w[i] - truth(i)) * input(step, sample, i);
  errors[sample] = error;
}

// A thread for each weight: the gradient of the sum of squared errors, times the loss scale.
__global__ void backward(const std::int64_t* step, const float* errors, const float* scale,
                         precision::gradient* g) {
  const auto feature = static_cast<int>(threadIdx.x);
  float sum = 0;
  for (int i = 0; i < batch; ++i) sum += 2 * errors[i] * input(step, i, feature);
  g[feature] = precision::gradient(sum * *scale);
}

__global__ void schedule(const std::int64_t* step, float* lr) {
  if (threadIdx.x == 0) *lr = 0.05F * (1 - static_cast<float>(*step) / steps);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
T* device_zeros(std::size_t count, cudaStream_t stream) {
  T* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(T)));
  check(cudaMemsetAsync(memory, 0, count * sizeof(T), stream));
  return memory;
}

bool fit() {
  std::printf("Fitting %d weights on %s.\n", features, lp::gpu{}.name().c_str());
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  auto* w = device_zeros<precision::weight>(features, stream);
  auto* g = device_zeros<precision::gradient>(features, stream);
  auto* errors = device_zeros<float>(batch, stream);
  auto* lr = device_zeros<float>(1, stream);

  lp::optimizer<precision, lp::adamw, lp::gpu> opt({.weight_decay = 0}, {.growth_interval = 50},
                                                   lp::gpu{stream});
  opt.add("w", lp::view(w, features), lp::view(g, features));
  opt.read_lr_from(lr);

  // Nothing here waits for the device, not even to learn whether the step is skipped.
  const auto step = [&] {
    schedule<<<1, 32, 0, stream>>>(opt.steps_ptr(), lr);
    forward<<<1, batch, 0, stream>>>(opt.steps_ptr(), w, errors);
    backward<<<1, features, 0, stream>>>(opt.steps_ptr(), errors, opt.loss_scale_ptr(), g);
    return opt.step({.clip_norm = 100});
  };

  step();  // the first one allocates, so it comes before the capture
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  const auto report = step();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&replay, graph));

  std::printf("steps  skipped  loss scale  gradient norm\n");
  for (int i = 2; i <= steps; ++i) {
    check(cudaGraphLaunch(replay, stream));
    if (i % 50 != 0) continue;
    std::printf("%5d %8d %11g %14.4g\n", static_cast<int>(opt.steps()),
                static_cast<int>(opt.skipped_steps()), double{opt.loss_scale()},
                report.grad_norm());
  }

  float worst = 0;
  int feature = 0;
  for (const float weight : opt.get_weights("w"))
    worst = lp::lane::max(worst, lp::lane::abs(weight - truth(feature++)));
  std::printf("The worst weight is off by %.2g.\n", double{worst});

  check(cudaGraphExecDestroy(replay));
  check(cudaGraphDestroy(graph));
  for (void* memory : std::vector<void*>{w, g, errors, lr}) check(cudaFree(memory));
  check(cudaStreamDestroy(stream));
  return worst < 0.01F;
}

int main() try {
  return fit() ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& failure) {
  (void)std::fprintf(stderr, "own_cuda_loop: %s\n", failure.what());
  return EXIT_FAILURE;
}
