// Packed arrays and the MX formats.
#include <cmath>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "support/blocks.hpp"

namespace {

template <class T, bool Packed>
void check_blocks(unsigned seed) {
  test::random draw(seed);
  for (int trial = 0; trial < 24; ++trial) {
    const lp::index_t shape[] = {draw.between(0, draw.one_of({3, 70})), draw.between(0, 3),
                                 draw.between(1, draw.one_of({2, 30})) * (Packed ? 4 : 3)};
    const test::scattered<float, 3> source(draw, shape, draw.one_in(2));
    for (lp::index_t i = 0; i < source.view().size(); ++i) {
      test::element_at(source.view(), i) *=
          std::ldexp(1.0F, static_cast<int>(i / 50 % 40 * 7) - 150);
    }
    const auto direction = trial % 2 == 0 ? lp::blocks::along_rows : lp::blocks::down_columns;
    const auto scaling = trial % 3 == 0 ? lp::block_scaling::fitted : lp::block_scaling::ocp;
    test::mx_array<T, Packed, 3> mx(shape, direction);
    test::vector<std::int64_t> clamped(1);
    lp::quantize(test::exec(), source.view(), mx.view(), {scaling, clamped.data()});
    const test::scattered<float, 3> back(draw, shape);
    lp::dequantize(test::exec(), mx.view(), back.view());

    const auto expected =
        test::through_blocks<T>(test::flattened(source.view()), shape[2], direction, scaling);
    CHECK(test::same_numbers(test::flattened(back.view()), expected.values));
    CHECK(clamped[0] == expected.clamped);
    CHECK(back.is_intact());
  }
}

template <class A, class B>
void check_mx_gemm(const A& a, const std::vector<float>& as, const B& b,
                   const std::vector<float>& bs, const lp::index_t (&shape)[3],
                   bool b_is_transposed) {
  const auto [m, n, k] = shape;
  std::vector<test::exact_sum> sums(static_cast<std::size_t>(m * n));
  for (lp::index_t i = 0; i < m * n * k; ++i) {
    const lp::index_t column = i / k % n;
    sums.begin()[i / k].add(as.begin()[i / k / n * k + i % k],
                            bs.begin()[b_is_transposed ? column * k + i % k : i % k * n + column]);
  }
  auto c = test::filled<float>(m * n, test::nan);
  lp::gemm(test::exec(), a, b, lp::view(c, m, n));
  INFO(lp::detail::text_of(lp::detail::list_text(shape)), " ", b_is_transposed);
  CHECK(test::count_wrong(sums, lp::view(c)) == 0);
}

template <class Format>
struct matrix_in {
  lp::index_t rows;
  lp::index_t columns;
  lp::blocks direction;
  lp::block_matrix<Format, test::executor> blocks{rows, columns, direction, test::exec()};

