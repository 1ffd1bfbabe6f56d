// The same runs as record_pytorch.py's.
#include <string>
#include <vector>

#include "support/pytorch.hpp"
#include "support/training.hpp"

namespace {

using test::pytorch_run;
using test::ripple;

struct rippled {
  const char* name;
  test::vector<float> w;
  test::vector<float> g = w;
};

template <class Rule>
void check_against_pytorch(const char* run, const Rule& rule) {
  rippled tensors[] = {{"matrix", test::filled<float>(30, 0)},
                       {"stack", test::filled<float>(24, 0)},
                       {"vector", test::filled<float>(7, 0)}};
  auto& [matrix, stack, vector] = tensors;
  for (rippled& each : tensors) {
    for (std::size_t i = 0; i < each.w.size(); ++i) each.w[i] = ripple(0, i);
  }
  test::optimizer<lp::fp32, Rule> opt(rule, {}, test::exec());
  opt.add("vector", lp::view(vector.w), lp::view(vector.g),
          opt.add_group({.lr = 0.003F, .weight_decay = 0.2F}));
  opt.add("matrix", lp::view(matrix.w, 6, 5), lp::view(matrix.g, 6, 5));
  opt.add("stack", lp::view(stack.w, 2, 3, 4), lp::view(stack.g, 2, 3, 4));

  for (std::size_t step = 1; step <= 200; ++step) {
    for (rippled& each : tensors) {
      for (std::size_t i = 0; i < each.w.size(); ++i) each.g[i] = each.w[i] / 2 + ripple(step, i);
    }
    if (step % 3 == 1) opt.no_gradient("stack");
    opt.step();
  }

  const nlohmann::json expected = pytorch_run(run);
  for (const rippled& each : tensors) {
    const auto theirs = expected[each.name].template get<std::vector<float>>();
    CHECK_MESSAGE(test::largest_difference(each.w, theirs) < 3e-6, run, ", ", each.name);
  }
}

}  // namespace

TEST_CASE("200 steps of each rule follow PyTorch, with a group and with missing gradients") {
  check_against_pytorch("sgd", lp::sgd{.lr = 0.01F});
  check_against_pytorch("nesterov", lp::sgd{0.01F, 0.9F, 0.1F, true});
  check_against_pytorch("adam", lp::adam{.lr = 0.01F, .weight_decay = 0.1F});
  check_against_pytorch("adamw", lp::adamw{.lr = 0.01F});
  check_against_pytorch("adafactor", lp::adafactor{});
  check_against_pytorch("adafactor, tuned", lp::adafactor{0.1F, -0.5F, 0.1F, 0.7F, 1.1F, 0.05F});
}

TEST_CASE("20 steps of Muon follow PyTorch, as nearly as bfloat16 can") {
  const auto check = [](const char* run, lp::index_t rows, lp::index_t columns,
                        const lp::muon& rule) {
    rippled matrix{"matrix", test::filled<float>(rows * columns, 0)};
    for (std::size_t i = 0; i < matrix.w.size(); ++i) matrix.w[i] = ripple(0, i);
    const auto start = matrix.w;
    test::optimizer<lp::fp32, lp::muon> opt(rule, {}, test::exec());
    opt.add("matrix", lp::view(matrix.w, rows, columns), lp::view(matrix.g, rows, columns));
    for (std::size_t step = 1; step <= 20; ++step) {
      for (std::size_t i = 0; i < matrix.w.size(); ++i)
        matrix.g[i] = matrix.w[i] / 2 + ripple(step, i);
      for (lp::index_t i = 0; i < std::min(rows, columns); ++i)
        matrix.g.begin()[i * columns + i] += 3;
      opt.step();
    }
    const auto theirs = pytorch_run(run).get<std::vector<float>>();
    CHECK(test::largest_difference(matrix.w, theirs) <
          0.01 * test::largest_difference(start, theirs));
  };
  check("muon", 9, 5, {.lr = 0.02F});
  check("muon, tuned", 4, 19,
        {.lr = 0.02F,
         .weight_decay = 0.3F,
         .momentum = 0.5F,
         .nesterov = false,
         .ns_steps = 3,
         .adjust_lr_fn = lp::muon_lr::match_rms_adamw});
}

TEST_CASE("NVFP4 rounds as torchao does") {
  const auto theirs = pytorch_run("nvfp4").get<std::vector<std::vector<float>>>();
  test::vector<float> values(theirs[0].begin(), theirs[0].end());
  lp::block_matrix<lp::nvfp4_blocks, test::executor> blocks(4, 32, lp::blocks::along_rows,
                                                            test::exec());
  lp::quantize(test::exec(), lp::view(values, 4, 32), blocks.view());
  lp::dequantize(test::exec(), blocks.view(), lp::view(values, 4, 32));
  CHECK(std::ranges::equal(
      values, theirs[1], [](float a, float b) { return std::abs(a - b) <= 3e-7F * std::abs(b); }));
}

TEST_CASE("the dynamic scaler follows torch.amp.GradScaler exactly") {
  const nlohmann::json theirs = pytorch_run("scaler");
  test::one_tensor<lp::mixed_fp16, lp::sgd> run(1, 0, {}, {1000, 1.75F, 0.625F, 4});
  std::vector<float> scales;
  for (const char mark : theirs["overflows"].get<std::string>()) {
    run.step(mark == 'x' ? test::infinity : 1);
    scales.push_back(run.opt.loss_scale());
  }
  CHECK(run.opt.skipped_steps() > 20);
  CHECK(scales == theirs["scales"].get<std::vector<float>>());
}
