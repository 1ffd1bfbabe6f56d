// Gives fresh noise to a call whose `stochastic` has neither a step nor an index.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>

#include "lowprec/core/error.hpp"
#include "lowprec/core/shared_work.hpp"
#include "lowprec/number/random.hpp"

namespace lowprec {
namespace detail {

// Counts such calls for each pair of a seed and a stream. The counts are the process's, because a
// thread's own would start again in each short-lived thread. There is no lock for a fork to
// inherit.
class call_counts {
 public:
  std::uint64_t next(const stochastic& counters) {
    std::uint64_t* const own = find(counters);
    return __atomic_fetch_add(own != nullptr ? own : &of_the_rest_, 1, __ATOMIC_RELAXED);
  }

  void restart(const stochastic& counters) {
    if (std::uint64_t* const own = find(counters)) __atomic_store_n(own, 0, __ATOMIC_RELAXED);
  }

 private:
  // A program may take a new seed for every number, so the table does not grow. Pairs that find no
  // room share one count, which keeps their noise fresh.
  static constexpr std::size_t capacity = std::size_t{1} << 14U;
  static constexpr std::size_t max_probes = 16;

  struct entry {
    std::uint64_t key;  // 0 while it is free
    std::uint64_t calls;
  };

  std::uint64_t* find(const stochastic& counters) {
    const std::uint64_t key = mix(mix(counters.seed) ^ counters.stream) | std::uint64_t{1} << 63U;
    for (std::size_t probe = 0; probe < max_probes; ++probe) {
      entry& each = entries_[(key + probe) % capacity];
      std::uint64_t found = __atomic_load_n(&each.key, __ATOMIC_RELAXED);
      if (found == 0 && __atomic_compare_exchange_n(&each.key, &found, key, false, __ATOMIC_RELAXED,
                                                    __ATOMIC_RELAXED))
        found = key;
      if (found == key) return &each.calls;
    }
    return nullptr;
  }

  entry entries_[capacity]{};
  std::uint64_t of_the_rest_ = 0;
};

inline call_counts calls_without_position;

// It is not `constexpr`, so a constant expression that reaches it fails to compile and names it.
template <class Name>
LOWPREC_HOST_DEVICE std::uint64_t next_step_or_give_stochastic_a_step_or_an_index(
    [[maybe_unused]] Name operation, [[maybe_unused]] const stochastic& counters) {
#if defined(__CUDA_ARCH__)
  printf("lowprec: in device code, lp::stochastic needs a step or an index\n");
  __trap();
  return 0;
#else
  if (is_in_shared_work) {
    fail(operation,
         "lp::stochastic needs a step or an index in a functor or a kernel that threads share, "
         "because its calls come in no fixed order");
  }
  return calls_without_position.next(counters);
#endif
}

template <class Rounding>
LOWPREC_HOST_DEVICE constexpr bool wants_fresh_noise(const Rounding& /*rounding*/) {
  return false;
}
LOWPREC_HOST_DEVICE constexpr bool wants_fresh_noise(const stochastic& counters) {
  return !counters.step.is_given() && !counters.index.is_given();
}

// The rounding that one call of a public function uses throughout. Applying it twice is harmless.
template <class Name, class Rounding>
LOWPREC_HOST_DEVICE constexpr Rounding for_one_call(Name /*operation*/, const Rounding& rounding) {
  return rounding;
}
template <class Name>
LOWPREC_HOST_DEVICE constexpr stochastic for_one_call(Name operation, stochastic counters) {
  if (wants_fresh_noise(counters))
    counters.step = next_step_or_give_stochastic_a_step_or_an_index(operation, counters);
  return counters;
}

}  // namespace detail

/// The 32 bits that stochastic rounding draws at these counters. The high bits are the best mixed.
LOWPREC_HOST_DEVICE constexpr std::uint32_t random_bits(const stochastic& counters) {
  return detail::noise(detail::for_one_call("random_bits", counters)).at<std::uint32_t>(0);
}

}  // namespace lowprec
