#include <cstdint>
#include <vector>

#include "support/arrays.hpp"

namespace {

// `round(counters)` returns what it has rounded. Without a step or an index its calls must differ,
// and be those of the steps 0, 1, 2.
template <class Round>
void check_fresh_noise(const char* operation, const Round& round) {
  INFO(std::string(operation));
  lp::seed_rounding(71, 2);
  const lp::stochastic fresh{.seed = 71, .stream = 2};
  for (int step = 0; step < 3; ++step) {
    const auto drawn = round(fresh);
    CHECK(drawn == round(lp::stochastic{.seed = 71, .stream = 2, .step = step}));
    CHECK((drawn == round(lp::stochastic{.seed = 71, .stream = 2, .index = 0})) == (step == 0));
  }
}

template <class T>
std::vector<float> as_floats(const test::vector<T>& values) {
  return {values.begin(), values.end()};
}

}  // namespace

TEST_CASE("each operation draws fresh noise once, if it is given neither a step nor an index") {
  using counters = const lp::stochastic&;
  const auto exec = test::exec();
  const auto source = test::random(70).values<float>(256);
  const auto x = lp::view(source, 8, 32);
  test::vector<lp::bfloat16> narrow(256);
  const auto check = [&](const char* operation, const auto& write) {
    check_fresh_noise(operation, [&](counters noise) { return write(noise), as_floats(narrow); });
  };
  const auto y = lp::view(narrow, 8, 32);
  check("convert", [&](counters noise) { lp::convert(exec, x, y, noise); });
  check("fill_uniform", [&](counters noise) { lp::fill_uniform(exec, y, 1, noise); });
  check("fill_normal", [&](counters noise) { lp::fill_normal(exec, y, 1, noise); });

  const auto a = lp::view(source, 16, 16);
  const auto c = lp::view(narrow, 16, 16);
  check("gemm", [&](counters noise) { lp::gemm(exec, a, a, c, lp::axpby{}, noise); });
  const auto prepared = lp::prepare_gemm(exec, a, a, c, lp::axpby{}, lp::stochastic{71, 2});
  check("prepare_gemm", [&](counters noise) {
    if (lp::detail::wants_fresh_noise(noise)) return prepared(a.data(), a.data(), c.data());
    lp::prepare_gemm(exec, a, a, c, lp::axpby{}, noise)(a.data(), a.data(), c.data());
  });
  check("conv2d", [&](counters noise) {
    lp::conv2d(exec, lp::view(source, 1, 4, 4, 16), lp::view(source, 16, 1, 1, 16),
               lp::view(narrow, 1, 4, 4, 16), {}, lp::axpby{}, noise);
  });

  test::vector<lp::float8_e4m3fn> codes(256);
  auto scale = test::filled<float>(1, 0);
  const auto scaled = lp::scaled(lp::view(codes, 8, 32), scale.data());
  check_fresh_noise("quantize", [&](counters noise) {
    return lp::quantize(exec, x, scaled, {}, noise), as_floats(codes);
  });
  scale[0] = 0.3F;
  check("dequantize", [&](counters noise) { lp::dequantize(exec, scaled, y, noise); });

  lp::block_matrix<lp::nvfp4_blocks, test::executor> blocks(8, 32, lp::blocks::along_rows, exec);
  check("quantize to blocks", [&](counters noise) {
    lp::quantize(exec, x, blocks.view(), {}, noise);
    lp::dequantize(exec, blocks.view(), y);
  });
  check("dequantize blocks",
        [&](counters noise) { lp::dequantize(exec, blocks.view(), y, noise); });

  test::vector<std::uint8_t> bytes(128);
  check_fresh_noise("convert to a packed array", [&](counters noise) {
    return lp::convert(exec, x, lp::packed<lp::float4_e2m1fn>(lp::view(bytes), 8, 32), noise),
           as_floats(bytes);
  });
}
