// Sorting for code that runs once. Each use of std::sort takes a quarter of a second to compile.
#pragma once

#include <cstdlib>
#include <vector>

#include "lowprec/core/config.hpp"

namespace lowprec::detail {

// Pointers to the elements of a range, in the order of their keys. `Key` captures nothing.
template <class Range, class Key>
LOWPREC_DETAIL_SETUP auto sorted_by(const Range& range, Key /*key_of*/) {
  using pointer = decltype(&*range.begin());
  std::vector<pointer> order(range.size());
  auto place = order.begin();
  for (const auto& each : range) *place++ = &each;
  if (order.empty()) return order;
  std::qsort(order.data(), order.size(), sizeof(const void*), [](const void* a, const void* b) {
    const auto first = Key{}(**static_cast<const pointer*>(a));
    const auto second = Key{}(**static_cast<const pointer*>(b));
    return first < second ? -1 : int{second < first};
  });
  return order;
}

}  // namespace lowprec::detail
