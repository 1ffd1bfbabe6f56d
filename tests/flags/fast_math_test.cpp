// Built with -ffast-math and OpenMP, from the single header, and run with flush-to-zero.
#include <doctest/doctest.h>

#include <bit>
#include <cstdint>
#include <lowprec/lowprec.hpp>
#include <vector>

#include "flags/plain.hpp"

namespace lp = lowprec;

namespace {

// Not known when compiling.
float from_bits(std::uint32_t bits) {
  const volatile std::uint32_t hidden = bits;
  return std::bit_cast<float>(std::uint32_t{hidden});
}

}  // namespace

TEST_CASE("subnormals survive flush-to-zero") {
  const float smallest = from_bits(0x00800000);
  REQUIRE(std::bit_cast<std::uint32_t>(smallest * from_bits(0x3f000000)) == 0);

  const std::vector<float> source(9, from_bits(std::bit_cast<std::uint32_t>(0x1.8p-24F)));
  std::vector<lp::half> narrow(9);
  std::vector<float> wide(9);
  lp::convert(lp::parallel{}, lp::view(source), lp::view(narrow));
  lp::convert(lp::parallel{}, lp::view(narrow), lp::view(wide));
  CHECK(lp::half(source[0]).bits() == 2);
  CHECK(narrow[0].bits() == 2);
  CHECK(float{narrow[8]} == 0x1p-23F);
  CHECK(wide[0] == 0x1p-23F);
}

TEST_CASE("conversions give the bits of a build without -ffast-math") {
  std::vector<float> source;
  for (std::uint64_t bits = 0; bits >> 32U == 0; bits += 0x4001)
    source.push_back(from_bits(static_cast<std::uint32_t>(bits)));
  source.push_back(from_bits(0xff800000));
  std::vector<lp::float8_e5m2> codes(source.size());
  lp::convert(lp::parallel{}, lp::view(source), lp::view(codes),
              lp::stochastic{.seed = 1, .step = 0}, lp::saturate_keep_inf{});
  CHECK(std::ranges::equal(codes, rounded_in_a_plain_build(source), {}, &lp::float8_e5m2::bits));
}

TEST_CASE("a non-finite gradient or setting is still seen") {
  std::vector<lp::bfloat16> w(20, lp::bfloat16(1));
  std::vector<lp::bfloat16> g(20, lp::bfloat16(1));
  lp::optimizer<lp::mixed_bf16, lp::adamw> opt({.lr = 0.5F, .weight_decay = 0});
  opt.add("w", lp::view(w), lp::view(g));
  for (const std::uint32_t bits : {0x7f800000U, 0xff800000U, 0x7fc00000U}) {
    g[3] = lp::bfloat16(from_bits(bits));
    CHECK_FALSE(opt.step().applied());
  }
  g[3] = std::numeric_limits<lp::bfloat16>::max();
  CHECK(opt.step().grad_norm() == doctest::Approx(float{g[3]}));
  CHECK(w[3] == 0.5F);
  CHECK(w[4] == 0.5F);

  opt.rule().lr = from_bits(0x7fc00000U);
  CHECK_THROWS_AS(opt.step(), lp::error);
}

TEST_CASE("files built with and without OpenMP keep their own lp::parallel") {
  CHECK(threads_in_a_plain_build(3) == 1);
#if defined(_OPENMP)
  CHECK(lp::parallel{.threads = 3}.concurrency() == 3);
#endif
}

TEST_CASE("a loop of divisions is not done by reciprocals") {
  using truncated = lp::rounded<lp::half, lp::toward_zero>;
  const truncated divisor = from_bits(std::bit_cast<std::uint32_t>(49.0F));
  truncated exact[32];
  lp::half ties[32];
  for (int i = 0; i < 32; ++i) {
    exact[i] = 49 * i;
    ties[i] = lp::half::from_bits(static_cast<std::uint16_t>(47 * (i | 1)));
  }
  for (truncated& each : exact) each /= divisor;
  for (lp::half& each : ties) each /= lp::half(94);
  for (int i = 0; i < 32; ++i) {
    CHECK(exact[i] == static_cast<float>(i));
    CHECK(ties[i].bits() == (i / 2 + 1) / 2 * 2);
  }
}

TEST_CASE("rounded still sees what a sum loses, and classification what is not finite") {
  using upward = lp::rounded<lp::bfloat16, lp::upward>;
  CHECK(upward(from_bits(0x3f800000)) + upward(from_bits(0x10000000)) == 1.0078125F);
  const lp::rounded<lp::half, lp::downward> one = from_bits(0x3f800000);
  CHECK((one - lp::half(1)).value().bits() == 0x8000);
  CHECK(isnan(lp::half(from_bits(0x7fc00000))));
  CHECK(isinf(lp::half(from_bits(0x7f000000))));
}
