// What this machine can do at best: its peak in fp32, and memcpy.
#include "machine.hpp"

#include <algorithm>
#include <cstring>

#include "lowprec/cpu/backend.hpp"
#include "lowprec/ops/launch.hpp"

namespace bench {
namespace {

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

const entries machine_entries([] {
  enter_peer({"peak", "fp32"}, [] {
    return trial{[results = array<float>(peak_items)]() mutable {
                   lp::launch(lp::parallel{}, peak_items, peak_products,
                              peak_kernel{results.data()});
                 },
                 {.flops = 2.0 * peak_items * peak_products}};
  });
});

}  // namespace

trial copying(int64_t bytes) {
  // Waking a thread takes longer than copying less than this.
  constexpr int64_t least_share = 1 << 17;
  const int64_t count = (bytes + 3) / 4;
  const lp::parallel pool;
  const int threads =
      static_cast<int>(std::clamp<int64_t>(bytes / least_share, 1, pool.concurrency()));
  const auto share = static_cast<std::size_t>(count / threads);
  return {[=, source = gaussian<float>(count), target = gaussian<float>(count)]() mutable {
            const auto copy = [&](int thread) {
              const std::size_t first = static_cast<std::size_t>(thread) * share;
              std::memcpy(&target[first], &source[first], share * sizeof(float));
            };
            if (threads == 1) return copy(0);
            pool.run(threads, copy);
          },
          {.bytes = 2 * bytes}};
}

}  // namespace bench
