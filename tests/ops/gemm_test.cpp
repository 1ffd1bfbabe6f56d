#include "support/products.hpp"

namespace {

struct add_position {
  LOWPREC_HOST_DEVICE float operator()(float sum, lp::index_t row, lp::index_t column) const {
    return sum + static_cast<float>(1000 * row + column);
  }
};

struct negate {
  LOWPREC_HOST_DEVICE float operator()(float sum) const { return -sum; }
};

// A product in floats, to compare epilogues and roundings of the same sums with.
struct known_product {
  lp::index_t m;
  lp::index_t n;
  lp::index_t k;
  test::random draw{5};
  test::vector<lp::bfloat16> a = draw.values<lp::bfloat16>(m * k);
  test::vector<lp::bfloat16> b = draw.values<lp::bfloat16>(n * k);

  template <class C, class... Options>
  test::vector<C> with(const Options&... options) const {
    auto c = test::filled<C>(m * n, test::nan);
    lp::gemm(test::exec(), lp::view(a, m, k), lp::transposed(lp::view(b, n, k)), lp::view(c, m, n),
             options...);
    return c;
  }

  // f(sum, row, column) for each element.
  template <class C, class F>
  test::vector<C> expected(const F& f) const {
    test::vector<C> c;
    for (const float sum : with<float>()) c.push_back(f(sum, std::ssize(c) / n, std::ssize(c) % n));
    return c;
  }
};

// Plain, few rows, few columns, computed as its transpose, as dot products, and a split sum.
std::vector<known_product> known_products() {
  return {{13, 21, 9}, {2, 35, 40}, {35, 2, 40}, {19, 50, 520}, {11, 50, 520}, {6, 7, 4200}};
}

}  // namespace

TEST_CASE("gemm agrees with doubles on random shapes, strides and types") {
  const auto exec = test::exec();
  test::try_gemms<float, float, float>(exec, 1, 100);
  test::try_gemms<lp::bfloat16, lp::bfloat16, float>(exec, 2, 200);
  test::try_gemms<lp::half, lp::half, lp::half>(exec, 3, 60);
  test::try_gemms<lp::float8_e4m3fn, lp::float8_e5m2, lp::bfloat16>(exec, 4, 60);
  test::try_gemms<lp::bfloat16, float, lp::half>(exec, 5, 60);
  test::try_gemms<lp::half, lp::bfloat16, float>(exec, 6, 30);
}

TEST_CASE("gemm agrees with doubles where it is cut into blocks") {
  test::try_large_gemms<float, float, float>(test::exec(), 6);
  test::try_large_gemms<lp::bfloat16, lp::bfloat16, float>(test::exec(), 7);
}

TEST_CASE("gemm agrees with doubles where it takes dot products") {
  const auto exec = test::exec();
  test::try_dot_gemms<float, float, float>(exec, 9, 20);
  test::try_dot_gemms<lp::bfloat16, lp::bfloat16, float>(exec, 10, 20);
  test::try_dot_gemms<lp::half, lp::half, lp::half>(exec, 11, 15);
  test::try_dot_gemms<lp::float8_e4m3fn, lp::float8_e5m2, lp::bfloat16>(exec, 12, 15);
  test::random draw(13);
  // It has the size of a float, but must be widened all the same.
  const test::scattered<lp::tfloat32, 2> wide(draw, {4, 1100}, true);
  const test::scattered<float, 2> lines(draw, {8, 1100}, true);
  const test::scattered<float, 2> sums(draw, {4, 8});
  test::check_gemm(exec, wide.view(), lp::transposed(lines.view()), sums.view(), 0);
  // These are too large for the stack.
  for (const lp::index_t m : {5, 7, 9, 22}) {
    const test::scattered<lp::bfloat16, 2> a(draw, {m, 1111}, true);
    const test::scattered<lp::bfloat16, 2> b(draw, {123, 1111}, true);
    const test::scattered<lp::float8_e4m3fn, 2> narrow(draw, {123, 1111}, true);
    const test::scattered<float, 2> c(draw, {m, 123});
    test::check_gemm(exec, a.view(), lp::transposed(b.view()), c.view(), 0);
    test::check_gemm(exec, a.view(), lp::transposed(narrow.view()), c.view(), 0);
  }
}

