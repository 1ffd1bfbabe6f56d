#include "lowprec/checkpoint.hpp"

#include <string>
#include <vector>

#include "support/files.hpp"
#include "support/small_net.hpp"

namespace {

using names = std::vector<std::string>;

// All that an object stores, as the bytes of a file.
template <class Object>
std::string snapshot(Object& object) {
  const test::temporary_file file;
  lp::save(file.path(), object);
  return file.read();
}

}  // namespace

TEST_CASE_TEMPLATE("a resumed run equals an unbroken one", P, lp::mixed_fp16, lp::pure_bf16,
                   lp::mixed_fp8) {
  const test::temporary_file file;
  test::small_net<P> unbroken(4, test::exec());
  unbroken.optimizer().seed() = 7;
  while (unbroken.optimizer().steps() < 2) unbroken.step();
  lp::save(file.path(), unbroken, lp::named("epoch", 3));

  test::small_net<P> resumed(4, test::exec());
  resumed.step();
  int epoch = 0;
  const lp::load_report report = lp::load(file.path(), resumed, lp::named("epoch", epoch));
  CHECK((report.is_exact() && report.unused.empty()));
  CHECK(epoch == 3);
  for (int step = 0; step < 2; ++step) {
    unbroken.step();
    resumed.step();
    CHECK(resumed.loss() == unbroken.loss());
  }
  CHECK((snapshot(resumed) == snapshot(unbroken)));
}

TEST_CASE("a scaler that is saved one step before it grows, grows on the next") {
  const test::temporary_file file;
  const lp::scaler_settings scaling{.initial = 8};
  test::one_tensor<lp::mixed_fp16, lp::sgd> saved(1, 1, {}, scaling);
  for (int step = 0; step < 1999; ++step) saved.step(0);
  lp::save(file.path(), saved.opt);

  test::one_tensor<lp::mixed_fp16, lp::sgd> loaded(1, 0, {}, scaling);
  lp::load(file.path(), loaded.opt);
  CHECK(loaded.opt.loss_scale() == 8);
  loaded.step(0);
  CHECK(loaded.opt.loss_scale() == 16);
}

TEST_CASE("masters are loaded, and not rebuilt from the weights") {
  const test::temporary_file file;
  test::one_tensor<lp::mixed_bf16, lp::sgd> saved(1, 0, {.lr = 1});
  saved.opt.set_weights("w", {1 + 0x1p-9F});
  lp::save(file.path(), saved.opt);

  test::one_tensor<lp::mixed_bf16, lp::sgd> loaded(1, 0, {.lr = 1});
  lp::load(file.path(), loaded.opt);
  loaded.step(-3 * 0x1p-10F);
  CHECK(loaded.w[0] == 1.0078125F);
}

TEST_CASE("a file of weights alone fills the masters, and the rest starts afresh") {
  const test::temporary_file file;
  const std::vector<lp::half> weights(3, lp::half(1 + 0x1p-10F));
  lp::save(file.path(), lp::named("w", weights), lp::named("other", 1));

  test::one_tensor<lp::mixed_bf16, lp::adamw> loaded(3, 0, {});
  test::one_tensor<lp::mixed_bf16, lp::adamw> fresh(3, 0, {});
  fresh.opt.set_weights("w", std::vector(3, 1 + 0x1p-10F));
  loaded.step(1);
  const lp::load_report report = lp::load(file.path(), loaded.opt);
  CHECK(report.converted == names{"w", "w@master"});
  CHECK(report.reset == names{"w@moment1", "w@moment2", "@steps", "@skipped_steps", "@seed"});
  CHECK(report.unused == names{"other"});
  CHECK((snapshot(loaded.opt) == snapshot(fresh.opt)));
}

TEST_CASE("a file loads under another policy and executor, but not another rule") {
  const test::temporary_file file;
  test::one_tensor<lp::mixed_fp16, lp::adamw> saved(3, 1, {.lr = 1e-4F}, {.initial = 1});
  saved.step(1);
  lp::save(file.path(), saved.opt);

  std::vector<float> w(3);
  const std::vector<float> g(3, 1);
  lp::optimizer<lp::fp32, lp::adamw> on_cpu({.lr = 1e-4F});
  on_cpu.add("w", lp::view(w), lp::view(g));
  const lp::load_report report = lp::load(file.path(), on_cpu);
  CHECK(report.converted == names{"w"});
  CHECK(report.reset.empty());
  CHECK(w == saved.opt.get_weights("w"));
  saved.step(1);
  on_cpu.step();
  CHECK(w[0] == doctest::Approx(saved.opt.get_weights("w")[0]).epsilon(1e-7));

  test::one_tensor<lp::pure_bf16, lp::adamw> narrower(3, 0, {});
  CHECK(lp::load(file.path(), narrower.opt).converted == names{"w", "w@moment1", "w@moment2"});
  CHECK(narrower.w[0] == 1.0F);
  test::one_tensor<lp::mixed_fp16, lp::sgd> other(3, 0, {});
  CHECK_REFUSED("@rule is adamw in the file, but sgd here", lp::load(file.path(), other.opt));
}

