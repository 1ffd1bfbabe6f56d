// Products by their definition in doubles, and one seeded trial of each against the library's.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <type_traits>
#include <vector>

#include "support/arrays.hpp"
#include "support/reference.hpp"

namespace test {

// The half steps of two operands that a product may round to integers, or zeros.
struct half_steps {
  double of_a = 0;
  double of_b = 0;
  double of_norms = 0;  // for int8: seven times the typical error that the manual states

  template <class Matmul>
  static half_steps under(const std::vector<float>& a, const std::vector<float>& b) {
    if (!std::is_same_v<Matmul, lp::block_int16> && !std::is_same_v<Matmul, lp::block_int8>)
      return {};
    const auto of = [](const std::vector<float>& values) {
      float largest = 0;
      for (const float each : values) largest = std::max(largest, std::abs(each));
      return double{largest} / 5791;
    };
    return {of(a), of(b), std::is_same_v<Matmul, lp::block_int8> ? 7.0 / 500 : 0};
  }
};

template <class T, std::size_t Rank>
std::vector<float> flattened(const lp::array_view<T, Rank>& array) {
  std::vector<float> values;
  for (index_t i = 0; i < array.size(); ++i) values.push_back(element_at(array, i));
  return values;
}

// Stands for a `Matmul`, where the second operand goes through `prepack`.
struct prepacking {};

class exact_sum {
 public:
  void add(float a, float b) {
    const double term = double{a} * double{b};
    value_ += term;
    size_ += std::abs(term);
    sum_a_ += std::abs(double{a});
    sum_b_ += std::abs(double{b});
    squares_a_ += double{a} * double{a};
    squares_b_ += double{b} * double{b};
    terms_ += 1;
  }

  // A rotation also mixes in the part of B's line that meets only padding.
  void set_whole_b(double squares) { squares_b_ = squares; }

  // Sums in fp32 err like a random walk, far inside the worst case that the manual states. Tensor
  // cores truncate instead: once for 16 terms, and thrice if an operand is a float.
  template <class T>
  bool admits(T result, half_steps steps = {}) const {
#if defined(TEST_ON_GPU)
    const double roundings = std::max(std::sqrt(terms_), 2 * 3 * terms_ / 16);
#else
    const double roundings = std::sqrt(terms_);
#endif
    const double slack = (4 + roundings) * 0x1p-24 * size_ + steps.of_a * sum_b_ +
                         steps.of_b * (sum_a_ + terms_ * steps.of_a) +
                         steps.of_norms * std::sqrt(squares_a_ * squares_b_);
    return std::abs(double{float{result}} - value_) <=
           slack + rounding_error<T>(std::abs(value_) + slack);
  }

