// Muon beyond its recorded runs, which interop/pytorch_test.cpp has.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/training.hpp"

namespace {

template <class P>
struct muon_matrix {
  lp::index_t rows;
  lp::index_t columns;
  lp::muon rule;
  test::vector<typename P::weight> w = test::filled<typename P::weight>(rows * columns, 1);
  test::vector<typename P::gradient> g = test::filled<typename P::gradient>(rows * columns, 0);
  test::optimizer<P, lp::muon> opt{rule, {}, test::exec()};

  void join() { opt.add("w", lp::view(w, rows, columns), lp::view(g, rows, columns)); }

  // Whose singular values are all `size`.
  void set_diagonal_gradient(float size) {
    for (lp::index_t i = 0; i < std::min(rows, columns); ++i)
      g.begin()[i * columns + i] = typename P::gradient(size);
  }
};

}  // namespace

TEST_CASE("Muon's step ignores the gradient's size, up to the largest float, over several chunks") {
  for (const float size : {1e-3F, std::numeric_limits<float>::max()}) {
    muon_matrix<lp::fp32> run{1100, 8, {.lr = 0.01F, .weight_decay = 0}};
    run.join();
    run.set_diagonal_gradient(size);
    run.g[0] = 0;
    run.g.begin()[1099 * 8] = size;  // in the second chunk
    CHECK(run.opt.step().applied());
    double singular_value = 1 / std::sqrt(8.0);
    for (int step = 0; step < 5; ++step)
      singular_value *=
          3.4445 - 4.775 * std::pow(singular_value, 2) + 2.0315 * std::pow(singular_value, 4);
    const double expected = 0.01 * std::sqrt(1100.0 / 8) * singular_value;
    CHECK(std::abs((1 - double{run.w.begin()[1099 * 8]}) / expected - 1) < 0.1);
    CHECK(std::ranges::count(run.w, 1.0F) == 1099 * 8);
  }
}

TEST_CASE_TEMPLATE("Muon's small steps survive narrow weights", P, lp::mixed_bf16, lp::pure_bf16,
                   test::kahan_bf16, test::split_bf16) {
  const auto mean_diagonal = []<class Policy>(muon_matrix<Policy> run) {
    run.join();
    run.set_diagonal_gradient(1);
    for (int step = 0; step < 40; ++step) run.opt.step();
    double sum = 0;
    for (std::size_t i = 0; i < 16; ++i) sum += double{float{run.w[i * 17]}};
    return sum / 16;
  };
  const double exact = mean_diagonal(muon_matrix<lp::fp32>{16, 16, {}});
  CHECK(exact < 0.975);
  CHECK(std::abs(mean_diagonal(muon_matrix<P>{16, 16, {}}) - exact) < 0.008);
}

TEST_CASE("Muon steps jointly with AdamW, skips with it, and resumes") {
  const test::temporary_file file;
  test::one_tensor<lp::fp32, lp::adamw> other(3, 1, {});
  muon_matrix<lp::fp32> run{2, 3, {}};
  muon_matrix<lp::fp32> resumed{2, 3, {}};
  run.join(), resumed.join();
  run.set_diagonal_gradient(1);
  CHECK(lp::step({.clip_norm = 1}, run.opt, other.opt).applied());
  lp::save(file.path(), run.opt);
  CHECK(lp::list_tensors(file.path()).contains("w@momentum_buffer"));
  CHECK(lp::load(file.path(), resumed.opt).is_exact());

  other.g[0] = test::nan;
  CHECK(!lp::step({}, run.opt, other.opt).applied());
  run.g = resumed.g = {0, 1, 0, 0, 0, -1};
  run.opt.step(), resumed.opt.step();
  CHECK(resumed.opt.steps() == 2);
  CHECK(run.w == resumed.w);
}

TEST_CASE_TEMPLATE("Muon moves each split of a tensor as it moves a matrix of its own", P, lp::fp32,
                   lp::mixed_bf16) {
  // The first has two chunks, and the others start in the middle of a register.
  constexpr lp::index_t columns = 7;
  muon_matrix<P> joined{1203 + 2 + 9, columns, {.lr = 0.02F}};
  joined.opt.add("w", lp::view(joined.w, joined.rows, columns),
                 lp::view(joined.g, joined.rows, columns), {}, {1203, 2, 9});
  const auto train = [](muon_matrix<P>& run, lp::index_t first) {
    for (int step = 1; step <= 2; ++step) {
      for (lp::index_t i = 0; i < std::ssize(run.g); ++i) {
        const auto place = static_cast<float>(first + i);
        run.g.begin()[i] = typename P::gradient(std::sin(place * place * static_cast<float>(step)));
      }
      CHECK(run.opt.step().applied());
    }
  };
  train(joined, 0);
  lp::index_t first = 0;
  for (const lp::index_t rows : {1203, 2, 9}) {
    muon_matrix<P> apart{rows, columns, joined.rule};
    apart.join();
    train(apart, first);
    CHECK(std::ranges::count(apart.w, typename P::weight(1)) < rows * columns / 2);
    CHECK(std::equal(apart.w.begin(), apart.w.end(), joined.w.begin() + first));
    first += rows * columns;
  }
}

TEST_CASE("Splits that do not fit the tensor or the rule are refused") {
  muon_matrix<lp::fp32> run{9, 3, {}};
  const auto add_to = [&](auto& opt, const std::vector<lp::extent>& splits) {
    opt.add("qkv", lp::view(run.w, 9, 3), lp::view(run.g, 9, 3), {}, splits);
  };
  CHECK_REFUSED("add up to the tensor's 9 rows", add_to(run.opt, {4, 4}));
  CHECK_REFUSED("must be positive", add_to(run.opt, {9, 0}));
  CHECK_REFUSED("muon takes at most 8", add_to(run.opt, std::vector<lp::extent>(9, 1)));
  test::optimizer<lp::fp32, lp::adafactor> factored{{}, {}, test::exec()};
  CHECK_REFUSED("adafactor takes at most 1", add_to(factored, {4, 5}));
  test::optimizer<lp::fp32, lp::adamw> elementwise{{}, {}, test::exec()};
  add_to(elementwise, {4, 5});
  CHECK(elementwise.contains("qkv"));
}

TEST_CASE("Muon refuses a tensor that is not a matrix, by its name") {
  muon_matrix<lp::fp32> run{2, 3, {}};
  CHECK_REFUSED("'fc.bias' has shape [6], but Muon takes only matrices",
                run.opt.add("fc.bias", lp::view(run.w), lp::view(run.g)));
  CHECK(!run.opt.contains("fc.bias"));
  run.opt.rule().ns_steps = 100;
  CHECK_REFUSED("ns_steps must be from 0 to 99", run.opt.step());
}
