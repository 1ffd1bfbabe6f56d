// Batch normalisation as a function, against its definition in double.
#include <cmath>
#include <cstddef>
#include <vector>

#include "support/exact.hpp"

namespace {

struct channel_moments {
  std::vector<double> mean;
  std::vector<double> variance;
};

channel_moments moments_of(const std::vector<double>& x, std::size_t channels) {
  channel_moments of{std::vector<double>(channels), std::vector<double>(channels)};
  const double share = static_cast<double>(channels) / static_cast<double>(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) of.mean[i % channels] += x[i] * share;
  for (std::size_t i = 0; i < x.size(); ++i)
    of.variance[i % channels] += std::pow(x[i] - of.mean[i % channels], 2) * share;
  return of;
}

template <class T>
class batch_norm_pass {
 public:
  static constexpr float eps = 0.25F;

  // Runs the forward and checks it.
  batch_norm_pass(test::random& draw, lp::index_t rows, lp::index_t channels,
                  lp::batch_norm_options options, lp::buffer<std::byte, test::executor>& workspace)
      : rows_(rows),
        channels_(channels),
        is_training_(options.mean.size() == 0),
        x_(draw.values<T>(rows * channels, 2)),
        weight_(draw.values<float>(channels)),
        statistics_(test::filled<float>(lp::batch_statistics::count * channels, test::nan)),
        unit_(test::in_double(x_)),
        used_(moments_of(unit_, weight_.size())) {
    if (!is_training_) {
      used_.mean.assign(options.mean.data(), options.mean.data() + channels);
      used_.variance.assign(options.variance.data(), options.variance.data() + channels);
    }
    const auto bias = draw.values<float>(channels);
    std::vector<double> exact(x_.size());
    for (std::size_t i = 0; i < x_.size(); ++i) {
      const std::size_t c = i % weight_.size();
      unit_[i] = (unit_[i] - used_.mean[c]) / deviation(c);
      exact[i] = unit_[i] * double{weight_[c]} + double{bias[c]};
    }
    options.eps = eps;
    auto y = x_;  // in place
    lp::batch_norm(test::exec(), matrix(y), lp::view(weight_), lp::view(bias), matrix(y),
                   statistics(), workspace, options);
    CHECK(test::rounds_from(y.data(), exact));
  }

  const channel_moments& used() const { return used_; }

  void check_backward(test::random& draw, bool adds,
                      lp::buffer<std::byte, test::executor>& workspace) {
    const auto dy = draw.values<T>(rows_ * channels_);
    auto dx = draw.values<T>(rows_ * channels_);
    auto d_weight = draw.values<float>(channels_);
    auto d_bias = draw.values<float>(channels_);
    const auto start = [&](const auto& of) {
      return adds ? test::in_double(of) : std::vector<double>(of.size());
    };
    auto exact_dx = start(dx);
    auto exact_weight = start(d_weight);
    auto exact_bias = start(d_bias);
    const std::size_t channels = weight_.size();
    const double share = is_training_ ? 1 / static_cast<double>(rows_) : 0;
    for (std::size_t i = 0; i < dy.size(); ++i) {
      const std::size_t c = i % channels;
      exact_weight[c] += double{float{dy[i]}} * unit_[i];
      exact_bias[c] += double{float{dy[i]}};
      for (std::size_t j = c; j < dy.size(); j += channels) {  // down a column of the Jacobian
        const double slope = (i == j ? 1 : 0) - (1 + unit_[i] * unit_[j]) * share;
        exact_dx[i] += double{float{dy[j]}} * double{weight_[c]} * slope / deviation(c);
      }
    }
    lp::batch_norm_backward(
        test::exec(), matrix(x_), statistics(), matrix(dy),
        {{matrix(dx), adds}, {lp::view(d_weight), adds}, {lp::view(d_bias), adds}}, workspace);
    CHECK(test::rounds_from(dx.data(), exact_dx));
    CHECK(test::rounds_from(d_weight.data(), exact_weight, 40));
    CHECK(test::rounds_from(d_bias.data(), exact_bias, 40));
    if (adds) return;
    auto in_place = dy;
    lp::batch_norm_backward(test::exec(), matrix(x_), statistics(), matrix(in_place),
                            {.dx = matrix(in_place)}, workspace);
    CHECK(test::same_numbers(in_place, dx));
  }

