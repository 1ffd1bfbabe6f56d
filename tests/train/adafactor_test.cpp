#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "support/training.hpp"

namespace {

// The algorithm of torch.optim's manual in doubles, for a stack of matrices.
struct textbook_stack {
  std::size_t rows;
  std::size_t columns;
  std::vector<double> w;
  std::vector<double> of_rows = std::vector<double>(w.size() / columns);
  std::vector<double> of_columns = std::vector<double>(w.size() / rows);

  void step(const lp::adafactor& rule, const test::vector<lp::half>& g, double t) {
    const double novelty = std::pow(t, rule.beta2_decay);
    const auto column_of = [&](std::size_t i) {
      return i / (rows * columns) * columns + i % columns;
    };
    for (double& each : of_rows) each *= 1 - novelty;
    for (double& each : of_columns) each *= 1 - novelty;
    for (std::size_t i = 0; i < w.size(); ++i) {
      const double square = double{g[i]} * double{g[i]};
      of_rows[i / columns] += novelty * square / static_cast<double>(columns);
      of_columns[column_of(i)] += novelty * square / static_cast<double>(rows);
    }
    std::vector<double> means(of_rows.size() / rows);
    for (std::size_t i = 0; i < of_rows.size(); ++i)
      means[i / rows] += of_rows[i] / static_cast<double>(rows);

    std::vector<double> update(w.size());
    for (std::size_t i = 0; i < w.size(); ++i) {
      update[i] = double{g[i]} / std::sqrt(of_rows[i / columns] * of_columns[column_of(i)] /
                                           means[i / (rows * columns)]);
    }
    const double size =
        rms(w) * std::min(double{rule.lr}, 1 / std::sqrt(t)) / std::max(1.0, rms(update));
    for (std::size_t i = 0; i < w.size(); ++i) w[i] -= size * update[i];
  }

  static double rms(const std::vector<double>& values) {
    double sum = 0;
    for (const double each : values) sum += each * each;
    return std::sqrt(sum / static_cast<double>(values.size()));
  }
};

}  // namespace

TEST_CASE("Adafactor follows the textbook across the edges of its tiles") {
  struct shape {
    std::size_t matrices, rows, columns;
  };
  test::random draw(35);
  for (const auto& [matrices, rows, columns] :
       {shape{1, 67, 1030}, shape{3, 130, 9}, shape{2, 3, 1100}}) {
    const auto size = static_cast<lp::index_t>(matrices * rows * columns);
    auto w = draw.values<lp::half>(size);
    auto g = w;
    test::optimizer<lp::mixed_fp16, lp::adafactor> opt({.lr = 0.6F}, {.initial = 1}, test::exec());
    opt.add("w", lp::view(w, matrices, rows, columns), lp::view(g, matrices, rows, columns));
    opt.add("empty", lp::view(w.data(), 0, 4), lp::view(g.data(), 0, 4));
    textbook_stack expected{rows, columns, {w.begin(), w.end()}};
    for (int t = 1; t <= 3; ++t) {
      for (std::size_t i = 0; i < g.size(); ++i)
        g[i] = lp::half((2 + draw.real()) * static_cast<float>(1 + i % 7));
      expected.step(opt.rule(), g, t);
      opt.step();
    }
    CHECK(test::largest_difference(opt.get_weights("w"), expected.w) < 2e-6);
  }
}

TEST_CASE("Adafactor stays finite, skips whole, and keeps next to nothing for a matrix") {
  auto w = test::filled<float>(256 * 256, 1);
  auto g = w;
  test::optimizer<lp::fp32, lp::adafactor> opt({.eps1 = 0}, {}, test::exec());
  opt.add("w", lp::view(w, 256, 256), lp::view(g, 256, 256));
  for (const float gradient : {0.0F, test::nan, FLT_MAX}) {
    std::ranges::fill(g, gradient);
    opt.step();
  }
  CHECK(opt.steps() == 2);
  CHECK(test::largest_difference(w, test::filled<float>(256 * 256, 0.99F)) < 1e-6);
  CHECK(opt.bytes() < w.size() * 815 / 100);
  CHECK_REFUSED("adafactor: d must", decltype(opt)({.d = 0.5F}));
}
