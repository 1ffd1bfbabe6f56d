// How training fills the device and uses its allocator, which only the model can see.
#include <algorithm>
#include <vector>

#include "cuda/captured.hpp"
#include "cuda/model/model.hpp"
#include "support/gradients.hpp"

namespace {

// The blocks of each launch.
template <class F>
std::vector<std::int64_t> grids_of(const F& f) {
  model::machine().grids.clear();
  f();
  return model::machine().grids;
}

}  // namespace

TEST_CASE(
    "a bias's gradient spreads over the device, in a second launch only if it has many rows") {
  constexpr lp::index_t width = 20;
  nn::linear<lp::mixed_bf16, test::executor> fc("fc", 1, width, {}, test::exec());
  const auto grids_for = [&](lp::index_t rows) {
    auto dy = test::filled<lp::bfloat16>(rows * width, 0);
    std::vector<float> sums(width);
    for (lp::index_t i = 0; i < rows * width; ++i) {
      const int value = i % 101 == 0 ? 3 : 0;
      dy.begin()[i] = lp::bfloat16(value);
      sums.begin()[i % width] += static_cast<float>(value);
    }
    fc.forward(lp::view(dy.data(), rows, 1));
    auto grids = grids_of([&] {
      fc.backward(lp::view(dy, rows, width), {.input = nn::write::skip, .weight = nn::write::skip});
    });
    CHECK(test::values_of(fc.bias().gradient()) == sums);
    return grids;
  };
  CHECK(grids_for(130) == std::vector<std::int64_t>{3});
  CHECK(grids_for(2051) == std::vector<std::int64_t>{9, 3});
}

TEST_CASE("no stage of Adafactor leaves a matrix to one block, but for the last small sum") {
  constexpr lp::index_t side = 130;
  auto w = test::filled<float>(side * side, 1);
  const auto g = test::filled<float>(side * side, 1);
  test::optimizer<lp::fp32, lp::adafactor> opt({}, {}, test::exec());
  opt.add("w", lp::view(w, side, side), lp::view(g, side, side));
  // The norm, the decision, four stages and the update.
  CHECK(grids_of([&] { opt.step(); }) == std::vector<std::int64_t>{3, 1, 3, 4, 3, 1, 3});
}

TEST_CASE("memory that a graph may use is freed after the graph, and other memory at once") {
  const lp::gpu exec(test::stream());
  const auto allocate_and_free = [&] { return lp::buffer<float, lp::gpu>(1, exec).size(); };
  allocate_and_free();
  const std::int64_t before = model::machine().live_allocations;
  {
    lp::buffer<float, lp::gpu> used(4, exec);
    const test::captured graph([&] { lp::fill(exec, lp::view(used), 1); });
    used = lp::buffer<float, lp::gpu>(0, exec);
    allocate_and_free();
    CHECK(model::machine().live_allocations == before + 1);
    graph.replay();
  }
  allocate_and_free();
  CHECK(model::machine().live_allocations == before);
}
