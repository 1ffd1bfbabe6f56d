// Dropout's mask, as a function of counters.
#pragma once

#include <cstdint>

#include "lowprec/number/lane.hpp"
#include "lowprec/number/random.hpp"

namespace lowprec::detail {

class dropout_mask {
 public:
  LOWPREC_HOST_DEVICE dropout_mask(float rate, const stochastic& counters)
      : numbers_(rate > 0 ? noise(counters) : noise({})),  // hashing would slow short rows
        threshold_(static_cast<std::uint32_t>(rate * 0x1p24F)),
        gain_(rate < 1 ? 1 / (1 - rate) : 0) {}

  // To multiply by, as in PyTorch, so that a dropped infinity is still seen, as NaN.
  template <class Cursor>
  LOWPREC_LANEWISE typename Cursor::lanes factors(const Cursor& at, index_t offset = 0) const {
    const auto drops = (numbers_.at<typename Cursor::bits>(offset + at.index) >> 8) < threshold_;
    return lane::select(drops, typename Cursor::lanes(0.0F), gain_);
  }

 private:
  noise numbers_;
  std::uint32_t threshold_;
  float gain_;
};

}  // namespace lowprec::detail
