// The norms of rows and of columns, and the sums of columns.
#include "ops/functions.hpp"

namespace bench {
namespace {

// What the forward and the backward of any norm take.
template <class T>
struct norm_arrays {
  lp::array_view<T, 2> x, y, dy, dx;
  lp::array_view<float, 1> weight, bias, d_weight, d_bias;

  norm_arrays(arrays& make, const sizes& s)
      : x(make.first<T>(s[0], s[1])),
        y(make.zeros<T>(s[0], s[1])),
        dy(make.second<T>(s[0], s[1])),
        dx(make.zeros<T>(s[0], s[1])),
        weight(make.first<float>(s[1])),
        bias(make.second<float>(s[1])),
        d_weight(make.zeros<float>(s[1])),
        d_bias(make.zeros<float>(s[1])) {}

  passes with(const std::function<void()>& forward, const std::function<void()>& backward) const {
    return {{forward, touching(x, y)}, {backward, touching(x, dy, dx)}};
  }
};

constexpr auto layer_norm_passes = []<class T>(arrays& make, const sizes& s) {
  const norm_arrays<T> a(make, s);
  const auto statistics = make.zeros<lp::row_statistics>(s[0]);
  return a.with([=] { lp::layer_norm(cpu, a.x, a.weight, a.bias, 1e-5F, a.y, statistics); },
                [=, &make] {
                  lp::layer_norm_backward(cpu, a.x, a.weight, statistics, a.dy,
                                          {a.dx, a.d_weight, a.d_bias}, make.workspace);
                });
};

constexpr auto rms_norm_passes = []<class T>(arrays& make, const sizes& s) {
  const norm_arrays<T> a(make, s);
  const auto statistics = make.zeros<lp::row_statistics>(s[0]);
  return a.with([=] { lp::rms_norm(cpu, a.x, a.weight, 1e-5F, a.y, statistics); },
                [=, &make] {
                  lp::rms_norm_backward(cpu, a.x, a.weight, statistics, a.dy, {a.dx, a.d_weight},
                                        make.workspace);
                });
};

constexpr auto batch_norm_passes = []<class T>(arrays& make, const sizes& s) {
  const norm_arrays<T> a(make, s);
  const auto statistics = make.zeros<float>(lp::batch_statistics::count, s[1]);
  return a.with(
      [=, &make] { lp::batch_norm(cpu, a.x, a.weight, a.bias, a.y, statistics, make.workspace); },
      [=, &make] {
        lp::batch_norm_backward(cpu, a.x, statistics, a.dy, {a.dx, a.d_weight, a.d_bias},
                                make.workspace);
      });
};

constexpr auto column_sums_passes = []<class T>(arrays& make, const sizes& s) {
  const auto x = make.first<T>(s[0], s[1]);
  const auto sums = make.zeros<T>(s[1]);
  return passes{{[=, &make] { lp::column_sums(cpu, x, sums, make.workspace); }, touching(x, sums)}};
};

const entries norm_entries([] {
  enter_functions({"layer_norm", "layer_norm_backward"}, matrices(), layer_norm_passes);
  enter_functions({"rms_norm", "rms_norm_backward"}, matrices(), rms_norm_passes);
  // A row is a pixel, so the large input has many rows and few channels.
  enter_functions({"batch_norm", "batch_norm_backward"}, {{128, 64}, {131072, 64}},
                  batch_norm_passes);
  enter_functions({"column_sums"}, matrices(), column_sums_passes);
});

}  // namespace
}  // namespace bench
