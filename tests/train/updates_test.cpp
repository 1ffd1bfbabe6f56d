#include <bit>
#include <cmath>
#include <initializer_list>
#include <string>
#include <vector>

#include "support/training.hpp"

namespace {

struct kahan_fp16 : lp::mixed_fp16 {
  using update = lp::kahan;
};

struct narrow_moments : lp::fp32 {
  using state = lp::bfloat16;
};

// Each step is a sixteenth of the gap between the weights.
template <class P>
double mean_after_small_steps() {
  test::one_tensor<P, lp::sgd> run(2000, 1.5F, {.lr = 0x1p-11F});
  for (int step = 0; step < 64; ++step) run.step(1);
  return run.mean_weight();
}

// The weights of "a" and "b" after one step that lands half-way between two values.
std::vector<test::vector<lp::bfloat16>> rounded_halves(std::initializer_list<std::size_t> order,
                                                       std::uint64_t seed) {
  std::vector weights(2, test::filled<lp::bfloat16>(4000, 1));
  const auto g = test::filled<lp::bfloat16>(4000, -1);
  test::optimizer<lp::pure_bf16, lp::sgd> opt({.lr = 0x1p-8F}, {}, test::exec());
  opt.seed() = seed;
  for (const std::size_t i : order) opt.add(i == 0 ? "a" : "b", lp::view(weights[i]), lp::view(g));
  opt.step();
  return weights;
}

template <class Weights>
double share_equal(const Weights& a, const Weights& b) {
  double equal = 0;
  for (std::size_t i = 0; i < a.size(); ++i) equal += a[i] == b[i] ? 1 : 0;
  return equal / static_cast<double>(a.size());
}

// The weights after three steps, in arrays that start at `offset`. Some gradients are zero.
template <class P, class Rule>
std::vector<float> stepped_from(lp::index_t offset, lp::index_t size, const Rule& rule) {
  auto w = test::filled<typename P::weight>(offset + size, 0.01F);
  auto g = test::filled<typename P::gradient>(offset + size, 0);
  test::optimizer<P, Rule> opt(rule, {}, test::exec());
  opt.add("w", lp::view(w.data() + offset, size), lp::view(g.data() + offset, size));
  for (unsigned step = 0; step < 3; ++step) {
    std::ranges::copy(test::random(step).values<typename P::gradient>(size - 40),
                      g.begin() + offset);
    opt.step();
  }
  return {w.begin() + offset, w.end()};
}

}  // namespace

TEST_CASE("a step's bits do not depend on how its arrays are aligned") {
  const auto check = [&]<class P>(P, const auto& rule) {
    for (const lp::index_t size : {512, 584})
      CHECK(stepped_from<P>(0, size, rule) == stepped_from<P>(1, size, rule));
  };
  check(lp::fp32{}, lp::sgd{.momentum = 0.9F, .weight_decay = 0.1F});
  check(lp::mixed_bf16{}, lp::adamw{});
  check(lp::pure_bf16{}, lp::adamw{});
  check(test::block8_bf16{}, lp::adamw{});
}

TEST_CASE("small steps survive with a master or stochastic rounding, and not without") {
  CHECK(mean_after_small_steps<lp::mixed_bf16>() == 1.5 - 0x1p-5);
  CHECK(std::abs(mean_after_small_steps<lp::pure_bf16>() - (1.5 - 0x1p-5)) < 0.0015);
  CHECK(mean_after_small_steps<test::direct_bf16>() == 1.5);
}

TEST_CASE("a tensor's noise comes from the seed and its name, not from the order of add") {
  const auto first = rounded_halves({0, 1}, 1);
  CHECK(share_equal(first[0], rounded_halves({1, 0}, 1)[0]) == 1);
  CHECK(std::abs(share_equal(first[0], first[1]) - 0.5) < 0.04);
  CHECK(std::abs(share_equal(first[0], rounded_halves({0, 1}, 2)[0]) - 0.5) < 0.04);
}

TEST_CASE("each step draws fresh noise") {
  test::one_tensor<lp::pure_bf16, lp::sgd> run(4000, 1, {.lr = 0x1p-8F});
  run.step(-1);
  run.step(-1);
  CHECK(std::abs(share_equal(run.w, test::filled<lp::bfloat16>(4000, 1 + 0x1p-7F)) - 0.5) < 0.04);
}

TEST_CASE("a bfloat16 second moment decays as a float one does") {
  const auto distance = []<class P>(P) {
    test::one_tensor<P, lp::adamw> run(300, 0, {.weight_decay = 0});
    for (int step = 0; step < 1200; ++step) run.step(step < 20 ? 1 : 0.01F);
    return run.mean_weight();
  };
  // If it stuck at its peak, the distance would be a fifth shorter.
  CHECK(distance(narrow_moments{}) / distance(lp::fp32{}) == doctest::Approx(1).epsilon(0.005));
}

