// The short paths for one value, against the codec that arrays use.
#include <bit>
#include <cfenv>
#include <cstdint>
#include <random>
#include <vector>

#include "support/oracle.hpp"

namespace {

// Around every power of two, with few bits set, so that many are ties or nearly so.
template <class Wide>
std::vector<Wide> near_ties() {
  using word = lp::detail::word_of<Wide>;
  using format = lp::detail::codes<lp::detail::binary_format<Wide>>;
  std::mt19937_64 random(9);
  std::vector<Wide> values;
  for (word exponent = 0; exponent <= format::overflow; exponent += format::per_binade) {
    for (int trial = 0; trial < (sizeof(Wide) == 4 ? 100 : 20); ++trial) {
      const auto few = static_cast<word>(random() << random() % format::mantissa_bits);
      const auto nudge = static_cast<word>(trial % 3 - 1);
      const word sign = trial % 2 == 0 ? 0 : format::sign;
      const word fraction = trial < 6 ? 0 : few % format::per_binade;
      values.push_back(
          std::bit_cast<Wide>(static_cast<word>((exponent + fraction + nudge) ^ sign)));
    }
  }
  return values;
}

template <class T, class Overflow, class Wide, class Rounding>
int count_differences(const std::vector<Wide>& values, Rounding rounding) {
  namespace detail = lp::detail;
  int differences = 0;
  for (const Wide x : values) {
    const auto expected = detail::encode<typename T::format, detail::binary_format<Wide>, Overflow>(
        std::bit_cast<detail::word_of<Wide>>(x), rounding);
    differences += lp::cast<T>(x, rounding, Overflow{}).bits() == expected ? 0 : 1;
  }
  return differences;
}

}  // namespace

TEST_CASE_TEMPLATE("a scalar has the codec's bits in each of the processor's rounding modes", T,
                   lp::half, lp::bfloat16, lp::float8_e4m3fn, lp::float8_e5m2fnuz,
                   lp::float4_e2m1fn) {
  const auto floats = near_ties<float>();
  const auto doubles = near_ties<double>();
  for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST}) {
    int differences = 0;
    std::fesetround(mode);
    test::for_each_fixed_rounding([&](auto rounding, test::rounding_name /*name*/) {
      differences += count_differences<T, lp::no_saturate>(floats, rounding) +
                     count_differences<T, lp::saturate_keep_inf>(doubles, rounding);
    });
    for (const T x : test::values_to_try<T>(65536)) {
      const float expected = lp::detail::decode<typename T::format>(std::uint32_t{x.bits()});
      differences += lp::lane::to_bits(float{x}) == lp::lane::to_bits(expected) ? 0 : 1;
    }
    std::fesetround(FE_TONEAREST);
    CHECK(differences == 0);
  }
}
