// Lanes of 64 bits for AVX2 and AVX-512. They take two registers, so there are as many as of
// floats.
#pragma once

#include <cstdint>
#include <utility>

#include "lowprec/cpu/isa/avx2.hpp"
#include "lowprec/cpu/isa/avx512.hpp"
#include "lowprec/number/wide_lanes.hpp"

#if defined(LOWPREC_DETAIL_X86)
#define LOWPREC_DETAIL_AVX2 __attribute__((target("avx2,fma,f16c")))
#define LOWPREC_DETAIL_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))

// As in avx512.hpp.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are attributes, types and operators
// What both have in common, as the compiler's own operators on each register. Copies are spelled
// out for the reason in avx2.hpp.
#define LOWPREC_DETAIL_PAIR(target, lanes, vector, scalar)                       \
  vector low, high;                                                              \
  lanes() = default;                                                             \
  target lanes(vector first, vector second) : low(first), high(second) {}        \
  target lanes(scalar x) : low(x - vector{}), high(low) {}                       \
  target lanes(const lanes& x) : passed_in_memory(), low(x.low), high(x.high) {} \
  target lanes& operator=(const lanes& x) {                                      \
    low = x.low, high = x.high;                                                  \
    return *this;                                                                \
  }
#define LOWPREC_DETAIL_PAIR_OPERATOR(target, lanes, op) \
  target friend lanes operator op(lanes a, lanes b) { return {a.low op b.low, a.high op b.high}; }
#define LOWPREC_DETAIL_PAIR_OF_WORDS(target)                                       \
  LOWPREC_DETAIL_PAIR(target, u64, words, std::uint64_t)                           \
  LOWPREC_DETAIL_PAIR_OPERATOR(target, u64, +)                                     \
  LOWPREC_DETAIL_PAIR_OPERATOR(target, u64, -)                                     \
  LOWPREC_DETAIL_PAIR_OPERATOR(target, u64, &)                                     \
  LOWPREC_DETAIL_PAIR_OPERATOR(target, u64, |)                                     \
  LOWPREC_DETAIL_PAIR_OPERATOR(target, u64, >>)                                    \
  LOWPREC_DETAIL_PAIR_OPERATOR(target, u64, <<)                                    \
  target friend u64 operator>>(u64 a, int n) { return {a.low >> n, a.high >> n}; } \
  target friend u64 operator<<(u64 a, int n) { return {a.low << n, a.high << n}; }
#define LOWPREC_DETAIL_PAIR_OF_DOUBLES(target, vector) \
  LOWPREC_DETAIL_PAIR(target, f64, vector, double)     \
  LOWPREC_DETAIL_PAIR_OPERATOR(target, f64, +)         \
  LOWPREC_DETAIL_PAIR_OPERATOR(target, f64, *)
// NOLINTEND(bugprone-macro-parentheses)

namespace lowprec::detail {
namespace cpu {

struct avx2_wide {
  using words = std::uint64_t __attribute__((vector_size(32)));

  struct mask : passed_in_memory {
    LOWPREC_DETAIL_PAIR(LOWPREC_DETAIL_AVX2, mask, __m256i, long long)
    LOWPREC_DETAIL_AVX2 friend mask operator||(mask a, mask b) {
      return {a.low | b.low, a.high | b.high};
    }
    LOWPREC_DETAIL_AVX2 bool any() const { return _mm256_movemask_epi8(low | high) != 0; }
  };

  struct u64 : passed_in_memory {
    LOWPREC_DETAIL_PAIR_OF_WORDS(LOWPREC_DETAIL_AVX2)

    LOWPREC_DETAIL_AVX2 friend mask operator==(u64 a, u64 b) {
      return {_mm256_cmpeq_epi64(__m256i(a.low), __m256i(b.low)),
              _mm256_cmpeq_epi64(__m256i(a.high), __m256i(b.high))};
    }
    LOWPREC_DETAIL_AVX2 friend mask operator<(u64 a, u64 b) {
      constexpr std::uint64_t top_bit = std::uint64_t{1} << 63U;
      return signed_greater(b + top_bit, a + top_bit);
    }
    LOWPREC_DETAIL_AVX2 static mask signed_greater(u64 a, u64 b) {
      return {_mm256_cmpgt_epi64(__m256i(a.low), __m256i(b.low)),
              _mm256_cmpgt_epi64(__m256i(a.high), __m256i(b.high))};
    }
    LOWPREC_DETAIL_AVX2 static u64 select(mask m, u64 a, u64 b) {
      return {words(_mm256_blendv_epi8(__m256i(b.low), __m256i(a.low), m.low)),
              words(_mm256_blendv_epi8(__m256i(b.high), __m256i(a.high), m.high))};
    }
    LOWPREC_DETAIL_AVX2 static u64 min(u64 a, u64 b) { return select(signed_greater(a, b), b, a); }
    LOWPREC_DETAIL_AVX2 static u64 max(u64 a, u64 b) { return select(signed_greater(a, b), a, b); }
  };

