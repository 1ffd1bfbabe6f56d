// Built as for sm_75, which has neither asynchronous copies nor our tensor cores' instructions.
#include "cuda/aligned.hpp"

TEST_CASE("a product of several stages agrees with doubles") {
  for (unsigned transposes = 0; transposes < 4; ++transposes) {
    test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), 64, 64, 320, transposes);
  }
}