TEST_CASE_TEMPLATE("a product reads every code of fp8 as its value", T, lp::float8_e4m3fn,
                   lp::float8_e5m2) {
  // Large enough to be packed. Each column of B holds one code, and otherwise zeros.
  constexpr lp::index_t m = 64;
  constexpr lp::index_t k = 70;
  const auto a = test::filled<lp::bfloat16>(m * k, 1);
  auto b = test::filled<T>(256 * k, 0);
  for (lp::index_t code = 0; code < 256; ++code)
    b.begin()[code * k + code % k] = T::from_bits(static_cast<std::uint8_t>(code));
  auto c = test::filled<float>(m * 256, 0);
  lp::gemm(test::exec(), lp::view(a, m, k), lp::transposed(lp::view(b, 256, k)),
           lp::view(c, m, 256));
  for (lp::index_t code = 0; code < 256; ++code) {
    const float value = T::from_bits(static_cast<std::uint8_t>(code));
    CHECK((c.begin()[code] == value || (std::isnan(c.begin()[code]) && std::isnan(value))));
  }
}

TEST_CASE("gemm agrees with doubles on many larger shapes" * doctest::test_suite("long")) {
  test::random draw(8);
  const auto size = [&] { return draw.between(1, draw.one_of({5, 70, 300, 1300})); };
  for (int trial = 0; trial < 150; ++trial) {
    const lp::index_t m = size();
    const lp::index_t n = size();
    const lp::index_t k = m * n < 5000 ? 8 * size() : size();
    test::try_gemm<float, float, float>(test::exec(), draw, m, n, k);
    test::try_gemm<lp::bfloat16, lp::bfloat16, float>(test::exec(), draw, m, n, k);
  }
  test::try_gemm<lp::bfloat16, lp::bfloat16, float>(test::exec(), draw, 2500, 600, 1100);
}

TEST_CASE("epilogues see each sum once, with its position") {
  for (known_product& product : known_products()) {
    const auto bias = product.draw.values<lp::half>(product.n);
    CHECK(test::same_numbers(
        product.with<lp::bfloat16>(lp::chain{lp::bias{lp::view(bias)}, lp::relu{}}),
        product.expected<lp::bfloat16>([&](float sum, lp::index_t, lp::index_t column) {
          return lp::bfloat16(std::max(sum + bias.begin()[column], 0.0F));
        })));
    CHECK(test::same_numbers(
        product.with<float>(lp::chain{negate{}, add_position{}}),
        product.expected<float>([](float sum, lp::index_t row, lp::index_t column) {
          return add_position{}(-sum, row, column);
        })));
  }
}

TEST_CASE("stochastic output numbers its elements in row-major order") {
  for (const known_product& product : known_products()) {
    CHECK(test::same_numbers(
        product.with<lp::bfloat16>(lp::axpby{.alpha = 2},
                                   lp::stochastic{.seed = 7, .step = 3, .index = 5}),
        product.expected<lp::bfloat16>([&](float sum, lp::index_t row, lp::index_t column) {
          const lp::stochastic counters{
              .seed = 7, .step = 3, .index = 5 + row * product.n + column};
          return lp::cast<lp::bfloat16>(2 * sum, counters);
        })));
  }
}

TEST_CASE("a product rounds to bfloat16 as a cast does") {
  auto hard = test::reference<lp::bfloat16>::hard_floats(0);
  std::erase_if(hard, [](float x) { return std::abs(x) < 0x1p-126F; });  // which may be flushed
  hard.insert(hard.end(), {std::bit_cast<float>(0x7fffffffU), std::bit_cast<float>(0xff800001U)});
  constexpr lp::index_t rows = 5;
  const auto ones = test::filled<float>(rows, 1);
  // Values around the largest, and then a sample of all binades.
  for (const lp::index_t columns : {9, 21, 32, 47, 4001}) {
    const lp::index_t step = columns > 100 ? 97 : 1;
    test::vector<float> b;
    test::vector<lp::bfloat16> expected;
    for (lp::index_t i = 0; i < rows * columns; ++i) {
      const float value = hard.rbegin()[i % columns * step];
      if (i < columns) b.push_back(value);
      expected.emplace_back(value);
    }
    test::vector<lp::bfloat16> c(expected.size());
    lp::gemm(test::exec(), lp::view(ones, rows, 1), lp::view(b, 1, columns),
             lp::view(c, rows, columns));
    CHECK(test::same_numbers(c, expected));
  }
}

TEST_CASE("with beta 0, an output full of NaN gives a clean result") {
  for (const known_product& product : known_products()) {
    CHECK(std::ranges::all_of(product.with<float>(lp::axpby{.alpha = 1, .beta = 0}),
                              lp::lane::is_finite<float>));
  }
}

