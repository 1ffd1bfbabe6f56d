#include <cmath>
#include <vector>

#include "support/products.hpp"

namespace {

// Random fp8 values and scales, with the numbers that they stand for.
template <class T, std::size_t Rank>
class scaled_operand {
 public:
  scaled_operand(test::random& draw, const lp::index_t (&shape)[Rank], bool may_have_many_scales)
      : values_(draw, shape),
        scales_(test::filled<float>(may_have_many_scales && draw.one_in(2) ? shape[0] : 1, 0)) {
    for (float& each : scales_) each = static_cast<float>(draw.between(1, 40)) / 8;
  }

  auto view() const { return lp::scaled(values_.view(), lp::view(scales_)); }

  float operator[](lp::index_t number) const {
    const lp::index_t run = values_.view().size() / std::ssize(scales_);
    return test::element_at(values_.view(), number) * scales_.begin()[number / run];
  }

 private:
  test::scattered<T, Rank> values_;
  test::vector<float> scales_;
};

}  // namespace

TEST_CASE("a scaled product agrees with doubles") {
  test::random draw(73);
  for (int trial = 0; trial < 30; ++trial) {
    const lp::index_t m = draw.between(1, draw.one_of({3, 50}));
    const lp::index_t n = draw.between(1, 70);
    const lp::index_t k = trial == 0 ? 1100 : draw.between(1, 70);
    const scaled_operand<lp::float8_e5m2, 2> a(draw, {m, k}, true);
    const scaled_operand<lp::float8_e4m3fn, 2> b(draw, {n, k}, true);
    const test::scattered<lp::bfloat16, 2> c(draw, {m, n});
    std::vector<test::exact_sum> sums(static_cast<std::size_t>(m * n));
    for (lp::index_t i = 0; i < m * n; ++i) {
      sums.begin()[i].add(0.5F, test::element_at(c.view(), i));
      for (lp::index_t p = 0; p < k; ++p) sums.begin()[i].add(a[i / n * k + p], b[i % n * k + p]);
    }
    lp::gemm(test::exec(), a.view(), lp::transposed(b.view()), c.view(), lp::axpby{.beta = 0.5F});
    CHECK(test::count_wrong(sums, c.view()) == 0);
    CHECK(c.is_intact());
  }
}

TEST_CASE("scaled convolutions agree with doubles") {
  using fp8 = lp::float8_e4m3fn;
  test::random draw(74);
  for (int trial = 0; trial < 20; ++trial) {
    const test::conv_case c = test::random_conv(draw);
    const lp::index_t y_shape[] = {c.x[0], c.positions(1), c.positions(2), c.w[0]};
    // Each pass takes a scale for each image or filter, where it does not sum over them.
    const scaled_operand<fp8, 4> x_by_image(draw, c.x, true);
    const scaled_operand<fp8, 4> w_by_filter(draw, c.w, true);
    const scaled_operand<lp::float8_e5m2, 4> dy_by_image(draw, y_shape, true);
    const scaled_operand<fp8, 4> x(draw, c.x, false);
    const scaled_operand<fp8, 4> w(draw, c.w, false);
    const scaled_operand<lp::float8_e5m2, 4> dy(draw, y_shape, false);
    const test::scattered<lp::bfloat16, 4> y(draw, y_shape);
    const test::scattered<lp::bfloat16, 4> dx(draw, c.x);
    const test::scattered<lp::bfloat16, 4> dw(draw, c.w);

    std::vector<test::exact_sum> exact_y(static_cast<std::size_t>(y.view().size()));
    std::vector<test::exact_sum> exact_dx(static_cast<std::size_t>(dx.view().size()));
    std::vector<test::exact_sum> exact_dw(static_cast<std::size_t>(dw.view().size()));
    c.for_each_term([&](lp::index_t i, lp::index_t j, lp::index_t out) {
      exact_y.begin()[out].add(x_by_image[i], w_by_filter[j]);
      exact_dx.begin()[i].add(dy_by_image[out], w[j]);
      exact_dw.begin()[j].add(dy[out], x[i]);
    });
    lp::conv2d(test::exec(), x_by_image.view(), w_by_filter.view(), y.view(), c.options);
    lp::conv2d_backward_data(test::exec(), dy_by_image.view(), w.view(), dx.view(), c.options);
    lp::conv2d_backward_weights(test::exec(), x.view(), dy.view(), dw.view(), c.options);
    CHECK(test::count_wrong(exact_y, y.view()) == 0);
    CHECK(test::count_wrong(exact_dx, dx.view()) == 0);
    CHECK(test::count_wrong(exact_dw, dw.view()) == 0);
  }
}

TEST_CASE("scales along the sum are refused") {
  const auto a = test::filled<lp::float8_e5m2>(4, 1);
  const auto b = test::filled<lp::float8_e4m3fn>(4, 1);
  const auto scales = test::filled<float>(2, 1);
  auto c = test::filled<lp::bfloat16>(4, 0);
  CHECK_REFUSED("axis 0, which is summed over",
                lp::gemm(test::exec(), lp::view(a, 2, 2),
                         lp::scaled(lp::view(b, 2, 2), lp::view(scales)), lp::view(c, 2, 2)));
}
