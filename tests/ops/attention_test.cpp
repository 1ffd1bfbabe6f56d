#include <cmath>
#include <cstdint>
#include <vector>

#include "support/arrays.hpp"

namespace {

struct attention_case {
  lp::index_t sequences, queries, keys, key_heads, group, width, value_width;
  bool causal;
  lp::index_t first_query;
  bool is_padded;
  float dropout;
};

// Heads that lie in wider rows, as in a fused projection.
struct strided_heads {
  test::vector<float> memory;
  lp::array_view<float, 4> view;

  strided_heads(test::random& draw, lp::index_t sequences, lp::index_t length, lp::index_t heads,
                lp::index_t width) {
    const lp::index_t row = heads * width + 3;
    memory = draw.values<float>(sequences * length * row, 1.5F);
    view = {memory.data(), {sequences, length, heads, width}, {length * row, row, width, 1}};
  }
};

// The textbook's formulas in double, beside the operation.
class attention_check {
 public:
  attention_check(test::random& draw, const attention_case& shape)
      : c_(shape),
        heads_(c_.key_heads * c_.group),
        q_(draw, c_.sequences, c_.queries, heads_, c_.width),
        k_(draw, c_.sequences, c_.keys, c_.key_heads, c_.width),
        v_(draw, c_.sequences, c_.keys, c_.key_heads, c_.value_width),
        dy_(draw, c_.sequences, c_.queries, heads_, c_.value_width) {
    for (lp::index_t i = 0; i < c_.sequences * c_.keys; ++i) {
      mask_.push_back(c_.is_padded && draw.one_in(3) ? 0 : 1);
      if (mask_.back() == 0)
        k_.view(i / c_.keys, i % c_.keys, 0, 0) = v_.view(i / c_.keys, i % c_.keys, 0, 0) =
            test::nan;
    }
  }

  double largest_error() {
    // The gaps between the heads must stay as they are.
    std::vector<test::vector<float>> ours = {dy_.memory, q_.memory, k_.memory, v_.memory};
    for (const auto* each : {&dy_, &q_, &k_, &v_}) {
      exact_.emplace_back(each->memory.begin(), each->memory.end());
      for (lp::index_t i = 0; i < each->view.size(); ++i)
        exact(exact_.size() - 1, *each, &test::element_at(each->view, i)) = 0;
    }
    const auto like = [&](std::size_t i, const strided_heads& other) {
      return lp::array_view<float, 4>(ours[i].data(), other.view.shape(), other.view.strides());
    };
    auto statistics = test::filled<float>(c_.sequences * c_.queries * heads_ * 2, test::nan);
    const auto of_rows = lp::view(statistics, c_.sequences, c_.queries, heads_, 2);
    lp::attention_options options{.causal = c_.causal,
                                  .first_query = c_.first_query,
                                  .scale = scale,
                                  .dropout = c_.dropout,
                                  .noise = {.seed = 5, .step = 0}};
    if (c_.is_padded) options.key_mask = lp::view(mask_, c_.sequences, c_.keys);
    lp::buffer<std::byte, test::executor> workspace(0, test::exec());
    const lp::qkv<const float> x{q_.view, k_.view, v_.view};
    lp::attention(test::exec(), x, like(0, dy_), of_rows, workspace, options);
    lp::attention_backward(test::exec(), x, like(0, dy_), of_rows, dy_.view,
                           lp::qkv<float>{like(1, q_), like(2, k_), like(3, v_)}, workspace,
                           options);

    for (lp::index_t row = 0; row < c_.sequences * heads_ * c_.queries; ++row) add_row(row);
    double largest = 0;
    for (std::size_t i = 0; i < ours.size(); ++i)
      largest = std::max(largest, test::largest_difference(ours[i], exact_[i]));
    return largest;
  }

 private:
  static constexpr float scale = 0.4F;

  double& exact(std::size_t result, const strided_heads& like, const float* place) {
    return exact_[result][static_cast<std::size_t>(place - like.memory.data())];
  }

