// The conversions for which a GPU has an instruction that gives the codec's bits. Encoding is from
// a float, to nearest even.
#pragma once

#include <concepts>
#include <cstdint>

#include "lowprec/number/format.hpp"
#include "lowprec/number/rounding.hpp"

namespace lowprec::detail {

#if defined(__CUDA_ARCH__)

template <class Format>
inline constexpr bool is_device_fp8 = __CUDA_ARCH__ >= 890 &&
                                      (std::same_as<Format, formats::float8_e4m3fn> ||
                                       std::same_as<Format, formats::float8_e5m2>);

template <class To, class Overflow, class Bits>
inline constexpr bool hardware_encodes =
    is_device_fp8<To> ||
    ((std::same_as<Overflow, no_saturate> || std::same_as<Overflow, within_range>)&&(
        std::same_as<To, formats::half> ||
        (std::same_as<To, formats::bfloat16> && __CUDA_ARCH__ >= 800)));

template <class From, class Bits>
inline constexpr bool hardware_decodes =
    std::same_as<From, formats::half> || std::same_as<From, formats::float8_e5m2> ||
    is_device_fp8<From>;

template <class To, class Overflow>
__device__ std::uint32_t encode_in_hardware(std::uint32_t bits) {
  const float x = lane::from_bits(bits);
  std::uint16_t code;
  if constexpr (std::same_as<To, formats::half>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
  } else if constexpr (std::same_as<To, formats::bfloat16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(x));
  } else if constexpr (std::same_as<To, formats::float8_e4m3fn>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(code) : "f"(0.0F), "f"(x));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(code) : "f"(0.0F), "f"(x));
  }
  // The fp8 instructions exist only in a saturating form. The next code is the one for an overflow.
  if constexpr (is_device_fp8<To> && (std::same_as<Overflow, no_saturate> ||
                                      std::same_as<Overflow, saturate_keep_inf>)) {
    // Each limit is halfway to that code, and the tie goes to the even one.
    const bool is_beyond =
        std::same_as<To, formats::float8_e5m2> ? fabsf(x) >= 61440 : fabsf(x) > 464;
    const bool overflows = std::same_as<Overflow, no_saturate> ? is_beyond : isinf(x);
    return isnan(x) ? codes<To>::nan : code + (overflows ? 1U : 0U);
  } else {
    return code;
  }
}

// By way of half, of which e5m2 is the upper byte.
template <class From>
__device__ std::uint32_t decode_in_hardware(std::uint32_t code) {
  if constexpr (std::same_as<From, formats::float8_e4m3fn>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(code) : "h"(static_cast<std::uint16_t>(code)));
  } else if constexpr (std::same_as<From, formats::float8_e5m2>) {
    code <<= 8;
  }
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<std::uint16_t>(code)));
  return lane::to_bits(x);
}

// On a device, lanes are a word or an array of them.

template <class To, class Overflow, class Pack>
__device__ Pack encode_in_hardware(Pack bits) {
  for (std::uint32_t& each : bits.v) each = encode_in_hardware<To, Overflow>(each);
  return bits;
}

template <class From, class Pack>
__device__ Pack decode_in_hardware(Pack bits) {
  for (std::uint32_t& each : bits.v) each = decode_in_hardware<From>(each);
  return bits;
}

#else

template <class From, class Bits>
inline constexpr bool hardware_decodes = false;
template <class To, class Overflow, class Bits>
inline constexpr bool hardware_encodes = false;

template <class To, class Overflow>
std::uint32_t encode_in_hardware(std::uint32_t bits) = delete;
template <class From>
std::uint32_t decode_in_hardware(std::uint32_t code) = delete;

#endif

}  // namespace lowprec::detail
