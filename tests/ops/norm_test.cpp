// The norms as operations, against their definitions in double.
#include <cmath>
#include <cstddef>
#include <vector>

#include "support/exact.hpp"

namespace {

struct exact_norm {
  std::vector<double> y;
  std::vector<double> dx;
  std::vector<double> d_weight;
  std::vector<double> d_bias;
};

template <class T>
exact_norm norm_in_double(bool is_centred, const lp::array_view<T, 2>& x, const float* weight,
                          const float* bias, double eps, const T* dy, const T* d_skip) {
  const auto width = static_cast<std::size_t>(x.extent(1));
  const auto count = static_cast<double>(width);
  const double centring = is_centred ? 1 : 0;
  exact_norm found{{}, {}, std::vector<double>(width), std::vector<double>(width)};
  for (lp::index_t row = 0; row < x.extent(0); ++row, dy += width, d_skip += width) {
    std::vector<double> unit(width);
    double mean = 0;
    double variance = 0;
    for (std::size_t i = 0; i < width; ++i) unit[i] = double{float{x(row, i)}};
    for (const double each : unit) mean += centring * each / count;
    for (const double each : unit) variance += (each - mean) * (each - mean) / count;
    const double deviation = std::sqrt(variance + eps);
    for (double& each : unit) each = (each - mean) / deviation;
    for (std::size_t i = 0; i < width; ++i) {
      found.y.push_back(unit[i] * double{weight[i]} + centring * double{bias[i]});
      found.d_weight[i] += double{float{dy[i]}} * unit[i];
      found.d_bias[i] += double{float{dy[i]}};
      double sum = 0;  // down a column of the Jacobian
      for (std::size_t j = 0; j < width; ++j) {
        const double slope = (i == j ? 1 : 0) - (centring + unit[i] * unit[j]) / count;
        sum += double{float{dy[j]}} * double{weight[j]} * slope / deviation;
      }
      found.dx.push_back(sum + double{float{d_skip[i]}});
    }
  }
  return found;
}

// An `offset` of 1 takes a GPU off its path for aligned rows.
template <class T>
void check_row_norm(bool is_centred, lp::index_t rows, lp::index_t width, lp::index_t offset) {
  INFO(is_centred, " ", rows, " x ", width, " + ", offset);
  const auto exec = test::exec();
  test::random draw(11);
  const lp::index_t size = rows * width;
  const auto matrix = [&](auto& memory) { return lp::view(memory.data() + offset, rows, width); };
  auto x = draw.values<T>(size + offset, 2);
  auto branch = draw.values<T>(size + offset);
  auto dy = draw.values<T>(size + offset);
  auto d_skip = draw.values<T>(size + offset);
  const auto weight = draw.values<float>(width);
  const auto bias = draw.values<float>(width);
  auto sum = test::filled<T>(size + offset, test::nan);
  auto y = sum;
  auto dx = sum;
  auto d_weight = test::filled<float>(width, test::nan);
  auto d_bias = d_weight;
  lp::buffer<lp::row_statistics, test::executor> statistics(rows, exec);
  lp::buffer<std::byte, test::executor> workspace(0, exec);

  const auto forward = [&](auto& from, auto& to, const lp::norm_residual<T>& residual) {
    if (is_centred) {
      lp::layer_norm(exec, matrix(from), lp::view(weight), lp::view(bias), 0.25F, matrix(to),
                     lp::view(statistics), residual);
    } else {
      lp::rms_norm(exec, matrix(from), lp::view(weight), 0.25F, matrix(to), lp::view(statistics),
                   residual);
    }
  };
  const auto backward = [&](lp::norm_gradients<T> gradients) {
    if (is_centred) {
      if (!gradients.weight.is_skipped()) gradients.bias = lp::view(d_bias);
      lp::layer_norm_backward(exec, matrix(sum), lp::view(weight), lp::view(statistics), matrix(dy),
                              gradients, workspace, matrix(d_skip));
    } else {
      lp::rms_norm_backward(exec, matrix(sum), lp::view(weight), lp::view(statistics), matrix(dy),
                            gradients, workspace, matrix(d_skip));
    }
  };
  forward(x, y, {matrix(branch), matrix(sum)});
  backward({.dx = matrix(dx), .weight = lp::view(d_weight)});

  auto added = sum;
  for (auto i = static_cast<std::size_t>(offset); i < x.size(); ++i)
    added[i] = T(float{x[i]} + float{branch[i]});
  CHECK(test::same_numbers(sum, added));
  exact_norm exact = norm_in_double(is_centred, matrix(added), weight.data(), bias.data(), 0.25,
                                    dy.data() + offset, d_skip.data() + offset);
  const double of_column = 4 * std::sqrt(static_cast<double>(rows));
  CHECK(test::rounds_from(y.data() + offset, exact.y));
  CHECK(test::rounds_from(dx.data() + offset, exact.dx));
  CHECK(test::rounds_from(d_weight.data(), exact.d_weight, of_column));
  if (is_centred) CHECK(test::rounds_from(d_bias.data(), exact.d_bias, of_column));

  backward({.weight = lp::accumulate_into(lp::view(d_weight))});
  for (double& each : exact.d_weight) each *= 2;
  CHECK(test::rounds_from(d_weight.data(), exact.d_weight, 2 * of_column));

  // Neither leaving out the fusion nor working in place changes a bit.
  auto again = test::filled<T>(size + offset, test::nan);
  forward(sum, again, {});
  CHECK(test::same_numbers(again, y));
  forward(x, again, {matrix(branch), matrix(x)});
  backward({.dx = matrix(d_skip)});
  if (offset > 0) x[0] = d_skip[0] = T(test::nan);
  CHECK(test::same_numbers(x, sum));
  CHECK(test::same_numbers(again, y));
  CHECK(test::same_numbers(d_skip, dx));
}

}  // namespace

