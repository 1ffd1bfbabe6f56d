#include "support/allocations.hpp"
#include "support/fresh_threads.hpp"
#include "support/small_net.hpp"

TEST_CASE_TEMPLATE("a training run has the same bits on any number of threads", P, lp::pure_bf16,
                   lp::mixed_fp8) {
  const auto weights_on = [](int threads) {
    test::small_net<P> net(200, {.threads = threads});
    for (int step = 0; step < 3; ++step) net.step();
    return std::pair(net.optimizer().get_weights("conv.weight"),
                     net.optimizer().get_weights("fc.weight"));
  };
  const auto expected = weights_on(1);
  CHECK(weights_on(2) == expected);
  CHECK(weights_on(5) == expected);
}

TEST_CASE_TEMPLATE("a warm step allocates nothing", P, lp::mixed_fp16, lp::mixed_fp8,
                   test::autocast_bf16) {
  const auto at_start = test::allocations();
  // A thread allocates its scratch for its first task, which a busy machine may put off.
  test::on_every_thread(lp::parallel{.threads = 2},
                        [] { test::small_net<P>(200, {.threads = 1}).step(); });
  test::small_net<P> net(200, {.threads = 2});
  net.step();
  const auto when_warm = test::allocations();
  net.step();
  net.step();
  const auto at_end = test::allocations();
  CHECK(when_warm > at_start);
  CHECK(at_end == when_warm);
}
