// Intel's AMX: eight tile registers of up to 16 rows of 64 bytes, and products of whole tiles.
#pragma once

#include <bit>
#include <cstdint>

#include "lowprec/core/config.hpp"
#include "lowprec/cpu/isa/avx512.hpp"

namespace lowprec::detail::cpu {

inline constexpr int tile_rows = 16;
inline constexpr int tile_row_bytes = 64;

// The operand of `ldtilecfg`.
struct alignas(64) tile_config {
  std::uint8_t palette = 1;
  std::uint8_t start_row = 0;
  std::uint8_t reserved[14]{};
  std::uint16_t row_bytes[16]{};
  std::uint8_t rows[16]{};

  // Tiles 0 to 3 hold sums, 4 and 5 hold A, and 6 and 7 hold B.
  static constexpr tile_config for_columns(int columns) {
    tile_config config;
    for (int tile = 0; tile < 8; ++tile) {
      config.rows[tile] = tile_rows;
      config.row_bytes[tile] =
          static_cast<std::uint16_t>(tile == 4 || tile == 5 ? tile_row_bytes : 4 * columns);
    }
    return config;
  }
};

// Multiplies one tile in each type, and compares with plain loops. A hypervisor may announce tiles
// that it does not run correctly.
template <class Tiles>
LOWPREC_DETAIL_SETUP bool multiplies_tiles_correctly() {
  constexpr int size = tile_rows;
  const auto check = [&]<class T, class Sum>(T /*element*/, Sum /*sum*/, auto encode,
                                             auto multiply) {
    constexpr int kr = 4 / sizeof(T);
    const auto value = [](int line, int k) { return (37 * line + 11 * k) % 251 - 125; };
    T a[size][size * kr];
    T b[size][size][kr];
    for (int line = 0; line < size; ++line) {
      for (int k = 0; k < size * kr; ++k)
        a[line][k] = encode(value(line, k)), b[k / kr][line][k % kr] = encode(value(k, line));
    }
    Sum sums[size][size];
    Tiles::configure(tile_config::for_columns(size));
    Tiles::template zero<0>();
    Tiles::template load<4>(a, sizeof a[0]);
    Tiles::template load<6>(b, sizeof b[0]);
    multiply();
    Tiles::template store<0>(sums, sizeof sums[0]);
    Tiles::release();
    for (int i = 0; i < size * size; ++i) {
      int expected = 0;
      for (int k = 0; k < size * kr; ++k) expected += value(i / size, k) * value(k, i % size);
      if (sums[i / size][i % size] != static_cast<Sum>(expected)) return false;
    }
    return true;
  };
  const auto to_byte = [](int x) { return static_cast<std::int8_t>(x); };
  const auto to_bfloat16 = [](int x) {
    return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(static_cast<float>(x)) >> 16U);
  };
  return check(std::int8_t{}, std::int32_t{}, to_byte, Tiles::template tdpbssd<0, 4, 6>) &&
         check(std::uint16_t{}, float{}, to_bfloat16, Tiles::template tdpbf16ps<0, 4, 6>);
}

#if defined(LOWPREC_DETAIL_X86)

// In assembly, because GCC 12's intrinsics do not tell the compiler which memory they touch.
struct amx_tiles {
  static void configure(const tile_config& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }
  static void release() { asm volatile("tilerelease" ::); }

  template <int Tile>
  static void zero() {
    asm volatile("tilezero {%%|}tmm%c0" ::"i"(Tile));
  }

  template <int Tile>
  static void load(const void* first_row, std::int64_t stride) {
    asm volatile("tileloadd {(%1,%2,1), %%tmm%c0|tmm%c0, [%1+%2*1]}" ::"i"(Tile), "r"(first_row),
                 "r"(stride)
                 : "memory");
  }

  template <int Tile>
  static void store(void* first_row, std::int64_t stride) {
    asm volatile("tilestored {%%tmm%c0, (%1,%2,1)|[%1+%2*1], tmm%c0}" ::"i"(Tile), "r"(first_row),
                 "r"(stride)
                 : "memory");
  }

  template <int Sums, int A, int B>
  static void tdpbf16ps() {
    asm volatile("tdpbf16ps {%%tmm%c2, %%tmm%c1, %%tmm%c0|tmm%c0, tmm%c1, tmm%c2}" ::"i"(Sums),
                 "i"(A), "i"(B));
  }

  template <int Sums, int A, int B>
  static void tdpbssd() {
    asm volatile("tdpbssd {%%tmm%c2, %%tmm%c1, %%tmm%c0|tmm%c0, tmm%c1, tmm%c2}" ::"i"(Sums),
                 "i"(A), "i"(B));
  }
};

struct amx : avx512_vdpbf16ps {
  using tiles = amx_tiles;
};

#endif

}  // namespace lowprec::detail::cpu
