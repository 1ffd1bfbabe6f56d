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
    return factors_of<typename Cursor::lanes>(
        numbers_.at<typename Cursor::bits>(offset + at.index));
  }

  // The same for one element.
  LOWPREC_HOST_DEVICE float factor(index_t index) const {
    return factors_of<float>(numbers_.at<std::uint32_t>(index));
  }

 private:
  template <class Lanes, class Bits>
  LOWPREC_LANEWISE Lanes factors_of(const Bits& drawn) const {
    return lane::select((drawn >> 8) < threshold_, Lanes(0.0F), gain_);
  }

  noise numbers_;
  std::uint32_t threshold_;
  float gain_;
};

}  // namespace lowprec::detail
