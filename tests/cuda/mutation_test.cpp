// The model is worth only the mistakes that it catches, so here it makes some on purpose.
#include <csignal>
#include <set>

#include "cuda/aligned.hpp"
#include "support/attention.hpp"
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

// Of several steps, with and without queries that the kernels turn.
std::vector<float> attention_results() {
  test::random draw(6);
  std::vector<float> all;
  for (const bool is_rotary : {true, false}) {
    const test::attention_case shape{1, 70,    70, 1, 1,  16,        16, false,
                                     0, false, 0,  0, {}, is_rotary, 0};
    for (const auto& each : test::attention_check<lp::bfloat16>(draw, shape).ours())
      all.insert(all.end(), each.begin(), each.end());
  }
  return all;
}

// To the bit, because the backward corrects a wrong estimate to within its tolerance.
bool attention_is_right() {
  static const std::vector<float> unharmed = attention_results();
  return attention_results() == unharmed;
}

// In a child, because the model ends the process at what is undefined on hardware.
template <class Mutate>
bool survives(bool (*is_right)(), const Mutate& mutate) {
  return test::succeeds_in_child([&] {
    (void)std::signal(SIGSEGV, SIG_DFL);  // or doctest would report it
    mutate(model::machine());
    return is_right();
  });
}

void check_mutations(bool (*is_right)(), std::size_t barriers) {
  model::machine().barrier_lines.clear();
  REQUIRE(is_right());
  REQUIRE(survives(is_right, [](model::controls& /*machine*/) {}));

  const std::set<int> lines = model::machine().barrier_lines;
  CHECK(lines.size() >= barriers);
  for (const int line : lines) {
    CAPTURE(line);
    CHECK_FALSE(
        survives(is_right, [=](model::controls& machine) { machine.skipped_barrier_line = line; }));
  }
  CHECK_FALSE(
      survives(is_right, [](model::controls& machine) { machine.extra_pending_groups = 1; }));
  CHECK_FALSE(survives(is_right, [](model::controls& machine) { machine.swaps_fragments = true; }));
}

}  // namespace

TEST_CASE("the model catches any missing barrier, a short wait and a wrong fragment") {
  check_mutations(product_is_right, 3);
  check_mutations(attention_is_right, 6);
}

TEST_CASE("attention reads its tiles without bank conflicts") {
  const model::controls before = model::machine();
  REQUIRE(attention_is_right());
  CHECK(model::machine().matrix_loads > before.matrix_loads);
  CHECK(model::machine().bank_conflicts == before.bank_conflicts);
}
