#include <cmath>
#include <cstdint>
#include <numeric>

#include "support/arrays.hpp"

TEST_CASE("streamed pieces cover a range once, wherever it starts and ends") {
  for (const lp::index_t begin : {0, 1, 31, 70}) {
    for (const lp::index_t size : {0, 5, 64, 512, 1300}) {
      std::vector<std::uint16_t> written(1400);
      std::vector<std::uint16_t> expected(written.size());
      std::iota(expected.begin() + begin, expected.begin() + begin + size, begin + 1);
      lp::index_t filled = 0;
      lp::detail::cpu::write_in_pieces<1, 8>(
          written.data(), begin, begin + size, true,
          [&](lp::index_t first, lp::index_t count, auto* place) {
            std::iota(place, place + count, first + 1);
            filled += count;
          });
      CHECK((written == expected && filled == size));
    }
  }
}

TEST_CASE_TEMPLATE("a conversion past the caches gives the bits of its halves" *
                       doctest::test_suite("long"),
                   T, lp::bfloat16, lp::float8_e4m3fn) {
  constexpr lp::index_t half = lp::detail::min_streamed_size<float> / 2 + 1001;
  const auto source = test::random(23).values<float>(2 * half);
  std::vector<T> whole(source.size() + 1);
  std::vector<T> halves(whole.size());
  lp::convert(test::exec(), lp::view(source), lp::view(&whole[1], 2 * half),
              lp::stochastic{.seed = 4, .step = 0});
  for (const lp::index_t first : {lp::index_t{0}, half}) {
    lp::convert(test::exec(), lp::view(source.data() + first, half),
                lp::view(&halves[1] + first, half), lp::stochastic{.seed = 4, .index = first});
  }
  CHECK(test::same_numbers(whole, halves));
}

TEST_CASE("doubles that go past the caches are rounded as any others, in place too") {
  constexpr lp::index_t size = lp::detail::min_streamed_size<double> + 77;
  const auto value = [](lp::index_t i) { return static_cast<double>(i % 9973) / 7; };
  std::vector<double> memory(size + 1);
  std::vector<lp::half> halves(size + 1);
  const auto doubles = lp::view(&memory[1], size);
  for (lp::index_t i = 0; i < size; ++i) doubles(i) = value(i);
  lp::convert(test::exec(), doubles, lp::view(&halves[1], size), lp::stochastic{.step = 0});
  lp::round_to(test::exec(), doubles, doubles, {5, 10}, lp::stochastic{.step = 0});
  lp::index_t wrong = 0;
  for (lp::index_t i = 0; i < size; ++i) {
    const double narrow = halves.begin()[i + 1];
    wrong += doubles(i) == narrow && std::abs(narrow - value(i)) < 1 ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("an array of more than 2^31 elements is reached to its end" *
          doctest::test_suite("long")) {
  using fp8 = lp::float8_e4m3fn;
  constexpr lp::index_t columns = 4096;
  constexpr lp::index_t rows = (lp::index_t{1} << 19) + 3;
  std::vector<fp8> huge(rows * columns);
  const auto a = lp::view(huge, rows, columns);
  a(rows - 1, columns - 1) = fp8(3);
  lp::transform(
      test::exec(), [](float x) { return x + 1; }, a, a);
  CHECK(huge.back() == 4.0F);

  const auto ones = test::filled<fp8>(columns * 5, 1);
  for (const lp::index_t width : {1, 5}) {  // which take different kernels
    auto sums = test::filled<float>(rows * width, 0);
    lp::gemm(test::exec(), a, lp::view(ones.data(), columns, width), lp::view(sums, rows, width));
    CHECK(std::ranges::count(sums, float{columns}) == (rows - 1) * width);
    CHECK(sums.back() == float{columns + 3});
  }
}