TEST_CASE("sums are kept in fp32, and operands may be broadcast") {
  const auto one = test::filled<lp::bfloat16>(1, 1);
  auto c = test::filled<float>(6 * 9, 0);
  lp::gemm(test::exec(), lp::strided(one.data(), {6, 5001}, {0, 0}),
           lp::strided(one.data(), {5001, 9}, {0, 0}), lp::view(c, 6, 9));
  CHECK(test::same_numbers(c, test::filled<float>(6 * 9, 5001)));
}

TEST_CASE("subnormals of half and fp8 count") {
  const auto halves = test::filled<lp::half>(8 * 8, 0x1p-24F);
  const auto quarters = test::filled<lp::float8_e4m3fn>(8 * 8, 0x1p-9F);
  const auto wide_quarters = test::filled<lp::float8_e5m2>(8 * 8, 0x1p-16F);
  test::vector<lp::half> small(64);
  test::vector<lp::bfloat16> tiny(64);
  lp::gemm(test::exec(), lp::view(halves, 8, 8), lp::view(halves, 8, 8), lp::view(small, 8, 8),
           lp::axpby{.alpha = 0x1p45F});
  lp::gemm(test::exec(), lp::view(quarters, 8, 8), lp::view(wide_quarters, 8, 8),
           lp::view(tiny, 8, 8));
  CHECK(small[63] == 1.0F);
  CHECK(tiny[63] == 0x1p-22F);
}

TEST_CASE("an infinity reaches its own row and no other") {
  for (known_product& product : known_products()) {
    product.a[static_cast<std::size_t>(product.k - 1)] = lp::bfloat16(test::infinity);
    const auto c = product.with<float>();
    CHECK(std::none_of(c.begin(), c.begin() + product.n, lp::lane::is_finite<float>));
    CHECK(std::all_of(c.begin() + product.n, c.end(), lp::lane::is_finite<float>));
  }
}

