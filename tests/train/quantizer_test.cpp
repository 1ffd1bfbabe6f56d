#include <cmath>
#include <utility>

#include "support/training.hpp"

namespace {

// Quantises {x, 1/2 x, 0, ...} at each call.
template <class Recipe>
class recipe_probe {
 public:
  explicit recipe_probe(const lp::fp8_settings& settings) : quantizer_(settings, test::exec()) {}

  // The scale that it chose.
  float operator()(float x, lp::phase now = lp::phase::training) {
    source_.back() = lp::bfloat16(x);
    source_.front() = lp::bfloat16(x / 2);
    const auto result = quantizer_.quantize(lp::view(source_), now);
    last_ = lp::detail::fetch(test::exec(), &result.values(result.values.size() - 1));
    return lp::detail::fetch(test::exec(), result.scales.data());
  }

  float last_value() const { return last_; }
  std::int64_t clamped() const { return quantizer_.clamped(); }

 private:
  test::vector<lp::bfloat16> source_ = test::filled<lp::bfloat16>(20000, 0);
  lp::quantizer<lp::float8_e4m3fn, Recipe, test::executor> quantizer_;
  float last_ = 0;
};

}  // namespace

TEST_CASE("a delayed scale fits the first tensor, then the largest of its history") {
  recipe_probe<lp::fp8_delayed> scale_for({.history = 2});
  CHECK(scale_for(448 * 16) == 16);
  CHECK(scale_for.last_value() == 448);
  CHECK(scale_for(448 * 4) == 16);
  CHECK(scale_for(448) == 16);
  CHECK(scale_for(448) == 4);
  CHECK(scale_for(448) == 1);
  CHECK(scale_for.clamped() == 0);
}

TEST_CASE("a tensor far below its history takes its own scale, and the history stays") {
  recipe_probe<lp::fp8_delayed> scale_for({});
  CHECK(scale_for(448 * 32) == 32);
  CHECK(scale_for(448) == 1);
  CHECK(scale_for.last_value() == 448);
  CHECK(scale_for(448 * 32) == 32);
  CHECK(scale_for.clamped() == 0);
}

TEST_CASE("a tensor that outgrows its delayed scale is clamped and counted, once") {
  recipe_probe<lp::fp8_delayed> scale_for({.margin = 1});
  CHECK(scale_for(448) == 2);
  CHECK(scale_for(448 * 2) == 2);
  CHECK(scale_for.clamped() == 0);
  CHECK(scale_for(-448 * 64) == 4);
  CHECK(scale_for.last_value() == -448);
  CHECK(scale_for(-448 * 64) == 128);
  CHECK(scale_for.clamped() == 2);
}

TEST_CASE("a bad amax, and evaluation, leave a delayed scale as it is") {
  recipe_probe<lp::fp8_delayed> scale_for({.history = 1});
  CHECK(scale_for(0) == 1);
  CHECK(scale_for(448 * 8, lp::phase::evaluation) == 8);
  CHECK(scale_for(448 * 2) == 2);
  for (const float bad : {0.0F, test::infinity, test::nan}) {
    CHECK(scale_for(bad) == 2);
    CHECK(std::isfinite(scale_for.last_value()) == std::isfinite(bad));
  }
  CHECK(scale_for(100, lp::phase::evaluation) == 2);
  CHECK(scale_for(60) == 2);
  CHECK(scale_for(9 * 0x1p-126F) == 0x1p-126F);
  CHECK(scale_for.last_value() == 9);
}

TEST_CASE("a current scale fits each tensor") {
  recipe_probe<lp::fp8_current> scale_for({});
  for (const float scale : {1.0F, 4096.0F, 0.125F}) {
    CHECK(scale_for(448 * scale) == scale);
    CHECK(scale_for.last_value() == 448);
  }
  CHECK(scale_for.clamped() == 0);
  CHECK_REFUSED("history must be", recipe_probe<lp::fp8_current>({.history = 0}));
}
