// Muon beyond its recorded runs, which interop/pytorch_test.cpp has.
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

TEST_CASE("Muon refuses what is no matrix, by its name") {
  muon_matrix<lp::fp32> run{2, 3, {}};
  CHECK_REFUSED("'fc.bias' has shape [6], which is no matrix",
                run.opt.add("fc.bias", lp::view(run.w), lp::view(run.g)));
  CHECK(!run.opt.contains("fc.bias"));
  run.opt.rule().ns_steps = 100;
  CHECK_REFUSED("ns_steps must be from 0 to 99", run.opt.step());
}
