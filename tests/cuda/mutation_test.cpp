// The model is worth only the mistakes that it catches, so here it makes some on purpose.
#include <set>

#include "cuda/aligned.hpp"
#include "support/processes.hpp"

namespace {

// Of several stages, and too small for cuBLASLt.
bool product_is_right() {
  constexpr lp::index_t side = 64;
  constexpr lp::index_t depth = 448;  // whose last tile lies where the sums are then staged
  test::random draw(5);
  const auto a = draw.values<lp::bfloat16>(side * depth);
  const auto b = draw.values<lp::bfloat16>(depth * side);
  auto c = test::filled<float>(side * side, 0);
  const auto left = lp::view(a, side, depth);
  const auto right = lp::view(b, depth, side);
  std::vector<test::exact_sum> sums(c.size());
  for (lp::index_t i = 0; i < side * side; ++i) {
    for (lp::index_t k = 0; k < depth; ++k)
      sums.begin()[i].add(left(i / side, k), right(k, i % side));
  }
  lp::gemm(test::exec(), left, right, lp::view(c, side, side));
  return test::count_wrong(sums, lp::view(c, side, side)) == 0;
}

// In a child, because the model ends the process at what is undefined on hardware.
template <class Mutate>
bool survives(const Mutate& mutate) {
  return test::succeeds_in_child([&] {
    mutate(model::machine());
    return product_is_right();
  });
}

}  // namespace

TEST_CASE("the model catches any missing barrier, a short wait and a wrong fragment") {
  model::machine().barrier_lines.clear();
  REQUIRE(product_is_right());
  REQUIRE(survives([](model::controls& /*machine*/) {}));

  const std::set<int> lines = model::machine().barrier_lines;
  CHECK(lines.size() >= 3);
  for (const int line : lines) {
    CAPTURE(line);
    CHECK_FALSE(survives([=](model::controls& machine) { machine.skipped_barrier_line = line; }));
  }
  CHECK_FALSE(survives([](model::controls& machine) { machine.extra_pending_groups = 1; }));
  CHECK_FALSE(survives([](model::controls& machine) { machine.swaps_fragments = true; }));
}
