#include <algorithm>
#include <cmath>
#include <utility>

#include "support/checks.hpp"
#include "support/products.hpp"

namespace {

using int8_side = lp::int8_operand<lp::bfloat16, test::executor>;

// A product of random matrices, each of which is stored as it is or transposed.
struct operand_case {
  lp::index_t m;
  lp::index_t n;
  lp::index_t k;
  bool transposes_a = false;
  bool transposes_b = false;
  test::random draw{94};
  test::vector<lp::bfloat16> of_a = draw.values<lp::bfloat16>(m * k);
  test::vector<lp::bfloat16> of_b = draw.values<lp::bfloat16>(k * n);

  lp::array_view<const lp::bfloat16, 2> a() const {
    return transposes_a ? lp::transposed(lp::view(of_a, k, m)) : lp::view(of_a, m, k);
  }
  lp::array_view<const lp::bfloat16, 2> b() const {
    return transposes_b ? lp::transposed(lp::view(of_b, n, k)) : lp::view(of_b, k, n);
  }

  template <class Matmul = lp::block_int8>
  test::vector<float> product(const auto& left, const auto& right, const auto&... epilogue) const {
    auto c = test::filled<float>(m * n, 1);
    lp::gemm<Matmul>(test::exec(), left, right, lp::view(c, m, n), epilogue...);
    return c;
  }
};

}  // namespace

TEST_CASE("an int8_operand gives the bits of the plain call, on either side or both") {
  int8_side a(lp::gemm_side::a, test::exec());
  int8_side b(lp::gemm_side::b, test::exec());
  // The last has a sum that is split among tasks.
  for (const operand_case& p : {operand_case{197, 203, 601},
                                {259, 190, 320, true, false},
                                {193, 250, 317, false, true},
                                {161, 170, 4200, true, true}}) {
    const bool takes_int8 = lp::gemm_takes_int8(test::exec(), p.a(), p.b());
    if (p.k > 1000 && !takes_int8) continue;
    lp::quantize(test::exec(), p.a(), a);
    lp::quantize(test::exec(), p.b(), b);
    if (takes_int8 != a.is_quantized()) {
      REQUIRE((lp::instruction_set() == "amx" || lp::instruction_set() == "neon_mmla"));
      MESSAGE("skipped: beside a bf16 matrix unit, this product is too small for int8");
      continue;
    }
    const auto plain = p.product(p.a(), p.b());
    CHECK(p.product(a, p.b()) == plain);
    CHECK(p.product(p.a(), b) == plain);
    CHECK(p.product(a, b) == plain);
    const lp::axpby scaling{.alpha = 0.5F, .beta = 2};
    CHECK(p.product(a, b, scaling) == p.product(p.a(), p.b(), scaling));
    const auto scales = test::filled<float>(p.n, 3);
    const auto scaled_b = lp::transposed(lp::scaled(lp::transposed(p.b()), lp::view(scales)));
    const lp::bias added{lp::view(scales)};
    CHECK(p.product(a, scaled_b, added) == p.product(p.a(), scaled_b, added));
  }
}

TEST_CASE("an int8_operand serves products of any shape, and keeps its memory") {
  int8_side a(lp::gemm_side::a, test::exec());
  int8_side b(lp::gemm_side::b, test::exec());
  const operand_case largest{70, 70, 300};
  lp::quantize(test::exec(), largest.a(), a);
  const std::size_t bytes = a.bytes();
  for (operand_case p : {operand_case{1, 1, 1},
                         {1, 70, 300, true, true},
                         {49, 1, 65},
                         {5, 17, 3, true},
                         {3, 4, 0},
                         {0, 4, 3}}) {
    CHECK(!lp::gemm_takes_int8(test::exec(), p.a(), p.b()));
    lp::quantize(test::exec(), p.a(), a);
    lp::quantize(test::exec(), p.b(), b);
    const auto exact = p.product<lp::as_stored>(p.a(), p.b());
    std::ranges::fill(p.of_a, lp::bfloat16(9));  // the operand is a value of its own
    const auto found = p.product(a, b);
    const float limit = a.is_quantized() ? 0.02F * std::sqrt(static_cast<float>(p.k)) : 1e-4F;
    CHECK(std::ranges::equal(found, exact,
                             [&](float x, float y) { return std::abs(x - y) <= limit; }));
  }
  CHECK(a.bytes() == bytes);
}

