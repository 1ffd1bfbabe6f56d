#include <new>
#include <thread>

#include "support/allocations.hpp"
#include "support/training.hpp"

namespace {

// Calls `f` with its first allocation failing, then its second, and so on, until it gets through.
template <class F>
int failures_before_success(const F& f) {
  for (int failures = 0;; ++failures) {
    test::fail_allocation(failures);
    try {
      f();
      test::fail_allocation(-1);
      return failures;
    } catch (const std::bad_alloc&) {
    }
  }
}

// Its one worker is new each time, and so has no scratch memory yet.
struct starved_worker {
  static int concurrency() { return 2; }
  static void run(int workers, const auto& work) {
    std::jthread([&] {
      test::fail_allocation(0);
      lp::serial::run(workers, work);
      test::fail_allocation(-1);
    }).join();
  }
};

}  // namespace

TEST_CASE_TEMPLATE("an optimizer that ran out of memory goes on as if it had not", Rule, lp::adamw,
                   lp::adafactor) {
  const auto train = [](const auto& attempt) {
    test::random draw(3);
    auto w = draw.values<lp::bfloat16>(60);
    const auto g = draw.values<lp::bfloat16>(60);
    test::optimizer<lp::mixed_bf16, Rule> opt({}, {}, test::exec());
    attempt([&] {
      opt.add("the first tensor's weights", lp::view(w.data(), 5, 6), lp::view(g.data(), 5, 6));
    });
    attempt([&] { opt.step(); });
    attempt([&] {
      opt.add("the second tensor's weights", lp::view(&w[30], 30), lp::view(&g[30], 30));
    });
    attempt([&] { opt.accumulate(); });
    attempt([&] { opt.step(); });
    CHECK(opt.parameters() == 60);
    CHECK(opt.steps() == 2);
    return std::pair(opt.get_weights("the first tensor's weights"),
                     opt.get_weights("the second tensor's weights"));
  };
  int failures = 0;
  CHECK(train([&](const auto& f) { failures += failures_before_success(f); }) ==
        train([](const auto& f) { f(); }));
  CHECK(failures > 20);
}

TEST_CASE("a worker that cannot get its scratch memory tells the caller") {
  const auto a = test::filled<lp::bfloat16>(300 * 300, 1);
  auto c = test::filled<lp::bfloat16>(300 * 300, 0);
  CHECK_THROWS_AS(lp::gemm(starved_worker{}, lp::view(a, 300, 300), lp::view(a, 300, 300),
                           lp::view(c, 300, 300)),
                  std::bad_alloc);
}

TEST_CASE("a forward that ran out of memory has no backward") {
  const auto x = test::filled<float>(8, 1);
  lp::nn::gelu<lp::fp32> gelu;
  gelu.forward(lp::view(x.data(), 2));
  const int failures = failures_before_success([&] {
    try {
      gelu.forward(lp::view(x));
    } catch (const std::bad_alloc&) {
      test::fail_allocation(-1);
      CHECK_REFUSED("needs a forward", gelu.backward(lp::view(x)));
      throw;
    }
  });
  CHECK(failures > 1);
}