TEST_CASE("objects share a file under prefixes, and a failed load changes none of them") {
  using tensor = test::one_tensor<lp::mixed_bf16, lp::sgd>;
  const test::temporary_file file;
  tensor actor(2, 1, {.momentum = 0.5F});
  tensor critic(3, 2, {});
  actor.step(1);
  CHECK_REFUSED("two different arrays are named 'w'", lp::save(file.path(), actor.opt, critic.opt));
  lp::save(file.path(), lp::named("actor", actor.opt), lp::named("critic", critic.opt));

  tensor new_actor(2, 0, {});
  tensor wrong(4, 0, {});
  const std::string before = snapshot(new_actor.opt);
  CHECK_REFUSED(
      "'critic.w' has shape [3] in the file, but [4] here",
      lp::load(file.path(), lp::named("actor", new_actor.opt), lp::named("critic", wrong.opt)));
  CHECK_REFUSED("no tensor 'w'", lp::load(file.path(), new_actor.opt));
  CHECK((snapshot(new_actor.opt) == before));

  lp::load(file.path(), lp::named("actor", new_actor.opt));
  CHECK((snapshot(new_actor.opt) == snapshot(actor.opt)));
}

TEST_CASE_TEMPLATE("every policy resumes exactly, even between micro-batches", P, LEAN_POLICIES) {
  constexpr lp::index_t size = lp::detail::piece_length + 37;
  const auto go_on = [](auto& run, unsigned seed) {
    std::ranges::copy(test::random(seed).values<lp::bfloat16>(size), run.g.begin());
    run.opt.accumulate();
    run.opt.step();
    run.opt.accumulate();
  };
  const test::temporary_file file;
  test::one_tensor<P, lp::adamw> unbroken(size, 1, {});
  unbroken.opt.no_gradient("w");
  unbroken.opt.step();
  go_on(unbroken, 1);
  lp::save(file.path(), unbroken.opt);

  test::one_tensor<P, lp::adamw> resumed(size, 0, {});
  const lp::load_report report = lp::load(file.path(), resumed.opt);
  CHECK((report.is_exact() && report.unused.empty()));
  go_on(unbroken, 2);
  go_on(resumed, 2);
  CHECK((snapshot(resumed.opt) == snapshot(unbroken.opt)));
}

TEST_CASE("masters and moments pass between the policies") {
  const test::temporary_file file;
  const std::vector<float> masters{1 + 0x1p-8F, -1 - 0x1p-12F};  // the first is a tie
  test::one_tensor<lp::mixed_bf16, lp::adamw> copied(2, 0, {});
  copied.step(1);
  copied.opt.set_weights("w", masters);
  lp::save(file.path(), copied.opt);

  test::one_tensor<test::kahan_bf16, lp::adamw> compensated(2, 0, {});
  CHECK(lp::load(file.path(), compensated.opt).converted ==
        names{"w@compensation", "w@moment1", "w@moment2"});
  CHECK(compensated.opt.get_weights("w") == masters);
  test::one_tensor<test::split_bf16, lp::adamw> split(2, 0, {});
  CHECK(lp::load(file.path(), split.opt).is_exact());
  CHECK(split.opt.get_weights("w") == masters);
  test::one_tensor<test::block8_bf16, lp::adamw> coded(2, 0, {});
  CHECK(lp::load(file.path(), coded.opt).converted ==
        names{"w@moment1.block8", "w@moment2.block8"});

  lp::save(file.path(), coded.opt);
  CHECK(lp::load(file.path(), copied.opt).converted == names{"w@master", "w@moment1", "w@moment2"});
  copied.step(1);
  CHECK(1 - copied.opt.get_weights("w")[0] == doctest::Approx(1e-3).epsilon(0.1).scale(0));
}

TEST_CASE("Adafactor resumes exactly, and a load ends micro-batches and missed steps") {
  const test::temporary_file file;
  test::random draw(34);
  auto w = draw.values<lp::half>(12);
  const auto g = draw.values<lp::half>(12);
  test::optimizer<lp::mixed_fp16, lp::adafactor> opt({}, {}, test::exec());
  opt.add("matrix", lp::view(w.data(), 2, 4), lp::view(g.data(), 2, 4));
  opt.add("vector", lp::view(&w[8], 4), lp::view(&g[8], 4));
  opt.step();
  lp::save(file.path(), opt);
  CHECK(lp::list_tensors(file.path())["matrix@row_moment"].shape == std::vector<lp::index_t>{2, 1});
  opt.step();
  const std::string expected = snapshot(opt);

  opt.no_gradient("vector");
  opt.step();
  opt.accumulate(3);
  CHECK(lp::load(file.path(), opt).is_exact());
  opt.step();
  CHECK((snapshot(opt) == expected));
}
