// The hardware's conversions equal the CPU's on all 2^32 floats. Each type has a case of its own,
// so that they can run side by side.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "support/checks.hpp"
#include "support/target.hpp"

namespace {

template <class T, class Overflow>
void check_every_float(Overflow overflow) {
  constexpr std::uint64_t block = 1U << 24U;
  std::vector<float> source(block);
  std::vector<T> on_host(block);
  std::vector<T> from_device(block);
  lp::buffer<float, lp::gpu> device_source(block);
  lp::buffer<T, lp::gpu> on_device(block);
  for (std::uint64_t first = 0; first >> 32U == 0; first += block) {
    for (std::uint64_t i = 0; i < block; ++i)
      source[i] = lp::lane::from_bits(static_cast<std::uint32_t>(first + i));
    device_source.copy_from(source.data(), block);
    lp::convert(lp::gpu{}, lp::view(device_source), lp::view(on_device), lp::nearest_even{},
                overflow);
    lp::convert(lp::parallel{}, lp::view(source), lp::view(on_host), lp::nearest_even{}, overflow);
    on_device.copy_to(from_device.data(), block);
    REQUIRE(std::ranges::equal(from_device, on_host, [](T a, T b) {
      return a.bits() == b.bits() || test::same_number(a, b);
    }));
  }
}

}  // namespace

TEST_CASE_TEMPLATE("every float converts as on the CPU" * doctest::test_suite("hardware"), T,
                   lp::half, lp::bfloat16) {
  check_every_float<T>(lp::no_saturate{});
}

TEST_CASE_TEMPLATE("every float saturates as on the CPU" * doctest::test_suite("hardware"), T,
                   lp::float8_e4m3fn, lp::float8_e5m2) {
  check_every_float<T>(lp::saturate{});
}