  std::vector<float> round_trip(const test::vector<float>& source,
                                const lp::block_options& options = {}) {
    lp::quantize(test::exec(), lp::view(source, rows, columns), blocks.view(), options);
    auto back = test::filled<float>(rows * columns, 0);
    lp::dequantize(test::exec(), std::as_const(blocks).view(), lp::view(back, rows, columns));
    return {back.begin(), back.end()};
  }
};

template <class Format>
void check_format(unsigned seed) {
  constexpr lp::index_t rows = Format::length + 5;
  constexpr lp::index_t columns = 152;
  test::random draw(seed);
  for (const auto direction :
       {lp::blocks::along_rows, lp::blocks::down_columns, lp::blocks::squares}) {
    auto source = draw.values<float>(rows * columns, 40);
    for (float& each : source) each *= draw.one_in(100) ? 50.0F : 1.0F;
    const std::vector<float> on_host(source.begin(), source.end());
    matrix_in<Format> matrix{rows, columns, direction};
    test::vector<std::int64_t> clamped(1);
    CHECK(test::same_numbers(
        matrix.round_trip(source, {lp::block_scaling::fitted, clamped.data()}),
        test::through_format<Format>(on_host, columns, direction, lp::block_scaling::fitted)));
    CHECK(clamped[0] == 0);
    const auto expected = test::through_format<Format>(on_host, columns, direction);
    CHECK(test::same_numbers(matrix.round_trip(source), expected));

    for (const lp::index_t m : {1, 6}) {
      const auto a = draw.values<lp::bfloat16>(m * columns);
      const std::vector<float> as(a.begin(), a.end());
      check_mx_gemm(lp::view(a, m, columns), as,
                    lp::transposed(std::as_const(matrix.blocks).view()), expected,
                    {m, rows, columns}, true);
      check_mx_gemm(lp::view(a.data(), m, rows), as, std::as_const(matrix.blocks).view(), expected,
                    {m, columns, rows}, false);
    }

    source[0] = test::infinity;
    const lp::index_t in_block =
        Format::length * (direction == lp::blocks::squares ? Format::length : 1);
    const auto spoiled = matrix.round_trip(source);
    CHECK(std::ranges::count_if(spoiled, [](float x) { return !std::isfinite(x); }) == in_block);
  }
}

// Rows of whole blocks. The last item fills whole warps of a GPU, or does not.
template <class Format>
void check_whole_rows(unsigned seed) {
  constexpr lp::index_t columns = 128;
  test::random draw(seed);
  for (const lp::index_t rows : {66, 67}) {
    auto source = draw.values<float>(rows * columns, 40);
    for (float& each : source) each *= draw.one_in(100) ? 50.0F : 1.0F;
    matrix_in<Format> matrix{rows, columns, lp::blocks::along_rows};
    CHECK(test::same_numbers(matrix.round_trip(source),
                             test::through_format<Format>({source.begin(), source.end()}, columns,
                                                          lp::blocks::along_rows)));
    source[9] = test::infinity;
    CHECK(std::ranges::count_if(matrix.round_trip(source),
                                [](float x) { return !std::isfinite(x); }) == Format::length);
  }
}

}  // namespace

TEST_CASE("rows of whole blocks follow the definitions too") {
  check_whole_rows<lp::nvfp4_blocks>(4);
  check_whole_rows<lp::int8_blocks>(5);
  check_whole_rows<lp::fp8_blocks>(6);
}

TEST_CASE("NVFP4, int8 and blockwise fp8 follow their definitions, in every direction") {
  check_format<lp::nvfp4_blocks>(1);
  check_format<lp::int8_blocks>(2);
  check_format<lp::fp8_blocks>(3);
}

TEST_CASE("NVFP4 keeps zeros, and the ends of float's range") {
  matrix_in<lp::nvfp4_blocks> matrix{1, 16, lp::blocks::along_rows};
  for (const float value : {0.0F, 0x1p-80F, -std::numeric_limits<float>::max()})
    CHECK(std::abs(matrix.round_trip(test::filled<float>(16, value))[3] - value) <=
          0.001F * std::abs(value));
}

TEST_CASE("int8 is rounded stochastically without a bias") {
  constexpr lp::index_t rows = 400;
  auto values = test::filled<float>(rows * 32, -0.3F);
  for (lp::index_t row = 0; row < rows; ++row) values.begin()[row * 32] = 127;
  lp::block_matrix<lp::int8_blocks, test::executor> blocks(rows, 32, lp::blocks::along_rows,
                                                           test::exec());
  lp::quantize(test::exec(), lp::view(values, rows, 32), blocks.view(), {},
               lp::stochastic{.seed = 1, .step = 0});
  lp::dequantize(test::exec(), std::as_const(blocks).view(), lp::view(values, rows, 32));
  const auto lowered = std::ranges::count(values, -1.0F);
  CHECK(lowered + std::ranges::count(values, 0.0F) == rows * 31);
  CHECK(std::abs(static_cast<double>(lowered) / (rows * 31) - 0.3) < 0.015);
}

