// Conversions, and what this machine can do at best: its peak in fp32, and memcpy.
#include <cstring>
#include <memory>

#include "lowprec/ops.hpp"
#include "suite.hpp"

namespace bench {
namespace {

namespace lp = lowprec;

constexpr int64_t peak_items = 64;
constexpr int64_t peak_products = int64_t{12} << 16;  // in each item

// Twelve chains of multiplications hide their latency on any core.
struct peak_kernel {
  float* results;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& /*team*/, int64_t item) const {
    using lp::detail::unroll;
    const typename Team::lanes factor = results[item];
    typename Team::lanes sums[12];
    unroll<12>([&](int i) LOWPREC_INLINE { sums[i] = factor + static_cast<float>(i); });
    for (int64_t done = 0; done < peak_products; done += 12 * Team::isa::width) {
      unroll<12>([&](int i)
                     LOWPREC_INLINE { sums[i] = lp::lane::mul_add(sums[i], factor, factor); });
    }
    unroll<11>([&](int i) LOWPREC_INLINE { sums[11] = sums[11] + sums[i]; });
    typename Team::cursor{item, 1}.store(results, sums[11]);
  }
};

template <class From, class To, class Rounding = lp::nearest_even>
void enter_conversion(int power, const std::string& how = "", Rounding rounding = {}) {
  const std::string work = "convert 2^" + std::to_string(power) + " " + type_name<From>() + " to " +
                           type_name<To>() + how;
  const int64_t count = int64_t{1} << power;
  enter(work, "lowprec convert", 0, [=] {
    const auto target = std::make_shared<array<To>>(count);
    return trial{[=, source = gaussian<From>(count)] {
                   lp::convert(lp::parallel{}, lp::view(source), lp::view(*target), rounding);
                 },
                 [=] {
                   return relative_error(*target,
                                         [](int64_t i) { return value_at(i, operand::first); });
                 }};
  });
  if (power < 20) return;
  enter(work, "memcpy", 0, [=] {
    return trial{[source = gaussian<From>(count), target = gaussian<From>(count)]() mutable {
      const int threads = lp::parallel{}.concurrency();
      const std::size_t share = source.size() / static_cast<std::size_t>(threads);
      lp::parallel{}.run(threads, [&](int thread) {
        const std::size_t first = static_cast<std::size_t>(thread) * share;
        std::memcpy(&target[first], &source[first], share * sizeof(From));
      });
    }};
  });
}

const entries machine_entries([] {
  enter("peak", "fp32", 2.0 * peak_items * peak_products, [] {
    return trial{[results = array<float>(peak_items)]() mutable {
      lp::launch(lp::parallel{}, peak_items, peak_products, peak_kernel{results.data()});
    }};
  });
  for (const int power : {16, 25}) {
    enter_conversion<float, lp::bfloat16>(power);
    enter_conversion<float, lp::bfloat16>(power, ", stochastic", lp::stochastic{});
    enter_conversion<float, lp::float8_e4m3fn>(power);
  }
  enter_conversion<float, lp::float8_e4m3fn>(25, ", stochastic", lp::stochastic{});
  enter_conversion<lp::float8_e4m3fn, float>(16);
});

}  // namespace
}  // namespace bench