 private:
  double value_ = 0;
  double size_ = 0;
  double sum_a_ = 0;
  double sum_b_ = 0;
  double squares_a_ = 0;
  double squares_b_ = 0;
  double terms_ = 0;
};

template <class T, std::size_t Rank>
index_t count_wrong(const std::vector<exact_sum>& sums, const lp::array_view<T, Rank>& result,
                    half_steps steps = {}) {
  index_t wrong = 0;
  index_t number = 0;
  for (const exact_sum& sum : sums)
    wrong += sum.admits(element_at(result, number++), steps) ? 0 : 1;
  return wrong;
}

template <class T, std::size_t Rank>
std::string layout_text(const lp::array_view<T, Rank>& array) {
  return lp::detail::text_of(lp::detail::shape_text(array), " by ",
                             lp::detail::list_text(array.strides()), "; ");
}

template <class Matmul = lp::as_stored, class Exec, class A, class B, class C>
void check_gemm(const Exec& exec, const A& a, const B& b, const C& c, float beta) {
  std::vector<exact_sum> sums(static_cast<std::size_t>(c.size()));
  auto sum = sums.begin();
  for (index_t i = 0; i < c.extent(0); ++i) {
    for (index_t j = 0; j < c.extent(1); ++j, ++sum) {
      sum->add(beta, c(i, j));
      for (index_t p = 0; p < a.extent(1); ++p) sum->add(a(i, p), b(p, j));
    }
  }
  if constexpr (std::is_same_v<Matmul, prepacking>) {
    const auto packed =
        lp::prepack<typename A::value_type>(exec, b, {.rows = a.extent(0) + a.extent(0) % 2 * 8});
    lp::gemm(exec, a, packed, c, lp::axpby{.beta = beta});
  } else {
    lp::gemm<Matmul>(exec, a, b, c, lp::axpby{.beta = beta});
  }
  INFO(layout_text(a), layout_text(b), layout_text(c));
  CHECK(count_wrong(sums, c, half_steps::under<Matmul>(flattened(a), flattened(b))) == 0);
}

template <class A, class B, class C, class Matmul = lp::as_stored, class Exec>
void try_gemm(const Exec& exec, random& draw, index_t m, index_t n, index_t k) {
  const scattered<A, 2> a(draw, {m, k});
  const scattered<B, 2> b(draw, {k, n});
  const scattered<C, 2> c(draw, {m, n});
  if (draw.one_in(3)) a.thin_out(draw);
  check_gemm<Matmul>(exec, a.view(), b.view(), c.view(), draw.one_in(3) ? 0.5F : 0.0F);
  CHECK(c.is_intact());
}

template <class A, class B, class C, class Matmul = lp::as_stored, class Exec>
void try_gemms(const Exec& exec, unsigned seed, int trials) {
  random draw(seed);
  const auto size = [&] { return draw.one_in(25) ? 0 : draw.between(1, draw.one_of({4, 20, 70})); };
  for (int trial = 0; trial < trials; ++trial) {
    const index_t m = size();
    const index_t n = size();
    try_gemm<A, B, C, Matmul>(exec, draw, m, n, size());
  }
}

// Few rows or columns, with both operands contiguous along a long k, as dot products need them.
template <class A, class B, class C, class Exec>
void try_dot_gemms(const Exec& exec, unsigned seed, int trials) {
  random draw(seed);
  for (int trial = 0; trial < trials; ++trial) {
    index_t m = draw.between(2, draw.one_of({9, 25}));
    index_t n = draw.between(2, draw.one_of({9, 40, 210}));
    if (draw.one_in(3)) std::swap(m, n);
    const index_t k = draw.between(30, draw.one_of({100, 1100}));
    const scattered<A, 2> a(draw, {m, k}, true);
    const scattered<B, 2> b(draw, {n, k}, true);
    const scattered<C, 2> c(draw, {m, n});
    check_gemm(exec, a.view(), lp::transposed(b.view()), c.view(), draw.one_in(3) ? 0.5F : 0.0F);
    CHECK(c.is_intact());
  }
}

// Shapes that reach each way of cutting a product up: blocks of every axis, split sums, few rows.
template <class A, class B, class C, class Matmul = lp::as_stored, class Exec>
void try_large_gemms(const Exec& exec, unsigned seed) {
  random draw(seed);
  constexpr index_t shapes[][3] = {{53, 37, 1100}, {7, 600, 33},  {1030, 9, 21}, {9, 19, 4501},
                                   {1, 4200, 9},   {3, 21, 9001}, {530, 1, 77},  {20, 61, 515},
                                   {14, 67, 777},  {70, 7, 600}};
  for (const auto& [m, n, k] : shapes) {
    for (int layout = 0; layout < 3; ++layout) try_gemm<A, B, C, Matmul>(exec, draw, m, n, k);
  }
}

struct conv_case {
  index_t x[4];
  index_t w[4];
  lp::conv2d_options options;

  index_t positions(std::size_t axis) const {
    const auto along = [&](lp::extent2d both) -> index_t {
      return axis == 1 ? both.height : both.width;
    };
    const index_t reach = along(options.dilation) * (w[axis] - 1) + 1;
    return (x[axis] + 2 * along(options.padding) - reach) / along(options.stride) + 1;
  }

