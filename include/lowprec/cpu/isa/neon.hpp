// NEON, which every 64-bit Arm has: the portable lanes, with more registers and half in hardware.
#pragma once

#include <cstdint>
#include <cstring>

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

  // These two as in avx2.hpp.
  static f32 look_up(u32 index, const float* sixteen) {
    const u32 bytes = (index & 15U) * 0x04040404U + 0x03020100U;
    return floats(
        vreinterpretq_f32_u8(vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const std::uint8_t*>(sixteen)),
                                        vreinterpretq_u8_u32(bytes.v))));
  }

  static u32 dot_nibbles(u32 codes, const std::uint8_t* sixteen, u32 even, u32 odd) {
    const int8x16_t table = vreinterpretq_s8_u8(vld1q_u8(sixteen));
    const int8x16_t low = vqtbl1q_s8(table, vreinterpretq_u8_u32((codes & 0x0f0f0f0fU).v));
    const int8x16_t high = vqtbl1q_s8(table, vshrq_n_u8(vreinterpretq_u8_u32(codes.v), 4));
    const int8x16_t a = vreinterpretq_s8_u32(even.v);
    const int8x16_t b = vreinterpretq_s8_u32(odd.v);
    const int16x8_t first =
        vmlal_s8(vmull_s8(vget_low_s8(low), vget_low_s8(a)), vget_low_s8(high), vget_low_s8(b));
    const int16x8_t second = vmlal_high_s8(vmull_high_s8(low, a), high, b);
    return words(vreinterpretq_u32_s32(vpaddlq_s16(vpaddq_s16(first, second))));
  }

  static u32 permute(u32 values, u32 order) {
    const u32 bytes = order * 0x04040404U + 0x03020100U;
    return words(vreinterpretq_u32_u8(
        vqtbl1q_u8(vreinterpretq_u8_u32(values.v), vreinterpretq_u8_u32(bytes.v))));
  }

  // There is no store_half, because that instruction follows the caller's rounding mode.

 private:
  static f32 widened(u32 halves) {
    return floats(vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(halves.v))));
  }
};

// Runs a later instruction in a program that is compiled for any Arm. GCC 12 and Clang 14 share no
// attribute or directive that allows its name, so it is encoded from the registers' numbers.
template <std::uint32_t Opcode, class Vector>
Vector accumulate_with(Vector sum, portable::words a, portable::words b) {
  asm(".irp "
      "n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      ".set .Llowprec_v\\n, \\n\n"
      ".endr\n"
      ".inst %c3 + .Llowprec_%0 + (.Llowprec_%1 << 5) + (.Llowprec_%2 << 16)"
      : "+w"(sum)
      : "w"(a), "w"(b), "i"(Opcode));
  return sum;
}

struct neon_sdot : neon {
  // Adds the products of four signed bytes to each lane.
  static u32 dot(u32 a, u32 b, u32 sum) { return accumulate_with<0x4e809400>(sum.v, a.v, b.v); }
};

// `mmla` takes two rows of A and two columns of B, of 8 bytes each, and adds their 2 by 2 products
// to the sums, which are row-major.
struct neon_mmla : neon {
  static u32 load_halves(const void* low, const void* high) {
    return words(
        vreinterpretq_u32_u8(vcombine_u8(vld1_u8(static_cast<const std::uint8_t*>(low)),
                                         vld1_u8(static_cast<const std::uint8_t*>(high)))));
  }

  template <class Lanes>
  static void zip_halves(const Lanes& a, const Lanes& b, Lanes& low, Lanes& high) {
    low = __builtin_shufflevector(a.v, b.v, 0, 1, 4, 5);
    high = __builtin_shufflevector(a.v, b.v, 2, 3, 6, 7);
  }
};

struct neon_smmla : neon_mmla {
  static u32 mmla(u32 a, u32 b, u32 sum) { return accumulate_with<0x4e80a400>(sum.v, a.v, b.v); }
};

struct neon_bfmmla : neon_mmla {
  using pair_isa = neon_bfmmla;

  static f32 mmla(u32 a, u32 b, f32 sum) { return accumulate_with<0x6e40ec00>(sum.v, a.v, b.v); }

  // `count` bfloat16, and then zeros.
  static u32 load_pairs(const void* source, int count) {
    if (count == 2 * width) return load<std::uint32_t>(source, width);
    words pairs{};
    std::memcpy(&pairs, source, static_cast<std::size_t>(count) * sizeof(std::uint16_t));
    return pairs;
  }
};

}  // namespace lowprec::detail::cpu

#endif