TEST_CASE_TEMPLATE("a norm and its residual sum agree with their definitions", T, float,
                   lp::bfloat16) {
  for (const bool is_centred : {false, true}) {
    check_row_norm<T>(is_centred, 7, 264, 0);
    check_row_norm<T>(is_centred, 5, 40, 1);
    check_row_norm<T>(is_centred, 70, 19, 0);
    check_row_norm<T>(is_centred, 1, 1, 0);
    check_row_norm<T>(is_centred, 0, 8, 0);
  }
}

TEST_CASE("a norm's gradients are right over long bands of rows, and over long rows") {
  check_row_norm<float>(true, 4101, 8, 0);
  check_row_norm<lp::bfloat16>(false, 2, 2056, 0);
}

TEST_CASE("a norm refuses arrays that do not fit") {
  const auto exec = test::exec();
  auto memory = test::filled<float>(32, 1);
  const auto at = [&](int first) { return lp::view(memory.data() + first, 2, 3); };
  const auto weight = lp::view(memory.data() + 24, 3);
  lp::buffer<lp::row_statistics, test::executor> saved(2, exec);
  lp::buffer<std::byte, test::executor> workspace(0, exec);
  const auto statistics = lp::view(saved);
  CHECK_REFUSED("y overlaps x", lp::rms_norm(exec, at(0), weight, 0, at(0), statistics));
  CHECK_REFUSED("eps must", lp::rms_norm(exec, at(0), weight, -1, at(6), statistics));
  CHECK_REFUSED("the sum has shape [0, 0]",
                lp::rms_norm(exec, at(0), weight, 0, at(6), statistics, {.branch = at(12)}));
  CHECK_REFUSED("the sum overlaps the branch",
                lp::rms_norm(exec, at(0), weight, 0, at(6), statistics, {at(12), at(13)}));
  CHECK_REFUSED("the bias has shape",
                lp::layer_norm(exec, at(0), weight, {}, 0, at(6), statistics));
  CHECK_REFUSED("dx overlaps dy", lp::rms_norm_backward(exec, at(0), weight, statistics, at(6),
                                                        {.dx = at(6)}, workspace));
  CHECK_REFUSED("there is no bias",
                lp::rms_norm_backward(exec, at(0), weight, statistics, at(6),
                                      {.bias = lp::view(memory.data() + 27, 3)}, workspace));
}