 private:
  auto matrix(auto& memory) const { return lp::view(memory, rows_, channels_); }
  lp::array_view<float, 2> statistics() {
    return lp::view(statistics_, lp::batch_statistics::count, channels_);
  }
  double deviation(std::size_t c) const { return std::sqrt(used_.variance[c] + double{eps}); }

  lp::index_t rows_;
  lp::index_t channels_;
  bool is_training_;
  test::vector<T> x_;
  test::vector<float> weight_;
  test::vector<float> statistics_;
  std::vector<double> unit_;
  channel_moments used_;
};

template <class T>
void check_batch_norm(lp::index_t rows, lp::index_t channels) {
  INFO(rows, " x ", channels);
  test::random draw(13);
  lp::buffer<std::byte, test::executor> workspace(0, test::exec());
  auto mean = draw.values<float>(channels);
  auto variance = test::filled<float>(channels, 2);
  channel_moments running{test::in_double(mean), test::in_double(variance)};

  // All forwards come before the backwards.
  batch_norm_pass<T> first(
      draw, rows, channels,
      {.running_mean = lp::view(mean), .running_variance = lp::view(variance), .momentum = 0.25F},
      workspace);
  batch_norm_pass<T> second(draw, rows, channels, {}, workspace);
  batch_norm_pass<T> evaluation(
      draw, rows, channels, {.mean = lp::view(mean), .variance = lp::view(variance)}, workspace);
  for (const bool adds : {false, true}) {
    for (auto* pass : {&first, &evaluation, &second}) pass->check_backward(draw, adds, workspace);
  }

  const auto n = static_cast<double>(rows);
  for (std::size_t c = 0; c < mean.size() && rows > 0; ++c) {
    running.mean[c] += (first.used().mean[c] - running.mean[c]) / 4;
    running.variance[c] += (first.used().variance[c] * n / (n - 1) - running.variance[c]) / 4;
  }
  CHECK(test::rounds_from(mean.data(), running.mean));
  CHECK(test::rounds_from(variance.data(), running.variance));
}

}  // namespace

TEST_CASE("a batch norm agrees with its definition, in training and in evaluation") {
  check_batch_norm<float>(70, 19);
  check_batch_norm<float>(2, 1);
  check_batch_norm<float>(0, 3);
  check_batch_norm<lp::bfloat16>(131, 8);
}

TEST_CASE("a batch norm refuses arrays and options that do not fit") {
  const auto exec = test::exec();
  lp::buffer<std::byte, test::executor> workspace(0, exec);
  auto memory = test::filled<float>(64, 1);
  const auto at = [&](int first, lp::index_t rows) {
    return lp::view(memory.data() + first, rows, 2);
  };
  const auto pair = [&](int first) { return lp::view(memory.data() + first, 2); };
  const auto statistics = at(32, lp::batch_statistics::count);
  const auto forward = [&](int rows, const lp::batch_norm_options& options) {
    lp::batch_norm(exec, at(0, rows), pair(16), pair(18), at(8, rows), statistics, workspace,
                   options);
  };
  CHECK_REFUSED("batch_norm: training needs more than one value", forward(1, {}));
  CHECK_NOTHROW(forward(1, {.mean = pair(20), .variance = pair(22)}));
  CHECK_REFUSED("eps must", forward(2, {.eps = -1}));
  CHECK_REFUSED("momentum must", forward(2, {.momentum = 2}));
  CHECK_REFUSED("the variance has shape [0]", forward(2, {.mean = pair(20)}));
  CHECK_REFUSED("the running mean has shape [0]", forward(2, {.running_variance = pair(20)}));
  CHECK_REFUSED("the running variance overlaps the running mean",
                forward(2, {.running_mean = pair(20), .running_variance = pair(21)}));
  CHECK_REFUSED("not both",
                forward(2, {.mean = pair(20), .variance = pair(22), .running_mean = pair(24)}));
  CHECK_REFUSED("the statistics has shape [2, 2]",
                lp::batch_norm_backward(exec, at(0, 2), at(32, 2), at(8, 2), {}, workspace));
  CHECK_REFUSED("dx overlaps x", lp::batch_norm_backward(exec, at(0, 2), statistics, at(8, 2),
                                                         {.dx = at(0, 2)}, workspace));
}