TEST_CASE("set_weights seeds a master at full precision") {
  test::one_tensor<lp::mixed_bf16, lp::sgd> run(1, 0, {.lr = 0x1p-10F});
  run.opt.set_weights("w", {1 + 0x1p-9F});
  CHECK(run.w[0] == 1.0F);
  run.step(-3);
  CHECK(run.opt.get_weights("w")[0] == 1 + 5 * 0x1p-10F);
  CHECK(run.w[0] == 1.0078125F);

  CHECK_REFUSED("there is no tensor 'v'", run.opt.get_weights("v"));
  CHECK_REFUSED("'w' has 1 weights, not 2", run.opt.set_weights("w", {1, 2}));
}

TEST_CASE("reload_weights rebuilds the masters") {
  test::one_tensor<lp::mixed_bf16, lp::sgd> run(3, 1, {.lr = 1});
  run.w[1] = lp::bfloat16(5);
  run.opt.reload_weights();
  run.step(1);
  CHECK(run.opt.get_weights("w") == std::vector<float>{0, 4, 0});
}

TEST_CASE("a narrowed weight saturates while its master goes on") {
  test::one_tensor<lp::mixed_fp16, lp::sgd> run(1, 60000, {.lr = 1}, {.initial = 1});
  run.step(-40000);
  CHECK(run.w[0] == 65504.0F);
  CHECK(run.opt.get_weights("w")[0] == 100000);
}

TEST_CASE("split_master keeps master_copy's master, bit for bit") {
  constexpr lp::index_t size = 8300;
  test::random draw(32);
  test::one_tensor<lp::mixed_bf16, lp::adamw> copied(size, 0, {.lr = 0.01F});
  test::one_tensor<test::split_bf16, lp::adamw> split(size, 0, {.lr = 0.01F});
  for (int step = 0; step < 20; ++step) {
    std::ranges::copy(draw.values<lp::bfloat16>(size), copied.g.begin());
    split.g = copied.g;
    copied.opt.step();
    split.opt.step();
  }
  CHECK(test::same_numbers(split.opt.get_weights("w"), copied.opt.get_weights("w")));
  CHECK(share_equal(split.w, copied.w) > 0.999);
}

TEST_CASE("a split master holds any float, and its weight is the nearest, with ties away") {
  std::vector<float> masters{test::infinity, -test::infinity, std::bit_cast<float>(0x7fffffffU)};
  for (const std::uint32_t upper : {0x0000U, 0x0001U, 0x3f80U, 0x3f81U, 0x3fffU, 0x7f7eU}) {
    for (const std::uint32_t lower : {0x0000U, 0x0001U, 0x7fffU, 0x8000U, 0x8001U, 0xffffU}) {
      masters.push_back(std::bit_cast<float>(upper << 16U | lower));
      masters.push_back(-masters.back());
    }
  }
  test::one_tensor<test::split_bf16, lp::adamw> run(std::ssize(masters), 0, {});
  run.opt.set_weights("w", masters);
  std::vector<lp::bfloat16> nearest;
  nearest.reserve(masters.size());
  for (const float each : masters)
    nearest.push_back(lp::cast<lp::bfloat16>(each, lp::nearest_away{}));
  CHECK(test::same_numbers(run.opt.get_weights("w"), masters));
  CHECK(test::same_numbers(run.w, nearest));

  std::ranges::fill(run.w, lp::bfloat16(0));
  CHECK(test::largest_difference(run.opt.get_weights("w"), run.w) < 1e-38);
}

TEST_CASE("kahan keeps steps that are far below its compensation's last bit") {
  // The compensation starts at 2^-9, and its last bit is 2^-16.
  test::one_tensor<test::kahan_bf16, lp::sgd> run(2000, 0, {.lr = 0x1p-19F});
  run.opt.set_weights("w", std::vector(2000, 1.5F + 0x1p-9F));
  for (int step = 0; step < 64; ++step) run.step(-1);
  double moved = 0;
  for (const float each : run.opt.get_weights("w")) moved += double{each - 1.5F - 0x1p-9F} / 2000;
  CHECK(moved / 0x1p-13 == doctest::Approx(1).epsilon(0.02));
  CHECK(mean_after_small_steps<test::kahan_bf16>() == 1.5 - 0x1p-5);
}

TEST_CASE("kahan keeps steps below the least half") {
  test::one_tensor<kahan_fp16, lp::sgd> run(3, 0, {.lr = 0x1p-29F}, {.initial = 1});
  for (int step = 0; step < 64; ++step) run.step(-1);
  CHECK(run.mean_weight() == 0x1p-23);
}

TEST_CASE("AdamW's bytes per parameter") {
  const auto check = []<class P>(P, double expected) {
    test::one_tensor<P, lp::adamw> run(100000, 1, {});
    run.step(1);
    const double each =
        static_cast<double>(run.opt.bytes()) / static_cast<double>(run.opt.parameters());
    CHECK(std::abs(each - expected) < 0.01);
  };
  check(lp::fp32{}, 16);
  check(lp::mixed_fp16{}, 16);
  check(lp::mixed_bf16{}, 16);
  check(test::split_bf16{}, 14);
  check(test::kahan_bf16{}, 10);
  check(lp::pure_bf16{}, 8);
  check(test::block8_bf16{}, 6.0625);
}