  struct f64 : passed_in_memory {
    LOWPREC_DETAIL_PAIR_OF_DOUBLES(LOWPREC_DETAIL_AVX2, __m256d)

    LOWPREC_DETAIL_AVX2 static f64 mul_add(f64 a, f64 b, f64 c) {
      return {_mm256_fmadd_pd(a.low, b.low, c.low), _mm256_fmadd_pd(a.high, b.high, c.high)};
    }
  };

  LOWPREC_DETAIL_AVX2 static f64 load(const double* source, int count) {
    if (count == avx2::width) return {_mm256_loadu_pd(source), _mm256_loadu_pd(source + 4)};
    return {_mm256_maskload_pd(source, first(count)),
            count > 4 ? _mm256_maskload_pd(source + 4, first(count - 4)) : __m256d{}};
  }
  LOWPREC_DETAIL_AVX2 static void store(double* target, f64 x, int count) {
    if (count == avx2::width) {
      _mm256_storeu_pd(target, x.low);
      _mm256_storeu_pd(target + 4, x.high);
    } else {
      _mm256_maskstore_pd(target, first(count), x.low);
      if (count > 4) _mm256_maskstore_pd(target + 4, first(count - 4), x.high);
    }
  }

  LOWPREC_DETAIL_AVX2 static u64 to_bits(f64 x) { return {words(x.low), words(x.high)}; }
  LOWPREC_DETAIL_AVX2 static f64 from_bits(u64 x) { return {__m256d(x.low), __m256d(x.high)}; }

