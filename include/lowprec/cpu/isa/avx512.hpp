// AVX-512 as in Skylake-X, with the dot products of later CPUs: VNNI from Cascade Lake on, and BF16
// from Cooper Lake and Zen 4 on.
#pragma once

#include <cstdint>

#include "lowprec/core/integer.hpp"
#include "lowprec/cpu/isa/x86.hpp"

#if defined(LOWPREC_DETAIL_X86)
#define LOWPREC_DETAIL_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define LOWPREC_DETAIL_AVX512_BF16 \
  __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,avx512vnni,avx512bf16")))
#define LOWPREC_DETAIL_AVX512_VNNI \
  __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,avx512vnni")))

// GCC 12 takes the undefined operand inside its own intrinsics for an uninitialised variable.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace lowprec::detail::cpu {

struct avx512 {
  static constexpr int width = 16;
  static constexpr bool converts_half = true;

  struct mask {
    __mmask16 v;
    friend mask operator&&(mask a, mask b) { return {static_cast<__mmask16>(a.v & b.v)}; }
    friend mask operator||(mask a, mask b) { return {static_cast<__mmask16>(a.v | b.v)}; }
    bool any() const { return v != 0; }
    mask operator!() const { return {static_cast<__mmask16>(~v)}; }
  };

  struct f32;

  struct u32 : passed_in_memory {
    __m512i v;
    u32() = default;
    LOWPREC_DETAIL_AVX512 u32(__m512i x) : v(x) {}
    LOWPREC_DETAIL_AVX512 u32(std::uint32_t x) : v(_mm512_set1_epi32(static_cast<int>(x))) {}