TEST_CASE("zeros in A give the same sums however many there are, and NaN beside an infinity") {
  for (const lp::index_t n : {13, 32, 50, 100, 170}) {
    known_product product{53, n, 300};
    for (lp::bfloat16& each : product.a) each = product.draw.one_in(12) ? each : lp::bfloat16(0);
    const auto sparse = product.with<float>();
    product.b.back() = lp::bfloat16(test::infinity);
    const auto dense = product.with<float>();
    int wrong = 0;
    for (lp::index_t i = 0; i < std::ssize(dense); ++i) {
      const float sum = dense.begin()[i];
      wrong += (i % n == n - 1 ? !lp::lane::is_finite(sum) : sum == sparse.begin()[i]) ? 0 : 1;
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("gemm refuses wrong shapes and overlaps before it writes") {
  auto x = test::filled<float>(12, 1);
  auto c = test::filled<float>(9, 7);
  const auto exec = test::exec();
  const auto a = lp::view(x, 3, 4);
  CHECK_REFUSED("gemm: a [3, 4] must have as many columns as b [3, 4]",
                lp::gemm(exec, a, a, lp::view(c, 3, 3)));
  CHECK_REFUSED("c has shape [1, 9] but must have [3, 3]",
                lp::gemm(exec, a, lp::transposed(a), lp::view(c, 1, 9)));
  CHECK_REFUSED("overlaps a", lp::gemm(exec, a, lp::transposed(a), lp::view(x.data(), 3, 3)));
  CHECK_REFUSED("overlaps itself",
                lp::gemm(exec, a, lp::transposed(a), lp::strided(c.data(), {3, 3}, {0, 1})));
  CHECK_REFUSED("the bias has shape [12]",
                lp::gemm(exec, a, lp::transposed(a), lp::view(c, 3, 3), lp::bias{lp::view(x)}));
  CHECK(test::same_numbers(c, test::filled<float>(9, 7)));
}

TEST_CASE("small products agree with doubles, on both sides of each tile and block") {
  test::random draw(31);
  const auto size = [&] {
    return draw.one_of({1, 1, 2, 3, 4, 5, 15, 16, 17, 47, 49, 64, 67, 97, 130, 259});
  };
  for (int trial = 0; trial < 120; ++trial) {
    const lp::index_t m = size();
    const lp::index_t n = m > 64 ? draw.between(1, 20) : size();
    const lp::index_t k = m * n > 2000 ? draw.between(1, 9) : size();
    trial % 3 == 0 ? test::try_gemm<lp::half, lp::half, lp::half>(test::exec(), draw, m, n, k)
                   : test::try_gemm<lp::bfloat16, lp::bfloat16, float>(test::exec(), draw, m, n, k);
  }
}

TEST_CASE("a long row or column over a short sum has each sum's position") {
  for (const known_product& product : {known_product{1, 4500, 3}, known_product{4500, 1, 3}}) {
    CHECK(test::same_numbers(product.with<float>(add_position{}),
                             product.expected<float>(add_position{})));
  }
}

TEST_CASE("a prepared gemm gives the bits of gemm on other arrays, and still refuses overlaps") {
  for (known_product& product : known_products()) {
    const lp::index_t m = product.m;
    const lp::index_t n = product.n;
    const lp::index_t k = product.k;
    const auto bias = product.draw.values<lp::bfloat16>(n);
    const auto unread = test::filled<lp::bfloat16>(std::max(m, n) * k, test::nan);
    auto unwritten = test::filled<lp::bfloat16>(m * n, 7);
    auto c = test::filled<lp::bfloat16>(m * n, test::nan);
    const auto multiply = lp::prepare_gemm(test::exec(), lp::view(unread.data(), m, k),
                                           lp::transposed(lp::view(unread.data(), n, k)),
                                           lp::view(unwritten, m, n), lp::bias{lp::view(bias)});
    multiply(product.a.data(), product.b.data(), c.data());
    CHECK(test::same_numbers(c, product.with<lp::bfloat16>(lp::bias{lp::view(bias)})));
    CHECK(test::same_numbers(unwritten, test::filled<lp::bfloat16>(m * n, 7)));

    auto both = test::filled<lp::bfloat16>(m * n + n * k, 1);
    CHECK_REFUSED("overlaps b", multiply(product.a.data(), both.data() + m * n - 1, both.data()));
    CHECK_REFUSED("the pointer is null", multiply(nullptr, product.b.data(), c.data()));
  }
}

TEST_CASE("a batched gemm agrees with doubles, with any strides and with shared operands") {
  test::random draw(17);
  constexpr lp::index_t shapes[][4] = {{3, 13, 21, 9},  {4, 2, 35, 40},  {2, 35, 1, 8},
                                       {2, 9, 50, 520}, {3, 2, 7, 4200}, {2, 6, 7, 4200},
                                       {0, 3, 3, 3},    {2, 3, 3, 0}};
  for (const auto& [count, m, n, k] : shapes) {
    for (int trial = 0; trial < 3; ++trial) {
      const test::scattered<lp::bfloat16, 3> a(draw, {trial == 1 ? 1 : count, m, k}, trial == 0);
      const test::scattered<lp::bfloat16, 3> b(draw, {trial == 2 ? 1 : count, n, k}, trial == 0);
      const test::scattered<float, 3> c(draw, {count, m, n});
      std::vector<test::exact_sum> sums(static_cast<std::size_t>(c.view().size()));
      for (lp::index_t i = 0; i < std::ssize(sums); ++i) {
        for (lp::index_t p = 0; p < k; ++p) {
          sums.begin()[i].add(a.view()(i / n / m % a.view().extent(0), i / n % m, p),
                              b.view()(i / n / m % b.view().extent(0), i % n, p));
        }
      }
      lp::gemm(test::exec(), a.view(), lp::transposed(b.view()), c.view());
      CHECK((test::count_wrong(sums, c.view()) == 0 && c.is_intact()));
    }
  }
}

TEST_CASE("a batch's rows are counted through, and its shapes are checked") {
  const known_product whole{12, 21, 9};
  const auto a = lp::view(whole.a, 3, 4, 9);
  const auto b = lp::transposed(lp::view(whole.b, 21, 9));
  auto c = test::filled<float>(12 * 21, 0);
  lp::gemm(test::exec(), a, b, lp::view(c, 3, 4, 21), add_position{});
  CHECK(test::largest_difference(c, whole.with<float>(add_position{})) < 0.01);

  CHECK_REFUSED("a [3, 4, 9] must have 1 matrix, or 2",
                lp::gemm(test::exec(), a, b, lp::view(c, 2, 6, 21)));
  CHECK_REFUSED("c has shape [3, 21, 4]", lp::gemm(test::exec(), a, b, lp::view(c, 3, 21, 4)));
  CHECK_REFUSED("as many columns",
                lp::gemm(test::exec(), a, lp::transposed(b), lp::view(c, 3, 4, 21)));
}