  LOWPREC_DETAIL_AVX2 static f64 widen(avx2::f32 x) {
    return {_mm256_cvtps_pd(_mm256_castps256_ps128(x.v)),
            _mm256_cvtps_pd(_mm256_extractf128_ps(x.v, 1))};
  }
  LOWPREC_DETAIL_AVX2 static u64 widen(avx2::u32 x) {
    return {words(_mm256_cvtepu32_epi64(_mm256_castsi256_si128(x.v))),
            words(_mm256_cvtepu32_epi64(_mm256_extracti128_si256(x.v, 1)))};
  }
  LOWPREC_DETAIL_AVX2 static avx2::f32 narrow(f64 x) {
    return _mm256_set_m128(_mm256_cvtpd_ps(x.high), _mm256_cvtpd_ps(x.low));
  }
  LOWPREC_DETAIL_AVX2 static avx2::u32 lower_words(u64 x) {
    return in_order(_mm256_shuffle_ps(__m256(x.low), __m256(x.high), 0b10'00'10'00));
  }
  LOWPREC_DETAIL_AVX2 static avx2::u32 upper_words(u64 x) {
    return in_order(_mm256_shuffle_ps(__m256(x.low), __m256(x.high), 0b11'01'11'01));
  }

 private:
  LOWPREC_DETAIL_AVX2 static __m256i first(int count) {
    return _mm256_cmpgt_epi64(_mm256_set1_epi64x(count), _mm256_setr_epi64x(0, 1, 2, 3));
  }
  LOWPREC_DETAIL_AVX2 static __m256i in_order(__m256 shuffled) {
    return _mm256_permute4x64_epi64(__m256i(shuffled), 0b11'01'10'00);
  }
};

struct avx512_wide {
  using words = std::uint64_t __attribute__((vector_size(64)));

  struct mask {
    __mmask8 low;
    __mmask8 high;
    LOWPREC_DETAIL_AVX512 friend mask operator||(mask a, mask b) {
      return {_kor_mask8(a.low, b.low), _kor_mask8(a.high, b.high)};
    }
    LOWPREC_DETAIL_AVX512 bool any() const { return _kortestz_mask8_u8(low, high) == 0; }
  };

  struct u64 : passed_in_memory {
    LOWPREC_DETAIL_PAIR_OF_WORDS(LOWPREC_DETAIL_AVX512)

    LOWPREC_DETAIL_AVX512 friend mask operator==(u64 a, u64 b) {
      return {_mm512_cmpeq_epu64_mask(__m512i(a.low), __m512i(b.low)),
              _mm512_cmpeq_epu64_mask(__m512i(a.high), __m512i(b.high))};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator<(u64 a, u64 b) {
      return {_mm512_cmplt_epu64_mask(__m512i(a.low), __m512i(b.low)),
              _mm512_cmplt_epu64_mask(__m512i(a.high), __m512i(b.high))};
    }
    LOWPREC_DETAIL_AVX512 friend mask operator>(u64 a, u64 b) { return b < a; }
    LOWPREC_DETAIL_AVX512 static u64 select(mask m, u64 a, u64 b) {
      return {words(_mm512_mask_blend_epi64(m.low, __m512i(b.low), __m512i(a.low))),
              words(_mm512_mask_blend_epi64(m.high, __m512i(b.high), __m512i(a.high)))};
    }
    LOWPREC_DETAIL_AVX512 static u64 min(u64 a, u64 b) {
      return {words(_mm512_min_epu64(__m512i(a.low), __m512i(b.low))),
              words(_mm512_min_epu64(__m512i(a.high), __m512i(b.high)))};
    }
    LOWPREC_DETAIL_AVX512 static u64 max(u64 a, u64 b) {
      return {words(_mm512_max_epu64(__m512i(a.low), __m512i(b.low))),
              words(_mm512_max_epu64(__m512i(a.high), __m512i(b.high)))};
    }
  };

  struct f64 : passed_in_memory {
    LOWPREC_DETAIL_PAIR_OF_DOUBLES(LOWPREC_DETAIL_AVX512, __m512d)

    LOWPREC_DETAIL_AVX512 static f64 mul_add(f64 a, f64 b, f64 c) {
      return {_mm512_fmadd_pd(a.low, b.low, c.low), _mm512_fmadd_pd(a.high, b.high, c.high)};
    }
  };

  LOWPREC_DETAIL_AVX512 static f64 load(const double* source, int count) {
    return {_mm512_maskz_loadu_pd(first(count).low, source),
            count > 8 ? _mm512_maskz_loadu_pd(first(count).high, source + 8) : __m512d{}};
  }
  LOWPREC_DETAIL_AVX512 static void store(double* target, f64 x, int count) {
    _mm512_mask_storeu_pd(target, first(count).low, x.low);
    if (count > 8) _mm512_mask_storeu_pd(target + 8, first(count).high, x.high);
  }

  LOWPREC_DETAIL_AVX512 static u64 to_bits(f64 x) { return {words(x.low), words(x.high)}; }
  LOWPREC_DETAIL_AVX512 static f64 from_bits(u64 x) { return {__m512d(x.low), __m512d(x.high)}; }

  LOWPREC_DETAIL_AVX512 static f64 widen(avx512::f32 x) {
    return {_mm512_cvtps_pd(_mm512_castps512_ps256(x.v)),
            _mm512_cvtps_pd(_mm512_extractf32x8_ps(x.v, 1))};
  }
  LOWPREC_DETAIL_AVX512 static u64 widen(avx512::u32 x) {
    return {words(_mm512_cvtepu32_epi64(_mm512_castsi512_si256(x.v))),
            words(_mm512_cvtepu32_epi64(_mm512_extracti64x4_epi64(x.v, 1)))};
  }
  LOWPREC_DETAIL_AVX512 static avx512::f32 narrow(f64 x) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(x.low)),
                              _mm512_cvtpd_ps(x.high), 1);
  }
  LOWPREC_DETAIL_AVX512 static avx512::u32 lower_words(u64 x) {
    return _mm512_permutex2var_epi32(__m512i(x.low), (avx512::u32::iota() << 1).v, __m512i(x.high));
  }
  LOWPREC_DETAIL_AVX512 static avx512::u32 upper_words(u64 x) {
    return _mm512_permutex2var_epi32(__m512i(x.low), (avx512::u32::iota() << 1 | 1U).v,
                                     __m512i(x.high));
  }

 private:
  static mask first(int count) {
    const unsigned all = (1U << count) - 1;
    return {static_cast<__mmask8>(all), static_cast<__mmask8>(all >> 8U)};
  }
};

}  // namespace cpu

template <std::derived_from<cpu::avx2> Isa, std::size_t... I>
struct wide_lanes<Isa, std::index_sequence<I...>> : cpu::avx2_wide {};

template <std::derived_from<cpu::avx512> Isa, std::size_t... I>
struct wide_lanes<Isa, std::index_sequence<I...>> : cpu::avx512_wide {};

}  // namespace lowprec::detail

#pragma GCC diagnostic pop
#undef LOWPREC_DETAIL_AVX2
#undef LOWPREC_DETAIL_AVX512
#undef LOWPREC_DETAIL_PAIR
#undef LOWPREC_DETAIL_PAIR_OPERATOR
#undef LOWPREC_DETAIL_PAIR_OF_WORDS
#undef LOWPREC_DETAIL_PAIR_OF_DOUBLES
#endif
