// lowprec's types in Thrust and CUB: weights are rounded stochastically, and then reduced and
// sorted. Each result is checked against the host's. Without nvcc, the Thrust part runs on a CPU.
#include <thrust/device_vector.h>
#include <thrust/functional.h>
#include <thrust/host_vector.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/transform.h>
#include <thrust/transform_reduce.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <numeric>
#include <stdexcept>
#include <string>

#include <lowprec/interop/cuda_types.cuh>
#include <lowprec/numbers.hpp>

#if defined(__CUDACC__) && __CUDACC_VER_MAJOR__ >= 13
#define WITH_CUB
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_reduce.cuh>
#endif

namespace lp = lowprec;

constexpr int weight_count = 1 << 18;

// The noise is a function of these counters, so each element needs an index of its own.
template <class T>
struct round_stochastically {
  std::uint64_t step;

  LOWPREC_HOST_DEVICE T operator()(float x, int index) const {
    return lp::cast<T>(x, lp::stochastic{.seed = 7, .step = step, .index = index}, lp::saturate{});
  }
};

template <class T>
struct widen {
  LOWPREC_HOST_DEVICE float operator()(T x) const { return x; }
};

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string(what) + " differs from the host's");
}

template <class T>
bool same_bits(const thrust::host_vector<T>& a, const thrust::host_vector<T>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), [](T x, T y) { return x.bits() == y.bits(); });
}

template <class T>
void check_sum(float sum, const thrust::host_vector<T>& values) {
  const double exact = std::accumulate(values.begin(), values.end(), 0.0);
  require(std::abs(double{sum} - exact) < 1e-3 * std::abs(exact), "The sum");
}

template <class T>
thrust::device_vector<T> round_with_thrust(const thrust::host_vector<float>& on_host) {
  const thrust::device_vector<float> weights = on_host;
  const round_stochastically<T> rounding{.step = 0};

  thrust::device_vector<T> narrow(weights.size());
  thrust::transform(weights.begin(), weights.end(), thrust::counting_iterator<int>(0),
                    narrow.begin(), rounding);
  const float sum = thrust::transform_reduce(narrow.begin(), narrow.end(), widen<T>{}, 0.0F,
                                             thrust::plus<float>{});

  thrust::host_vector<T> expected;
  for (const float x : on_host) expected.push_back(rounding(x, static_cast<int>(expected.size())));
  require(same_bits<T>(narrow, expected), "The rounding");
  check_sum(sum, expected);
  std::printf("  Thrust: the mean is %.5f\n", double{sum} / weight_count);
  return narrow;
}

#if defined(WITH_CUB)

// Each of CUB's algorithms is called twice. The first call only gives the size of its scratch.
template <class Algorithm>
void run(const Algorithm& algorithm) {
  std::size_t bytes = 0;
  cudaError_t status = algorithm(nullptr, bytes);
  thrust::device_vector<char> scratch(bytes);
  if (status == cudaSuccess) status = algorithm(scratch.data().get(), bytes);
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
void reduce_and_sort_with_cub(const thrust::device_vector<T>& narrow) {
  const T* const values = narrow.data().get();
  thrust::device_vector<float> sum(1);
  thrust::device_vector<T> largest(1);
  thrust::device_vector<T> sorted(narrow.size());

  run([&](void* scratch, std::size_t& bytes) {
    return cub::DeviceReduce::Sum(scratch, bytes, values, sum.data().get(), weight_count);
  });
  run([&](void* scratch, std::size_t& bytes) {
    return cub::DeviceReduce::Max(scratch, bytes, values, largest.data().get(), weight_count);
  });
  run([&](void* scratch, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortKeys(scratch, bytes, values, sorted.data().get(),
                                          weight_count);
  });

  thrust::host_vector<T> expected = narrow;
  std::stable_sort(expected.begin(), expected.end());
  require(same_bits<T>(sorted, expected), "The order");
  require(same_bits<T>(largest, {expected.back()}), "The maximum");
  check_sum(sum[0], expected);
  const T median = sorted[weight_count / 2];
  std::printf("  CUB: the median is %g and the maximum is %g\n", double{median},
              double{expected.back()});
}

#endif

template <class T>
void show(const char* name, const thrust::host_vector<float>& weights) {
  std::printf("%s\n", name);
  [[maybe_unused]] const thrust::device_vector<T> narrow = round_with_thrust<T>(weights);
#if defined(WITH_CUB)
  reduce_and_sort_with_cub(narrow);
#endif
}

int main() try {
  thrust::host_vector<float> weights = {0.0F, -0.0F, 0.0F};
  while (weights.size() < weight_count)
    weights.push_back(0.3F + std::sin(static_cast<float>(weights.size())));
  std::printf("In float, the mean is %.5f\n",
              std::accumulate(weights.begin(), weights.end(), 0.0) / weight_count);
  show<lp::bfloat16>("bfloat16", weights);
  show<lp::float8_e4m3fn>("float8_e4m3fn", weights);
  return EXIT_SUCCESS;
} catch (const std::exception& failure) {
  (void)std::fprintf(stderr, "thrust_and_cub: %s\n", failure.what());
  return EXIT_FAILURE;
}