    LOWPREC_DETAIL_AVX512 friend u32 operator+(u32 a, u32 b) { return _mm512_add_epi32(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 friend u32 operator-(u32 a, u32 b) { return _mm512_sub_epi32(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 friend u32 operator*(u32 a, u32 b) {
      return _mm512_mullo_epi32(a.v, b.v);
    }
    LOWPREC_DETAIL_AVX512 friend u32 operator&(u32 a, u32 b) { return _mm512_and_si512(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 friend u32 operator|(u32 a, u32 b) { return _mm512_or_si512(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 friend u32 operator^(u32 a, u32 b) { return _mm512_xor_si512(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 friend u32 operator>>(u32 a, u32 b) {
      return _mm512_srlv_epi32(a.v, b.v);
    }
    LOWPREC_DETAIL_AVX512 friend u32 operator<<(u32 a, u32 b) {
      return _mm512_sllv_epi32(a.v, b.v);
    }
    LOWPREC_DETAIL_AVX512 friend u32 operator>>(u32 a, int n) {
      return _mm512_srli_epi32(a.v, static_cast<unsigned char>(n));
    }
    LOWPREC_DETAIL_AVX512 friend u32 operator<<(u32 a, int n) {
      return _mm512_slli_epi32(a.v, static_cast<unsigned char>(n));
    }
    LOWPREC_DETAIL_AVX512 friend mask operator==(u32 a, u32 b) {
      return {_mm512_cmpeq_epu32_mask(a.v, b.v)};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator!=(u32 a, u32 b) {
      return {_mm512_cmpneq_epu32_mask(a.v, b.v)};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator<(u32 a, u32 b) {
      return {_mm512_cmplt_epu32_mask(a.v, b.v)};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator<=(u32 a, u32 b) {
      return {_mm512_cmple_epu32_mask(a.v, b.v)};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator>(u32 a, u32 b) {
      return {_mm512_cmpgt_epu32_mask(a.v, b.v)};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator>=(u32 a, u32 b) {
      return {_mm512_cmpge_epu32_mask(a.v, b.v)};
    }

    LOWPREC_DETAIL_AVX512 static u32 iota() {
      return _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    }
    LOWPREC_DETAIL_AVX512 static u32 min(u32 a, u32 b) { return _mm512_min_epu32(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 static u32 max(u32 a, u32 b) { return _mm512_max_epu32(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 static u32 select(mask m, u32 a, u32 b) {
      return _mm512_mask_blend_epi32(m.v, b.v, a.v);
    }
    LOWPREC_DETAIL_AVX512 static f32 from_bits(u32 x) { return _mm512_castsi512_ps(x.v); }
    // With ties to even, in any rounding mode.
    LOWPREC_DETAIL_AVX512 static u32 nearest_integer(f32 x) {
      return _mm512_maskz_cvt_roundps_epi32(first(width), x.v,
                                            _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    }
    LOWPREC_DETAIL_AVX512 static f32 to_float(u32 x) { return _mm512_cvtepi32_ps(x.v); }
  };

  struct f32 : passed_in_memory {
    __m512 v;
    f32() = default;
    LOWPREC_DETAIL_AVX512 f32(__m512 x) : v(x) {}
    LOWPREC_DETAIL_AVX512 f32(float x) : v(_mm512_set1_ps(x)) {}

    LOWPREC_DETAIL_AVX512 friend f32 operator+(f32 a, f32 b) { return _mm512_add_ps(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 friend f32 operator-(f32 a, f32 b) { return _mm512_sub_ps(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 friend f32 operator*(f32 a, f32 b) { return _mm512_mul_ps(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 friend f32 operator/(f32 a, f32 b) { return _mm512_div_ps(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 friend f32 operator-(f32 a) {
      return u32::from_bits(to_bits(a) ^ 0x80000000U);
    }
    LOWPREC_DETAIL_AVX512 friend mask operator==(f32 a, f32 b) {
      return {_mm512_cmp_ps_mask(a.v, b.v, _CMP_EQ_OQ)};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator!=(f32 a, f32 b) {
      return {_mm512_cmp_ps_mask(a.v, b.v, _CMP_NEQ_UQ)};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator<(f32 a, f32 b) {
      return {_mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ)};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator<=(f32 a, f32 b) {
      return {_mm512_cmp_ps_mask(a.v, b.v, _CMP_LE_OQ)};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator>(f32 a, f32 b) { return b < a; }
    LOWPREC_DETAIL_AVX512 friend mask operator>=(f32 a, f32 b) { return b <= a; }

    LOWPREC_DETAIL_AVX512 static f32 min(f32 a, f32 b) { return _mm512_min_ps(a.v, b.v); }
    LOWPREC_DETAIL_AVX512 static f32 max(f32 a, f32 b) { return _mm512_max_ps(a.v, b.v); }
    // The lesser magnitude, which a quiet NaN never is, with the sign of `x`.
    LOWPREC_DETAIL_AVX512 static f32 min_magnitude(f32 x, f32 limit) {
      return _mm512_maskz_range_ps(first(width), x.v, limit.v, 0b0010);
    }
    // The greater magnitude, which a quiet NaN is only beside another.
    LOWPREC_DETAIL_AVX512 static f32 max_magnitude(f32 a, f32 b) {
      return _mm512_maskz_range_ps(first(width), a.v, b.v, 0b1011);
    }
    // 2^x, given `of_fraction` for what lies between x and its nearest integer.
    template <class F>
    LOWPREC_DETAIL_AVX512 static f32 exp2(f32 x, const F& of_fraction) {
      constexpr int nearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
      return _mm512_scalef_ps(
          of_fraction(f32(_mm512_maskz_reduce_ps(first(width), x.v, nearest))).v,
          _mm512_maskz_roundscale_ps(first(width), x.v, nearest));
    }
    LOWPREC_DETAIL_AVX512 static f32 sqrt(f32 x) { return _mm512_sqrt_ps(x.v); }
    LOWPREC_DETAIL_AVX512 static f32 mul_add(f32 a, f32 b, f32 c) {
      return _mm512_fmadd_ps(a.v, b.v, c.v);
    }
    LOWPREC_DETAIL_AVX512 static f32 select(mask m, f32 a, f32 b) {
      return _mm512_mask_blend_ps(m.v, b.v, a.v);
    }
    LOWPREC_DETAIL_AVX512 static u32 to_bits(f32 x) { return _mm512_castps_si512(x.v); }
  };

  // Compilers drop the mask where `count` is known to be `width`.
  template <class Word>
  LOWPREC_DETAIL_AVX512 static u32 load(const void* source, int count) {
    if constexpr (sizeof(Word) == 4) {
      return _mm512_maskz_loadu_epi32(first(count), source);
    } else if constexpr (sizeof(Word) == 2) {
      return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(count), source));
    } else {
      return _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first(count), source));
    }
  }

  template <class Word>
  LOWPREC_DETAIL_AVX512 static void store(void* target, u32 words, int count) {
    if constexpr (sizeof(Word) == 4) {
      _mm512_mask_storeu_epi32(target, first(count), words.v);
    } else if constexpr (sizeof(Word) == 2) {
      _mm256_mask_storeu_epi16(target, first(count), _mm512_cvtepi32_epi16(words.v));
    } else {
      _mm_mask_storeu_epi8(target, first(count), _mm512_cvtepi32_epi8(words.v));
    }
  }

  // As in avx2.hpp.
  LOWPREC_DETAIL_AVX512 static u32 narrow(const u32 (&bytes)[4]) {
    return _mm512_permutexvar_epi32(
        _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
        _mm512_packus_epi16(_mm512_packus_epi32(bytes[0].v, bytes[1].v),
                            _mm512_packus_epi32(bytes[2].v, bytes[3].v)));
  }

  // One shuffle, where widening and shifting would be two operations.
  LOWPREC_DETAIL_AVX512 static u32 load_upper_halves(const void* source, int count) {
    return _mm512_maskz_permutexvar_epi16(
        0xaaaaaaaaU, (u32::iota() << 16).v,
        _mm512_castsi256_si512(_mm256_maskz_loadu_epi16(first(count), source)));
  }

  // It broadcasts from memory, where a dword would pass through a general register.
  LOWPREC_DETAIL_AVX512 static u32 in_lower_halves(std::uint16_t word) {
    return _mm512_maskz_set1_epi16(0x55555555U, static_cast<short>(word));
  }

  LOWPREC_DETAIL_AVX512 static void store_upper_halves(void* target, u32 words, int count) {
    _mm256_mask_storeu_epi16(
        target, first(count),
        _mm512_castsi512_si256(_mm512_permutexvar_epi16(upper_halves(), words.v)));
  }

  LOWPREC_DETAIL_AVX512 static f32 load_half(const void* source, int count) {
    return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first(count), source));
  }

  LOWPREC_DETAIL_AVX512 static f32 load_e5m2(const void* source, int count) {
    return _mm512_cvtph_ps(_mm256_slli_epi16(load_signed_bytes(source, count), 8));
  }

  // As in avx2.hpp.
  LOWPREC_DETAIL_AVX512 static f32 load_e4m3(const void* source, int count) {
    const __m256i shifted = _mm256_slli_epi16(load_signed_bytes(source, count), 7);
    const __m256i flip = _mm256_and_si256(_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)),
                                          _mm256_set1_epi16(0x4000));
    return f32(_mm512_cvtph_ps(_mm256_xor_si256(shifted, flip))) * 256.0F;
  }

  LOWPREC_DETAIL_AVX512 static void load_e4m3_pair(const void* source, f32& low, f32& high) {
    const __m512i shifted = _mm512_slli_epi16(
        _mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i_u*>(source))), 7);
    const u32 halves =
        u32(shifted) ^ (u32(_mm512_add_epi16(shifted, _mm512_set1_epi16(0x80))) & 0x40004000U);
    low = _mm512_cvtph_ps(_mm512_castsi512_si256(halves.v));
    high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves.v, 1));
  }

  LOWPREC_DETAIL_AVX512 static f32 load_int8(const void* source, int count) {
    return u32::to_float(_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(first(count), source)));
  }

  LOWPREC_DETAIL_AVX512 static f32 look_up(u32 index, const float* sixteen) {
    return _mm512_permutexvar_ps(index.v, _mm512_loadu_ps(sixteen));
  }

  // As in portable.hpp.
  LOWPREC_DETAIL_AVX512 static u32 permute(u32 values, u32 order) {
    return _mm512_permutexvar_epi32(order.v, values.v);
  }

  LOWPREC_DETAIL_AVX512 static f32 load_nibbles(const void* source, const float* sixteen) {
    const __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadu_si64(source));
    return look_up(_mm512_or_si512(bytes, _mm512_slli_epi64(bytes, 28)), sixteen);
  }

  LOWPREC_DETAIL_AVX512 static u32 dot_nibbles(u32 codes, const std::uint8_t* sixteen, u32 even,
                                               u32 odd) {
    const __m512i table =
        _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(sixteen)));
    const __m512i low = _mm512_shuffle_epi8(table, (codes & 0x0f0f0f0fU).v);
    const __m512i high = _mm512_shuffle_epi8(table, (codes >> 4 & 0x0f0f0f0fU).v);
    return _mm512_madd_epi16(
        _mm512_add_epi16(_mm512_maddubs_epi16(low, even.v), _mm512_maddubs_epi16(high, odd.v)),
        _mm512_set1_epi16(1));
  }

  LOWPREC_DETAIL_AVX512 static void store_half(void* target, f32 values, int count) {
    const __m256i halves = _mm512_maskz_cvtps_ph(first(width), values.v, _MM_FROUND_TO_NEAREST_INT);
    _mm256_mask_storeu_epi16(target, first(count), halves);
  }

  // `count` lanes of two registers, with the codec's bits in half of its instructions.
  LOWPREC_DETAIL_AVX512 static void store_bfloat16_pair(void* target, f32 low, f32 high,
                                                        int count) {
    _mm512_mask_storeu_epi16(target, first_halves(count),
                             _mm512_permutex2var_epi16(rounded_upper_half(low), upper_halves(),
                                                       rounded_upper_half(high)));
  }

  LOWPREC_DETAIL_AVX512 static int append_nonzero(u32 values, u32 magnitude_bits, u32 tags,
                                                  void* value_list, void* tag_list) {
    // Compressing straight to memory is microcoded on Zen 4.
    const __mmask16 kept = _mm512_test_epi32_mask(values.v, magnitude_bits.v);
    _mm512_storeu_si512(value_list, _mm512_mask_compress_epi32(values.v, kept, values.v));
    _mm512_storeu_si512(tag_list, _mm512_mask_compress_epi32(tags.v, kept, tags.v));
    return __builtin_popcount(kept);
  }

  LOWPREC_DETAIL_AVX512 static void zip(u32 a, u32 b, u32& low, u32& high) {
    const u32 order = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    low = _mm512_permutex2var_epi32(a.v, order.v, b.v);
    high = _mm512_permutex2var_epi32(a.v, (order + 8U).v, b.v);
  }

  // A transposition could be made of zips alone, but a shuffle within 128 bits is twice as fast.
  LOWPREC_DETAIL_AVX512 static void zip_within_quads(u32& a, u32& b) {
    const u32 low = _mm512_unpacklo_epi32(a.v, b.v);
    b = _mm512_unpackhi_epi32(a.v, b.v), a = low;
  }
  LOWPREC_DETAIL_AVX512 static void unzip_quads(u32& a, u32& b) {
    const u32 even = _mm512_shuffle_i32x4(a.v, b.v, 0b10'00'10'00);
    b = _mm512_shuffle_i32x4(a.v, b.v, 0b11'01'11'01), a = even;
  }

  template <class Kernel>
  LOWPREC_DETAIL_AVX512 __attribute__((flatten, noinline)) static void run(Kernel kernel) {
    kernel();
  }

 protected:
  static __mmask32 first_halves(int count) {
    return static_cast<__mmask32>((std::uint64_t{1} << count) - 1);
  }
  static __mmask16 first(int count) { return static_cast<__mmask16>((1U << count) - 1); }

  // Their places among the 16-bit words of two registers.
  LOWPREC_DETAIL_AVX512 static __m512i upper_halves() {
    return (u32::iota() * 0x40004U + 0x30001U).v;
  }

  LOWPREC_DETAIL_AVX512 static __m512i rounded_upper_half(f32 x) {
    // A digit for each class of `x`: 0 takes the first operand, for the two kinds of NaN.
    const u32 classes = 0x11111100U;
    const u32 bits = f32::to_bits(
        _mm512_maskz_fixupimm_ps(first(width), u32::from_bits(0x7fc00000U).v, x.v, classes.v, 0));
    const __mmask16 is_odd = _mm512_test_epi32_mask(bits.v, u32(0x10000U).v);
    return _mm512_mask_add_epi32((bits + 0x7fffU).v, is_odd, bits.v, u32(0x8000U).v);
  }

  LOWPREC_DETAIL_AVX512 static __m256i load_signed_bytes(const void* source, int count) {
    return _mm256_cvtepi8_epi16(_mm_maskz_loadu_epi8(first(count), source));
  }
};

// Only products are compiled for BF16, because its instructions flush subnormals.
struct avx512_vdpbf16ps : avx512 {
  using pair_isa = avx512_vdpbf16ps;

  // sum + a.low * b.low + a.high * b.high, for two bfloat16 in each lane.
  LOWPREC_DETAIL_AVX512_BF16 static f32 dot(u32 a, u32 b, f32 sum) {
    return _mm512_dpbf16_ps(sum.v, __builtin_bit_cast(__m512bh, a.v),
                            __builtin_bit_cast(__m512bh, b.v));
  }

  // `count` bfloat16, and then zeros.
  LOWPREC_DETAIL_AVX512_BF16 static u32 load_pairs(const void* source, int count) {
    return _mm512_maskz_loadu_epi16(first_halves(count), source);
  }

  // The same from bytes: their last seven bits choose a magnitude, and the first is the sign.
  LOWPREC_DETAIL_AVX512_BF16 static u32 look_up_pairs(const void* source, int count,
                                                      const std::uint16_t* magnitudes) {
    const __m512i codes =
        _mm512_cvtepi8_epi16(_mm256_maskz_loadu_epi8(first_halves(count), source));
    const __m512i low = _mm512_permutex2var_epi16(_mm512_loadu_si512(magnitudes), codes,
                                                  _mm512_loadu_si512(magnitudes + 32));
    const __m512i high = _mm512_permutex2var_epi16(_mm512_loadu_si512(magnitudes + 64), codes,
                                                   _mm512_loadu_si512(magnitudes + 96));
    const __mmask32 is_high = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(64));
    return u32(_mm512_mask_blend_epi16(is_high, low, high)) | (u32(codes) & 0x80008000U);
  }

  LOWPREC_DETAIL_AVX512_BF16 static void zip_words(u32 a, u32 b, u32& low, u32& high) {
    const u32 order = u32::iota() * 0x10001U + 0x200000U;
    low = _mm512_permutex2var_epi16(a.v, order.v, b.v);
    high = _mm512_permutex2var_epi16(a.v, (order + 0x100010U).v, b.v);
  }

  LOWPREC_DETAIL_AVX512_BF16 static u32 load_zipped(const void* low, const void* high, int count) {
    return _mm512_permutex2var_epi16(
        _mm512_castsi256_si512(_mm256_maskz_loadu_epi16(first(count), low)),
        (u32::iota() * 0x10001U + 0x200000U).v,
        _mm512_castsi256_si512(_mm256_maskz_loadu_epi16(first(count), high)));
  }

  LOWPREC_DETAIL_AVX512_BF16 static void store_flushed_bfloat16(void* target, f32 values,
                                                                int count) {
    _mm256_mask_storeu_epi16(target, first(count),
                             __builtin_bit_cast(__m256i, _mm512_cvtneps_pbh(values.v)));
  }

  // The same for two registers.
  LOWPREC_DETAIL_AVX512_BF16 static void store_bfloat16_pair(void* target, f32 low, f32 high,
                                                             int count) {
    _mm512_mask_storeu_epi16(target, first_halves(count),
                             __builtin_bit_cast(__m512i, _mm512_cvtne2ps_pbh(high.v, low.v)));
  }

  template <class Kernel>
  LOWPREC_DETAIL_AVX512_BF16 __attribute__((flatten, noinline)) static void run(Kernel kernel) {
    kernel();
  }
};

struct avx512_vnni : avx512 {
  template <class Kernel>
  LOWPREC_DETAIL_AVX512_VNNI __attribute__((flatten, noinline)) static void run(Kernel kernel) {
    kernel();
  }
};

struct avx512_vpdpwssd : avx512_vnni {
  // As in avx2.hpp.
  LOWPREC_DETAIL_AVX512_VNNI static u32 dot(u32 a, u32 b, u32 sum) {
    // With the intrinsic, GCC 12 keeps each sum in two registers, and the tile spills.
    asm("vpdpwssd {%2, %1, %0|%0, %1, %2}" : "+v"(sum.v) : "v"(a.v), "vm"(b.v));
    return sum;
  }
};

template <class Base>
struct with_vpdpbusd : Base {
  static constexpr bool takes_unsigned_a = true;

  // As in avx2.hpp.
  LOWPREC_DETAIL_AVX512_VNNI static avx512::u32 dot(avx512::u32 a, avx512::u32 b, avx512::u32 sum) {
    asm("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(sum.v) : "v"(a.v), "vm"(b.v));
    return sum;
  }
};

struct avx512_vpdpbusd : with_vpdpbusd<avx512_vnni> {};
// It also rounds its results to bfloat16 in hardware.
struct avx512_int8_bf16 : with_vpdpbusd<avx512_vdpbf16ps> {};

}  // namespace lowprec::detail::cpu

#pragma GCC diagnostic pop
#undef LOWPREC_DETAIL_AVX512
#undef LOWPREC_DETAIL_AVX512_BF16
#undef LOWPREC_DETAIL_AVX512_VNNI
#endif
