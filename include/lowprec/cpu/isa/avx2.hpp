// AVX2 with FMA and F16C: Haswell, Zen and later.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "lowprec/core/integer.hpp"
#include "lowprec/cpu/isa/x86.hpp"

#if defined(LOWPREC_DETAIL_X86)
#define LOWPREC_DETAIL_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace lowprec::detail::cpu {

struct avx2 {
  static constexpr int width = 8;
  static constexpr bool converts_half = true;

  struct mask : passed_in_memory {
    __m256i v;
    LOWPREC_DETAIL_AVX2 mask(__m256i x) : v(x) {}
    LOWPREC_DETAIL_AVX2 mask(__m256 x) : v(_mm256_castps_si256(x)) {}
    LOWPREC_DETAIL_AVX2 friend mask operator&&(mask a, mask b) {
      return _mm256_and_si256(a.v, b.v);
    }
    LOWPREC_DETAIL_AVX2 friend mask operator||(mask a, mask b) { return _mm256_or_si256(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 bool any() const { return _mm256_testz_si256(v, v) == 0; }
    LOWPREC_DETAIL_AVX2 mask operator!() const {
      return _mm256_xor_si256(v, _mm256_set1_epi32(-1));
    }
  };

  struct f32;

  // Copies are spelled out here and in `f32`. GCC 12 would move the structure through the stack in
  // two halves, which stalls the load that follows.
  struct u32 : passed_in_memory {
    __m256i v;
    u32() = default;
    LOWPREC_DETAIL_AVX2 u32(const u32& x) : u32(x.v) {}
    LOWPREC_DETAIL_AVX2 u32& operator=(const u32& x) {
      v = x.v;
      return *this;
    }
    LOWPREC_DETAIL_AVX2 u32(__m256i x) : v(x) {}
    LOWPREC_DETAIL_AVX2 u32(std::uint32_t x) : v(_mm256_set1_epi32(static_cast<int>(x))) {}

    LOWPREC_DETAIL_AVX2 friend u32 operator+(u32 a, u32 b) { return _mm256_add_epi32(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend u32 operator-(u32 a, u32 b) { return _mm256_sub_epi32(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend u32 operator*(u32 a, u32 b) { return _mm256_mullo_epi32(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend u32 operator&(u32 a, u32 b) { return _mm256_and_si256(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend u32 operator|(u32 a, u32 b) { return _mm256_or_si256(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend u32 operator^(u32 a, u32 b) { return _mm256_xor_si256(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend u32 operator>>(u32 a, u32 b) { return _mm256_srlv_epi32(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend u32 operator<<(u32 a, u32 b) { return _mm256_sllv_epi32(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend u32 operator>>(u32 a, int n) {
      return _mm256_srli_epi32(a.v, static_cast<unsigned char>(n));
    }
    LOWPREC_DETAIL_AVX2 friend u32 operator<<(u32 a, int n) {
      return _mm256_slli_epi32(a.v, static_cast<unsigned char>(n));
    }
    LOWPREC_DETAIL_AVX2 friend mask operator==(u32 a, u32 b) {
      return _mm256_cmpeq_epi32(a.v, b.v);
    }
    LOWPREC_DETAIL_AVX2 friend mask operator!=(u32 a, u32 b) { return !(a == b); }
    LOWPREC_DETAIL_AVX2 friend mask operator<=(u32 a, u32 b) { return min(a, b) == a; }
    LOWPREC_DETAIL_AVX2 friend mask operator>=(u32 a, u32 b) { return b <= a; }
    LOWPREC_DETAIL_AVX2 friend mask operator>(u32 a, u32 b) {
      return signed_greater(a ^ 0x80000000U, b ^ 0x80000000U);
    }
    LOWPREC_DETAIL_AVX2 friend mask operator<(u32 a, u32 b) { return b > a; }

    LOWPREC_DETAIL_AVX2 static mask signed_greater(u32 a, u32 b) {
      return _mm256_cmpgt_epi32(a.v, b.v);
    }
    LOWPREC_DETAIL_AVX2 static u32 iota() { return _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7); }
    LOWPREC_DETAIL_AVX2 static u32 min(u32 a, u32 b) { return _mm256_min_epu32(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 static u32 max(u32 a, u32 b) { return _mm256_max_epu32(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 static u32 select(mask m, u32 a, u32 b) {
      return _mm256_blendv_epi8(b.v, a.v, m.v);
    }
    LOWPREC_DETAIL_AVX2 static f32 from_bits(u32 x) { return _mm256_castsi256_ps(x.v); }
    // With ties to even, in any rounding mode.
    LOWPREC_DETAIL_AVX2 static u32 nearest_integer(f32 x) {
      return _mm256_cvttps_epi32(
          _mm256_round_ps(x.v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
    }
    LOWPREC_DETAIL_AVX2 static f32 to_float(u32 x) { return _mm256_cvtepi32_ps(x.v); }
  };

  struct f32 : passed_in_memory {
    __m256 v;
    f32() = default;
    LOWPREC_DETAIL_AVX2 f32(const f32& x) : f32(x.v) {}
    LOWPREC_DETAIL_AVX2 f32& operator=(const f32& x) {
      v = x.v;
      return *this;
    }
    LOWPREC_DETAIL_AVX2 f32(__m256 x) : v(x) {}
    LOWPREC_DETAIL_AVX2 f32(float x) : v(_mm256_set1_ps(x)) {}

    LOWPREC_DETAIL_AVX2 friend f32 operator+(f32 a, f32 b) { return _mm256_add_ps(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend f32 operator-(f32 a, f32 b) { return _mm256_sub_ps(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend f32 operator*(f32 a, f32 b) { return _mm256_mul_ps(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend f32 operator/(f32 a, f32 b) { return _mm256_div_ps(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 friend f32 operator-(f32 a) {
      return u32::from_bits(to_bits(a) ^ 0x80000000U);
    }
    LOWPREC_DETAIL_AVX2 friend mask operator==(f32 a, f32 b) {
      return _mm256_cmp_ps(a.v, b.v, _CMP_EQ_OQ);
    }
    LOWPREC_DETAIL_AVX2 friend mask operator!=(f32 a, f32 b) {
      return _mm256_cmp_ps(a.v, b.v, _CMP_NEQ_UQ);
    }
    LOWPREC_DETAIL_AVX2 friend mask operator<(f32 a, f32 b) {
      return _mm256_cmp_ps(a.v, b.v, _CMP_LT_OQ);
    }
    LOWPREC_DETAIL_AVX2 friend mask operator<=(f32 a, f32 b) {
      return _mm256_cmp_ps(a.v, b.v, _CMP_LE_OQ);
    }
    LOWPREC_DETAIL_AVX2 friend mask operator>(f32 a, f32 b) { return b < a; }
    LOWPREC_DETAIL_AVX2 friend mask operator>=(f32 a, f32 b) { return b <= a; }

    LOWPREC_DETAIL_AVX2 static f32 min(f32 a, f32 b) { return _mm256_min_ps(a.v, b.v); }
    LOWPREC_DETAIL_AVX2 static f32 max(f32 a, f32 b) { return _mm256_max_ps(a.v, b.v); }
    // The lesser magnitude, with the sign of `x`. As signed integers only positive values pass the
    // limit, and as unsigned ones only negative values pass its negation.
    LOWPREC_DETAIL_AVX2 static f32 min_magnitude(f32 x, f32 limit) {
      return u32::from_bits(
          u32::min(_mm256_min_epi32(to_bits(x).v, to_bits(limit).v), to_bits(-limit)));
    }
    LOWPREC_DETAIL_AVX2 static f32 sqrt(f32 x) { return _mm256_sqrt_ps(x.v); }
    LOWPREC_DETAIL_AVX2 static f32 mul_add(f32 a, f32 b, f32 c) {
      return _mm256_fmadd_ps(a.v, b.v, c.v);
    }
    LOWPREC_DETAIL_AVX2 static f32 select(mask m, f32 a, f32 b) {
      return _mm256_blendv_ps(b.v, a.v, _mm256_castsi256_ps(m.v));
    }
    LOWPREC_DETAIL_AVX2 static u32 to_bits(f32 x) { return _mm256_castps_si256(x.v); }
  };

  template <class Word>
  LOWPREC_DETAIL_AVX2 static u32 load(const void* source, int count) {
    if constexpr (sizeof(Word) == 4) {
      if (count == width) return _mm256_loadu_si256(static_cast<const __m256i_u*>(source));
      return _mm256_maskload_epi32(static_cast<const int*>(source), first(count));
    } else if constexpr (sizeof(Word) == 2) {
      return _mm256_cvtepu16_epi32(load_narrow<2>(source, count));
    } else {
      return _mm256_cvtepu8_epi32(load_narrow<1>(source, count));
    }
  }

  template <class Word>
  LOWPREC_DETAIL_AVX2 static void store(void* target, u32 words, int count) {
    if constexpr (sizeof(Word) == 4) {
      if (count == width) return _mm256_storeu_si256(static_cast<__m256i_u*>(target), words.v);
      _mm256_maskstore_epi32(static_cast<int*>(target), first(count), words.v);
    } else {
      const __m128i narrow =
          _mm_packus_epi32(_mm256_castsi256_si128(words.v), _mm256_extracti128_si256(words.v, 1));
      store_narrow<sizeof(Word)>(
          target, sizeof(Word) == 2 ? narrow : _mm_packus_epi16(narrow, narrow), count);
    }
  }

  // The words, or the bytes, that several registers hold in their lanes.
  LOWPREC_DETAIL_AVX2 static u32 narrow(const u32 (&words)[2]) {
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(words[0].v, words[1].v), 0b11'01'10'00);
  }
  LOWPREC_DETAIL_AVX2 static u32 narrow(const u32 (&bytes)[4]) {
    return _mm256_permutevar8x32_epi32(
        _mm256_packus_epi16(_mm256_packus_epi32(bytes[0].v, bytes[1].v),
                            _mm256_packus_epi32(bytes[2].v, bytes[3].v)),
        _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  }

  // One shuffle, in which 0x80 picks a zero. Widening and shifting would be two operations.
  LOWPREC_DETAIL_AVX2 static u32 load_upper_halves(const void* source, int count) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_narrow<2>(source, count)),
                               (u32::iota() * 0x02020000U + 0x01008080U).v);
  }

  // `count` lanes of two registers, with the codec's bits.
  LOWPREC_DETAIL_AVX2 static void store_bfloat16_pair(void* target, f32 low, f32 high, int count) {
    const u32 pairs = narrow({rounded_to_bfloat16(low), rounded_to_bfloat16(high)});
    store<std::uint32_t>(target, pairs, count / 2);
    if (count % 2 == 0) return;
    const int last =
        _mm256_cvtsi256_si32(_mm256_permutevar8x32_epi32(pairs.v, _mm256_set1_epi32(count / 2)));
    std::memcpy(static_cast<std::uint16_t*>(target) + (count - 1), &last, sizeof(std::uint16_t));
  }

  LOWPREC_DETAIL_AVX2 static f32 load_half(const void* source, int count) {
    return _mm256_cvtph_ps(load_narrow<2>(source, count));
  }

  LOWPREC_DETAIL_AVX2 static f32 load_e5m2(const void* source, int count) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), load_narrow<1>(source, count)));
  }

  // Shifted by 7, a code is a half of 1/256 its value, but for a second sign in bit 14. Adding one
  // to the code flips that bit only for NaN, which is when it must be set.
  LOWPREC_DETAIL_AVX2 static f32 load_e4m3(const void* source, int count) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_narrow<1>(source, count)), 7);
    const __m128i flip =
        _mm_and_si128(_mm_add_epi16(shifted, _mm_set1_epi16(0x80)), _mm_set1_epi16(0x4000));
    return f32(_mm256_cvtph_ps(_mm_xor_si128(shifted, flip))) * 256.0F;
  }

  // Two whole registers, of 1/256 their values.
  LOWPREC_DETAIL_AVX2 static void load_e4m3_pair(const void* source, f32& low, f32& high) {
    const __m256i shifted = _mm256_slli_epi16(
        _mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i_u*>(source))), 7);
    const u32 halves =
        u32(shifted) ^ (u32(_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80))) & 0x40004000U);
    low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves.v));
    high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves.v, 1));
  }

  LOWPREC_DETAIL_AVX2 static f32 load_int8(const void* source, int count) {
    return u32::to_float(_mm256_cvtepi8_epi32(load_narrow<1>(source, count)));
  }

  // By the last four bits of each lane.
  LOWPREC_DETAIL_AVX2 static f32 look_up(u32 index, const float* sixteen) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(sixteen), index.v),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(sixteen + 8), index.v),
                            _mm256_castsi256_ps((index << 28).v));
  }

  // As in portable.hpp.
  LOWPREC_DETAIL_AVX2 static u32 permute(u32 values, u32 order) {
    return _mm256_permutevar8x32_epi32(values.v, order.v);
  }

  // A whole register that is used several times. GCC would load it again for each use.
  LOWPREC_DETAIL_AVX2 static u32 load_once(const void* source) {
    __m256i words = _mm256_loadu_si256(static_cast<const __m256i_u*>(source));
    asm("" : "+x"(words));
    return words;
  }

  LOWPREC_DETAIL_AVX2 static f32 load_nibbles(const void* source, const float* sixteen) {
    const __m256i bytes = _mm256_cvtepu8_epi64(_mm_loadu_si32(source));
    return look_up(_mm256_or_si256(bytes, _mm256_slli_epi64(bytes, 28)), sixteen);
  }

  // Each lane's eight nibbles choose bytes, of at most 64, and multiply signed ones: the low
  // nibbles those of `even`, and the high ones those of `odd`. Returns the lane's sum.
  LOWPREC_DETAIL_AVX2 static u32 dot_nibbles(u32 codes, const std::uint8_t* sixteen, u32 even,
                                             u32 odd) {
    const __m256i table =
        _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(sixteen)));
    const __m256i low = _mm256_shuffle_epi8(table, (codes & 0x0f0f0f0fU).v);
    const __m256i high = _mm256_shuffle_epi8(table, (codes >> 4 & 0x0f0f0f0fU).v);
    return _mm256_madd_epi16(
        _mm256_add_epi16(_mm256_maddubs_epi16(low, even.v), _mm256_maddubs_epi16(high, odd.v)),
        _mm256_set1_epi16(1));
  }

  LOWPREC_DETAIL_AVX2 static void store_half(void* target, f32 values, int count) {
    store_narrow<2>(target, _mm256_cvtps_ph(values.v, _MM_FROUND_TO_NEAREST_INT), count);
  }

  // As in avx512.hpp.
  LOWPREC_DETAIL_AVX2 static void zip_within_quads(u32& a, u32& b) {
    const u32 low = _mm256_unpacklo_epi32(a.v, b.v);
    b = _mm256_unpackhi_epi32(a.v, b.v), a = low;
  }
  LOWPREC_DETAIL_AVX2 static void unzip_quads(u32& a, u32& b) {
    const u32 even = _mm256_permute2x128_si256(a.v, b.v, 0x20);
    b = _mm256_permute2x128_si256(a.v, b.v, 0x31), a = even;
  }

  LOWPREC_DETAIL_AVX2 static void zip(u32 a, u32 b, u32& low, u32& high) {
    const __m256i even = _mm256_unpacklo_epi32(a.v, b.v);
    const __m256i odd = _mm256_unpackhi_epi32(a.v, b.v);
    low = _mm256_permute2x128_si256(even, odd, 0x20);
    high = _mm256_permute2x128_si256(even, odd, 0x31);
  }

  LOWPREC_DETAIL_AVX2 static int append_nonzero(u32 values, u32 magnitude_bits, u32 tags,
                                                void* value_list, void* tag_list) {
    const auto zeros = static_cast<unsigned>(
        _mm256_movemask_ps(_mm256_castsi256_ps(((values & magnitude_bits) == 0U).v)));
    const __m256i order = load<std::uint8_t>(&lanes_not_in[zeros], width).v;
    store<std::uint32_t>(value_list, _mm256_permutevar8x32_epi32(values.v, order), width);
    store<std::uint32_t>(tag_list, _mm256_permutevar8x32_epi32(tags.v, order), width);
    return width - __builtin_popcount(zeros);
  }

  template <class Kernel>
  LOWPREC_DETAIL_AVX2 __attribute__((flatten, noinline)) static void run(Kernel kernel) {
    kernel();
  }

 private:
  // For each set of lanes, the numbers of the others, a byte each.
  static constexpr auto lanes_not_in = [] {
    std::array<std::uint64_t, 256> table{};
    for (unsigned set = 0; set < table.size(); ++set) {
      for (unsigned lane = width; lane-- > 0;) {
        if ((set >> lane & 1U) == 0) table[set] = table[set] << 8U | lane;
      }
    }
    return table;
  }();

  LOWPREC_DETAIL_AVX2 static __m256i first(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), u32::iota().v);
  }

  LOWPREC_DETAIL_AVX2 static u32 rounded_to_bfloat16(f32 x) {
    const u32 bits = f32::to_bits(_mm256_blendv_ps(x.v, u32::from_bits(0x7fc00000U).v,
                                                   _mm256_cmp_ps(x.v, x.v, _CMP_UNORD_Q)));
    return (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
  }

  // AVX2 has no masks for words under 32 bits, so a short load adds its last ones by hand.
  template <int Bytes>
  LOWPREC_DETAIL_AVX2 static __m128i load_narrow(const void* source, int count) {
    if (count == width) {
      const auto* whole = static_cast<const __m128i_u*>(source);
      return Bytes == 2 ? _mm_loadu_si128(whole) : _mm_loadl_epi64(whole);
    }
    const int whole_words = count * Bytes / 4;
    int rest = 0;
    for (int i = count * Bytes - Bytes; i >= 4 * whole_words; i -= Bytes) {
      std::uint16_t next = 0;
      std::memcpy(&next, static_cast<const char*>(source) + i, Bytes);
      rest = rest << 8 | next;
    }
    const __m128i lanes = _mm_setr_epi32(0, 1, 2, 3);
    const __m128i edge = _mm_set1_epi32(whole_words);
    return _mm_or_si128(
        _mm_maskload_epi32(static_cast<const int*>(source), _mm_cmpgt_epi32(edge, lanes)),
        _mm_and_si128(_mm_set1_epi32(rest), _mm_cmpeq_epi32(edge, lanes)));
  }

  template <int Bytes>
  LOWPREC_DETAIL_AVX2 static void store_narrow(void* target, __m128i words, int count) {
    if (count == width) {
      auto* whole = static_cast<__m128i_u*>(target);
      return Bytes == 2 ? _mm_storeu_si128(whole, words) : _mm_storel_epi64(whole, words);
    }
    for (index_t i = 0; i < count; ++i, words = _mm_srli_si128(words, Bytes)) {
      const int next = _mm_cvtsi128_si32(words);
      std::memcpy(static_cast<char*>(target) + i * Bytes, &next, Bytes);
    }
  }
};

struct avx2_vpmaddwd : avx2 {
  // sum + a.low * b.low + a.high * b.high, for two signed 16-bit integers in each lane.
  LOWPREC_DETAIL_AVX2 static u32 dot(u32 a, u32 b, u32 sum) {
    return sum + _mm256_madd_epi16(a.v, b.v);
  }
};

// Each lane is two 16-bit sums, which wrap around.
struct avx2_vpmaddubsw : avx2 {
  // Adds the products of two unsigned bytes of `a` and two signed ones of `b` to each sum.
  LOWPREC_DETAIL_AVX2 static u32 narrow_dot(u32 a, u32 b, u32 sums) {
    // Given intrinsics, GCC would compute all of a tile's products first, and spill its sums.
    __m256i products;
    asm("vpmaddubsw {%3, %2, %1|%1, %2, %3}\n\tvpaddw {%1, %0, %0|%0, %0, %1}"
        : "+x"(sums.v), "=&x"(products)
        : "x"(a.v), "x"(b.v));
    return sums;
  }
  LOWPREC_DETAIL_AVX2 static u32 negate_halves(u32 sums) {
    return _mm256_sub_epi16(_mm256_setzero_si256(), sums.v);
  }
  LOWPREC_DETAIL_AVX2 static u32 add_halves(u32 sums) {
    return _mm256_madd_epi16(sums.v, _mm256_set1_epi16(1));
  }
};

// AVX-VNNI: Alder Lake and later, and Zen 5.
struct avx2_vpdpbusd : avx2 {
  static constexpr bool takes_unsigned_a = true;

  // Adds the products of four unsigned bytes of `a` and four signed ones of `b` to each lane.
  LOWPREC_DETAIL_AVX2 static u32 dot(u32 a, u32 b, u32 sum) {
    // Without the prefix, the assembler would take the encoding that needs AVX-512.
    asm("%{vex%} vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+x"(sum.v) : "x"(a.v), "xm"(b.v));
    return sum;
  }
};

}  // namespace lowprec::detail::cpu

#undef LOWPREC_DETAIL_AVX2
#endif
