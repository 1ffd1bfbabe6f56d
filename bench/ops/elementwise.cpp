// Filling arrays, and running a user's functor or kernel over them.
#include "ops/functions.hpp"

namespace bench {
namespace {

struct multiply_lanes {
  static constexpr bool lanewise = true;

  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& a, const Lane& b) const {
    return a * b;
  }
};

template <class T>
struct row_sum_kernel {
  const T* x;
  int64_t width;
  float* sums;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, int64_t row) const {
    typename Team::lanes shares = 0.0F;
    team.each(0, width,
              [&](const auto& at) LOWPREC_INLINE { shares = shares + at.load(x + row * width); });
    const float sum = lp::team_sum(team, shares);
    if (team.leads()) sums[row] = sum;
  }
};

template <class T>
struct doubling_kernel {
  const T* x;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, int64_t begin, int64_t end) const {
    team.each(begin, end, [&](const auto& at) LOWPREC_INLINE { at.store(y, at.load(x) * 2.0F); });
  }
};

const entries elementwise_entries([] {
  enter_functions({"fill", "fill_uniform", "fill_normal"}, matrices(),
                  []<class T>(arrays& make, const sizes& s) {
                    const auto y = make.zeros<T>(s[0], s[1]);
                    return passes{{[=] { lp::fill(cpu, y, 1); }, touching(y)},
                                  {[=] { lp::fill_uniform(cpu, y, 1); }, touching(y)},
                                  {[=] { lp::fill_normal(cpu, y, 1); }, touching(y)}};
                  });
  enter_functions(
      {"transform", "launch", "launch_ranges"}, matrices(),
      []<class T>(arrays& make, const sizes& s) {
        const auto a = make.first<T>(s[0], s[1]);
        const auto b = make.second<T>(s[0], s[1]);
        const auto y = make.zeros<T>(s[0], s[1]);
        const auto sums = make.zeros<float>(s[0]);
        const row_sum_kernel<T> row_sums{a.data(), s[1], sums.data()};
        const doubling_kernel<T> doubling{a.data(), y.data()};
        return passes{
            {[=] { lp::transform(cpu, multiply_lanes{}, a, b, y); }, touching(a, b, y)},
            {[=] { lp::launch(cpu, a.extent(0), a.extent(1), row_sums); }, touching(a, sums)},
            {[=] { lp::launch_ranges(cpu, a.size(), doubling); }, touching(a, y)}};
      });
});

}  // namespace
}  // namespace bench
