// Asks a CPU for memory before it is needed.
#pragma once

#include <cstdint>

#include "lowprec/core/integer.hpp"

namespace lowprec::detail {

// Prefetches into L1 or L2. The address may lie outside any array, so it is added as an integer.
template <int Level = 2>
LOWPREC_INLINE inline void prefetch_far(const void* from, index_t bytes) {
  const std::intptr_t address = reinterpret_cast<std::intptr_t>(from) + bytes;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - Level);
  // GCC takes a function that only prefetches for one without effect, and drops its calls.
  asm volatile("");
}

}  // namespace lowprec::detail
