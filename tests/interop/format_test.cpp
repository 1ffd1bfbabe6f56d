// The files in formats/ were written by released versions. They stay as they are for ever.
#include <filesystem>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/gradients.hpp"
#include "support/small_net.hpp"

namespace {

const std::filesystem::path formats = std::filesystem::path(TESTS_FOLDER) / "interop" / "formats";
const std::filesystem::path version_1 = formats / "version1.safetensors";
const std::filesystem::path version_1_policies = formats / "version1-policies.safetensors";

// One of each kind of state that the first file lacks.
struct other_policies {
  test::one_tensor<test::split_bf16, lp::adamw> split{40, 1, {}};
  test::one_tensor<test::kahan_bf16, lp::adamw> kahan{40, 1, {}};
  test::one_tensor<test::block8_bf16, lp::adamw> block8{40, 1, {}};
  test::one_tensor<lp::mixed_bf16, lp::adafactor> factored{40, 1, {}};
  test::one_tensor<test::logmax_fp16, lp::sgd> logmax{40, 1, {}};
  lp::nn::batch_norm<lp::mixed_bf16, test::executor> norm{"norm", 2, {}, test::exec()};

  void train() {
    for (const float gradient : {1.0F, 3.0F, -2.0F}) {
      split.step(gradient), kahan.step(gradient), block8.step(gradient), factored.step(gradient);
      logmax.step(gradient);
    }
    split.opt.accumulate();
    auto x = test::filled<lp::bfloat16>(4, 1);
    x[0] = lp::bfloat16(5);
    norm.forward(lp::view(x, 2, 2));
    norm.keep_statistics();
  }

  void list_state(lp::state_list& state) {
    state.add(lp::named("split", split.opt), lp::named("kahan", kahan.opt),
              lp::named("block8", block8.opt), lp::named("factored", factored.opt),
              lp::named("logmax", logmax.opt), norm);
  }
};

}  // namespace

TEST_CASE("a file of version 1 loads whole") {
  test::small_net<lp::mixed_fp8> net(4, test::exec());
  test::one_tensor<lp::mixed_fp16, lp::sgd> critic(2, 0, {.lr = 1, .momentum = 0.5F},
                                                   {.growth_interval = 2});
  int epoch = 0;
  const auto report =
      lp::load(version_1, net, lp::named("critic", critic.opt), lp::named("epoch", epoch));
  CHECK((report.is_exact() && report.unused.empty()));
  CHECK((epoch == 3 && net.optimizer().steps() == 20 && net.optimizer().seed() == 7));
  net.step();
  CHECK(net.loss() < 0.05F);

  // It has skipped one step at scale 16, and taken one with a true gradient of 2^-13.
  CHECK(critic.opt.skipped_steps() == 1);
  CHECK(critic.step(0).loss_scale() == 8);
  CHECK(critic.opt.loss_scale() == 16);
  CHECK(critic.opt.get_weights("w") == std::vector(2, 1 - 0x1p-13F - 0x1p-14F));
}

TEST_CASE("so does one with the other policies, and it goes on as the run that wrote it") {
  other_policies loaded;
  const auto report = lp::load(version_1_policies, loaded);
  CHECK((report.is_exact() && report.unused.empty()));

  other_policies fresh;
  fresh.train();
  const auto go_on_alike = [](auto& one, auto& other, float gradient = 1) {
    one.step(gradient), other.step(gradient);
    CHECK(one.opt.steps() == 4);
    CHECK(one.opt.loss_scale() == other.opt.loss_scale());
    CHECK(one.opt.get_weights("w")[7] ==
          doctest::Approx(other.opt.get_weights("w")[7]).epsilon(1e-6));
  };
  go_on_alike(loaded.split, fresh.split, 0);  // it takes its sum of micro-batches
  go_on_alike(loaded.kahan, fresh.kahan);
  go_on_alike(loaded.block8, fresh.block8);
  go_on_alike(loaded.factored, fresh.factored);
  go_on_alike(loaded.logmax, fresh.logmax);
  CHECK(lp::detail::fetch(test::exec(), loaded.norm.running_mean().data()) == doctest::Approx(0.3));
}

// Under mixed_fp16: weights from 0 to 7, a true gradient of 0.25, and no running statistics.
TEST_CASE_TEMPLATE("and so does one between micro-batches, whose sums are scaled", P,
                   lp::mixed_fp16, lp::mixed_bf16) {
  nn::conv2d<P, test::executor> conv("conv", 2, 1, {2, 2}, {.bias = false});
  nn::batch_norm<P, test::executor> norm("norm", 1);
  test::optimizer<P, lp::sgd> opt({.lr = 1});
  conv.add_to(opt);
  norm.weight().add_to(opt);
  norm.bias().add_to(opt);
  lp::load(formats / "version1-micro-batches.safetensors", opt);
  opt.step();
  CHECK(opt.get_weights("conv.weight") ==
        std::vector<float>{-0.25, 0.75, 1.75, 2.75, 3.75, 4.75, 5.75, 6.75});
}

TEST_CASE(
    "and one with an adapter, which knows its alpha and leaves frozen what the program froze") {
  using lora = nn::lora_linear<lp::mixed_bf16, lp::as_stored, test::executor>;
  const std::filesystem::path path = formats / "version1-lora.safetensors";
  lora fc("fc", 2, 2, {.r = 1, .alpha = 16}, test::exec());
  test::optimizer<lp::mixed_bf16, lp::sgd> opt({.lr = 1, .weight_decay = 0.5F}, {}, test::exec());
  fc.add_to(opt);
  opt.freeze("fc.lora_B.weight");
  const auto report = lp::load(path, fc, opt);
  CHECK((report.converted.empty() && report.changed.empty() && report.unused.empty()));
  opt.step();
  CHECK(opt.get_weights("fc.lora_B.weight") == std::vector{0.1003F, 2.0F});
  lora weaker("fc", 2, 2, {.r = 1}, test::exec());
  CHECK_REFUSED("is alpha 16 over outputs [2] in the file", lp::load(path, weaker));
}

TEST_CASE("a released version's export in shards loads, and a new export replaces it") {
  const test::temporary_file file;
  const std::filesystem::path folder = file.path().parent_path();
  std::filesystem::copy(formats / "version1-export", folder);
  float c = 0;
  lp::load(folder, lp::named("c", c));
  CHECK(c == 3);
  lp::export_weights(folder, lp::named("c", 4.0F));
  CHECK(file.files_in_folder() == 1);
}