TEST_CASE("a few rows multiply fp4 of any depth, exactly or in bytes") {
  test::random draw(6);
  constexpr lp::index_t shapes[][3] = {{1, 9, 8}, {2, 5, 1160}, {1, 3, 5000}, {3, 260, 264}};
  for (const auto& shape : shapes) {
    const auto [m, n, k] = shape;
    matrix_in<lp::nvfp4_blocks> weights{n, k, lp::blocks::along_rows};
    const auto bs = weights.round_trip(draw.values<float>(n * k));
    const auto b = lp::transposed(std::as_const(weights.blocks).view());
    auto a = draw.values<lp::bfloat16>(m * k);
    const std::vector<float> as(a.begin(), a.end());
    check_mx_gemm(lp::view(a, m, k), as, b, bs, shape, true);

    auto c = test::filled<float>(m * n, test::nan);
    lp::gemm<lp::block_int8>(test::exec(), lp::view(a, m, k), b, lp::view(c, m, n));
    double worst = 0;
    for (lp::index_t i = 0; i < m * n; ++i) {
      const auto line = bs.begin() + i % n * k;
      const double exact = std::inner_product(line, line + k, as.begin() + i / n * k, 0.0);
      const double norm = std::sqrt(std::inner_product(line, line + k, line, 0.0));
      worst = std::max(worst, std::abs(exact - double{c.begin()[i]}) / norm);
    }
    CHECK(worst < 0.01);  // five deviations of rounding values up to 1 to 1/127

    a.back() = lp::bfloat16(test::infinity);
    lp::gemm<lp::block_int8>(test::exec(), lp::view(a, m, k), b, lp::view(c, m, n));
    CHECK(std::ranges::count_if(c, [](float x) { return !std::isfinite(x); }) == n);
  }
}

TEST_CASE_TEMPLATE("several rows multiply long lines of blocks", Format, lp::nvfp4_blocks,
                   lp::int8_blocks, lp::fp8_blocks, lp::mx_blocks<lp::float4_e2m1fn>) {
  test::random draw(7);
  constexpr lp::index_t shapes[][3] = {{4, 9, 528},   {5, 38, 2112},  {19, 21, 1160},
                                       {53, 70, 168}, {30, 19, 1320}, {27, 3, 4360}};
  for (const auto& shape : shapes) {
    const auto [m, n, k] = shape;
    matrix_in<Format> weights{n, k, lp::blocks::along_rows};
    const auto bs = weights.round_trip(draw.values<float>(n * k));
    const auto a = draw.values<lp::bfloat16>(m * k);
    check_mx_gemm(lp::view(a, m, k), {a.begin(), a.end()},
                  lp::transposed(std::as_const(weights.blocks).view()), bs, shape, true);
    // The same values as the transpose of A.
    std::vector<float> turned;
    for (lp::index_t i = 0; i < m * k; ++i) turned.push_back(a.begin()[i % k * m + i / k]);
    check_mx_gemm(lp::transposed(lp::view(a, k, m)), turned,
                  lp::transposed(std::as_const(weights.blocks).view()), bs, shape, true);
  }
}

TEST_CASE("blocks get the scales and values that the MX standard defines") {
  check_blocks<lp::float8_e4m3fn, false>(1);
  check_blocks<lp::float6_e3m2fn, true>(2);
  check_blocks<lp::float4_e2m1fn, true>(3);
}

TEST_CASE("a block with infinity or NaN is all NaN, and a finite one stays finite") {
  auto values = test::filled<float>(128, 1);
  values[3] = test::infinity;
  values[40] = test::nan;
  values[70] = std::numeric_limits<float>::max();
  test::mx_array<lp::float4_e2m1fn, true, 3> mx({1, 1, 128}, lp::blocks::along_rows);
  lp::quantize(test::exec(), lp::view(values, 1, 1, 128), mx.view(), {lp::block_scaling::fitted});
  lp::dequantize(test::exec(), mx.view(), lp::view(values, 1, 1, 128));
  CHECK(std::ranges::count_if(values, [](float x) { return std::isnan(x); }) == 64);
  CHECK(values[70] == 0x1.8p127F);
  CHECK(values[127] == 1);
}

