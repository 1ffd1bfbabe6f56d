#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/small_net.hpp"

namespace {

struct unscaled_fp16 : lp::mixed_fp16 {
  using scaler = lp::no_scaler;
};

template <class P>
std::vector<lp::finding> findings_of(test::small_net<P>& net, int steps, float loss_weight = 1) {
  lp::diagnostics watcher({.every = 4});
  watcher.watch(net.optimizer());
  for (int step = 0; step < steps; ++step) {
    net.backward(loss_weight);
    net.show_to(watcher);
    net.optimizer().step({.clip_norm = 0.5F});
  }
  return watcher.findings();
}

bool has(const std::string& text, const std::string& words) {
  return text.find(words) != std::string::npos;
}

}  // namespace

TEST_CASE_TEMPLATE("a healthy run gets no finding, and the same bits as unwatched", P,
                   lp::mixed_fp16, lp::pure_bf16) {
  test::small_net<P> watched(4, test::exec());
  test::small_net<P> unwatched(4, test::exec());
  for (const lp::finding& each : findings_of(watched, 16)) FAIL_CHECK(each.text);
  for (int step = 0; step < 16; ++step) unwatched.step();
  CHECK(watched.optimizer().steps() > 8);
  CHECK(watched.optimizer().get_weights("fc.weight") ==
        unwatched.optimizer().get_weights("fc.weight"));
}

TEST_CASE("half with no scaler and a light loss is found to underflow") {
  test::small_net<unscaled_fp16> net(64, test::exec());
  const auto findings = findings_of(net, 2, 0x1p-14F);
  REQUIRE(!findings.empty());
  CHECK(std::ranges::count(findings, lp::cause::underflow, &lp::finding::cause) ==
        std::ssize(findings));
  CHECK_MESSAGE(has(findings[0].text, "underflows half; scale the loss with dynamic_scaler"),
                findings[0].text);
}

TEST_CASE("a layer whose output overflows is named, and not those that it spoils") {
  test::small_net<unscaled_fp16> net(4, test::exec());
  net.optimizer().set_weights("fc.weight", std::vector(216, 30000.0F));
  const auto findings = findings_of(net, 3);
  REQUIRE(findings.size() == 1);
  CHECK((findings[0].cause == lp::cause::overflow && findings[0].name == "fc.output"));
  CHECK_MESSAGE(has(findings[0].text, "in 3 of 3 steps, which no lower loss scale"),
                findings[0].text);
}

TEST_CASE("an overflow in the gradients is blamed on the tensor nearest the loss that has it") {
  const auto findings_for = [](const std::vector<float>& gradients) {
    auto w = test::filled<lp::half>(3, 1);
    auto g = w;
    test::optimizer<lp::mixed_fp16, lp::adamw> opt({}, {.initial = 256}, test::exec());
    for (std::size_t i = 0; i < 3; ++i)
      opt.add(std::to_string(i), lp::view(&w[i], 1), lp::view(&g[i], 1));
    lp::diagnostics watcher;
    watcher.watch(opt);
    for (int step = 0; step < 10; ++step) {
      for (std::size_t i = 0; i < 3; ++i) g[i] = lp::half(gradients[i] * opt.loss_scale());
      opt.step();
    }
    return watcher.findings();
  };
  CHECK(findings_for({test::nan, 1e9F, 1}).at(0).name == "1");
  CHECK(has(findings_for({test::nan, test::nan, test::nan}).at(0).text, "no single tensor"));
  CHECK(has(findings_for({10000, 1, 1}).at(0).text,
            "0: its gradient overflowed half or was NaN in 6 of 10"));
  CHECK(findings_for({1000, 900, 100}).empty());
}

TEST_CASE("lost updates are weighed by magnitude, and unbiased rounding loses none") {
  const auto watch = []<class P>(P, float large) {
    test::one_tensor<P, lp::sgd> run(9000, 1.5F, {.lr = 0x1p-12F});
    lp::diagnostics watcher;
    watcher.watch(run.opt);
    for (std::size_t i = 0; i < run.g.size(); ++i)
      run.g[i] = lp::bfloat16(i % 100 == 0 ? large : 1);
    run.opt.step();
    return watcher;
  };
  const auto findings = watch(test::direct_bf16{}, 64).findings();
  REQUIRE(findings.size() == 1);
  CHECK(findings[0].text == "w: 61% of updates are lost; use kahan or stochastic_update");
  CHECK(watch(test::direct_bf16{}, 4096).findings().empty());
  CHECK(watch(lp::pure_bf16{}, 64).arrays()[0].lost_updates.value == 0);
  CHECK(watch(test::kahan_bf16{}, 64).arrays()[0].lost_updates.value == 0);
}

TEST_CASE("a histogram counts each value once, by its exponent") {
  auto values = test::filled<lp::half>(8300, 1.75F);
  const float odd_ones[] = {0,      -0.0F, 0x1p-24F,       -2,       65504,
                            -65504, 65472, test::infinity, test::nan};
  std::ranges::transform(odd_ones, &values[8188], [](float x) { return lp::half(x); });
  lp::diagnostics watcher;
  watcher.observe(test::exec(), "x", lp::view(values));
  const lp::exponent_histogram& counts = watcher.arrays()[0].histogram;
  CHECK((counts.zeros == 2 && counts.non_finite == 2 && counts.saturated == 2 &&
         counts.total() == 8300));
  CHECK((counts.bins[127 - 24] == 1 && counts.bins[127] == 8291 && counts.bins[128] == 1 &&
         counts.bins[127 + 15] == 3));

  watcher.observe(test::exec(), "x", lp::view(&values[8192], 2));
  CHECK(watcher.findings().empty());
  watcher.observe(test::exec(), "y", lp::view(&values[8192], 3));
  CHECK(
      has(watcher.findings().at(0).text, "y: 67% of its values are at the largest value of half"));
}

TEST_CASE("a long history keeps every step and every skip in few periods") {
  lp::detail::run_record run;
  for (int step = 0; step < 100000; ++step) run.add_step({1, step % 1000 == 7 ? 1 : 0}, false);
  lp::period all;
  for (const lp::period& each : run.history) all.steps += each.steps, all.skipped += each.skipped;
  CHECK((run.history.size() <= 1024 && all.steps == 100000 && all.skipped == 100));
  CHECK(run.history[run.history.size() - 2].steps == run.history[0].steps);
}

TEST_CASE("the page keeps names as text, and goes on from a checkpoint") {
  const std::string name = "<script>alert('&\"')</script>";
  const test::temporary_file file;
  auto w = test::filled<lp::half>(1, 1);
  const auto g = test::filled<lp::half>(1, test::nan);
  const auto page_after = [&](bool breaks) {
    test::one_tensor<lp::mixed_fp16, lp::adamw> run(3, 1, {}, {.initial = 1});
    run.opt.add(name, lp::view(w), lp::view(g));
    lp::diagnostics watcher({.name = name});
    watcher.watch(run.opt);
    if (breaks) {
      CHECK(lp::load(file.path(), watcher).is_exact());
    } else {
      run.step(1);
      lp::save(file.path(), watcher);
    }
    run.step(2);
    CHECK_REFUSED("its own diagnostics", watcher.watch(run.opt));
    CHECK_REFUSED("Is a directory", lp::write_report(file.path().parent_path(), watcher));
    return lp::html_report(watcher);
  };
  const std::string page = page_after(false);
  CHECK((page == page_after(true)));
  CHECK_FALSE(has(page, "<script"));
  CHECK(
      has(page, "<li>&#60;script&#62;alert(&#39;&#38;&#34;&#39;)&#60;/script&#62;: its gradient"));
}
