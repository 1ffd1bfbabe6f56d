#include "lowprec/number/lane_math.hpp"

#include <algorithm>
#include <cmath>

#include "support/checks.hpp"

TEST_CASE("exp is within 2 ulp where a softmax needs it") {
  double worst = 0;
  for (int i = 0; i <= 870000; ++i) {
    const float x = static_cast<float>(i) * -1e-4F;
    const double exact = std::exp(double{x});
    const double ulp = std::ldexp(1.0, std::ilogb(exact) - 23);
    worst = std::max(worst, std::abs(double{lp::detail::exp_of_nonpositive(x)} - exact) / ulp);
  }
  CHECK(worst < 2);
  CHECK(lp::detail::exp_of_nonpositive(0.0F) == 1);
  CHECK(lp::detail::exp_of_nonpositive(-test::infinity) == 0);
  CHECK(std::isnan(lp::detail::exp_of_nonpositive(test::nan)));
}
