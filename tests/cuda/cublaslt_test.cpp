// Products on cuBLASLt. Each case sees that it ran, since our kernel silently takes what it
// declines.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <thread>
#include <vector>

#include "cuda/aligned.hpp"
#include "support/attention.hpp"

namespace {

// The largest error of a product of fp8 lines, over the sum of its terms' magnitudes. `term(line,
// p)` gives the elements of both operands. Lines repeat, so that few sums need a reference.
template <class Term>
double fp8_error(lp::index_t depth, const Term& term) {
  constexpr lp::index_t side = 128;
  constexpr lp::index_t distinct = 32;
  auto lines = test::filled<lp::float8_e4m3fn>(side * depth, 0);
  const auto x = lp::view(lines, side, depth);
  for (lp::index_t i = 0; i < side * depth; ++i) {
    const lp::index_t line = i / depth;
    x(line, i % depth) =
        line < distinct ? lp::float8_e4m3fn(term(line, i % depth)) : x(line % distinct, i % depth);
  }
  const auto one = test::filled<float>(1, 1);
  auto memory = test::filled<float>(side * side, test::nan);
  const auto c = lp::view(memory, side, side);
  CHECK(test::products_on_cublaslt([&] {
          lp::gemm(test::exec(), lp::scaled(x, one.data()),
                   lp::scaled(lp::transposed(x), one.data()), c);
        }) == 1);
  CHECK(std::ranges::all_of(memory, [](float each) { return std::isfinite(each); }));

  double largest = 0;
  for (lp::index_t i = 0; i < distinct * distinct; ++i) {
    double exact = 0;
    double size = 0;
    for (lp::index_t p = 0; p < depth; ++p) {
      const double product = double{float{x(i / distinct, p)}} * double{float{x(i % distinct, p)}};
      exact += product, size += std::abs(product);
    }
    largest = std::max(largest, std::abs(double{c(i / distinct, i % distinct)} - exact) / size);
  }
  return largest;
}

}  // namespace

TEST_CASE("products that cuBLASLt takes agree with doubles in every orientation") {
  const lp::index_t side = test::busy_side;
  CHECK(test::products_on_cublaslt([&] {
          for (unsigned transposes = 0; transposes < 8; ++transposes) {
            test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), side, side + 8, 256,
                                                        transposes);
          }
          test::try_aligned_gemm<lp::half, lp::half>(test::exec(), side, side, 256, 2, 0.5F);
          test::try_aligned_gemm<float, float>(test::exec(), side, side, 256, 2);
        }) == 10);
}

TEST_CASE("cuBLASLt keeps within a workspace, also after it has had a larger one") {
  auto memory = test::filled<float>(1 << 16, 7);
  for (const lp::index_t size : {60000, 700, 5, 0}) {
    std::ranges::fill(memory, 7);
    const test::executor exec(lp::gpu(test::stream(), lp::view(memory.data() + 1, size)));
    CHECK(test::products_on_cublaslt(
              [&] { test::try_aligned_gemm<lp::bfloat16, float>(exec, 32, 32, 4096, 2); }) == 1);
    CHECK(std::all_of(memory.begin() + 1 + size, memory.end(), [](float x) { return x == 7; }));
  }
}

TEST_CASE("cuBLASLt's plan for a shape serves any bias, and none") {
  constexpr lp::index_t side = 128;
  const auto ones = test::filled<lp::half>(side * 256, 1);
  const auto a = lp::view(ones, side, 256);
  test::vector<lp::half> biases;
  for (int i = 0; i < 3 * side; ++i) biases.emplace_back(i);
  auto memory = test::filled<lp::half>(side * side, 0);
  const auto c = lp::view(memory, side, side);
  for (const int offset : {128, 8, 3, 0}) {
    const bool is_aligned = offset % 8 == 0;
    CHECK(test::products_on_cublaslt([&] {
            lp::gemm(test::exec(), a, lp::transposed(a), c,
                     lp::bias{lp::view(biases.data() + offset, side)});
          }) == (is_aligned ? 1 : 0));
    CHECK(c(3, 7) == static_cast<float>(263 + offset));
  }
  CHECK(test::products_on_cublaslt([&] { lp::gemm(test::exec(), a, lp::transposed(a), c); }) == 1);
  CHECK(c(3, 7) == 256.0F);
  // As in a layer with float weights and no bias.
  CHECK(test::products_on_cublaslt([&] {
          lp::gemm(test::exec(), a, lp::transposed(a), c, lp::detail::optional_bias<float>{});
        }) == 1);
}

