// Operations on lanes. A lane type is `float` or a SIMD register of floats, so that one branch-free
// template is at once the scalar, the vector and the device code.
//
// Besides the functions here, lanes have + - * /, unary minus and comparisons, and convert from
// `float`. Their bits have + - * & | ^ << >> and unsigned comparisons. Masks have && || and !.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lowprec/core/config.hpp"

namespace lowprec::detail {

// `a > b` for bits whose top one is clear. Some instruction sets compare only signed integers.
template <class Bits, class Word>
LOWPREC_LANEWISE constexpr auto exceeds(const Bits& a, Word b) {
  if constexpr (requires { Bits::signed_greater(a, b); }) {
    return Bits::signed_greater(a, b);
  } else {
    return a > b;
  }
}

}  // namespace lowprec::detail

namespace lowprec::lane {

/// `if_true` in the lanes where `mask` holds, and `if_false` in the rest.
template <class Mask, class Lane>
LOWPREC_LANEWISE constexpr Lane select(const Mask& mask, const Lane& if_true,
                                       const std::type_identity_t<Lane>& if_false) {
#if !defined(__CUDA_ARCH__)
  // GCC would give a constant its own copy of the code that follows, and then not vectorise that.
  if constexpr (std::is_same_v<Lane, std::uint32_t> || std::is_same_v<Lane, std::uint64_t>) {
    const Lane chosen = Lane{0} - static_cast<bool>(mask);
    return (if_true & chosen) | (if_false & ~chosen);
  }
#endif
  if constexpr (std::is_arithmetic_v<Lane>) {
    return mask ? if_true : if_false;
  } else {
    return Lane::select(mask, if_true, if_false);
  }
}

/// `a < b ? a : b`
template <class Lane>
LOWPREC_LANEWISE constexpr Lane min(const Lane& a, const std::type_identity_t<Lane>& b) {
  if constexpr (std::is_arithmetic_v<Lane>) {
    return a < b ? a : b;
  } else {
    return Lane::min(a, b);
  }
}

/// `a > b ? a : b`
template <class Lane>
LOWPREC_LANEWISE constexpr Lane max(const Lane& a, const std::type_identity_t<Lane>& b) {
  if constexpr (std::is_arithmetic_v<Lane>) {
    return a > b ? a : b;
  } else {
    return Lane::max(a, b);
  }
}

/// `x` brought within plus and minus `limit`.
template <class Lane>
LOWPREC_LANEWISE constexpr Lane clamp_magnitude(const Lane& x, float limit) {
  return lane::min(lane::max(x, -limit), limit);
}

/// `a * b + c`, fused where the instruction set can.
template <class Lane>
LOWPREC_LANEWISE constexpr Lane mul_add(const Lane& a, const std::type_identity_t<Lane>& b,
                                        const std::type_identity_t<Lane>& c) {
  if constexpr (std::is_arithmetic_v<Lane>) {
    return a * b + c;
  } else {
    return Lane::mul_add(a, b, c);
  }
}

template <class Lane>
LOWPREC_LANEWISE Lane sqrt(const Lane& x) {
  if constexpr (std::is_arithmetic_v<Lane>) {
    return __builtin_sqrtf(x);
  } else {
    return Lane::sqrt(x);
  }
}

/// The bit patterns of float lanes, as unsigned 32-bit lanes.
template <class Lane>
LOWPREC_LANEWISE constexpr auto to_bits(const Lane& x) {
  if constexpr (std::is_arithmetic_v<Lane>) {
    return __builtin_bit_cast(std::uint32_t, x);
  } else {
    return Lane::to_bits(x);
  }
}

/// The inverse of `to_bits`.
template <class Bits>
LOWPREC_LANEWISE constexpr auto from_bits(const Bits& bits) {
  if constexpr (std::is_arithmetic_v<Bits>) {
    return __builtin_bit_cast(float, bits);
  } else {
    return Bits::from_bits(bits);
  }
}

/// Integer lanes, read as signed, as floats.
template <class Bits>
LOWPREC_LANEWISE constexpr auto to_float(const Bits& integer) {
  if constexpr (std::is_arithmetic_v<Bits>) {
    return static_cast<float>(static_cast<std::int32_t>(integer));
  } else {
    return Bits::to_float(integer);
  }
}

template <class Lane>
LOWPREC_LANEWISE constexpr Lane abs(const Lane& x) {
  return lane::from_bits(lane::to_bits(x) & 0x7fffffffU);
}

/// The magnitude of `x` with the sign of `sign`.
template <class Lane>
LOWPREC_LANEWISE constexpr Lane copy_sign(const Lane& x, const std::type_identity_t<Lane>& sign) {
  return lane::from_bits((lane::to_bits(x) & 0x7fffffffU) | (lane::to_bits(sign) & 0x80000000U));
}

/// The nearest integer, with ties to even.
template <class Lane>
LOWPREC_LANEWISE constexpr Lane round(const Lane& x) {
  // Beside 2^23 a float has no fraction. Reading the sum as bits leaves -ffast-math nothing to
  // cancel.
  const Lane whole = lane::to_float(lane::to_bits(lane::abs(x) + 0x1p23F) - 0x4b000000U);
  return lane::select(lane::to_bits(lane::abs(x)) < 0x4b000000U, lane::copy_sign(whole, x), x);
}

/// Tests the bits, so that -ffast-math cannot assume the answer.
template <class Lane>
LOWPREC_LANEWISE constexpr auto is_nan(const Lane& x) {
  return detail::exceeds(lane::to_bits(x) & 0x7fffffffU, 0x7f800000U);
}

/// Tests the bits, so that -ffast-math cannot assume the answer.
template <class Lane>
LOWPREC_LANEWISE constexpr auto is_finite(const Lane& x) {
  return (lane::to_bits(x) & 0x7fffffffU) < 0x7f800000U;
}

}  // namespace lowprec::lane
