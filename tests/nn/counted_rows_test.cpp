// The fused output layer leaves out the rows whose label is ignored.
#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "support/gradients.hpp"

#if defined(TEST_ON_GPU)
#include "cuda/captured.hpp"
#endif

namespace {

struct head_results {
  double loss = 0;
  std::vector<double> dx;
  std::vector<double> dw;
};

// Few rows of it count, and the others are NaN, which shows in any product that reads them.
struct sparse_batch {
  static constexpr lp::index_t rows = 300;
  static constexpr lp::index_t width = 3;
  static constexpr lp::index_t classes = 10;

  test::vector<float> x = test::filled<float>(rows * width, 0);
  test::vector<int> labels = test::vector<int>(rows);

  void draw(lp::index_t counted, int ignored = -100) {
    test::random from(static_cast<unsigned>(counted));
    std::ranges::fill(x, test::nan);
    std::ranges::fill(labels, ignored);
    for (lp::index_t i = 0; i < counted; ++i) {
      const lp::index_t row = (rows - 1 + 7 * i) % rows;
      lp::view(labels)(row) = static_cast<int>(from.between(0, classes - 1));
      for (lp::index_t k = 0; k < width; ++k) input()(row, k) = 3 * from.real();
    }
  }

  lp::array_view<float, 2> input() { return lp::view(x, rows, width); }

  head_results in_double(const std::vector<float>& weights) {
    head_results found{0, std::vector<double>(x.size()), std::vector<double>(weights.size())};
    const auto w = lp::view(weights, classes, width);
    const auto counted =
        static_cast<double>(std::ranges::count_if(labels, [](int each) { return each >= 0; }));
    for (lp::index_t row = 0; row < rows; ++row) {
      const int label = lp::view(labels)(row);
      if (label < 0) continue;
      double odds[classes] = {};
      double total = 0;
      for (lp::index_t c = 0; c < classes; ++c) {
        for (lp::index_t k = 0; k < width; ++k)
          odds[c] += double{input()(row, k)} * double{w(c, k)};
        total += odds[c] = std::exp(odds[c]);
      }
      found.loss -= std::log(odds[label] / total) / counted;
      for (lp::index_t c = 0; c < classes; ++c) {
        const double slope = (odds[c] / total - (c == label ? 1 : 0)) / counted;
        for (lp::index_t k = 0; k < width; ++k) {
          lp::view(found.dx, rows, width)(row, k) += slope * double{w(c, k)};
          lp::view(found.dw, classes, width)(c, k) += slope * double{input()(row, k)};
        }
      }
    }
    return found;
  }

  void check(auto& head, const lp::array_view<const float, 2>& dx) {
    const head_results exact = in_double(test::values_of(head.weight().values()));
    CHECK(std::abs(double{head.value()} - exact.loss) < 1e-6);
    CHECK(test::largest_difference(test::values_of(dx), exact.dx) < 1e-6);
    CHECK(test::largest_difference(test::values_of(head.weight().gradient()), exact.dw) < 1e-6);
  }
};

}  // namespace

TEST_CASE("the fused head reads only the rows that count, and allocates nothing for more") {
  sparse_batch batch;
  nn::linear_cross_entropy<lp::fp32, test::executor> head("head", sparse_batch::width,
                                                          sparse_batch::classes, {}, test::exec());
  std::optional<std::size_t> bytes;
  for (const lp::index_t counted : {1, 0, 128, 129, 256}) {
    CAPTURE(counted);
    batch.draw(counted);
    head.forward(batch.input(), lp::view(batch.labels), nn::phase::training, counted);
    batch.check(head, head.backward());
    CHECK(head.counted() == counted);
    CHECK(lp::buffers_in_use().bytes == bytes.value_or(lp::buffers_in_use().bytes));
    bytes = lp::buffers_in_use().bytes;
  }
#if !defined(TEST_ON_GPU)
  batch.draw(299);
  head.forward(batch.input(), lp::view(batch.labels));
  batch.check(head, head.backward());
#endif
}

TEST_CASE("a bound on the counted rows that is too small never gives a wrong loss") {
  sparse_batch batch;
  for (const int ignored : {-100, -1}) {
    nn::linear_cross_entropy<lp::fp32, test::executor> head(
        "head", sparse_batch::width, sparse_batch::classes, {.ignore_index = ignored},
        test::exec());
    const auto forward = [&](lp::index_t most) {
      head.forward(batch.input(), lp::view(batch.labels), nn::phase::training, most);
    };
    batch.draw(129, ignored);
    CHECK_REFUSED("max_counted must be at least 0", forward(-1));
#if defined(TEST_ON_GPU)
    forward(128);
    const auto is_nan = [](float each) { return std::isnan(each); };
    CHECK(is_nan(head.value()));
    CHECK(std::ranges::any_of(test::values_of(head.backward()), is_nan));
    CHECK(std::ranges::all_of(test::values_of(head.weight().gradient()), is_nan));
#else
    CHECK_REFUSED("129 labels are not ignored, but max_counted is 128", forward(128));
#endif
  }
}

#if defined(TEST_ON_GPU)
TEST_CASE("a graph of the fused head replays with other labels") {
  sparse_batch batch;
  const lp::gpu exec(test::stream());
  nn::linear_cross_entropy<lp::fp32, lp::gpu> head("head", sparse_batch::width,
                                                   sparse_batch::classes, {}, exec);
  lp::array_view<const float, 2> dx;
  const auto step = [&] {
    head.forward(batch.input(), lp::view(batch.labels), nn::phase::training, 100);
    dx = head.backward();
  };
  batch.draw(5);
  step();
  exec.wait();
  const test::captured graph(step);
  for (const lp::index_t counted : {100, 200, 17}) {
    batch.draw(counted);
    graph.replay();
    exec.wait();
    CHECK(std::isnan(head.value()) == (counted == 200));
    if (counted != 200) batch.check(head, dx);
  }
}
#endif

#if defined(TEST_ON_GPU) && !defined(__CUDACC__)
TEST_CASE("all four products of the fused head run on cuBLASLt, with or without a bias") {
  constexpr lp::index_t side = 168;
  const auto x = test::filled<lp::bfloat16>(side * side, 1);
  const test::vector<int> labels(side);
  for (const bool bias : {false, true}) {
    nn::linear_cross_entropy<lp::mixed_bf16, test::executor> head("head", side, side,
                                                                  {.bias = bias}, test::exec());
    const auto before = model::machine().library_products;
    head.forward(lp::view(x, side, side), lp::view(labels));
    head.backward();
    CHECK(model::machine().library_products - before == 4);
  }
}
#endif
