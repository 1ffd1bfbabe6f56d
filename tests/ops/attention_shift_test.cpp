// Attention in 16 bits, over arrays whose positions have much in common.
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "support/arrays.hpp"

namespace {

struct shifts {
  float queries = 0;
  float keys = 0;
  float values = 0;
  double rotary_base = 0;        // 0 for keys that are not turned
  bool only_slow_pairs = false;  // where Qwen2's bias is large
};

// One sequence, whose two query heads share a key head.
template <class T>
class shifted_attention {
 public:
  static constexpr lp::index_t width = 64;
  static constexpr lp::index_t heads = 2;
  using results = std::array<std::vector<double>, 4>;  // y, dq, dk and dv

  shifted_attention(lp::index_t length, const shifts& by)
      : length_(length),
        q_(drawn(heads, {.keys = by.queries})),
        k_(drawn(1, by)),
        v_(drawn(1, {.keys = by.values})),
        dy_(drawn(heads, {})) {}

  void change_from(lp::index_t position) {
    for (auto i = static_cast<std::size_t>(position * width); i < k_.size(); ++i)
      k_[i] = T(k_[i] + 30.0F), v_[i] = T(v_[i] - 500.0F);
  }

  results ours(bool causal) const {
    std::array<test::vector<T>, 4> found{dy_, q_, k_, v_};
    auto statistics = test::filled<float>(length_ * heads * 2, 0);
    const auto of_rows = lp::view(statistics, 1, length_, heads, 2);
    lp::buffer<std::byte, test::executor> workspace(0, test::exec());
    const lp::qkv<const T> x{as_heads(q_), as_heads(k_), as_heads(v_)};
    lp::attention(test::exec(), x, as_heads(found[0]), of_rows, workspace, {.causal = causal});
    lp::attention_backward(test::exec(), x, as_heads(found[0]), of_rows, as_heads(dy_),
                           lp::qkv<T>{as_heads(found[1]), as_heads(found[2]), as_heads(found[3])},
                           workspace, {.causal = causal});
    return {widened(found[0]), widened(found[1]), widened(found[2]), widened(found[3])};
  }

  // The textbook's formulas in double.
  results exact(bool causal) const {
    const results given{widened(dy_), widened(q_), widened(k_), widened(v_)};
    results sums = given;
    for (auto& each : sums) std::ranges::fill(each, 0);
    for (lp::index_t row = 0; row < length_ * heads; ++row)
      add_row(given, row, causal ? row / heads + 1 : length_, sums);
    return sums;
  }

 private:
  static void add_row(const results& given, lp::index_t row, lp::index_t keys, results& sums) {
    const auto dot = [&](std::size_t a, std::size_t b, lp::index_t key) {
      const double* const first = given[a].data() + row * width;
      return std::inner_product(first, first + width, given[b].data() + key * width, 0.0);
    };
    const auto add = [&](std::size_t to, lp::index_t i, double factor, std::size_t from,
                         lp::index_t j) {
      double* const target = sums[to].data() + i * width;
      const double* const source = given[from].data() + j * width;
      for (lp::index_t d = 0; d < width; ++d) target[d] += factor * source[d];
    };
    double largest = dot(1, 2, 0);
    for (lp::index_t j = 0; j < keys; ++j) largest = std::max(largest, dot(1, 2, j));
    const auto weight = [&](lp::index_t j) { return std::exp((dot(1, 2, j) - largest) / 8); };
    double sum = 0;
    double products = 0;
    for (lp::index_t j = 0; j < keys; ++j) sum += weight(j), products += weight(j) * dot(0, 3, j);
    for (lp::index_t j = 0; j < keys; ++j) {
      const double p = weight(j) / sum;
      const double d_score = p * (dot(0, 3, j) - products / sum) / 8;
      add(0, row, p, 3, j);
      add(1, row, d_score, 2, j);
      add(2, j, d_score, 1, row);
      add(3, j, p, 0, row);
    }
  }

  // Shifted, and then turned, as keys are under `by`.
  test::vector<T> drawn(lp::index_t count, const shifts& by) {
    const auto noise = draw_.values<float>(length_ * count * width, 1.7F);
    test::vector<T> values;
    for (std::size_t i = 0; i < noise.size(); i += 2) {
      const auto pair = static_cast<double>(i % width) / width;
      const lp::index_t position = static_cast<lp::index_t>(i) / width / count;
      const double shift = by.only_slow_pairs && pair < 0.75 ? 0 : by.keys;
      const double angle =
          by.rotary_base == 0 ? 0 : static_cast<double>(position) * std::pow(by.rotary_base, -pair);
      const double a = noise[i] + shift;
      const double b = noise[i + 1] + shift;
      values.push_back(T(a * std::cos(angle) - b * std::sin(angle)));
      values.push_back(T(a * std::sin(angle) + b * std::cos(angle)));
    }
    return values;
  }

  auto as_heads(auto& array) const {
    return lp::view(array, 1, length_, std::ssize(array) / length_ / width, width);
  }
  static std::vector<double> widened(const test::vector<T>& values) {
    return {values.begin(), values.end()};
  }

  test::random draw_{17};
  lp::index_t length_;
  test::vector<T> q_, k_, v_, dy_;
};

double relative_distance(const std::vector<double>& ours, const std::vector<double>& exact) {
  double errors = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) errors += std::pow(ours[i] - exact[i], 2);
  return std::sqrt(errors / std::inner_product(exact.begin(), exact.end(), exact.begin(), 0.0));
}

constexpr bool attends_on_cpu = lp::detail::backend<test::executor>::is_host_memory;

}  // namespace

TEST_CASE_TEMPLATE("a shift of the keys, values or queries does not spoil attention", T,
                   lp::bfloat16, lp::half) {
  const auto check = [](lp::index_t length, bool causal, const shifts& by) {
    const shifted_attention<T> attention(length, by);
    const auto ours = attention.ours(causal);
    const auto exact = attention.exact(causal);
    // Softmax does not ignore a shift of the queries. A large one leaves dk only a few terms.
    const double bound = (std::same_as<T, lp::half> ? 0.001 : 0.005) * (by.queries < 100 ? 1 : 2);
    for (std::size_t i = 0; i < ours.size(); ++i) {
      INFO("result ", i, " of ", length, " positions, shifts ", by.queries, " ", by.keys, " ",
           by.values, ", base ", by.rotary_base);
      CHECK(relative_distance(ours[i], exact[i]) < bound);
    }
  };
  constexpr lp::index_t length = attends_on_cpu ? 128 : 24;
  check(128, true, {.keys = 100});
  check(length, true, {.values = 100});
  check(length, true, {.queries = 10});
  check(128, true, {.queries = 100});
  check(length, true, {.keys = 100, .rotary_base = 1e4});
  check(length, true, {.keys = 100, .rotary_base = 1e6, .only_slow_pairs = true});
  check(attends_on_cpu ? 270 : 24, false, {.queries = 3, .keys = 100, .values = -100});
}

TEST_CASE("later keys and values change no bit of a causal attention's y and dq") {
  constexpr lp::index_t earlier = 21;
  using of_bfloat16 = shifted_attention<lp::bfloat16>;
  of_bfloat16 attention(40, {.keys = 100, .values = 100});
  auto before = attention.ours(true);
  attention.change_from(earlier);
  auto after = attention.ours(true);
  for (std::size_t i = 0; i < 2; ++i) {
    CHECK(before[i] != after[i]);
    for (auto* each : {&before[i], &after[i]})
      each->resize(earlier * of_bfloat16::heads * of_bfloat16::width);
    CHECK(before[i] == after[i]);
  }
}
