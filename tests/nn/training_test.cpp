#include "support/small_net.hpp"

#if defined(TEST_ONE_POLICY)  // nvcc takes a quarter of a minute for each
#define POLICIES lp::mixed_fp8
#else
#define POLICIES PRESETS, lp::mixed_fp8, lp::fast_bf16, test::autocast_bf16
#endif

TEST_CASE_TEMPLATE("a net of every layer learns", P, POLICIES) {
  test::small_net<P> net(8, test::exec());
  net.step();
  CHECK(net.loss() > 0.5F);
  while (net.optimizer().steps() < 25) net.step();
  CHECK(net.loss() < 0.05F);
  // The scale starts too high for half, and the other presets ignore it.
  CHECK((net.optimizer().skipped_steps() > 0) == std::is_same_v<P, lp::mixed_fp16>);
}
