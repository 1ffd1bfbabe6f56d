// NEON, which every 64-bit Arm has: the portable lanes, with more registers and half in hardware.
#pragma once

#include <cstdint>

#include "lowprec/cpu/isa/portable.hpp"

#if defined(__aarch64__) && !defined(__CUDA_ARCH__)
#define LOWPREC_DETAIL_NEON 1

namespace lowprec::detail::cpu {

struct neon : portable {
  static constexpr bool converts_half = true;

  static f32 load_half(const void* source, int count) {
    return widened(load<std::uint16_t>(source, count));
  }

  static f32 load_e5m2(const void* source, int count) {
    return widened(load<std::uint8_t>(source, count) << 8);
  }

  // Shifted by 7, a magnitude is a half of 1/256 its value. Adding one carries only from NaN, into
  // the bit that makes that half a NaN too.
  static f32 load_e4m3(const void* source, int count) {
    const u32 codes = load<std::uint8_t>(source, count);
    const u32 magnitude = codes & 0x7fU;
    return widened((codes & 0x80U) << 8 | (magnitude | ((magnitude + 1U) & 0x80U)) << 7) * 256.0F;
  }

  // There is no store_half, because that instruction follows the caller's rounding mode.

 private:
  static f32 widened(u32 halves) {
    return floats(vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(halves.v))));
  }
};

}  // namespace lowprec::detail::cpu

#endif
