// Built as for sm_90a, where the large tile multiplies with wgmma.
#include "cuda/tile_test.cpp"  // NOLINT(bugprone-suspicious-include)

TEST_CASE("all three convolutions take wgmma where they are large, and agree with doubles") {
  test::random draw(73);
  const std::int64_t before = model::started_products();
  test::try_conv<lp::bfloat16, float>(test::exec(), draw,
                                      {{1, 12, 11, 72}, {80, 3, 2, 72}, {.padding = {1, 1}}}, true);
  CHECK(model::started_products() > before);
}
