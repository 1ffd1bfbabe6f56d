// The number types in a user's own kernels give the bits that they give on the host.
#include <cstdint>
#include <limits>

#include "support/arrays.hpp"
#include "support/formats.hpp"
#include "support/reference.hpp"

namespace {

constexpr int uses = 11;

template <class T>
LOWPREC_HOST_DEVICE void use_numbers(float x, int index, T* results) {
  const lp::stochastic counters{.seed = 3, .index = index};
  results[0] = T(x);
  results[1] = lp::cast<T>(x, lp::nearest_even{}, lp::saturate{});
  results[2] = lp::cast<T>(x, lp::nearest_even{}, lp::saturate_keep_inf{});
  results[3] = lp::cast<T>(x, counters);
  results[4] = lp::cast<T>(double{x} * (1 + 0x1p-40), counters, lp::saturate{});
  results[5] = T(index);
  results[6] = results[0] * results[5] - results[1] / T(3);
  results[7] = results[0] < results[3] ? std::numeric_limits<T>::max() : -results[0];
  results[8] = (lp::rounded<T, lp::upward>(x) / 3 + 0.1).value();
  results[9] = fma(sqrt(abs(results[0])), results[5], lp::cast<T>(x, lp::to_odd{}));
  results[10] = isnormal(results[0]) ? nextafter(floor(results[0]), 0) : ldexp(results[1], 2);
}

template <class T>
__global__ void use_numbers_kernel(const float* source, int count, T* results) {
  const auto i = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (i < count) use_numbers(source[i], i, results + uses * i);
}

struct only_on_device {
  __device__ float operator()(float x) const { return 2 * x; }
};

}  // namespace

TEST_CASE("a functor need exist only where its executor runs") {
  auto values = test::filled<lp::half>(4, 1);
  const auto x = lp::view(values, 2, 2);
  const std::vector<float> only_on_host = {3};
  lp::transform(test::exec(), only_on_device{}, x, x);
  lp::transform(
      lp::serial{}, [&](float each) { return each + only_on_host.at(0); }, x, x);
  auto sums = test::filled<float>(4, 0);
  lp::gemm(test::exec(), x, x, lp::view(sums, 2, 2), only_on_device{});
  CHECK(sums[3] == 100);
}

TEST_CASE_TEMPLATE("a user's kernel rounds and computes as the host does", T, NARROW_TYPES,
                   lp::float8_e4m3fnuz, lp::float4_e2m1fn) {
  const auto hard = test::reference<T>::hard_floats(5000);
  const test::vector<float> source(hard.begin(), hard.end());
  const auto count = static_cast<int>(source.size());
  test::vector<T> results(source.size() * uses);
  use_numbers_kernel<T>
      <<<count / 128 + 1, 128, 0, test::stream()>>>(source.data(), count, results.data());
  test::exec().wait();

  std::vector<T> expected(results.size());
  for (int i = 0; i < count; ++i) use_numbers(source.begin()[i], i, expected.data() + uses * i);
  CHECK(test::same_numbers(results, expected));
}
