// The micro-kernel: a panel of A times a panel of B, in tiles of mr by nr accumulators. It is
// written once over a unit's `dot`, and once over `mmla`. amx_kernel.hpp has that for tile
// registers.
#pragma once

#include <bit>
#include <cstring>
#include <span>

#include "lowprec/cpu/product/gemm/accumulators.hpp"

namespace lowprec::detail::cpu {

struct panel_job {
  const std::byte* const* a;  // its rows
  std::span<const segment> segments;
  index_t rows;
  const dword* b;
  index_t b_stride;
  accumulator_target sums;
  prefetchers* ahead;            // or null, except in int8
  index_t a_step = dword_bytes;  // in bytes. Matrix units take no other
  bool may_split_k = false;      // within a tile, which changes the order of its sums
};

// A tile of one register has too few sums to hide the latency of a bf16 dot product. From so many
// steps on, it pays to sum the even and the odd ones apart.
inline constexpr index_t min_split_steps = 16;

template <class Unit>
concept takes_unsigned_a = Unit::takes_unsigned_a;

template <class Unit, class Part>
LOWPREC_INLINE inline typename Unit::isa::u32 in_each_dword(Part part) {
  if constexpr (sizeof(Part) < sizeof(dword) && requires { &Unit::in_lower_halves; }) {
    return Unit::in_lower_halves(part);
  } else {
    return dword{part};
  }
}

// An int8 tile is so short that a burst of prefetches before it would add 5% to its time. Within
// its loop they are free, if the rows of A leave registers for them.
template <class Unit, int Mr>
inline constexpr bool prefetches_in_steps =
    Unit::spec.element == packed_type::int8 && !Unit::spec.is_matrix() && Mr <= 6;

template <class Unit, int Mr, int Registers>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a loop nest is best read in one piece
LOWPREC_INLINE inline void multiply_dot_tile(const panel_job& job, index_t first_row) {
  using isa = typename Unit::isa;
  using bits = typename isa::u32;
  constexpr int log_kr = std::countr_zero(unsigned{Unit::spec.kr});

  accumulator<Unit> sums[Mr][Registers];
  unroll<Registers>([&](int j) LOWPREC_INLINE {
    accumulator<Unit> start = zero_accumulator<Unit>();
    if constexpr (takes_unsigned_a<Unit>)
      start = isa::template load<dword>(job.sums.compensation + j * isa::width, isa::width);
    unroll<Mr>([&](int i) LOWPREC_INLINE { sums[i][j] = start; });
  });
  const std::byte* a[Mr];
  unroll<Mr>([&](int i) LOWPREC_INLINE { a[i] = job.a[first_row + i]; });

  // A rank-kr update. `Part` is what is read of each dword of A.
  const auto step = [&]<class Part>(accumulator<Unit>(&tile)[Mr][Registers], Part of_a,
                                    index_t offset, const dword* b) LOWPREC_INLINE {
    bits b_row[Registers];
    unroll<Registers>([&](int j) LOWPREC_INLINE {
      b_row[j] = isa::template load<dword>(b + j * isa::width, isa::width);
    });
    unroll<Mr>([&](int i) LOWPREC_INLINE {
      std::memcpy(&of_a, a[i] + offset, sizeof of_a);
      const bits broadcast = in_each_dword<Unit>(of_a);
      unroll<Registers>(
          [&](int j) LOWPREC_INLINE { tile[i][j] = Unit::dot(broadcast, b_row[j], tile[i][j]); });
    });
  };

  // A row of A is one segment, or for a convolution one for each run of taps within the image.
  index_t offset = 0;
  const dword* b = nullptr;
  for (const segment& part : job.segments) {
    b = job.b + (part.column >> log_kr) * job.b_stride;
    offset = part.byte_offset;
    const index_t steps = part.length >> log_kr;
    const index_t end = offset + steps * job.a_step;
    if constexpr (Registers == 1 && Unit::spec.element == packed_type::bf16) {
      if (steps >= min_split_steps && job.may_split_k) {
        accumulator<Unit> odd[Mr][1];
        unroll<Mr>([&](int i) LOWPREC_INLINE { odd[i][0] = zero_accumulator<Unit>(); });
        for (const index_t last = end - steps % 2 * job.a_step; offset != last;) {
          step(sums, dword{}, offset, b);
          offset += job.a_step, b += job.b_stride;
          step(odd, dword{}, offset, b);
          offset += job.a_step, b += job.b_stride;
        }
        unroll<Mr>([&](int i) LOWPREC_INLINE { sums[i][0] = sums[i][0] + odd[i][0]; });
      }
    }
    if constexpr (prefetches_in_steps<Unit, Mr>) {
      if (prefetcher* const ahead = job.ahead->most_urgent()) {
        line_walk walk = ahead->walk;
        for (; offset != end; offset += job.a_step, b += job.b_stride)
          step(sums, dword{}, offset, b), walk.prefetch_next_without_branch();
        ahead->walk = walk, ahead->lines_left -= steps;
      }
    }
    for (; offset != end; offset += job.a_step, b += job.b_stride) step(sums, dword{}, offset, b);
  }
  // bfloat16 is read in place, so an odd k has no padding. Integers are always packed, and padded.
  if constexpr (Unit::spec.element == packed_type::bf16) {
    if (ends_in_half_a_dword(job.segments)) step(sums, std::uint16_t{}, offset, b);
  }
  job.sums.store_tile<Unit>(sums, first_row, job.rows - first_row);
}

// The same for Arm's matrix instructions. A register of sums is 2 by 2, so a pair of rows has two
// for each register of B, until they are stored.
template <class Unit, int Mr, int Registers>
LOWPREC_INLINE inline void multiply_mmla_tile(const panel_job& job, index_t first_row) {
  using bits = typename Unit::u32;
  accumulator<Unit> squares[Mr / 2][2 * Registers];
  unroll<Mr * Registers>([&](int n) LOWPREC_INLINE {
    squares[n / (2 * Registers)][n % (2 * Registers)] = zero_accumulator<Unit>();
  });

  constexpr int kr = Unit::spec.kr;
  for (const segment& part : job.segments) {
    for (index_t step = 0; step < part.length / kr; step += 2) {
      const dword* const b = job.b + (part.column / kr + step) * job.b_stride;
      bits columns[2 * Registers];
      unroll<Registers>([&](int j) LOWPREC_INLINE {
        Unit::zip(Unit::template load<dword>(b + j * Unit::width, Unit::width),
                  Unit::template load<dword>(b + job.b_stride + j * Unit::width, Unit::width),
                  columns[2 * j], columns[2 * j + 1]);
      });
      const index_t offset = part.byte_offset + step * dword_bytes;
      unroll<Mr / 2>([&](int i) LOWPREC_INLINE {
        const bits rows = Unit::load_halves(job.a[first_row + 2 * i] + offset,
                                            job.a[first_row + 2 * i + 1] + offset);
        unroll<2 * Registers>([&](int j) LOWPREC_INLINE {
          squares[i][j] = Unit::mmla(rows, columns[j], squares[i][j]);
        });
      });
    }
  }

  accumulator<Unit> sums[Mr][Registers];
  unroll<Mr / 2>([&](int i) LOWPREC_INLINE {
    unroll<Registers>([&](int j) LOWPREC_INLINE {
      Unit::zip_halves(squares[i][2 * j], squares[i][2 * j + 1], sums[2 * i][j],
                       sums[2 * i + 1][j]);
    });
  });
  job.sums.store_tile<Unit>(sums, first_row, job.rows - first_row);
}

template <class Unit, int Mr, int Registers>
LOWPREC_INLINE inline void multiply_tile(const panel_job& job, index_t first_row) {
  if (job.ahead != nullptr && !prefetches_in_steps<Unit, Mr>)
    job.ahead->template advance<Unit::spec.element == packed_type::int8>(Mr * Registers);
  if constexpr (Unit::spec.is_matrix()) {
    multiply_mmla_tile<Unit, Mr, Registers>(job, first_row);
  } else {
    multiply_dot_tile<Unit, Mr, Registers>(job, first_row);
  }
}

template <class Unit, int Registers>
void micro_kernel(const panel_job& shared_job) {
  Unit::run([&]() LOWPREC_INLINE {
    constexpr int mr = Unit::spec.mr[Registers - 1];
    constexpr int edge_mr = short_mr(mr);
    static_assert(a_panel_rows % mr == 0);
    const panel_job job = shared_job;
    index_t row = 0;
    for (; job.rows - row > mr - edge_mr; row += mr) multiply_tile<Unit, mr, Registers>(job, row);
    for (; row < job.rows; row += edge_mr) multiply_tile<Unit, edge_mr, Registers>(job, row);
  });
}

}  // namespace lowprec::detail::cpu
