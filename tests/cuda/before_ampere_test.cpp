// Built as for sm_75, which has neither asynchronous copies nor our tensor cores' instructions.
#include "cuda/aligned.hpp"
#include "support/attention.hpp"

TEST_CASE("a product of several stages agrees with doubles") {
  for (unsigned transposes = 0; transposes < 4; ++transposes) {
    test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), 64, 64, 320, transposes);
  }
}

TEST_CASE("so does the fused attention") {
  test::random draw(1);
  test::check_attention<lp::bfloat16>(draw, {1, 20, 70, 1, 1, 16, 16, true, 50, true});
}