  void add_row(lp::index_t row) {
    const lp::index_t s = row / c_.queries / heads_;
    const lp::index_t h = row / c_.queries % heads_;
    const lp::index_t i = row % c_.queries;
    const float* const q = &q_.view(s, i, h, 0);
    const float* const dy = &dy_.view(s, i, h, 0);
    struct key {
      const float *k, *v;
      double weight, kept, d_weight;
    };
    std::vector<key> seen;
    double sum = 0;
    double mean = 0;
    for (lp::index_t j = 0; j < (c_.causal ? std::min(c_.first_query + i + 1, c_.keys) : c_.keys);
         ++j) {
      if (mask_[static_cast<std::size_t>(s * c_.keys + j)] == 0) continue;
      const float* const k = &k_.view(s, j, h / c_.group, 0);
      const float* const v = &v_.view(s, j, h / c_.group, 0);
      const bool drops =
          static_cast<float>(lp::random_bits({.seed = 5, .index = row * c_.keys + j}) >> 8U) <
          c_.dropout * 0x1p24F;
      const double kept = drops ? 0 : 1 / (1 - double{c_.dropout});
      seen.push_back({k, v, std::exp(double{scale} * std::inner_product(q, q + c_.width, k, 0.0)),
                      kept, kept * std::inner_product(dy, dy + c_.value_width, v, 0.0)});
      sum += seen.back().weight;
      mean += seen.back().weight * seen.back().d_weight;
    }
    for (const auto& [k, v, weight, kept, d_weight] : seen) {
      const double d_score = weight / sum * (d_weight - mean / sum) * double{scale};
      for (lp::index_t d = 0; d < c_.value_width; ++d) {
        exact(0, dy_, dy + d) += weight / sum * kept * double{v[d]};
        exact(3, v_, v + d) += weight / sum * kept * double{dy[d]};
      }
      for (lp::index_t d = 0; d < c_.width; ++d) {
        exact(1, q_, q + d) += d_score * double{k[d]};
        exact(2, k_, k + d) += d_score * double{q[d]};
      }
    }
  }

  attention_case c_;
  lp::index_t heads_;
  strided_heads q_, k_, v_, dy_;
  test::vector<std::uint8_t> mask_;
  std::vector<std::vector<double>> exact_;  // y, dq, dk and dv
};

}  // namespace

TEST_CASE("attention and its gradients are the textbook's, under any masks, groups and tiles") {
  test::random draw(16);
  std::vector<attention_case> cases = {
      {1, 2, 2100, 1, 1, 3, 2, true, 2098, true, 0.25F},  // two tiles on a GPU too
      {1, 70, 270, 1, 2, 4, 3, true, 200, true, 0.25F},
      {2, 0, 3, 1, 1, 2, 2, false, 0, false, 0}};
  if constexpr (lp::detail::backend<test::executor>::is_host_memory)
    cases.push_back({2, 300, 300, 3, 2, 17, 5, true, 0, false, 0});
  while (cases.size() < 12) {
    cases.push_back({draw.between(1, 2), draw.between(1, 9), draw.between(1, 20),
                     draw.between(1, 2), draw.between(1, 3), draw.between(1, 19),
                     draw.between(1, 19), draw.one_in(2), draw.between(0, 2), draw.one_in(2),
                     draw.one_in(3) ? 0.5F : 0});
  }
  for (const attention_case& each : cases)
    CHECK_MESSAGE(attention_check(draw, each).largest_error() < 2e-5, each.queries, " by ",
                  each.keys);
}

TEST_CASE("attention refuses heads that do not fit, and outputs that overlap") {
  auto memory = test::filled<float>(400, 1);
  const auto heads = [&](int first, int count, int width) {
    return lp::view(memory.data() + first, 1, 4, count, width);
  };
  lp::buffer<std::byte, test::executor> workspace(0, test::exec());
  const auto attend = [&](const lp::qkv<const float>& x, int y,
                          const lp::attention_options& options = {}) {
    lp::attention(test::exec(), x, heads(y, 3, 2), heads(300, 3, 2), workspace, options);
  };
  const lp::qkv<const float> x{heads(0, 3, 2), heads(0, 1, 2), heads(0, 1, 2)};
  CHECK_REFUSED("3 query heads do not make 2 equal groups",
                attend({x.q, heads(0, 2, 2), heads(0, 2, 2)}, 200));
  CHECK_REFUSED("k has shape [1, 4, 1, 3]", attend({x.q, heads(0, 1, 3), x.v}, 200));
  CHECK_REFUSED("overlap", attend(x, 20));
  CHECK_REFUSED("noise needs a step", attend(x, 200, {.dropout = 0.5F, .noise = {.seed = 5}}));
  CHECK_REFUSED("first_query", attend(x, 200, {.first_query = -1}));
  const test::vector<std::uint8_t> mask(3);
  CHECK_REFUSED("the key mask has shape [1, 3]",
                attend(x, 200, {.key_mask = lp::view(mask, 1, 3)}));
}
