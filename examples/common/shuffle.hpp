// The order of the data in an epoch.
#pragma once

#include <cstddef>
#include <vector>

#include "lowprec/numbers.hpp"

namespace examples {

// With lowprec's generator, because std::shuffle differs between standard libraries.
inline void shuffle(std::vector<std::size_t>& order, lowprec::counter seed,
                    lowprec::counter epoch) {
  for (std::size_t i = 0; i < order.size(); ++i) {
    const std::size_t j =
        lowprec::random_bits({.seed = seed, .step = epoch, .index = i}) * (i + 1) >> 32U;
    order[i] = order[j];
    order[j] = i;
  }
}

}  // namespace examples