TEST_CASE("cuBLASLt's plan for a shape serves any fp8 scales" *
          doctest::skip(!test::has_fp8_cores())) {
  constexpr lp::index_t side = 128;
  const auto ones = test::filled<lp::float8_e4m3fn>(side * 256, 1);
  const auto a = lp::view(ones, side, 256);
  const test::vector<float> scales = {2, 3, 0, 0, 5};
  auto c = test::filled<float>(side * side, 0);
  for (const std::size_t place : {0U, 4U, 1U}) {
    CHECK(test::products_on_cublaslt([&] {
            lp::gemm(test::exec(), lp::scaled(a, &scales[place]),
                     lp::scaled(lp::transposed(a), scales.data()), lp::view(c, side, side));
          }) == 1);
    CHECK(c.back() == 512 * scales[place]);
  }
}

TEST_CASE("cuBLASLt's fp8 products keep to their bound, even where one term hides the others" *
          doctest::skip(!test::has_fp8_cores())) {
  constexpr lp::index_t depth = 512;
  test::random draw(66);
  const auto values = draw.values<float>(32 * depth);
  const auto random = [&](lp::index_t line, lp::index_t p) {
    return values.begin()[line * depth + p];
  };
  CHECK(fp8_error(depth, random) < 0x1p-8);
  // Hopper adds 128 terms at a time, and drops what is under 2^-13 of the largest. Here the others
  // are from 2^-18 to 2^-10 of it.
  const auto hidden = [](lp::index_t line, lp::index_t p) {
    return p % 128 == 0 ? 256.0F : std::exp2(static_cast<float>(line) / 8 - 1);
  };
  CHECK(fp8_error(depth, hidden) < 0x1p-6 + depth * 0x1p-24);
  // With fast accumulation, the first term would hide all that follow.
  const auto after_one = [&](lp::index_t line, lp::index_t p) {
    return hidden(line, p == 0 ? 0 : 1);
  };
  CHECK(fp8_error(depth, after_one) < 0x1p-6 + depth * 0x1p-24);
}

TEST_CASE("threads with short-lived streams keep their split sums apart" *
          doctest::test_suite("hardware")) {
  constexpr lp::index_t side = 64;
  constexpr lp::index_t depth = 1 << 16;
  constexpr lp::index_t threads = 4;
  constexpr lp::index_t products = 200;
  const lp::gpu exec;
  // Each product takes other rows, and row i holds i % 200.
  std::vector<lp::bfloat16> values;
  for (lp::index_t i = 0; i < side + products; ++i)
    values.insert(values.end(), depth, lp::bfloat16(i % products));
  const auto a = lp::detail::copied(exec, values.data(), std::ssize(values));
  const std::vector<lp::bfloat16> ones(side * depth, lp::bfloat16(1));
  const auto b = lp::detail::copied(exec, ones.data(), std::ssize(ones));
  lp::buffer<float, lp::gpu> c(threads * products * side * side, exec);
  exec.wait();

  const auto work = [&](lp::index_t thread) {
    for (lp::index_t i = 0; i < products; ++i) {
      const test::own_stream stream;
      const auto multiply = [&](auto overflow) {
        lp::gemm(lp::gpu(stream.get()), lp::view(a.data() + i * depth, side, depth),
                 lp::view(b.data(), depth, side),
                 lp::view(c.data() + (thread * products + i) * side * side, side, side),
                 lp::axpby{}, lp::nearest_even{}, overflow);
      };
      i % 2 == 0 ? multiply(lp::no_saturate{}) : multiply(lp::saturate{});
    }
  };
  CHECK(test::products_on_cublaslt([&] {
          std::vector<std::thread> team;
          for (lp::index_t thread = 0; thread < threads; ++thread) team.emplace_back(work, thread);
          for (std::thread& each : team) each.join();
        }) == threads * products / 2);
  CUDA_CALL(cudaDeviceSynchronize());

  std::vector<float> sums(threads * products * side * side);
  c.copy_to(sums.data(), sums.size());
  lp::index_t wrong = 0;
  for (lp::index_t i = 0; i < std::ssize(sums); ++i)
    wrong += sums.begin()[i] ==
                     static_cast<float>((i / side / side + i / side % side) % products * depth)
                 ? 0
                 : 1;
  CHECK(wrong == 0);
}

// It destroys the tests' stream, so it needs a process of its own.
TEST_CASE("products run again after cudaDeviceReset" * doctest::test_suite("long")) {
  for (int round = 0; round < 2; ++round) {
    const test::executor exec(lp::gpu{});
    test::try_aligned_gemm<lp::bfloat16, float>(exec, 16, 16, 1024, 1);
    CHECK(test::products_on_cublaslt(
              [&] { test::try_aligned_gemm<lp::bfloat16, float>(exec, 32, 32, 4096, 2); }) == 1);
    // Over 48 KiB of shared memory, which each context must be asked for.
    test::random draw(1);
    test::check_attention<lp::bfloat16>(draw, {.keys = 5, .width = 128, .scale = 0.1F}, exec);
    CUDA_CALL(cudaDeviceReset());
  }
}
