// Built by nvcc for a GPU, and by the host's compiler with Thrust's CPU system.
#include "lowprec/interop/cuda_types.cuh"

#include <thrust/device_vector.h>
#include <thrust/host_vector.h>

#include <algorithm>
#include <cuda/std/mdspan>
#include <map>

#include "lowprec/interop/cub.cuh"
#include "support/checks.hpp"
#include "support/mdspan.hpp"
#include "support/target.hpp"

#if defined(TEST_ON_GPU)
using on_thrusts_stream = lp::gpu;
#else
using on_thrusts_stream = lp::serial;
#endif

TEST_CASE_TEMPLATE("every code passes to CUDA's type and back", T, NARROW_TYPES) {
  int wrong = 0;
  for (unsigned code = 0; code >> (8 * sizeof(T)) == 0; ++code) {
    const T ours = T::from_bits(static_cast<typename T::bits_type>(code));
    const auto theirs = lp::to_cuda(ours);
    const T back = theirs;
    wrong +=
        back.bits() == code && test::same_number(static_cast<float>(theirs), float{ours}) ? 0 : 1;
  }
  CHECK(wrong == 0);
}

#if CUB_VERSION >= 300000
TEST_CASE_TEMPLATE("CUB's radix keys rise with the values, and give every code back", T,
                   NARROW_TYPES, lp::tfloat32, lp::float8_e4m3fnuz, lp::float8_e5m2fnuz,
                   lp::float8_e8m0fnu, lp::float6_e3m2fn, lp::float4_e2m1fn) {
  using traits = cub::Traits<T>;
  std::map<typename T::bits_type, float> by_key;
  int wrong = 0;
  for (unsigned code = 0; code >> lp::detail::codes<typename T::format>::total_bits == 0; ++code) {
    const T x = lp::detail::from_code<T>(code);
    by_key[traits::TwiddleIn(x.bits())] = x;
    wrong += traits::TwiddleOut(traits::TwiddleIn(x.bits())) == x.bits() ? 0 : 1;
  }
  CHECK(wrong == 0);
  // CUB pads its tiles with these two.
  CHECK(traits::TwiddleIn(traits::LOWEST_KEY) <= by_key.begin()->first);
  CHECK(traits::TwiddleIn(traits::MAX_KEY) >= by_key.rbegin()->first);

  const auto is_nan = [](const auto& each) { return lp::lane::is_nan(each.second); };
  const auto first = std::find_if_not(by_key.begin(), by_key.end(), is_nan);
  const auto last = std::find_if(first, by_key.end(), is_nan);
  CHECK(std::is_sorted(first, last, [](auto a, auto b) { return a.second < b.second; }));
  CHECK(std::all_of(last, by_key.end(), is_nan));

  CHECK(cuda::std::numeric_limits<T>::max() == std::numeric_limits<T>::max());
  CHECK(cuda::std::numeric_limits<T>::lowest() == std::numeric_limits<T>::lowest());
  CHECK(cuda::std::numeric_limits<lp::rounded<T, lp::upward>>::max().value() ==
        std::numeric_limits<T>::max());
}
#endif

TEST_CASE("CUDA's mdspan is a view, in each layout") {
  namespace cs = cuda::std;
  using extents = cs::dextents<int, 2>;
  __half memory[24];
  static_assert(std::is_same_v<decltype(lp::view(cs::mdspan<const __half, extents>())),
                               lp::array_view<const lp::half, 2>>);
  test::check_view_of(cs::mdspan<__half, cs::extents<std::size_t, 2, 3>>(memory));
  test::check_view_of(cs::mdspan<__half, extents, cs::layout_left>(memory, 2, 3));
  test::check_view_of(cs::mdspan<__half, extents, cs::layout_stride>(
      memory, {extents(2, 3), cs::array<int, 2>{12, 2}}));
}

TEST_CASE("Thrust's vectors and pointers to CUDA's types are views") {
  const thrust::host_vector<float> on_host(6, 1.5F);
  const thrust::device_vector<float> source = on_host;
  thrust::device_vector<__half> halves(6, __half(0.0F));
  static_assert(std::is_same_v<decltype(lp::view(source)), lp::array_view<const float, 1>>);
  static_assert(std::is_same_v<decltype(lp::view(halves, 2, 3)), lp::array_view<lp::half, 2>>);
  CHECK(lp::view(on_host, 3, 2).data() == on_host.data());
  CHECK_REFUSED("does not have the size", lp::view(halves, 2, 4));

  lp::convert(on_thrusts_stream{}, lp::view(source.data().get(), 3),
              lp::strided(halves.data().get(), {3}, {2}));
  const thrust::host_vector<__half> result = halves;
  CHECK(static_cast<float>(result[4]) == 1.5F);
  CHECK(static_cast<float>(result[5]) == 0.0F);
}
