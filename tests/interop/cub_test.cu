// CUB's sorts and reductions over our types, against the standard library's over floats.
#include <thrust/device_vector.h>
#include <thrust/extrema.h>
#include <thrust/host_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <algorithm>
#include <cmath>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_reduce.cuh>
#include <numeric>
#include <random>
#include <vector>

#include "lowprec/interop/cuda_types.cuh"
#include "support/checks.hpp"
#include "support/target.hpp"

TEST_CASE("Thrust compares our types by their values") {
  using T = lp::float8_e4m3fn;
  thrust::device_vector<T> x = std::vector{T(-1), T(3), T(-4), T(0.5F)};
  CHECK(thrust::max_element(x.begin(), x.end()) - x.begin() == 1);
  thrust::sort(x.begin(), x.end());
  CHECK(std::ranges::equal(thrust::host_vector<T>(x), std::vector{T(-4), T(-1), T(0.5F), T(3)}));
}

#if CUB_VERSION >= 300000

// One of each way to order codes: as floats, with NaN for -0, with no sign, and in part of a byte.
#define KEY_TYPES lp::half, lp::float8_e4m3fnuz, lp::float8_e8m0fnu, lp::float4_e2m1fn

namespace {

template <class Algorithm>
void with_scratch(const Algorithm& algorithm) {
  std::size_t bytes = 0;
  CUDA_CALL(algorithm(nullptr, bytes));
  thrust::device_vector<char> scratch(bytes);
  CUDA_CALL(algorithm(scratch.data().get(), bytes));
}

template <class T>
std::vector<T> random_codes(int count) {
  std::mt19937 draw(1);
  std::vector<T> values;
  while (std::ssize(values) < count) {
    const auto code = draw() >> (32 - lp::detail::codes<typename T::format>::total_bits);
    values.push_back(lp::detail::from_code<T>(static_cast<std::uint32_t>(code)));
  }
  return values;
}

// The order that docs/thrust.md states.
template <class T>
std::pair<int, float> place_of(T x) {
  const bool is_negative = (x.bits() >> (8 * sizeof(T) - 1)) != 0;
  if (std::isnan(float{x}))
    return std::same_as<T, lp::half> && is_negative ? std::pair(-1, -float(x.bits()))
                                                    : std::pair(1, float(x.bits()));
  const bool parts_zeros = std::same_as<T, lp::float4_e2m1fn>;
  return {0, parts_zeros && x == 0 && std::signbit(float{x}) ? -0.1F : float{x}};
}

}  // namespace

TEST_CASE_TEMPLATE("CUB's radix sort orders every code stably, in both directions", T, KEY_TYPES) {
  for (const int count : {100, 300001}) {  // a single tile has a kernel of its own
    const std::vector<T> values = random_codes<T>(count);
    std::vector<std::pair<int, float>> places;
    for (const T x : values) places.push_back(place_of(x));
    const thrust::device_vector<T> keys = values;
    thrust::device_vector<T> sorted(count);
    thrust::device_vector<int> positions(count);
    thrust::device_vector<int> order(count);
    thrust::sequence(positions.begin(), positions.end());

    for (const bool descends : {false, true}) {
      CAPTURE(count);
      CAPTURE(descends);
      with_scratch([&](void* scratch, std::size_t& bytes) {
        const T* const in = keys.data().get();
        const int* const from = positions.data().get();
        return descends
                   ? cub::DeviceRadixSort::SortPairsDescending(
                         scratch, bytes, in, sorted.data().get(), from, order.data().get(), count)
                   : cub::DeviceRadixSort::SortPairs(scratch, bytes, in, sorted.data().get(), from,
                                                     order.data().get(), count);
      });
      std::vector<int> expected(count);
      std::iota(expected.begin(), expected.end(), 0);
      std::stable_sort(expected.begin(), expected.end(), [&](int a, int b) {
        return descends ? places[b] < places[a] : places[a] < places[b];
      });
      CHECK(std::ranges::equal(thrust::host_vector<int>(order), expected));
      CHECK(std::ranges::equal(thrust::host_vector<T>(sorted), expected,
                               [&](T key, int at) { return key.bits() == values[at].bits(); }));
    }
  }
}

TEST_CASE_TEMPLATE("CUB's minimum and maximum do not start from zero", T, KEY_TYPES) {
  for (const float sign : {1.0F, -1.0F}) {
    if (sign < 0 && !std::numeric_limits<T>::is_signed) continue;
    std::vector<T> values(30001, T(2 * sign));
    values[7] = T(sign);
    values[30000] = T(4 * sign);
    const thrust::device_vector<T> x = values;
    thrust::device_vector<T> ends(2);
    with_scratch([&](void* scratch, std::size_t& bytes) {
      return cub::DeviceReduce::Min(scratch, bytes, x.data().get(), ends.data().get(), 30001);
    });
    with_scratch([&](void* scratch, std::size_t& bytes) {
      return cub::DeviceReduce::Max(scratch, bytes, x.data().get(), ends.data().get() + 1, 30001);
    });
    const thrust::host_vector<T> found = ends;
    CHECK(float{found[0]} == std::min(sign, 4 * sign));
    CHECK(float{found[1]} == std::max(sign, 4 * sign));
  }
}

#endif
