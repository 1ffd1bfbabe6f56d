// round_to in formats of every size, against MPFR.
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "lowprec/cpu/backend.hpp"
#include "lowprec/ops/round_to.hpp"
#include "support/oracle.hpp"

namespace {

// Values and ties of the format, their neighbours in `Wide`, and the ends of `Wide` itself.
template <class Wide>
std::vector<Wide> values_around(const test::format_facts& facts, std::mt19937_64& random) {
  using limits = std::numeric_limits<Wide>;
  std::vector<Wide> values = {0,
                              limits::denorm_min(),
                              limits::min(),
                              limits::max(),
                              limits::infinity(),
                              limits::quiet_NaN()};
  const int least = facts.min_exponent - facts.digits;
  const int most = std::ilogb(facts.largest);
  for (const int exponent : {least - 40, least - 1, least, least + 1, facts.min_exponent - 2,
                             facts.min_exponent - 1, facts.min_exponent, 0, most, most + 1}) {
    const double power = std::ldexp(1, exponent);
    const double half_step = facts.gap(power) / 2;
    const double within = power * (1 + std::generate_canonical<double, 53>(random));
    for (const double x : {power, power + half_step, power + 3 * half_step, 2 * power - half_step,
                           within, half_step > 0 ? within - std::fmod(within, half_step) : 0}) {
      if (!(std::abs(x) <= double{limits::max()})) continue;
      const auto held = static_cast<Wide>(x);
      values.insert(values.end(), {held, std::nextafter(held, Wide{0}),
                                   std::nextafter(held, limits::infinity())});
    }
  }
  for (std::size_t i = 0, count = values.size(); i < count; ++i) values.push_back(-values[i]);
  // Whole registers of normal values take a path of their own.
  for (int i = 0; i < 40; ++i)
    values.push_back(static_cast<Wide>(1 + std::generate_canonical<double, 53>(random)));
  return values;
}

template <class Wide>
void check_format(const lp::runtime_format& format, std::mt19937_64& random) {
  INFO("e", format.exponent_bits, "m", format.mantissa_bits, ", subnormals ", format.subnormals);
  const int bias = (1 << (format.exponent_bits - 1)) - 1;
  test::format_facts facts{format.mantissa_bits + 1, 1 - bias,
                           std::ldexp(2 - std::ldexp(1, -format.mantissa_bits), bias)};
  facts.has_subnormals = format.subnormals;
  test::verdicts verdicts(facts);
  const std::vector<Wide> values = values_around<Wide>(facts, random);
  std::vector<Wide> rounded(values.size());
  const auto judge_each = [&](const auto& rounding, const auto& judge) {
    lp::round_to(lp::serial{}, lp::view(values), lp::view(rounded), format, rounding);
    for (std::size_t i = 0; i < values.size(); ++i) {
      verdicts.about("round_to", double{values[i]});
      judge(double{rounded[i]}, test::real(double{values[i]}));
    }
  };
  test::for_each_fixed_rounding([&](auto rounding, test::rounding_name name) {
    judge_each(rounding, [&](double y, const test::real& x) { verdicts.judge(y, x, name); });
  });
  judge_each(lp::stochastic{.step = random()},
             [&](double y, const test::real& x) { verdicts.judge_stochastic(y, x); });
}

}  // namespace

TEST_CASE_TEMPLATE("round_to agrees with MPFR, from the smallest format to the array's own", Wide,
                   float, double) {
  constexpr int all_bits = std::numeric_limits<Wide>::digits - 1;
  std::mt19937_64 random(2);
  for (int exponent_bits = 2; exponent_bits <= (all_bits == 23 ? 8 : 11); ++exponent_bits) {
    for (const int mantissa_bits : {1, 2, 7, 10, 20, all_bits - 2, all_bits - 1, all_bits}) {
      for (const bool subnormals : {true, false})
        check_format<Wide>({exponent_bits, mantissa_bits, subnormals}, random);
    }
  }
}
