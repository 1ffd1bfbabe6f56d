// The CRC-32 of zlib and PNG, here so that users need not link a library for it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>

namespace lowprec::detail::safetensors {

class crc32_sum {
 public:
  // It is not inlined, because its callers are compiled for size.
  [[gnu::noinline]] void add(const std::byte* data, std::size_t size) {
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

  // Always eight digits.
  std::string text() const {
    char digits[9];
    (void)std::snprintf(digits, sizeof digits, "%08x", ~state_);
    return digits;
  }

 private:
  static constexpr std::size_t slices = 16;
  // Table n has the effect of a byte that n more follow.
  using tables = std::array<std::array<std::uint32_t, 256>, slices>;

  static tables make_tables() {
    tables table{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t remainder = byte;
      for (auto& slice : table) {
        for (int bit = 0; bit < 8; ++bit)
          remainder = (remainder >> 1U) ^ ((remainder & 1U) * 0xedb88320U);
        slice[byte] = remainder;
      }
    }
    return table;
  }

  std::uint32_t state_ = 0xffffffffU;
};

}  // namespace lowprec::detail::safetensors
