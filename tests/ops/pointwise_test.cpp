// The activations, SwiGLU, softmax, dropout and rotary, against their definitions in double.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <vector>

#include "support/arrays.hpp"
#include "support/exact.hpp"

namespace pointwise {

using lp::index_t;
using doubles = std::vector<double>;

struct leaky_relu {
  static constexpr bool lanewise = true;
  static constexpr const char* name = "leaky_relu";
  float leak;

  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& x) const {
    return x * slope(x);
  }
  template <class Lane>
  LOWPREC_LANEWISE Lane slope(const Lane& x) const {
    return lp::lane::select(x < 0.0F, Lane(leak), 1.0F);
  }
};

static_assert(lp::activation_function<leaky_relu> && !lp::activation_function<lp::axpby>);

namespace {

double exact_silu(double x) { return x / (1 + std::exp(-x)); }
double exact_gelu(double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }
double exact_gelu_tanh(double x) {
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

// Within one rounding to the element type, and the error of a few float operations.
template <class Values>
bool is_near(const Values& found, const doubles& exact) {
  const double unit =
      double{float{std::numeric_limits<typename Values::value_type>::epsilon()}} / 2;
  const doubles wide = test::in_double(found);
  bool near = wide.size() == exact.size();
  for (std::size_t i = 0; near && i < exact.size(); ++i)
    near = std::abs(wide[i] - exact[i]) <= unit * std::abs(exact[i]) + 2e-6;
  return near;
}

// By central differences. Each `inputs` elements of x make `outputs` elements of y.
template <class Exact>
doubles exact_gradient(const Exact& exact, const doubles& x, const doubles& dy, std::size_t inputs,
                       std::size_t outputs) {
  constexpr double step = 1e-7;
  doubles dx(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    const std::size_t group = i / inputs;
    for (const double sign : {1.0, -1.0}) {
      doubles moved(x.data() + group * inputs, x.data() + (group + 1) * inputs);
      moved[i % inputs] += sign * step;
      const doubles y = exact(moved);
      for (std::size_t j = 0; j < outputs; ++j)
        dx[i] += sign * y[j] * dy[group * outputs + j] / (2 * step);
    }
  }
  return dx;
}

// `exact` maps a row of x to a row of y. `forward(x, y)` and `backward(x, y, dy, dx)` take
// matrices.
template <class T, class Exact, class Forward, class Backward>
void check_pair(index_t rows, index_t inputs, index_t outputs, const Exact& exact,
                const Forward& forward, const Backward& backward) {
  INFO(rows, " x ", inputs);
  const auto in = [&](auto& memory) { return lp::view(memory.data(), rows, inputs); };
  const auto out = [&](auto& memory) { return lp::view(memory.data(), rows, outputs); };
  test::random draw(5);
  const auto x = draw.values<T>(rows * inputs, 3);
  const auto later_x = draw.values<T>(rows * inputs, 3);
  const auto dy = draw.values<T>(rows * outputs);
  auto y = test::filled<T>(rows * outputs, test::nan);
  auto later_y = y;
  auto dx = test::filled<T>(rows * inputs, test::nan);
  auto total = later_x;

  forward(in(x), out(y));
  forward(in(later_x), out(later_y));
  using gradient = lp::gradient_view<T, 2>;
  backward(in(x), out(y), out(dy), gradient(in(dx)));
  backward(in(x), out(y), out(dy), lp::accumulate_into(in(total)));
  backward(in(x), out(y), out(dy), gradient{});

  const doubles wide = test::in_double(x);
  doubles exact_y;
  for (const double* row = wide.data(); row != wide.data() + wide.size(); row += inputs) {
    for (const double each : exact(doubles(row, row + inputs))) exact_y.push_back(each);
  }
  CHECK(is_near(y, exact_y));
  doubles exact_dx =
      exact_gradient(exact, wide, test::in_double(dy), static_cast<std::size_t>(inputs),
                     static_cast<std::size_t>(outputs));
  CHECK(is_near(dx, exact_dx));
  for (std::size_t i = 0; i < exact_dx.size(); ++i) exact_dx[i] += double{float{later_x[i]}};
  CHECK(is_near(total, exact_dx));

  // Working in place changes no bit.
  auto over_x = x;
  backward(in(over_x), out(y), out(dy), gradient(in(over_x)));
  CHECK(test::same_numbers(over_x, dx));
  if (inputs != outputs) return;
  over_x = x;
  auto over_dy = dy;
  forward(in(over_x), out(over_x));
  backward(in(x), out(y), out(over_dy), gradient(in(over_dy)));
  CHECK(test::same_numbers(over_x, y));
  CHECK(test::same_numbers(over_dy, dx));
}

template <class T, class F, class Exact>
void check_activation(const F& f, const Exact& exact) {
  INFO(F::name);
  for (const index_t rows : {0, 37, 8201}) {
    check_pair<T>(
        rows, 1, 1, [&](const doubles& x) { return doubles{exact(x[0])}; },
        [&](auto x, auto y) { lp::activate(test::exec(), f, x, y); },
        [&](auto x, auto /*y*/, auto dy, auto dx) {
          lp::activate_backward(test::exec(), f, x, dy, dx);
        });
  }
}

}  // namespace

TEST_CASE("the activations, and a user's own, agree with their definitions") {
  check_activation<float>(lp::gelu{}, exact_gelu);
  check_activation<float>(lp::gelu_tanh{}, exact_gelu_tanh);
  check_activation<float>(lp::silu{}, exact_silu);
  check_activation<float>(leaky_relu{0.25F}, [](double x) { return x < 0 ? x / 4 : x; });
  check_activation<lp::bfloat16>(lp::gelu{}, exact_gelu);
  check_activation<lp::bfloat16>(lp::relu{}, [](double x) { return x < 0 ? 0 : x; });
}

// Sixteen bits take shorter formulas, so this tries every value. The tail keeps its digits too.
TEST_CASE_TEMPLATE("the activations of 16-bit values are within a rounding", T, lp::bfloat16,
                   lp::half) {
  test::vector<T> x;
  for (std::uint32_t code = 0; code <= 0xffffU; ++code) {
    const T value = T::from_bits(static_cast<std::uint16_t>(code));
    if (std::isfinite(float{value})) x.push_back(value);
  }
  const auto ones = test::filled<T>(std::ssize(x), 1);
  auto y = ones;
  auto dx = ones;
  const double unit = double{float{std::numeric_limits<T>::epsilon()}} / 2;
  const double least = std::max(double{float{std::numeric_limits<T>::denorm_min()}}, 1e-30);
  const auto check = [&](auto f, const auto& exact) {
    lp::activate(test::exec(), f, lp::view(x), lp::view(y));
    lp::activate_backward(test::exec(), f, lp::view(x), lp::view(ones), lp::view(dx));
    const doubles xs = test::in_double(x);
    const doubles ys = test::in_double(y);
    const doubles slopes = test::in_double(dx);
    int wrong = 0;
    for (std::size_t i = 0; i < xs.size(); ++i) {
      const double value = exact(xs[i]);
      const double step = 1e-6 * std::max(std::abs(xs[i]), 1.0);
      const double slope = (exact(xs[i] + step) - exact(xs[i] - step)) / (2 * step);
      wrong += std::abs(ys[i] - value) <= 1.1 * unit * std::abs(value) + least ? 0 : 1;
      wrong += std::abs(slopes[i] - slope) <= unit * std::abs(slope) + 3e-6 ? 0 : 1;
    }
    INFO(decltype(f)::name);
    CHECK(wrong == 0);
  };
  check(lp::gelu{}, exact_gelu);
  check(lp::silu{}, exact_silu);
  check(lp::gelu_tanh{}, [](double v) {
    return v / (1 + std::exp(-std::sqrt(8 / std::numbers::pi) * (v + 0.044715 * v * v * v)));
  });
}

TEST_CASE(
    "relu's backward takes x or y, stops any gradient where it is off, and passes it at NaN") {
  const auto exec = test::exec();
  const test::vector<float> x{-1, -0.0F, 0, 2, -test::infinity, test::nan, -test::nan};
  const test::vector<float> dy{test::infinity, test::nan, -3, 4, 5, 6, 7};
  auto y = x;
  lp::activate(exec, lp::relu{}, lp::view(x), lp::view(y));
  for (const auto& saved : {x, y}) {
    auto dx = dy;
    lp::activate_backward(exec, lp::relu{}, lp::view(saved), lp::view(dy), lp::view(dx));
    CHECK(test::same_numbers(dx, std::vector<float>{0, 0, 0, 4, 0, 6, 7}));
  }
  CHECK(lp::relu{}.slope(0.0F) == 0);
  CHECK(lp::relu{}.slope(2.0F) == 1);
}

TEST_CASE("an activation is also an epilogue, and a functor for transform") {
  const auto exec = test::exec();
  test::random draw(3);
  const auto a = draw.values<float>(5 * 7);
  const auto b = draw.values<float>(7 * 19);
  auto sums = test::filled<float>(5 * 19, test::nan);
  auto fused = sums;
  lp::gemm(exec, lp::view(a, 5, 7), lp::view(b, 7, 19), lp::view(sums, 5, 19));
  lp::gemm(exec, lp::view(a, 5, 7), lp::view(b, 7, 19), lp::view(fused, 5, 19),
           lp::chain{lp::chain{lp::gelu{}, lp::silu{}}, lp::gelu_tanh{}});
  doubles exact = test::in_double(sums);
  for (double& each : exact) each = exact_gelu(each);
  lp::transform(exec, lp::gelu{}, lp::view(sums), lp::view(sums));
  CHECK(is_near(sums, exact));
  for (double& each : exact) each = exact_gelu_tanh(exact_silu(each));
  CHECK(is_near(fused, exact));
}

TEST_CASE("transform with add is the residual sum, rounded once") {
  test::random draw(4);
  auto x = draw.values<lp::bfloat16>(37);
  const auto branch = draw.values<lp::bfloat16>(37);
  auto sum = x;
  for (std::size_t i = 0; i < x.size(); ++i) sum[i] = lp::bfloat16(float{x[i]} + float{branch[i]});
  lp::transform(test::exec(), lp::add{}, lp::view(x), lp::view(branch), lp::view(x));
  CHECK(test::same_numbers(x, sum));
}

TEST_CASE_TEMPLATE("swiglu agrees with its definition", T, float, lp::bfloat16) {
  const auto exact = [](const doubles& x) {
    doubles y(x.size() / 2);
    for (std::size_t i = 0; i < y.size(); ++i) y[i] = exact_silu(x[i]) * x[y.size() + i];
    return y;
  };
  for (const index_t width : {0, 1, 19, 40}) {
    check_pair<T>(
        3, 2 * width, width, exact, [](auto x, auto y) { lp::swiglu(test::exec(), x, y); },
        [](auto x, auto /*y*/, auto dy, auto dx) { lp::swiglu_backward(test::exec(), x, dy, dx); });
  }
}

TEST_CASE("swiglu of two arrays gives the bits of the two halves of one") {
  const auto exec = test::exec();
  for (const index_t size : {0, 19, 8200, 8203}) {
    INFO(size);
    const auto first = [&](auto& memory) { return lp::view(memory.data(), size); };
    const auto second = [&](auto& memory) { return lp::view(memory.data() + size, size); };
    test::random draw(7);
    const auto x = draw.values<float>(2 * size, 3);
    const auto dy = draw.values<float>(size);
    auto y = dy;
    auto dx = x;
    lp::swiglu(exec, lp::view(x), lp::view(y));
    lp::swiglu_backward(exec, lp::view(x), lp::view(dy), lp::view(dx));

    auto found = x;
    lp::swiglu(exec, first(found), second(found), first(found));
    CHECK(std::equal(y.begin(), y.end(), found.begin()));
    found = x;
    lp::swiglu_backward(exec, first(found), second(found), lp::view(dy),
                        {first(found), second(found)});
    CHECK(test::same_numbers(found, dx));
    found = test::filled<float>(2 * size, 0);
    lp::swiglu_backward(exec, first(x), second(x), lp::view(dy), {.gate = first(found)});
    for (int pass = 0; pass < 2; ++pass) {
      lp::swiglu_backward(exec, first(x), second(x), lp::view(dy),
                          {.up = lp::accumulate_into(second(found))});
    }
    for (index_t i = 0; i < size; ++i) second(dx)(i) *= 2;
    CHECK(is_near(found, test::in_double(dx)));
  }
}

TEST_CASE("softmax agrees with its definition") {
  const auto exact = [](doubles x) {
    double sum = 0;
    for (const double each : x) sum += std::exp(each);
    for (double& each : x) each = std::exp(each) / sum;
    return x;
  };
  // A CPU keeps the exponentials of all but the longest rows.
  for (const index_t width : {4096, 4099}) {
    const auto x = test::random(3).values<lp::bfloat16>(width);
    auto y = x;
    lp::softmax(test::exec(), lp::view(x), lp::view(y));
    CHECK(is_near(y, exact(test::in_double(x))));
  }
  for (const index_t width : {0, 1, 19, 264}) {
    check_pair<float>(
        3, width, width, exact, [](auto x, auto y) { lp::softmax(test::exec(), x, y); },
        [](auto /*x*/, auto y, auto dy, auto dx) {
          lp::softmax_backward(test::exec(), y, dy, dx);
        });
  }
}

TEST_CASE_TEMPLATE("rotary agrees with its definition", T, float, lp::bfloat16) {
  constexpr index_t length = 3;
  constexpr index_t heads = 3;
  const auto exec = test::exec();
  const auto check = [&](index_t width, const lp::rotary_options& options) {
    const auto frequencies = lp::rotary_frequencies(width, 100);
    const lp::rotary_table table(frequencies, exec);
    const auto angles = table.angles(9);
    const auto exact = [&](doubles x) {
      const auto all = lp::view(x, index_t{length}, index_t{heads}, 2, width / 2);
      for (index_t i = 0; i < length * options.heads.value_or(index_t{heads}) * width / 2; ++i) {
        const index_t position = i % length;
        const index_t pair = i / length % (width / 2);
        const index_t head = i / length / (width / 2);
        const double angle =
            static_cast<double>(position + options.first_position) *
            std::pow(100, -2 * static_cast<double>(pair) / static_cast<double>(width));
        const double a = all(position, head, 0, pair);
        const double b = all(position, head, 1, pair);
        all(position, head, 0, pair) = a * std::cos(angle) - b * std::sin(angle);
        all(position, head, 1, pair) = b * std::cos(angle) + a * std::sin(angle);
      }
      return x;
    };
    const auto split = [&](const auto& rows) {
      return lp::view(rows.data(), rows.extent(0), index_t{length}, index_t{heads}, width);
    };
    check_pair<T>(
        2, length * heads * width, length * heads * width, exact,
        [&](auto x, auto y) { lp::rotary(exec, split(x), split(y), angles, options); },
        [&](auto /*x*/, auto /*y*/, auto dy, auto dx) {
          lp::rotary_backward(exec, split(dy), {split(dx.values), dx.accumulates}, angles, options);
        });
  };
  check(2, {});
  check(38, {.first_position = 2});
  check(16, {.first_position = 1, .heads = 2});
}

TEST_CASE("dropout returns the counters of its mask, so backwards may come in any order") {
  constexpr index_t size = 8201;
  const auto exec = test::exec();
  const auto ones = test::filled<float>(size, 1);
  auto first = ones;
  auto second = ones;
  const lp::stochastic noise{.seed = 81, .stream = 5};
  const auto first_mask = lp::dropout(exec, lp::view(ones), lp::view(first), 0.75F, noise);
  auto dx = ones;
  lp::dropout_backward(exec, lp::view(dx), lp::view(dx), 0,
                       lp::dropout(exec, lp::view(dx), lp::view(dx), 0, noise));
  CHECK(dx == ones);
  const auto second_mask = lp::dropout(exec, lp::view(second), lp::view(second), 0.75F, noise);
  CHECK(second_mask.step.value() == first_mask.step.value() + 1);
  CHECK(first != second);
  const auto kept = std::ranges::count(first, 4.0F);
  CHECK(kept + std::ranges::count(first, 0.0F) == size);
  CHECK(std::abs(kept - size / 4) < 200);  // five deviations

  lp::dropout_backward(exec, lp::view(dx), lp::view(dx), 0.75F, first_mask);
  CHECK(dx == first);
  lp::dropout_backward(exec, lp::view(ones), {}, 0.75F, second_mask);
  lp::dropout_backward(exec, lp::view(ones), lp::accumulate_into(lp::view(dx)), 0.75F, second_mask);
  for (std::size_t i = 0; i < first.size(); ++i) first[i] += second[i];
  CHECK(dx == first);
  CHECK_REFUSED("would draw a new mask",
                lp::dropout_backward(exec, lp::view(ones), lp::view(dx), 0.75F, noise));
}

TEST_CASE("dropout's mask outlives a step that moves on, unless only a device can read that step") {
  const auto exec = test::exec();
  const auto ones = test::filled<float>(70, 1);
  auto y = ones;
  auto dx = ones;
  test::vector<std::int64_t> step{7};
  const auto mask = lp::dropout(exec, lp::view(ones), lp::view(y), 0.5F, {.step = step.data()});
  if constexpr (lp::detail::backend<test::executor>::is_host_memory) {
    ++step[0];
  } else {
    CHECK(mask.step.source() == step.data());
  }
  lp::dropout_backward(exec, lp::view(ones), lp::view(dx), 0.5F, mask);
  CHECK(dx == y);
  lp::dropout(exec, lp::view(ones), lp::view(dx), 0.5F, {.step = 7});
  CHECK(dx == y);
}

TEST_CASE("the pointwise functions refuse arguments that do not fit") {
  const auto exec = test::exec();
  auto memory = test::filled<float>(64, 1);
  const auto at = [&](int first, int columns = 4) {
    return lp::view(memory.data() + first, 2, columns);
  };
  CHECK_REFUSED("activate: y overlaps x", lp::activate(exec, lp::gelu{}, at(0), at(1)));
  CHECK_REFUSED("y has shape [0, 0]", lp::softmax(exec, at(0), lp::array_view<float, 2>{}));
  CHECK_REFUSED("x must be contiguous", lp::softmax(exec, lp::transposed(at(0, 2)), at(8, 2)));
  CHECK_REFUSED("dy has shape", lp::activate_backward(exec, lp::gelu{}, at(0), at(8, 3), {}));
  CHECK_REFUSED("dx overlaps dy", lp::softmax_backward(exec, at(0), at(8), at(9)));
  CHECK_REFUSED("two equal halves", lp::swiglu(exec, at(0, 3), at(8, 1)));
  CHECK_REFUSED("y has shape [2, 4] but must have [2, 2]", lp::swiglu(exec, at(0), at(8)));
  CHECK_REFUSED("y overlaps x", lp::swiglu(exec, at(0), at(0, 2)));
  CHECK_REFUSED("up has shape", lp::swiglu(exec, at(0), at(8, 2), at(16)));
  CHECK_REFUSED("dx overlaps dy", lp::swiglu_backward(exec, at(0), at(8, 2), at(8)));
  CHECK_REFUSED("overlaps d_up", lp::swiglu_backward(exec, at(0), at(8), at(16), {at(0), at(0)}));
  CHECK_REFUSED("the rate", lp::dropout(exec, at(0), at(8), 1.5F, {}));
  CHECK_REFUSED("the rate", lp::dropout_backward(exec, at(0), at(8), test::nan, {.step = 1}));

  const auto x = lp::view(memory.data(), 1, 2, 2, 4);
  const auto joined = lp::view(memory.data(), 1, 2, 6);
  CHECK_REFUSED("a head's width", lp::rotary(exec, x, x, at(32, 2)));
  CHECK_REFUSED("a head's width", lp::rotary(exec, joined, joined, at(32, 3)));
  CHECK_REFUSED("too few for 2 heads", lp::rotary(exec, joined, joined, at(32)));
  CHECK_REFUSED("too few for 3 heads", lp::rotary(exec, x, x, at(32), {.heads = 3}));
  CHECK_REFUSED("heads must be at least", lp::rotary(exec, x, x, at(32), {.heads = -1}));
  CHECK_REFUSED("positions from 1", lp::rotary(exec, x, x, at(32), {.first_position = 1}));
  CHECK_REFUSED("positions from -1", lp::rotary(exec, x, x, at(32), {.first_position = -1}));
  CHECK_REFUSED("dx overlaps the angles", lp::rotary_backward(exec, x, x, at(8)));
}

}  // namespace pointwise
