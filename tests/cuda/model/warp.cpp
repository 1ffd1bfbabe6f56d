// The instructions that a whole warp executes together.
#include <array>
#include <bitset>
#include <cmath>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "cuda/model/fragments.hpp"
#include "cuda/model/model.hpp"
#include "cuda/model/warpgroup.hpp"
#include "lowprec/numbers.hpp"

namespace model {
namespace {

template <class Operands>
Operands& of_lane(void* const* operands, int lane) {
  return *static_cast<Operands*>(operands[lane]);
}

struct shuffle_operands {
  std::uint32_t value;
  int from_lane;
  std::uint32_t result;
};

void shuffle_warp(void* const* operands) {
  for (int lane = 0; lane < warp_size; ++lane) {
    auto& own = of_lane<shuffle_operands>(operands, lane);
    own.result = of_lane<shuffle_operands>(operands, own.from_lane % warp_size).value;
  }
}

struct load_operands {
  const void* row;
  std::uint16_t elements[8];
};

template <bool Transposed>
void load_for_warp(void* const* operands) {
  constexpr std::size_t row_bytes = 16;
  std::uint16_t rows[warp_size][8];
  std::bitset<warp_size> banks;  // eight groups of four, for each of the matrices
  for (int lane = 0; lane < warp_size; ++lane) {
    const void* row = of_lane<load_operands>(operands, lane).row;
    check_shared(row, row_bytes);
    std::memcpy(rows[lane], row, row_bytes);
    banks.set(static_cast<std::size_t>(lane / 8 * 8) +
              reinterpret_cast<std::uintptr_t>(row) / row_bytes % 8);
  }
  ++machine().matrix_loads;
  machine().bank_conflicts += banks.all() ? 0 : 1;

  for (int lane = 0; lane < warp_size; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const position from = in_loaded_rows(lane, i, Transposed);
      of_lane<load_operands>(operands, lane).elements[i] = rows[from.row][from.column];
    }
  }
}

struct mma_operands {
  float c[4];
  std::uint16_t a[8];
  std::uint16_t b[4];
};

// Tensor cores cut their sums off rather than round them.
float truncated(double x) {
  const auto nearest = static_cast<float>(x);
  return std::isfinite(nearest) && std::abs(double{nearest}) > std::abs(x)
             ? std::nextafter(nearest, 0.0F)
             : nearest;
}

template <class T>
void multiply_for_warp(void* const* operands) {
  double a[16][16];
  double b[16][8];
  for (int lane = 0; lane < warp_size; ++lane) {
    const auto& own = of_lane<mma_operands>(operands, lane);
    for (int i = 0; i < 8; ++i) {
      a[in_a(lane, i).row][in_a(lane, i).column] = float{T::from_bits(own.a[i])};
    }
    for (int i = 0; i < 4; ++i) {
      b[in_b(lane, i).row][in_b(lane, i).column] = float{T::from_bits(own.b[i])};
    }
  }
  double sums[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < warp_size; ++lane) {
    for (int i = 0; i < 4; ++i) {
      float& c = of_lane<mma_operands>(operands, lane).c[i];
      c = truncated(double{c} + sums[in_c(lane, i).row][in_c(lane, i).column]);
    }
  }
}

// The 16 steps of one line.
using described_line = std::array<std::uint16_t, 16>;

described_line line_of(const described_matrix& matrix, int line) {
  const auto field = [&](unsigned first) {
    return static_cast<int>(matrix.descriptor >> first & 0x3fffU) * 16;
  };
  if (matrix.descriptor >> 62U != 1) fault("a descriptor has another swizzle");
  const described_layout layout{field(0), field(16), field(32), matrix.is_transposed};
  described_line steps{};
  for (int k = 0; k < 16; ++k) {
    const std::byte* const element = shared_memory() + layout.address(line, k);
    check_shared(element, 2);
    std::memcpy(steps.data() + k, element, 2);
  }
  return steps;
}

// All that one thread's sums need: two rows of A, and then its 32 columns of B.
using own_operands = std::array<described_line, 34>;

own_operands operands_of(const warpgroup_product& product) {
  own_operands lines{};
  auto* next = lines.data();
  for (int i = 0; i < 2; ++i) *next++ = line_of(product.a, in_warpgroup_sums(thread(), 2 * i).row);
  for (int j = 0; j < 32; ++j)
    *next++ = line_of(product.b, in_warpgroup_sums(thread(), j / 2 * 4 + j % 2).column);
  return lines;
}

template <class T>
void add_product(float* sums, const own_operands& lines) {
  for (std::size_t i = 0; i < 64; ++i) {
    double sum = sums[i];
    for (std::size_t k = 0; k < 16; ++k) {
      sum += double{float{T::from_bits(lines.at(i / 2 % 2).at(k))}} *
             double{float{T::from_bits(lines.at(2 + i / 4 * 2 + i % 2).at(k))}};
    }
    sums[i] = truncated(sum);
  }
}

std::vector<std::pair<warpgroup_product, own_operands>>& pending_products() {
  static std::map<int, std::vector<std::pair<warpgroup_product, own_operands>>> of_threads;
  return of_threads[thread()];
}

}  // namespace

std::int64_t& started_products() {
  static std::int64_t count = 0;
  return count;
}

void start_product(const warpgroup_product& product) {
  ++started_products();
  pending_products().emplace_back(product, operands_of(product));
}

void wait_for_products() {
  for (const auto& [product, lines] : std::exchange(pending_products(), {})) {
    if (operands_of(product) != lines) fault("an operand changed while wgmma could read it");
    (product.is_half ? add_product<lowprec::half> : add_product<lowprec::bfloat16>)(product.sums,
                                                                                    lines);
  }
}

std::uint32_t shuffle(std::uint32_t value, int from_lane) {
  shuffle_operands own{value, from_lane, 0};
  meet_warp(shuffle_warp, &own);
  return own.result;
}

void load_matrices(std::uint32_t* fragments, const void* row, bool transposed) {
  load_operands own{row, {}};
  meet_warp(transposed ? load_for_warp<true> : load_for_warp<false>, &own);
  std::memcpy(fragments, own.elements, sizeof own.elements);
  if (machine().swaps_fragments) std::swap(fragments[1], fragments[2]);
}

void mma(float* c, const std::uint32_t* a, const std::uint32_t* b, bool is_half) {
  mma_operands own{};
  std::memcpy(own.c, c, sizeof own.c);
  std::memcpy(own.a, a, sizeof own.a);
  std::memcpy(own.b, b, sizeof own.b);
  meet_warp(is_half ? multiply_for_warp<lowprec::half> : multiply_for_warp<lowprec::bfloat16>,
            &own);
  std::memcpy(c, own.c, sizeof own.c);
}

}  // namespace model