TEST_CASE("packed elements fill bytes from the lowest bit") {
  const test::vector<float> values = {0.5, -6, 1, 1.5, 2};
  test::vector<std::uint8_t> four(3, 0xff);
  test::vector<std::uint8_t> six(4, 0xff);
  const auto packed = lp::packed<lp::float4_e2m1fn>(lp::view(four), 5);
  lp::convert(test::exec(), lp::view(values), packed);
  lp::convert(test::exec(), packed, lp::packed<lp::float6_e2m3fn>(lp::view(six), 5));
  CHECK(four == test::vector<std::uint8_t>{0xf1, 0x32, 0x04});
  CHECK(six == test::vector<std::uint8_t>{0x04, 0x8f, 0x30, 0x10});
}

TEST_CASE("packed values take float scales, and noise by their place") {
  test::random draw(4);
  const auto source = draw.values<float>(3 * 44, 100);
  test::vector<std::uint8_t> bytes(lp::packed_bytes<lp::float4_e2m1fn>(source.size()));
  test::vector<float> scales(3);
  test::vector<float> back(source.size());
  const auto scaled =
      lp::scaled(lp::packed<lp::float4_e2m1fn>(lp::view(bytes), 3, 44), lp::view(scales));
  lp::quantize(test::exec(), lp::view(source, 3, 44), scaled, {},
               lp::stochastic{.seed = 1, .step = 0});
  lp::dequantize(test::exec(), scaled, lp::view(back, 3, 44));
  std::vector<float> expected;
  for (const float x : source) {
    expected.push_back(32 * lp::cast<lp::float4_e2m1fn>(
                                x / 32, lp::stochastic{.seed = 1, .index = expected.size()}));
  }
  CHECK(test::same_numbers(back, expected));
  check_mx_gemm(lp::view(source, 3, 44), {source.begin(), source.end()}, lp::transposed(scaled),
                expected, {3, 3, 44}, true);
}

TEST_CASE("gemm multiplies blocks of either direction, packed or not") {
  test::random draw(5);
  constexpr lp::index_t shapes[][3] = {{1, 44, 100},  {3, 20, 4200}, {37, 52, 72},
                                       {50, 4, 1220}, {5, 8, 0},     {7, 4, 4}};
  for (const auto& shape : shapes) {
    const auto [m, n, k] = shape;
    test::mx_array<lp::float8_e4m3fn, false, 2> a({m, k}, lp::blocks::along_rows);
    test::mx_array<lp::float4_e2m1fn, true, 2> by_row({n, k}, lp::blocks::along_rows);
    test::mx_array<lp::float4_e2m1fn, true, 2> by_column({k, n}, lp::blocks::down_columns);
    const auto as = a.fill(draw);
    check_mx_gemm(a.view(), as, lp::transposed(by_row.view()), by_row.fill(draw), shape, true);
    check_mx_gemm(a.view(), as, by_column.view(), by_column.fill(draw), shape, false);
  }
}

TEST_CASE("wrong sizes of packed arrays and blocks are refused") {
  test::vector<std::uint8_t> bytes(6);
  test::vector<lp::float8_e8m0fnu> scales(3);
  test::vector<float> source(8);
  CHECK_REFUSED("shape [2, 4] needs 4 contiguous bytes, not 6",
                lp::packed<lp::float4_e2m1fn>(lp::view(bytes), 2, 4));
  CHECK_REFUSED("must be a multiple of 4", lp::packed<lp::float6_e3m2fn>(lp::view(bytes), 4, 2));
  const auto packed = lp::packed<lp::float6_e3m2fn>(lp::view(bytes), 1, 2, 4);
  CHECK_REFUSED("must be at least 0, not -8", lp::packed_bytes<lp::float4_e2m1fn>(-8));
  const lp::block_scaled_view<lp::packed_view<const lp::float6_e3m2fn, 3>> read_only =
      lp::block_scaled(packed, lp::view(scales.data(), 2));
  CHECK(read_only.values.bytes().data() == bytes.data());
  CHECK_REFUSED("need 2 scales, not 3", lp::block_scaled(packed, lp::view(scales)));
  CHECK_REFUSED("the source has shape [2, 1, 4] but must have [1, 2, 4]",
                lp::quantize(test::exec(), lp::view(source, 2, 1, 4),
                             lp::block_scaled(packed, lp::view(scales.data(), 2))));
}
