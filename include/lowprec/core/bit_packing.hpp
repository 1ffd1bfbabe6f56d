// Between codes of a few bits, one to a byte, and the same with no bit to spare. The first code has
// the lowest bits of the first byte.
#pragma once

#include <cstdint>

#include "lowprec/core/integer.hpp"

namespace lowprec::detail {

// Both work in place. The rest of a last byte becomes zero.
inline void pack_codes(void* memory, index_t count, int bits) {
  auto* const bytes = static_cast<std::uint8_t*>(memory);
  unsigned pending = 0;
  int pending_bits = 0;
  std::uint8_t* next = bytes;
  for (index_t i = 0; i < count; ++i) {
    pending |= (bytes[i] & ((1U << bits) - 1)) << pending_bits;
    pending_bits += bits;
    if (pending_bits < 8) continue;
    *next++ = static_cast<std::uint8_t>(pending);
    pending >>= 8U, pending_bits -= 8;
  }
  if (pending_bits > 0) *next = static_cast<std::uint8_t>(pending);
}

inline void unpack_codes(void* memory, index_t count, int bits) {
  auto* const bytes = static_cast<std::uint8_t*>(memory);
  for (index_t i = count; i-- > 0;) {
    const index_t bit = i * bits;
    const unsigned two_bytes = bytes[bit / 8] + bytes[(bit + bits - 1) / 8] * 256U;
    bytes[i] = static_cast<std::uint8_t>(two_bytes >> bit % 8 & ((1U << bits) - 1));
  }
}

}  // namespace lowprec::detail