  // f(x index, w index, y index), row-major, for every multiplication.
  template <class F>
  void for_each_term(const F& f) const {
    const index_t height = positions(1);
    const index_t width = positions(2);
    for (index_t out = 0; out < x[0] * height * width * w[0]; ++out) {
      const index_t k = out % w[0];
      const index_t q = out / w[0] % width;
      const index_t p = out / w[0] / width % height;
      const index_t n = out / w[0] / width / height;
      for (index_t tap = 0; tap < w[1] * w[2]; ++tap) {
        const index_t i = p * options.stride.height - options.padding.height +
                          tap / w[2] * options.dilation.height;
        const index_t j =
            q * options.stride.width - options.padding.width + tap % w[2] * options.dilation.width;
        if (i < 0 || i >= x[1] || j < 0 || j >= x[2]) continue;
        const index_t pixel =
            ((n * x[1] + i) * x[2] + j) * x[3] + k / (w[0] / options.groups) * w[3];
        for (index_t c = 0; c < w[3]; ++c) f(pixel + c, (k * w[1] * w[2] + tap) * w[3] + c, out);
      }
    }
  }
};

inline conv_case random_conv(random& draw) {
  const index_t groups = draw.one_of({1, 1, 2, 3});
  const auto channels = [&] {
    return draw.one_in(30) ? 0 : draw.between(1, draw.one_of({1, 4, 19}));
  };
  const auto pair = [&](index_t least, index_t most) {
    return lp::extent2d{draw.between(least, most), draw.between(least, most)};
  };
  conv_case c{{draw.one_in(20) ? 0 : draw.between(1, 2), 0, 0, 0},
              {groups * channels(), draw.between(1, 3), draw.between(1, 4), channels()},
              {pair(1, draw.between(1, 3)), pair(0, draw.between(0, 3)),
               pair(1, draw.between(1, 3)), groups}};
  const auto side = [&](index_t taps, index_t dilation, index_t padding) {
    return std::max<index_t>((taps - 1) * dilation + 1 - 2 * padding, 1) + draw.between(0, 5);
  };
  c.x[1] = side(c.w[1], c.options.dilation.height, c.options.padding.height);
  c.x[2] = side(c.w[2], c.options.dilation.width, c.options.padding.width);
  c.x[3] = groups * c.w[3];
  return c;
}

// All three passes.
template <class In, class Out, class Matmul = lp::as_stored, class Exec>
void try_conv(const Exec& exec, random& draw, const conv_case& c, bool row_major = false) {
  const index_t y_shape[] = {c.x[0], c.positions(1), c.positions(2), c.w[0]};
  row_major = draw.one_in(2) || row_major;
  const scattered<In, 4> x(draw, c.x, row_major);
  const scattered<In, 4> w(draw, c.w, row_major);
  const scattered<In, 4> dy(draw, y_shape, row_major);
  const scattered<Out, 4> dx(draw, c.x, row_major);
  const scattered<Out, 4> dw(draw, c.w, row_major);
  const scattered<Out, 4> y(draw, y_shape, row_major);

  if (draw.one_in(2)) dy.thin_out(draw);

  const auto xs = flattened(x.view());
  const auto ws = flattened(w.view());
  const auto dys = flattened(dy.view());
  std::vector<exact_sum> exact_y(dys.size());
  std::vector<exact_sum> exact_dx(xs.size());
  std::vector<exact_sum> exact_dw(ws.size());
  c.for_each_term([&](index_t i, index_t j, index_t out) {
    exact_y.begin()[out].add(xs.begin()[i], ws.begin()[j]);
    exact_dx.begin()[i].add(dys.begin()[out], ws.begin()[j]);
    exact_dw.begin()[j].add(xs.begin()[i], dys.begin()[out]);
  });
  // `line_of` numbers the elements of B, and `line_for` the sums.
  const auto set_whole_lines = [](const auto& b, const auto& line_of, auto& sums,
                                  const auto& line_for) {
    std::map<index_t, double> squares;
    for (index_t i = 0; i < std::ssize(b); ++i)
      squares[line_of(i)] += std::pow(double{b.begin()[i]}, 2);
    for (index_t i = 0; i < std::ssize(sums); ++i)
      sums.begin()[i].set_whole_b(squares[line_for(i)]);
  };
  if constexpr (std::is_same_v<Matmul, lp::block_int8>) {
    const auto filter = [&](index_t i) { return i / (c.w[1] * c.w[2] * c.w[3]); };
    const auto output = [&](index_t i) { return i % c.w[0]; };
    const auto channel = [&](index_t i) {
      return filter(i) / (c.w[0] / c.options.groups) * c.w[3] + i % c.w[3];
    };
    set_whole_lines(ws, filter, exact_y, output);
    set_whole_lines(ws, channel, exact_dx, [&](index_t i) { return i % c.x[3]; });
    set_whole_lines(dys, output, exact_dw, filter);
  }

  INFO(layout_text(x.view()), layout_text(w.view()), layout_text(y.view()));
  if constexpr (std::is_same_v<Matmul, prepacking>) {
    lp::conv2d(exec, x.view(), lp::prepack<In>(exec, w.view(), {.groups = c.options.groups}),
               y.view(), c.options);
  } else {
    lp::conv2d<Matmul>(exec, x.view(), w.view(), y.view(), c.options);
    lp::conv2d_backward_data<Matmul>(exec, dy.view(), w.view(), dx.view(), c.options);
    lp::conv2d_backward_weights<Matmul>(exec, x.view(), dy.view(), dw.view(), c.options);
    CHECK(count_wrong(exact_dx, dx.view(), half_steps::under<Matmul>(dys, ws)) == 0);
    CHECK(count_wrong(exact_dw, dw.view(), half_steps::under<Matmul>(xs, dys)) == 0);
  }
  CHECK(count_wrong(exact_y, y.view(), half_steps::under<Matmul>(xs, ws)) == 0);
  CHECK((y.is_intact() && dx.is_intact() && dw.is_intact()));
}

template <class In, class Out, class Matmul = lp::as_stored, class Exec>
void try_convs(const Exec& exec, unsigned seed, int trials) {
  random draw(seed);
  for (int trial = 0; trial < trials; ++trial)
    try_conv<In, Out, Matmul>(exec, draw, random_conv(draw));
}

// Depthwise filters and small groups, which a CPU convolves directly if the channels are
// contiguous.
template <class In, class Out, class Exec>
void try_direct_convs(const Exec& exec, unsigned seed, int trials) {
  random draw(seed);
  for (int trial = 0; trial < trials; ++trial) {
    const index_t size = draw.one_of({1, 1, 1, 2, 3, 4, 4, 6, 8, 12, 16});
    const index_t groups = draw.between(2, 2 + 40 / size);
    conv_case c{
        {draw.between(1, 2), 0, 0, groups * size}, {groups * size, 0, 0, size}, {.groups = groups}};
    for (const std::size_t axis : {1U, 2U}) {
      const auto set = [&](lp::extent2d& both, index_t value) {
        return (axis == 1 ? both.height : both.width) = value;
      };
      c.w[axis] = draw.one_of({1, 2, 3, 3, 5, 7, 8});
      set(c.options.stride, draw.one_of({1, 1, 2, 2, 3}));
      const index_t dilation = set(c.options.dilation, draw.one_of({1, 1, 1, 2}));
      const index_t padding = set(c.options.padding, draw.between(0, c.w[axis]));
      c.x[axis] =
          std::max<index_t>((c.w[axis] - 1) * dilation + 1 - 2 * padding, 1) + draw.between(0, 6);
    }
    try_conv<In, Out>(exec, draw, c, true);
  }
  // Several tasks of channels, several rectangles, and sums that are split.
  const conv_case large[] = {{{1, 3, 4, 400}, {400, 3, 3, 4}, {.padding = {1, 1}, .groups = 100}},
                             {{1, 2, 3, 48}, {48, 9, 9, 16}, {.padding = {4, 4}, .groups = 3}},
                             {{1, 3, 3, 610}, {610, 2, 2, 1}, {.groups = 610}},
                             {{2, 47, 49, 8}, {8, 3, 2, 4}, {.padding = {1, 0}, .groups = 2}},
                             {{1, 70, 75, 4}, {4, 4, 4, 1}, {.stride = {2, 2}, .groups = 4}}};
  for (const conv_case& each : large) try_conv<In, Out>(exec, draw, each, true);
}

// Channels that are whole rotations: with padding, strides, dilation, groups and several slices.
template <class In, class Out, class Exec>
void try_int8_convs(const Exec& exec, unsigned seed) {
  random draw(seed);
  const conv_case cases[] = {
      {{2, 12, 11, 32}, {64, 3, 3, 32}, {.padding = {1, 1}}},
      {{1, 23, 9, 64}, {96, 3, 2, 64}, {.padding = {3, 0}, .dilation = {1, 2}}},
      {{1, 21, 22, 64}, {140, 2, 3, 32}, {.stride = {2, 1}, .padding = {0, 2}, .groups = 2}},
      {{1, 13, 12, 96}, {96, 1, 3, 96}, {}}};
  for (const conv_case& each : cases) {
    for (const bool row_major : {true, false})
      try_conv<In, Out, lp::block_int8>(exec, draw, each, row_major);
  }
}

// Patches deeper than a block, sums that are split, one channel, whole registers of channels,
// depthwise, and gradients that are scattered onto one canvas or several.
template <class In, class Out, class Matmul = lp::as_stored, class Exec>
void try_large_convs(const Exec& exec, unsigned seed) {
  random draw(seed);
  const conv_case cases[] = {
      {{1, 4, 5, 131}, {10, 3, 3, 131}, {.padding = {1, 1}}},
      {{7, 28, 28, 1}, {9, 3, 3, 1}, {}},
      {{2, 9, 11, 1}, {37, 3, 4, 1}, {.stride = {1, 2}, .padding = {2, 1}}},
      {{1, 9, 8, 1}, {43, 7, 7, 1}, {.padding = {3, 3}}},
      {{2, 7, 6, 32}, {32, 3, 3, 32}, {.padding = {1, 0}}},
      {{1, 9, 9, 16}, {48, 3, 2, 16}, {.stride = {2, 2}, .padding = {1, 1}}},
      {{2, 6, 6, 12}, {12, 3, 3, 1}, {.padding = {1, 1}, .groups = 12}},
      {{1, 5, 7, 270}, {270, 3, 2, 1}, {.stride = {2, 2}, .padding = {1, 1}, .groups = 270}},
      {{3, 40, 40, 3}, {3, 2, 2, 1}, {.dilation = {1, 2}, .groups = 3}},
      {{1, 7, 8, 35}, {33, 3, 3, 35}, {.padding = {1, 1}}},
      {{2, 5, 6, 17}, {64, 3, 2, 17}, {.padding = {1, 0}}},
      {{1, 75, 5, 2},
       {10, 3, 2, 1},
       {.stride = {2, 1}, .padding = {2, 1}, .dilation = {2, 1}, .groups = 2}},
      {{1, 41, 7, 3}, {7, 2, 2, 3}, {.stride = {11, 3}}},
      {{1, 19, 40, 2}, {9, 18, 18, 2}, {.stride = {18, 18}}},
      {{1, 4, 5, 1}, {610, 2, 2, 1}, {}},
      {{1, 6, 21, 49}, {49, 5, 7, 1}, {.padding = {2, 3}, .groups = 49}},
      {{1, 9, 37, 40}, {40, 3, 4, 1}, {.stride = {2, 2}, .padding = {1, 2}, .groups = 40}},
      {{1, 8, 25, 33},
       {33, 3, 3, 1},
       {.stride = {2, 3}, .padding = {4, 1}, .dilation = {2, 2}, .groups = 33}},
      {{1, 1, 2500, 2}, {2, 1, 3, 1}, {.groups = 2}},
      {{2, 17, 23, 3}, {20, 7, 7, 3}, {.stride = {2, 2}, .padding = {3, 3}}},
      {{1, 2, 4300, 1}, {3, 2, 3, 1}, {.padding = {1, 1}}},
      {{1, 13, 110, 1}, {70, 3, 2, 1}, {.stride = {2, 2}, .padding = {0, 1}, .dilation = {2, 3}}}};
  for (const conv_case& each : cases) {
    for (int layout = 0; layout < 2; ++layout) try_conv<In, Out, Matmul>(exec, draw, each);
  }
}

}  // namespace test
