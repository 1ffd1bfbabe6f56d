// The CRC-32 of zlib and PNG, here so that users need not link a library for it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>

#include "lowprec/cpu/isa/x86.hpp"

namespace lowprec::detail::safetensors {

class crc32_sum {
 public:
  void add(const std::byte* data, std::size_t size) {
#if defined(LOWPREC_DETAIL_X86)
    __builtin_cpu_init();  // in case we run in a static constructor
    if (size >= fold_bytes && __builtin_cpu_supports("pclmul")) {
      const std::size_t folded = size - size % fold_bytes;
      add_by_folding(data, folded);
      data += folded, size -= folded;
    }
#endif
    add_by_table(data, size);
  }

  // Always eight digits.
  std::string text() const {
    char digits[9];
    (void)std::snprintf(digits, sizeof digits, "%08x", ~state_);
    return digits;
  }

 private:
  // It is not inlined, because its callers are compiled for size.
  [[gnu::noinline]] void add_by_table(const std::byte* data, std::size_t size) {
    static const tables table = make_tables();
    // Sixteen bytes at a time, so that only four of their look-ups wait for the sum so far.
    for (; size >= slices; data += slices, size -= slices) {
      std::uint32_t words[slices / 4];
      std::memcpy(words, data, slices);
      words[0] ^= state_;
      state_ = 0;
      for (std::size_t i = slices / 4; i-- > 0;) {
        const auto* const of = &table[slices - 4 - 4 * i];
        state_ ^= of[3][words[i] & 0xffU] ^ of[2][words[i] >> 8U & 0xffU] ^
                  of[1][words[i] >> 16U & 0xffU] ^ of[0][words[i] >> 24U];
      }
    }
    for (; size > 0; ++data, --size)
      state_ = table[0][(state_ ^ std::to_integer<std::uint32_t>(*data)) & 0xffU] ^ (state_ >> 8U);
  }

  static constexpr std::size_t slices = 16;
  // Table n has the effect of a byte that n more follow.
  using tables = std::array<std::array<std::uint32_t, 256>, slices>;

  // Modulo the CRC's polynomial. The highest bit is the coefficient of x^0.
  static constexpr std::uint32_t times_power_of_x(std::uint32_t remainder, std::size_t power) {
    for (; power > 0; --power) remainder = (remainder >> 1U) ^ ((remainder & 1U) * 0xedb88320U);
    return remainder;
  }

  static tables make_tables() {
    tables table{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t remainder = byte;
      for (auto& slice : table) {
        remainder = times_power_of_x(remainder, 8);
        slice[byte] = remainder;
      }
    }
    return table;
  }

#if defined(LOWPREC_DETAIL_X86)
  static constexpr std::size_t fold_bytes = 4 * sizeof(__m128i);

  [[gnu::target("pclmul")]] static __m128i folded_onto(const std::byte* next, __m128i sum,
                                                       __m128i factors) {
    __m128i bytes;
    std::memcpy(&bytes, next, sizeof bytes);
    return _mm_xor_si128(_mm_xor_si128(bytes, _mm_clmulepi64_si128(sum, factors, 0x00)),
                         _mm_clmulepi64_si128(sum, factors, 0x11));
  }

  // Bytes keep their effect on the CRC if they are multiplied by x^n and added to those n bits
  // later. So carry-less products fold all of the data onto its last bytes, which the table takes.
  [[gnu::noinline, gnu::target("pclmul")]] void add_by_folding(const std::byte* data,
                                                               std::size_t size) {
    // A product of these reflected operands gains x^33. A register's low half lies 64 bits earlier.
    constexpr std::uint32_t one = 0x80000000U;
    constexpr std::uint32_t of_high = times_power_of_x(one, 8 * fold_bytes - 33);
    constexpr std::uint32_t of_low = times_power_of_x(of_high, 64);
    const __m128i factors = _mm_set_epi64x(of_high, of_low);
    __m128i sums[4];
    std::memcpy(sums, data, fold_bytes);
    sums[0] = _mm_xor_si128(sums[0], _mm_cvtsi64_si128(state_));
    for (std::size_t done = fold_bytes; done < size; done += fold_bytes) {
      // They are spelled out, because a loop over them would keep the sums in memory.
      sums[0] = folded_onto(data + done, sums[0], factors);
      sums[1] = folded_onto(data + done + 16, sums[1], factors);
      sums[2] = folded_onto(data + done + 32, sums[2], factors);
      sums[3] = folded_onto(data + done + 48, sums[3], factors);
    }
    std::byte last[fold_bytes];
    std::memcpy(last, sums, fold_bytes);
    state_ = 0;
    add_by_table(last, fold_bytes);
  }
#endif

  std::uint32_t state_ = 0xffffffffU;
};

}  // namespace lowprec::detail::safetensors
