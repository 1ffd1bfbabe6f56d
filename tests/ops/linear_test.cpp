// The linear layer as a pair of functions. nn/guard_test.cpp has the cases of its guard.
#include <cstddef>
#include <vector>

#include "support/linear.hpp"

namespace {

// Two batches go forward before either goes backward, and their gradients add up.
template <class Matmul, class T, class Gradient>
void check_two_linear_passes(lp::index_t rows, lp::index_t inputs, lp::index_t outputs,
                             double tolerance) {
  INFO(rows, " x ", inputs, " to ", outputs);
  const auto exec = test::exec();
  test::random draw(21);
  const auto weight = draw.values<T>(outputs * inputs);
  const auto bias = draw.values<T>(outputs);
  const auto w = lp::view(weight, outputs, inputs);
  auto dw = test::filled<Gradient>(outputs * inputs, test::nan);
  auto db = test::filled<Gradient>(outputs, test::nan);
  lp::buffer<std::byte, test::executor> workspace(0, exec);
  lp::product_guard guard;
  test::exact_linear exact(weight, bias);

  const lp::index_t lengths[] = {rows, rows + 3};
  const test::vector<T> x[] = {draw.values<T>(lengths[0] * inputs),
                               draw.values<T>(lengths[1] * inputs)};
  for (int i = 0; i < 2; ++i) {
    auto y = test::filled<T>(lengths[i] * outputs, test::nan);
    lp::linear<Matmul>(exec, lp::view(x[i], lengths[i], inputs), w, lp::view(bias),
                       lp::view(y, lengths[i], outputs), guard);
    CHECK(test::relative_distance(y, exact.forward(x[i])) <= tolerance);
  }
  for (int i = 0; i < 2; ++i) {
    const auto dy = draw.values<T>(lengths[i] * outputs);
    auto dx = test::filled<T>(lengths[i] * inputs, i == 0 ? test::nan : 1);
    const lp::linear_gradients<T, Gradient> gradients{{lp::view(dx, lengths[i], inputs), i > 0},
                                                      {lp::view(dw, outputs, inputs), i > 0},
                                                      {lp::view(db), i > 0}};
    lp::linear_backward<Matmul>(exec, lp::view(x[i], lengths[i], inputs), w,
                                lp::view(dy, lengths[i], outputs), gradients, workspace, guard);
    CHECK(test::relative_distance(dx, exact.backward(x[i], dy, i)) <= tolerance);
  }
  CHECK(test::relative_distance(dw, exact.d_weight) <= tolerance);
  CHECK(test::relative_distance(db, exact.d_bias) <= tolerance);
}

}  // namespace

TEST_CASE("linear and its backward agree with their definitions") {
  check_two_linear_passes<lp::as_stored, float, float>(7, 19, 5, 1e-6);
  check_two_linear_passes<lp::as_stored, float, float>(0, 1, 1, 1e-6);
  check_two_linear_passes<lp::as_stored, float, float>(1030, 3, 9, 1e-5);
  check_two_linear_passes<lp::block_int8, lp::bfloat16, float>(130, 256, 136, 0.02);
}

TEST_CASE(
    "linear takes weights that lie column after column, and needs x only for their gradient") {
  constexpr lp::index_t rows = 200;
  constexpr lp::index_t inputs = 192;
  constexpr lp::index_t outputs = 176;
  const auto exec = test::exec();
  test::random draw(22);
  const auto weight = draw.values<float>(outputs * inputs);
  const auto bias = draw.values<float>(outputs);
  const auto x = draw.values<float>(rows * inputs);
  const auto dy = draw.values<float>(rows * outputs);
  auto by_column = weight;
  auto dw_by_column = weight;
  const auto w = lp::transposed(lp::view(by_column, inputs, outputs));
  const auto dw = lp::transposed(lp::view(dw_by_column, inputs, outputs));
  lp::convert(exec, lp::view(weight, outputs, inputs), w);
  lp::buffer<std::byte, test::executor> workspace(0, exec);
  lp::product_guard guard;
  test::exact_linear exact(weight, bias);

  auto y = dy;
  auto dx = x;
  auto d_weight = weight;
  lp::linear<lp::block_int8>(exec, lp::view(x, rows, inputs), w, lp::view(bias),
                             lp::view(y, rows, outputs), guard);
  lp::linear_backward<lp::block_int8>(exec, lp::view(x, rows, inputs), w,
                                      lp::view(dy, rows, outputs), {.weight = dw}, workspace,
                                      guard);
  lp::linear_backward<lp::block_int8>(exec, lp::array_view<const float, 2>{}, w,
                                      lp::view(dy, rows, outputs),
                                      {.dx = lp::view(dx, rows, inputs)}, workspace, guard);
  lp::convert(exec, dw, lp::view(d_weight, outputs, inputs));
  CHECK(test::relative_distance(y, exact.forward(x)) <= 0.02);
  CHECK(test::relative_distance(dx, exact.backward(x, dy, 0)) <= 0.02);
  CHECK(test::relative_distance(d_weight, exact.d_weight) <= 0.02);
}

TEST_CASE("linear needs no bias and, as stored, no guard, and refuses arrays that do not fit") {
  const auto exec = test::exec();
  auto memory = test::filled<float>(32, 1);
  const auto at = [&](int first, int rows = 2) { return lp::view(memory.data() + first, rows, 2); };
  lp::buffer<std::byte, test::executor> workspace(0, exec);
  lp::linear(exec, at(0), at(4), {}, at(8));
  lp::linear_backward(exec, at(0), at(4), at(8), {.weight = lp::accumulate_into(at(12))},
                      workspace);
  CHECK((memory[11] == 2 && memory[15] == 5 && memory[16] == 1));

  CHECK_REFUSED("linear: y overlaps x", lp::linear(exec, at(0), at(4), {}, at(0)));
  CHECK_REFUSED("y has shape [3, 2]", lp::linear(exec, at(0), at(4), {}, at(8, 3)));
  CHECK_REFUSED("x must be contiguous", lp::linear(exec, lp::transposed(at(0)), at(4), {}, at(8)));
  CHECK_REFUSED("the bias has shape [3]",
                lp::linear(exec, at(0), at(4), lp::view(memory.data() + 20, 3), at(8)));
  CHECK_REFUSED("dy has shape [3, 2]",
                lp::linear_backward(exec, at(0), at(4), at(8, 3), {}, workspace));
  CHECK_REFUSED(
      "the weight's gradient overlaps dx",
      lp::linear_backward(exec, at(0), at(4), at(8), {.dx = at(12), .weight = at(14)}, workspace));
}
