// AMX as Intel's manual defines it. What would fault there throws here.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "support/pinned.hpp"
#include "support/products.hpp"

namespace test {

class amx_model {
 public:
  static inline std::atomic<int> uses = 0;

  static void configure(const lp::detail::cpu::tile_config& config) {
    ++uses;
    const auto bytes = std::bit_cast<std::array<std::uint8_t, 64>>(config);
    fault_unless(bytes[0] == 1 && bytes[1] == 0);
    for (std::size_t i = 2; i < 64; ++i)
      fault_unless(bytes[i] == 0 || (i >= 16 && i < 32) || (i >= 48 && i < 56));
    for (std::size_t i = 0; i < 8; ++i) {
      tile& each = tiles[i] = {bytes[48 + i], bytes[16 + 2 * i] + 256 * bytes[17 + 2 * i], {}};
      fault_unless(each.rows <= 16 && each.row_bytes <= 64 &&
                   (each.rows == 0) == (each.row_bytes == 0));
    }
  }

  static void release() { std::ranges::fill(tiles, tile{}); }

  template <int Tile>
  static void zero() {
    std::memset(configured(Tile).data, 0, sizeof tile::data);
  }

  template <int Tile>
  static void load(const void* first_row, std::int64_t stride) {
    tile& to = configured(Tile);
    for (int row = 0; row < to.rows; ++row)
      std::memcpy(to.data[row], static_cast<const char*>(first_row) + row * stride,
                  static_cast<std::size_t>(to.row_bytes));
  }

  template <int Tile>
  static void store(void* first_row, std::int64_t stride) {
    const tile& from = configured(Tile);
    for (int row = 0; row < from.rows; ++row)
      std::memcpy(static_cast<char*>(first_row) + row * stride, from.data[row],
                  static_cast<std::size_t>(from.row_bytes));
  }

  template <int Sums, int A, int B>
  static void tdpbssd() {
    multiply(Sums, A, B, [](word sum, word a, word b) {
      for (unsigned shift = 0; shift < 32; shift += 8)
        sum += static_cast<word>(static_cast<std::int8_t>(a >> shift) *
                                 static_cast<std::int8_t>(b >> shift));
      return sum;
    });
  }

  // Hardware adds up the even and the odd terms apart, which only changes the rounding.
  template <int Sums, int A, int B>
  static void tdpbf16ps() {
    multiply(Sums, A, B, [](word sum, word a, word b) {
      const auto flushed = [](word bits) {
        return (bits & 0x7f800000U) == 0 ? 0.0F : std::bit_cast<float>(bits);
      };
      return std::bit_cast<word>(flushed(sum) + flushed(a << 16U) * flushed(b << 16U) +
                                 flushed(a & 0xffff0000U) * flushed(b & 0xffff0000U));
    });
  }

 private:
  using word = std::uint32_t;
  struct tile {
    int rows;
    int row_bytes;
    word data[16][16];
  };
  static inline thread_local tile tiles[8];

  static void fault_unless(bool is_allowed) {
    if (!is_allowed) throw std::logic_error("AMX would fault");
  }

  static tile& configured(int number) {
    fault_unless(number < 8 && tiles[number].rows > 0 && tiles[number].row_bytes % 4 == 0);
    return tiles[number];
  }

  static void multiply(int of_sums, int of_a, int of_b, const auto& add) {
    tile& sums = configured(of_sums);
    const tile& a = configured(of_a);
    const tile& b = configured(of_b);
    fault_unless(of_sums != of_a && of_sums != of_b && of_a != of_b);
    fault_unless(sums.rows == a.rows && sums.row_bytes == b.row_bytes && a.row_bytes / 4 == b.rows);
    for (int m = 0; m < sums.rows; ++m) {
      for (int k = 0; k < b.rows; ++k) {
        for (int n = 0; n < sums.row_bytes / 4; ++n)
          sums.data[m][n] = add(sums.data[m][n], a.data[m][k], b.data[k][n]);
      }
    }
  }
};

template <class Isa>
struct with_model_tiles : Isa {
  using tiles = amx_model;
};

// AMX's rows of the table, for any lanes. The costs make a plan take tiles wherever it may.
template <class Isa, class PairIsa>
struct tile_units {
  static constexpr auto level = lp::detail::cpu::isa_level::amx;
  static constexpr auto on = level;
  static constexpr auto before = lp::detail::cpu::isa_level::avx512_bf16;
  using of = lp::detail::cpu::packed_type;
  static constexpr std::tuple rows{
      lp::detail::cpu::unit_row<Isa>{
          {"fp32", before, on, of::f32, Isa::width, 1, 1, {8}, 576, 512, 0, 0, {1e6F}}},
      lp::detail::cpu::unit_row<Isa, with_model_tiles<PairIsa>>{
          {"bf16", on, on, of::bf16, Isa::width, 2, 32, {16, 16, 16, 16}, 1152, 512, 0, 0, {1e5F}}},
      lp::detail::cpu::unit_row<Isa, with_model_tiles<Isa>>{
          {"int8", on, on, of::int8, Isa::width, 4, 64, {16, 16, 16, 16}, 2304, 512, 1, 0, {1}}}};
};

template <class Isa, class PairIsa>
void try_tile_units() {
  const pinned<Isa, tile_units<Isa, PairIsa>> exec;
  try_gemms<lp::bfloat16, lp::bfloat16, lp::bfloat16>(exec, 31, 60);
  try_gemms<lp::bfloat16, lp::bfloat16, float, prepacking>(exec, 32, 30);
  try_gemms<lp::bfloat16, lp::bfloat16, float, lp::block_int8>(exec, 33, 40);
  try_convs<lp::bfloat16, float>(exec, 34, 40);
  random draw(35);
  for (int layout = 0; layout < 3; ++layout) {
    try_gemm<lp::bfloat16, lp::bfloat16, float>(exec, draw, 53, 70, 1201);
    try_gemm<lp::bfloat16, lp::bfloat16, float, lp::block_int8>(exec, draw, 53, 70, 601);
  }
}

}  // namespace test
