#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "support/training.hpp"

TEST_CASE("clipping sees unscaled gradients, and does not write to them") {
  test::one_tensor<lp::mixed_fp16, lp::sgd> run(2, 0, {.lr = 1}, {.initial = 1024});
  run.g[0] = lp::half(3 * 1024);
  run.g[1] = lp::half(4 * 1024);
  CHECK(run.opt.step({.clip_norm = 1}).grad_norm() == 5);
  CHECK(run.opt.get_weights("w")[0] == doctest::Approx(-0.6).epsilon(1e-7));
  CHECK(run.opt.get_weights("w")[1] == doctest::Approx(-0.8).epsilon(1e-7));
  CHECK(run.g[1] == 4096.0F);

  for (const float loose : {0.0F, 6.0F, test::infinity}) {
    run.opt.set_weights("w", {0, 0});
    run.opt.step({.clip_norm = loose});
    CHECK(run.opt.get_weights("w") == std::vector<float>{-3, -4});
  }
}

TEST_CASE("the norm is right over all of fp32's range") {
  for (const float size : {0x1p-126F, 0x1p-70F, 0x1p-30F, 0x1p60F, 0x1p127F}) {
    test::one_tensor<lp::fp32, lp::sgd> run(10000, 0, {.lr = 1});
    const double norm = run.step(size, {.clip_norm = 1e-6F}).grad_norm();
    CHECK(norm / double{size} == doctest::Approx(100).epsilon(1e-6));
    CHECK(run.mean_weight() / -std::min(double{size}, 1e-8) == doctest::Approx(1).epsilon(1e-6));
  }
}

TEST_CASE_TEMPLATE("a step with one non-finite gradient leaves no trace, and names the tensor", P,
                   PRESETS, LEAN_POLICIES) {
  using gradient = typename P::gradient;
  const auto weights_after = [](float poison, std::size_t where) {
    test::one_tensor<P, lp::adamw> run(5, 1, {.lr = 0.1F}, {.hysteresis = 9});
    auto w = test::filled<typename P::weight>(8201, 1);
    auto g = test::filled<gradient>(8201, 3);
    run.opt.add("second", lp::view(w), lp::view(g));
    run.step(1);
    if (poison != 0) {
      g[where] = gradient(poison);
      const auto report = run.step(5, {.clip_norm = 1});
      CHECK_FALSE(report.applied());
      CHECK(report.culprit() == "second");
      CHECK(std::isinf(report.grad_norm()));
      CHECK(run.step(poison).culprit() == "w");
      g[where] = gradient(3);
    }
    CHECK(run.step(-2).culprit().empty());
    CHECK(run.opt.steps() == 2);
    return std::pair(run.opt.get_weights("w"), run.opt.get_weights("second"));
  };
  const auto clean = weights_after(0, 0);
  CHECK(weights_after(test::infinity, 0) == clean);
  CHECK(weights_after(-test::infinity, 8191) == clean);
  CHECK(weights_after(test::nan, 8200) == clean);
}

TEST_CASE("float tensors in a 16-bit policy share its scale, norm and verdict") {
  test::one_tensor<lp::mixed_fp16, lp::sgd> run(1, 1, {.lr = 0x1p-20F}, {.initial = 8});
  auto gain = test::filled<float>(1, 1);
  auto gain_gradient = test::filled<float>(1, 4 * 8);
  run.opt.add("gain", lp::view(gain), lp::view(gain_gradient));
  CHECK(run.step(3 * 8).grad_norm() == 5);
  CHECK(gain[0] == 1 - 0x1p-18F);

  CHECK_FALSE(run.step(test::nan).applied());
  gain_gradient[0] = test::infinity;
  CHECK(run.step(1).culprit() == "gain");
  CHECK(gain[0] == 1 - 0x1p-18F);
  CHECK(run.opt.get_weights("w")[0] == 1 - 3 * 0x1p-20F);
}

TEST_CASE("many small and empty tensors step together") {
  auto w = test::filled<float>(300 * 7, 1);
  const auto g = test::filled<float>(7, 2);
  test::optimizer<lp::fp32, lp::sgd> opt({.lr = 1}, {}, test::exec());
  CHECK(opt.step().grad_norm() == 0);
  for (std::size_t i = 0; i < 300; ++i) {
    opt.add(std::to_string(i), lp::view(&w[7 * i], i % 7), lp::view(g.data(), i % 7));
  }
  CHECK(opt.step().grad_norm() == doctest::Approx(2 * std::sqrt(opt.parameters())));
  int wrong = 0;
  for (std::size_t i = 0; i < w.size(); ++i)
    wrong += w[i] == (i % 7 < i / 7 % 7 ? -1.0F : 1.0F) ? 0 : 1;
  CHECK(wrong == 0);
}

TEST_CASE("pointers and reports outlive a move, and the rate can come from memory") {
  test::one_tensor<lp::mixed_fp16, lp::sgd> run(1, 0, {.lr = 100}, {.initial = 4});
  const float* scale = run.opt.loss_scale_ptr();
  const std::int64_t* steps = run.opt.steps_ptr();
  const auto report = run.step(test::infinity);
  auto moved = std::move(run.opt);
  CHECK(report.culprit() == "w");

  auto rate = test::filled<float>(1, 1);
  moved.read_lr_from(rate.data());
  run.g[0] = lp::half(2);
  moved.step();
  rate[0] = 2;
  moved.step();
  CHECK(run.w[0] == -3.0F);
  CHECK(lp::detail::fetch(test::exec(), scale) == 2);
  CHECK(lp::detail::fetch(test::exec(), steps) == 2);
}

TEST_CASE("add refuses a tensor that would be updated wrongly, and keeps nothing of it") {
  test::one_tensor<lp::fp32, lp::sgd> run(6, 1, {});
  auto w = test::filled<float>(6, 1);
  auto g = test::filled<float>(6, 1);
  auto& opt = run.opt;
  CHECK_REFUSED("already a tensor 'w'", opt.add("w", lp::view(w), lp::view(g)));
  CHECK_REFUSED("('v'): the gradient has shape [3, 2] but must have [2, 3]",
                opt.add("v", lp::view(w, 2, 3), lp::view(g, 3, 2)));
  CHECK_REFUSED("must be contiguous",
                opt.add("v", lp::transposed(lp::view(w, 2, 3)), lp::view(g, 3, 2)));
  CHECK_REFUSED("overlaps the gradient", opt.add("v", lp::view(w), lp::view(w)));
  CHECK_REFUSED("'v' overlaps a tensor",
                opt.add("v", lp::view(&run.w[5], 1), lp::view(g.data(), 1)));
  CHECK_REFUSED("'v' overlaps a tensor", opt.add("v", lp::view(run.g), lp::view(g)));
  CHECK_REFUSED("'v' overlaps a tensor", opt.add("v", lp::view(w), lp::view(run.w)));
  opt.add("v", lp::view(w), lp::view(g));
  CHECK(opt.parameters() == 12);
}

TEST_CASE("statistics get their table once, in the next step") {
  constexpr std::size_t count = 300;
  auto kept = test::filled<float>(count, 0);
  auto proposed = test::filled<float>(count, 1);
  test::optimizer<lp::fp32, lp::sgd> opt;
  const std::size_t before = lp::buffers_in_use().bytes;
  for (std::size_t i = 0; i < count; ++i)
    opt.add_statistics(std::to_string(i), lp::view(&kept[i], 1), lp::view(&proposed[i], 1));
  CHECK(lp::buffers_in_use().bytes == before);
  opt.step();
  CHECK(test::same_numbers(kept, test::filled<float>(count, 1)));
}
