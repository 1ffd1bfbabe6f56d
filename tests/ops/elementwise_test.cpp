#include <cmath>
#include <cstdint>

#include "support/arrays.hpp"
#include "support/reference.hpp"

namespace {

template <class T, class Rounding, class Overflow>
void check_array_equals_scalar(const Rounding& rounding, Overflow overflow) {
  const auto hard = test::reference<T>::hard_floats(5000);
  const test::vector<float> source(hard.begin(), hard.end() - 1);
  test::vector<T> converted(source.size());
  lp::convert(test::exec(), lp::view(source), lp::view(converted), rounding, overflow);

  test::vector<T> expected;
  Rounding each = rounding;
  for (const float x : source) {
    expected.push_back(lp::cast<T>(x, each, overflow));
    if constexpr (std::is_same_v<Rounding, lp::stochastic>) ++each.index;
  }
  CHECK(test::same_numbers(converted, expected));
}

struct plain_blend {
  float weight;
  LOWPREC_HOST_DEVICE float operator()(float a, float b) const { return a < 0 ? b * weight : a; }
};

// Uses every public lane operation.
struct lane_workout {
  static constexpr bool lanewise = true;

  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& a, const Lane& b) const {
    namespace lane = lp::lane;
    const Lane ratio = lane::sqrt(lane::abs(a)) / lane::max(lane::abs(b), 0.25F);
    const Lane chosen = lane::select((a < b && a >= -0.5F) || !(b <= 0.5F), ratio, -a);
    const auto bits = lane::to_bits(lane::clamp_magnitude(a - b, 0.75F));
    const Lane count =
        lane::to_float(lane::select(bits > 0x80000000U, bits >> 28, (bits << 3) >> 29));
    return lane::select(a == b || (a != 0.0F && a > 0.9F), count,
                        lane::mul_add(count, 2.0F, chosen));
  }
};

struct quotient_or_root {
  static constexpr bool lanewise = true;
  bool divides;

  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& a, const Lane& b) const {
    return divides ? a / b : lp::lane::sqrt(b);
  }
};

}  // namespace

TEST_CASE_TEMPLATE("arrays narrow to the same bits as scalars", T, NARROW_TYPES) {
  // The index crosses 2^32 inside a register.
  const lp::stochastic counters{.seed = 1, .stream = 2, .step = 3, .index = (1ULL << 32U) - 1003};
  check_array_equals_scalar<T>(lp::nearest_even{}, lp::no_saturate{});
  check_array_equals_scalar<T>(lp::nearest_even{}, lp::saturate{});
  check_array_equals_scalar<T>(counters, lp::saturate_keep_inf{});
}

TEST_CASE_TEMPLATE("arrays of every code widen as scalars do", T, NARROW_TYPES) {
  test::vector<T> codes;
  test::vector<float> expected;
  for (unsigned code = 0; code < test::reference<T>::code_count + 3; ++code) {
    codes.push_back(T::from_bits(static_cast<typename T::bits_type>(code)));
    expected.push_back(codes.back());
  }
  test::vector<float> widened(codes.size());
  lp::convert(test::exec(), lp::view(codes), lp::view(widened));
  CHECK(test::same_numbers(widened, expected));
}

TEST_CASE("any strides convert, with noise in row-major order") {
  test::random draw(2);
  for (int trial = 0; trial < 60; ++trial) {
    const lp::index_t shape[] = {draw.between(0, 3), draw.between(1, 4), draw.between(1, 40)};
    const test::scattered<lp::half, 3> source(draw, shape);
    const test::scattered<lp::float8_e5m2, 3> target(draw, shape);
    lp::convert(test::exec(), source.view(), target.view(), lp::stochastic{.seed = 5, .index = 9});

    int wrong = 0;
    for (lp::index_t i = 0; i < source.view().size(); ++i) {
      const auto expected = lp::cast<lp::float8_e5m2>(test::element_at(source.view(), i),
                                                      lp::stochastic{.seed = 5, .index = 9 + i});
      wrong += test::same_number(test::element_at(target.view(), i), expected) ? 0 : 1;
    }
    CHECK(wrong == 0);
    CHECK(target.is_intact());
  }
}

TEST_CASE("transform widens, computes in fp32 and rounds once, also in place") {
  test::random draw(3);
  auto a = draw.values<lp::bfloat16>(20011);
  const auto b = draw.values<float>(20011);
  const plain_blend blend{0.3F};
  test::vector<lp::bfloat16> expected;
  for (std::size_t i = 0; i < a.size(); ++i) expected.emplace_back(blend(a[i], b[i]));
  lp::transform(test::exec(), blend, lp::view(a), lp::view(b), lp::view(a));
  CHECK(test::same_numbers(a, expected));
}

TEST_CASE("lane operations give in registers what they give on floats") {
  test::random draw(4);
  const auto a = draw.values<lp::float8_e4m3fn>(3001);
  const auto b = draw.values<lp::float8_e4m3fn>(3001);
  test::vector<float> result(a.size());
  lp::transform(test::exec(), lane_workout{}, lp::view(a), lp::view(b), lp::view(result));
  test::vector<float> expected;
  for (std::size_t i = 0; i < a.size(); ++i)
    expected.push_back(lane_workout{}(float{a[i]}, float{b[i]}));
  CHECK(test::same_numbers(result, expected));
}

TEST_CASE("division and square roots round correctly in registers, from zero to infinity") {
  test::random draw(5);
  // Neighbours have like magnitudes, because a GPU chooses one way for all of a thread's lanes.
  auto a = draw.values<float>(32 * 32 * 8);
  auto b = draw.values<float>(32 * 32 * 8);
  for (int i = 0; i < std::ssize(a); ++i) {
    float& x = a.begin()[i];
    float& y = b.begin()[i];
    x = std::ldexp(draw.one_in(9) ? x * 0 : x, i / 256 * 9 - 147);
    y = std::ldexp(draw.one_in(99) ? y * 0 : std::abs(y) + 1, i / 8 % 32 * 9 - 147);
  }
  for (const bool divides : {true, false}) {
    test::vector<float> result(a.size());
    lp::transform(test::exec(), quotient_or_root{divides}, lp::view(a), lp::view(b),
                  lp::view(result));
    test::vector<float> expected;
    for (std::size_t i = 0; i < a.size(); ++i)
      expected.push_back(divides ? a[i] / b[i] : std::sqrt(b[i]));
    CHECK(test::same_numbers(result, expected));
  }
}

TEST_CASE("element-wise work refuses wrong shapes and overlaps before it writes") {
  auto floats = test::filled<float>(12, 1);
  auto halves = test::filled<lp::half>(12, 7);
  const auto exec = test::exec();
  CHECK_REFUSED("convert: an input has shape [3, 4] but must have [4, 3]",
                lp::convert(exec, lp::view(floats, 3, 4), lp::view(halves, 4, 3)));
  CHECK_REFUSED("overlaps itself", lp::convert(exec, lp::view(floats, 3, 4),
                                               lp::strided(halves.data(), {3, 4}, {2, 1})));
  CHECK_REFUSED("overlaps an input",
                lp::convert(exec, lp::view(floats.data(), 8), lp::view(&floats[1], 8)));
  CHECK(test::same_numbers(halves, test::filled<lp::half>(12, 7)));

  // Two blocks of columns of one matrix interleave without overlapping.
  floats[5] = 3;
  lp::convert(exec, lp::strided(floats.data(), {3, 2}, {4, 1}),
              lp::strided(&floats[2], {3, 2}, {4, 1}));
  CHECK(floats[7] == 3);
}
