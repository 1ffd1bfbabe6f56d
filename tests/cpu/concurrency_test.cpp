// Built with ThreadSanitizer, and without OpenMP, whose own locks it cannot see.
#include <future>

#include "support/fresh_threads.hpp"
#include "support/small_net.hpp"

TEST_CASE("independent runs on several threads give what each gives alone") {
  const auto weights = test::random(5).values<lp::bfloat16>(64 * 64);
  const auto matrix = lp::view(weights, 64, 64);
  const auto shared = lp::prepack<lp::bfloat16>(lp::serial{}, matrix);
  const auto run = [&] {
    test::small_net<lp::mixed_fp8, test::fresh_threads> net(200, {2});
    net.step();
    net.step();
    auto product = test::filled<float>(64 * 64, 0);
    lp::gemm(lp::serial{}, matrix, shared, lp::view(product, 64, 64));
    return std::pair(net.optimizer().get_weights("conv.weight"), product);
  };
  // They go first, so that they also race for what the library sets up once.
  std::future<decltype(run())> runs[3];
  for (auto& each : runs) each = std::async(std::launch::async, run);
  const auto alone = run();
  for (auto& each : runs) CHECK(each.get() == alone);
}
