// Built as for sm_90a, where the large tile multiplies with wgmma.
#include "cuda/tile_test.cpp"  // NOLINT(bugprone-suspicious-include)

TEST_CASE("large products and convolutions take wgmma, and agree with doubles") {
  model::started_products() = 0;
  test::try_aligned_gemm<lp::bfloat16, lp::half>(test::exec(), test::busy_side, test::busy_side, 64,
                                                 3);
  // Four blocks of 128 threads, each with two halves of four steps.
  CHECK(model::started_products() == 4 * 128 * 2 * 4);

  model::started_products() = 0;
  test::random draw(73);
  test::try_conv<lp::bfloat16, float>(test::exec(), draw,
                                      {{1, 12, 11, 72}, {80, 3, 2, 72}, {.padding = {1, 1}}}, true);
  CHECK(model::started_products() > 0);
}