TEST_CASE("a producer writes each band of a tensor once, for all products that read it") {
  constexpr lp::index_t rows = 2 * int8_side::along_sum + 1;
  constexpr lp::index_t columns = 83;
  const operand_case as_a{rows, 40, columns};
  const operand_case as_transposed_a{columns, 40, rows};
  const operand_case as_b{40, columns, rows};
  const operand_case as_transposed_b{40, rows, columns};
  const auto tensor = as_a.a();
  int8_side written[] = {
      int8_side(lp::gemm_side::a, test::exec()), int8_side(lp::gemm_side::a, test::exec()),
      int8_side(lp::gemm_side::b, test::exec()), int8_side(lp::gemm_side::b, test::exec())};
  written[0].reset(rows, columns), written[1].reset_transposed(rows, columns);
  written[2].reset(rows, columns), written[3].reset_transposed(rows, columns);

  // Each task makes its band in memory of its own, so the whole tensor is never read.
  const auto produce = [&](int task) {
    const lp::index_t first = task * int8_side::along_sum;
    const lp::index_t count = std::min(rows - first, int8_side::along_sum);
    const test::vector<lp::bfloat16> band(&tensor(first, 0), &tensor(first, 0) + count * columns);
    for (int8_side& each : written) each.write(lp::view(band, count, columns), first);
  };
#if defined(TEST_ON_GPU)
  lp::serial::run(3, produce);
#else
  test::exec().run(3, produce);
#endif

  int8_side a(lp::gemm_side::a, test::exec());
  int8_side b(lp::gemm_side::b, test::exec());
  lp::quantize(test::exec(), tensor, a);
  CHECK(as_a.product(written[0], as_a.b()) == as_a.product(a, as_a.b()));
  lp::quantize(test::exec(), lp::transposed(tensor), a);
  CHECK(as_transposed_a.product(written[1], as_transposed_a.b()) ==
        as_transposed_a.product(a, as_transposed_a.b()));
  lp::quantize(test::exec(), tensor, b);
  CHECK(as_b.product(as_b.a(), written[2]) == as_b.product(as_b.a(), b));
  lp::quantize(test::exec(), lp::transposed(tensor), b);
  CHECK(as_transposed_b.product(as_transposed_b.a(), written[3]) ==
        as_transposed_b.product(as_transposed_b.a(), b));
}

TEST_CASE("the smallest tiles, in any order, make the same int8_operand") {
  const operand_case p{100, 90, 300};
  int8_side a(lp::gemm_side::a, test::exec());
  int8_side b(lp::gemm_side::b, test::exec());
  lp::quantize(test::exec(), p.a(), a);
  lp::quantize(test::exec(), p.b(), b);
  const auto whole = p.product(a, b);

  const auto in_tiles = [](const auto& tensor, lp::index_t height, lp::index_t width,
                           int8_side& target) {
    target = int8_side(target.side(), test::exec());
    target.reset(tensor.extent(0), tensor.extent(1));
    for (lp::index_t i = (tensor.extent(0) - 1) / height * height; i >= 0; i -= height) {
      for (lp::index_t j = (tensor.extent(1) - 1) / width * width; j >= 0; j -= width) {
        const lp::index_t shape[] = {std::min(tensor.extent(0) - i, height),
                                     std::min(tensor.extent(1) - j, width)};
        target.write({&tensor(i, j), shape, tensor.strides()}, i, j);
      }
    }
  };
  in_tiles(p.a(), int8_side::across_sum, int8_side::along_sum, a);
  in_tiles(p.b(), int8_side::along_sum, int8_side::across_sum, b);
  CHECK(p.product(a, b) == whole);
}

TEST_CASE("an int8_operand refuses the wrong side, shape or tile") {
  const operand_case p{32, 32, 32};
  int8_side a(lp::gemm_side::a, test::exec());
  CHECK_REFUSED("as many columns", p.product(a, p.b()));
  lp::quantize(test::exec(), p.a(), a);
  CHECK_REFUSED("made for one side", p.product(p.a(), a));
  CHECK_REFUSED("lies outside", a.write(p.a(), 16));
  CHECK_REFUSED("lies outside", a.write(p.a(), -16));
  CHECK_REFUSED("multiples of 16", a.write(lp::view(p.of_a.data(), 8, 32), 0));
  CHECK_REFUSED("multiples of 256", a.write(lp::view(p.of_a.data(), 32, 16), 0));
  CHECK_REFUSED("negative", a.reset(-1, 4));
  if (a.is_quantized()) CHECK_REFUSED("no values()", a.values());
}

#if !defined(TEST_ON_GPU)
TEST_CASE("an int8_operand has no size limit" * doctest::test_suite("long")) {
  const operand_case p{1700, 1700, 2600};
  int8_side a(lp::gemm_side::a, test::exec());
  int8_side b(lp::gemm_side::b, test::exec());
  lp::quantize(test::exec(), p.a(), a);
  lp::quantize(lp::parallel{.threads = 1}, p.b(), b);
  CHECK(p.product(a, b) == p.product(p.a(), p.b()));
}
#endif
