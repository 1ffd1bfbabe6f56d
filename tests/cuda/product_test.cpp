#include <cstddef>

#include "cuda/aligned.hpp"

TEST_CASE("the large tile agrees with doubles in every orientation") {
  const lp::index_t side = test::busy_side;
  CHECK(test::products_on_cublaslt([&] {
          for (unsigned transposes = 0; transposes < 4; ++transposes) {
            test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), side, side + 8, 136,
                                                        transposes);
            test::try_aligned_gemm<lp::half, lp::half>(test::exec(), side + 8, side, 72,
                                                       transposes + 4, 0.5F);
          }
          test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), 72, 72, 520, 1);
        }) == 0);
}

TEST_CASE("convolutions agree with doubles where they copy whole chunks") {
  test::random draw(61);
  const test::conv_case cases[] = {
      {{1, 12, 11, 72}, {80, 3, 2, 72}, {.padding = {1, 1}}},
      {{2, 9, 8, 16},
       {32, 3, 3, 8},
       {.stride = {2, 1}, .padding = {2, 1}, .dilation = {1, 2}, .groups = 2}}};
  for (const test::conv_case& each : cases) {
    test::try_conv<lp::bfloat16, float>(test::exec(), draw, each, true);
  }
  test::try_conv<float, float>(test::exec(), draw, cases[1], true);
}

TEST_CASE("large fp8 products agree with doubles in every orientation, at any depth") {
  const lp::index_t side = test::busy_side + 8;
  for (unsigned transposes = 0; transposes < 8; ++transposes) {
    test::try_fp8_gemm(side, side + 16, transposes % 3 == 0 ? 259 : 256, transposes);
  }
}

TEST_CASE("large batches of products agree with doubles, with an operand for each or one for all") {
  constexpr lp::index_t count = 5;
  constexpr lp::index_t m = 96;
  constexpr lp::index_t k = 104;
  test::random draw(63);
  const auto a = draw.values<lp::bfloat16>(count * m * k);
  const auto b = draw.values<lp::bfloat16>(count * k * m);
  for (const lp::index_t of_b : {count, lp::index_t{1}}) {
    auto c = test::filled<float>(count * m * m, test::nan);
    CHECK(test::products_on_cublaslt([&] {
            lp::gemm(test::exec(), lp::view(a, count, m, k), lp::view(b.data(), of_b, k, m),
                     lp::view(c, count, m, m));
          }) == 1);
    std::vector<test::exact_sum> sums(c.size());
    for (lp::index_t i = 0; i < count * m * m * k; ++i) {
      const lp::index_t row = i / k / m;
      sums.begin()[i / k].add(a.begin()[row * k + i % k],
                              b.begin()[(row / m % of_b * k + i % k) * m + i / k % m]);
    }
    CHECK(test::count_wrong(sums, lp::view(c)) == 0);
  }
}

TEST_CASE("products that fill the real device are exact on whole numbers" *
          doctest::test_suite("hardware")) {
  constexpr lp::index_t side = 2056;
  const lp::gpu exec;
  test::random draw(64);
  std::vector<lp::bfloat16> values;
  while (std::ssize(values) < side * side) values.emplace_back(draw.between(-3, 3));
  std::vector<float> expected(values.size());
  lp::gemm(lp::parallel{}, lp::view(values, side, side), lp::view(values, side, side),
           lp::view(expected, side, side));

  const auto a = lp::detail::copied(exec, values.data(), side * side);
  lp::buffer<float, lp::gpu> c(side * side, exec);
  const auto check = [&](auto overflow) {
    const auto x = lp::view(a.data(), side, side);
    lp::gemm(exec, x, x, lp::view(c.data(), side, side), lp::axpby{}, lp::nearest_even{}, overflow);
    std::vector<float> result(expected.size());
    c.copy_to(result.data(), result.size());
    CHECK(test::same_numbers(result, expected));
  };
  CHECK(test::products_on_cublaslt([&] { check(lp::no_saturate{}); }) == 1);
  CHECK(test::products_on_cublaslt([&] { check(lp::saturate{}); }) == 0);
}

TEST_CASE("a bias runs along the rows, however a large output is stored") {
  const lp::index_t side = test::busy_side;
  const auto ones = test::filled<lp::half>(side * 256, 1);
  test::vector<lp::half> bias;
  for (lp::index_t i = 0; i < side; ++i) bias.emplace_back(i % 100);
  auto memory = test::filled<lp::half>(side * side, 0);
  for (const auto& c :
       {lp::view(memory, side, side), lp::transposed(lp::view(memory, side, side))}) {
    lp::gemm(test::exec(), lp::view(ones, side, 256), lp::view(ones, 256, side), c,
             lp::bias{lp::view(bias)});
    CHECK(c(3, 7) == 263.0F);
    CHECK(c(7, 3) == 259.0F);
  }
}

TEST_CASE("a workspace of any size and alignment will do, and nothing beyond it is written") {
  auto memory = test::filled<float>(1 << 15, 7);
  for (const lp::index_t size : {0, 5, 700, 30000}) {
    const test::executor exec(lp::gpu(test::stream(), lp::view(memory.data() + 1, size)));
    test::try_aligned_gemm<lp::bfloat16, float>(exec, 16, 16, 4096, 2);
    CHECK(std::all_of(memory.begin() + 1 + size, memory.end(), [](float x) { return x == 7; }));
  }
  CHECK(memory[0] == 7);
  CHECK(memory[100] != 7);
}
