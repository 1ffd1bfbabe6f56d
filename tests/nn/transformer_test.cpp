#include <cmath>
#include <vector>

#include "support/gradients.hpp"

namespace {

template <class P>
using attention = nn::causal_attention<P, test::executor>;

}  // namespace

TEST_CASE("attention, gelu, softmax and avg_pool2d agree with finite differences") {
  using pool = nn::avg_pool2d<lp::fp32, test::executor>;
  const auto exec = test::exec();
  test::check_gradients(attention<lp::fp32>("attention", 2, exec), {6, 12}, 2, 3);
  test::check_gradients(nn::gelu<lp::fp32, test::executor>("gelu", exec), {3, 19}, 8);
  test::check_gradients(nn::softmax<lp::fp32, test::executor>("softmax", exec), {2, 1, 19}, 8);
  test::check_gradients(pool("pool", {2, 2}, {}, exec), {2, 3, 5, 3}, 2);
  test::check_gradients(pool("pool", {3, 2}, {{1, 3}, {1, 0}}, exec), {1, 3, 6, 2}, 2);
}

TEST_CASE("an embedding and the squared error agree with finite differences") {
  test::random draw(61);
  nn::embedding<lp::fp32, test::executor> table("table", 5, 3, {}, test::exec());
  const test::vector<int> indices = {4, 1, 4, 0};
  const auto dy = draw.values<float>(12);
  const auto rows = [&] { return table.forward(lp::view(indices)); };
  rows();
  table.backward(lp::view(dy, 4, 3));
  test::check_differences(table.weight().values(), test::values_of(table.weight().gradient()), dy,
                          rows);

  nn::mean_squared_error<lp::fp32, test::executor> loss(test::exec());
  auto x = draw.values<float>(12);
  const auto value = [&] {
    return loss.forward(lp::view(x, 4, 3), lp::view(dy, 4, 3)), lp::view(loss.value_ptr(), 1);
  };
  value();
  test::check_differences(lp::view(x), test::values_of(loss.backward(3)), {3}, value);
}

TEST_CASE("scores far past half's range give the value of the best key that is not masked") {
  // One head of width 1. Each key is larger than the last, so each position takes its own value.
  constexpr lp::index_t length = 130;  // two of which make more than one slice on a CPU
  test::vector<lp::half> x;
  std::vector<float> expected;
  for (lp::index_t row = 0; row < 4 * length; ++row) {
    expected.push_back(static_cast<float>(row));
    x.insert(x.end(), {lp::half(60000), lp::half(row % length * 512 - 40000), lp::half(row)});
  }
  attention<lp::mixed_fp16> layer("attention", 1, test::exec());
  CHECK(test::values_of(layer.forward(lp::view(x, 4 * length, 3), length)) == expected);

  const auto dy = test::filled<lp::half>(4 * length, 1);
  const auto dx = test::values_of(layer.backward(lp::view(dy, 4 * length, 1)));
  int wrong = 0;
  for (std::size_t i = 0; i < dx.size(); ++i) wrong += dx[i] == (i % 3 == 2 ? 1.0F : 0.0F) ? 0 : 1;
  CHECK(wrong == 0);
  CHECK_REFUSED("whole sequences of 7 rows", layer.forward(lp::view(x, 4 * length, 3), 7));
  CHECK_REFUSED("heads of one width", layer.forward(lp::view(x, 390, 4), 1));
}

TEST_CASE("gelu keeps its digits in the tail, and hides nothing that is not finite") {
  const test::vector<float> x = {-9,     -5,        -1e-20F,        1e30F,
                                 -1e30F, test::nan, test::infinity, -test::infinity};
  nn::gelu<lp::fp32, test::executor> layer("gelu", test::exec());
  const auto y = test::values_of(layer.forward(lp::view(x)));
  for (std::size_t i = 0; i < 5; ++i) {
    const double exact = double{x[i]} * std::erfc(-double{x[i]} / std::sqrt(2)) / 2;
    CHECK(std::abs(double{y[i]} - exact) <= 1e-5 * std::abs(exact));
  }
  CHECK((std::isnan(y[5]) && y[6] == test::infinity && std::isnan(y[7])));
}

TEST_CASE("an embedding's gradient has every use of an entry, and nothing of an earlier batch") {
  nn::embedding<lp::fp32, test::executor> table("table", 9, 8, {.padding_idx = 3}, test::exec());
  test::random draw(62);
  for (const std::vector<int>& uses : {std::vector{0, 1, 2, 5, 8, 9, 0, 19, 1}, {2, 0, 1, 1}}) {
    test::vector<int> indices;
    for (std::size_t entry = 0; entry < uses.size(); ++entry) {
      for (int i = 0; i < uses[entry]; ++i)
        indices.insert(indices.begin() + draw.between(0, std::ssize(indices)),
                       static_cast<int>(entry));
    }
    test::vector<float> dy;
    std::vector<float> expected(72);
    for (const int entry : indices) {
      for (int column = 0; column < 8; ++column) {
        dy.push_back(static_cast<float>(draw.between(1, 99)));
        if (entry != 3) lp::view(expected, 9, 8)(entry, column) += dy.back();
      }
    }
    table.forward(lp::view(indices));
    table.backward(lp::view(dy, indices.size(), 8));
    CHECK(test::values_of(table.weight().gradient()) == expected);
  }
}

TEST_CASE("an embedding's gradient and the squared error are summed in float") {
  nn::embedding<lp::mixed_fp16, test::executor> table("table", 300, 2, {}, test::exec());
  test::vector<int> indices(9000, 299);
  const auto dy = test::filled<lp::half>(18000, 1);
  table.forward(lp::view(indices));
  table.backward(lp::view(dy, 9000, 2));
  table.backward(lp::view(dy, 9000, 2), {.weight = nn::write::add});
  std::vector<float> expected(600);
  expected[598] = expected[599] = 18000;
  CHECK(test::values_of(table.weight().gradient()) == expected);

  nn::mean_squared_error<lp::mixed_fp16, test::executor> loss(test::exec());
  const auto targets = test::filled<float>(18000, 1025);
  loss.forward(lp::view(dy, 9000, 2), lp::view(targets, 9000, 2));
  CHECK(loss.value() == 1024 * 1024);

  indices[1] = 300;
  if constexpr (lp::detail::backend<test::executor>::is_host_memory) {
    CHECK_REFUSED("table: row 1 has index 300, but there are 300 entries",
                  table.forward(lp::view(indices)));
  } else {
    CHECK(std::isnan(test::values_of(table.forward(lp::view(indices.data(), 2)))[2]));
  }
}
