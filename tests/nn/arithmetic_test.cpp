#include <array>
#include <cmath>
#include <string>

#include "lowprec/checkpoint.hpp"
#include "support/arrays.hpp"
#include "support/files.hpp"
#include "support/training.hpp"

namespace {

// A layer whose input has a large channel that its weights ignore, if `outlier` says so.
template <class P>
struct watched_layer {
#if defined(TEST_ON_GPU)
  static constexpr lp::index_t size = 48;
#else
  static constexpr lp::index_t size = 192;  // at which bytes pay
#endif
  test::random draw{61};
  test::vector<lp::bfloat16> x = draw.values<lp::bfloat16>(size * size);
  test::vector<lp::bfloat16> dy = draw.values<lp::bfloat16>(size * size);
  lp::nn::linear<P, test::executor> layer{"fc", size, size, {.bias = false}, test::exec()};
  lp::optimizer<P, lp::sgd, test::executor> optimizer{{.lr = 0}, {}, test::exec()};
  lp::diagnostics watcher{{.every = 3}};

  explicit watched_layer(float outlier = 1) {
    auto weights = draw.values<lp::bfloat16>(size * size);
    for (lp::index_t row = 0; row < size; ++row)
      x.begin()[row * size] = lp::bfloat16(outlier), weights.begin()[row * size] = {};
    lp::convert(test::exec(), lp::view(weights, size, size), layer.weight().values());
    layer.add_to(optimizer);
    watcher.watch(optimizer);
  }

  // The output, the input's gradient and the weights'.
  std::array<test::vector<lp::bfloat16>, 3> step() {
    const auto copy = [](const auto& array) {
      auto values = test::filled<lp::bfloat16>(size * size, 0);
      lp::convert(test::exec(), array, lp::view(values, size, size));
      return values;
    };
    auto y = copy(layer.forward(lp::view(x, size, size)));
    auto dx = copy(layer.backward(lp::view(dy, size, size)));
    watcher.observe_layers(layer);
    optimizer.step();
    return {y, dx, copy(layer.weight().gradient())};
  }
};

}  // namespace

TEST_CASE_TEMPLATE("a product that is kept as stored has the bits of mixed_bf16", P, lp::mixed_int8,
                   lp::mixed_fp8) {
  const auto exact = watched_layer<lp::mixed_bf16>().step();
  const auto usual = watched_layer<P>().step();
  for (std::size_t kept = 0; kept < 3; ++kept) {
    watched_layer<P> run;
    run.layer.keep_as_stored({static_cast<lp::nn::product>(kept)});
    const auto found = run.step();
    for (std::size_t i = 0; i < 3; ++i) CHECK(found[i] == (i == kept ? exact : usual)[i]);
  }
}

TEST_CASE_TEMPLATE("a checkpoint restores what is kept as stored", P, lp::mixed_int8,
                   lp::mixed_fp8) {
  watched_layer<P> saved;
  saved.layer.keep_as_stored({lp::nn::product::input_gradient});
  const test::temporary_file file;
  lp::save(file.path(), saved.layer);
  watched_layer<P> loaded;
  CHECK(lp::load(file.path(), loaded.layer).is_exact());
  lp::save(file.path(), saved.optimizer);
  watched_layer<P> from_optimizer;
  CHECK(lp::load(file.path(), from_optimizer.optimizer).is_exact());
  const auto expected = saved.step();
  CHECK(loaded.step() == expected);
  CHECK(from_optimizer.step() == expected);
}

TEST_CASE("diagnostics give the error of each product, and change no bit") {
  const auto exact = watched_layer<lp::mixed_bf16>().step();
  watched_layer<lp::mixed_fp8> run;
  const auto first = run.step();
  CHECK(run.step() == first);
  REQUIRE(run.watcher.layers().size() == 1);
  for (std::size_t i = 0; i < 3; ++i) {
    double errors = 0;
    double squares = 0;
    for (std::size_t n = 0; n < first[i].size(); ++n) {
      errors += std::pow(double{first[i][n]} - double{exact[i][n]}, 2);
      squares += std::pow(double{exact[i][n]}, 2);
    }
    CHECK(run.watcher.layers()[0].errors[i].value / std::sqrt(errors / squares) ==
          doctest::Approx(1).epsilon(0.02));
  }
  CHECK(run.watcher.findings().empty());
}

TEST_CASE("diagnostics name a layer that should stay in 16 bits") {
  watched_layer<lp::mixed_fp8> run(1e6F);
  for (int step = 0; step < 4; ++step) run.step();
  const auto findings = run.watcher.findings();
  REQUIRE(findings.size() == 1);
  CHECK((findings[0].cause == lp::cause::inexact_products && findings[0].name == "fc"));
  CHECK(findings[0].text.ends_with("keep_as_stored({product::forward})"));
  CHECK(lp::html_report(run.watcher).find("Errors of products") != std::string::npos);

  const test::temporary_file file;
  lp::save(file.path(), run.watcher);
  lp::diagnostics loaded;
  lp::load(file.path(), loaded);
  CHECK(loaded.findings().at(0).text == findings[0].text);

  run.layer.keep_as_stored({lp::nn::product::forward});
  for (int step = 0; step < 4; ++step) run.step();
  CHECK(run.watcher.findings().empty());
}
