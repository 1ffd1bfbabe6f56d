// Kernels for a panel of A that is mostly zeros, as gradients are behind a ReLU and a max-pool.
//
// They add the remaining terms in the micro-kernel's order, so both give the same sums, but for the
// sign of one that underflows to zero. A zero times infinity is not zero, so they are used only
// with a block of B that is finite.
#pragma once

#include <algorithm>
#include <iterator>

#include "lowprec/cpu/product/gemm/accumulators.hpp"
#include "lowprec/cpu/product/pack/floats.hpp"

namespace lowprec::detail::cpu {

struct alignas(line_bytes) sparse_panel {
  static constexpr index_t capacity = (a_panel_rows + 1) * max_kc_dwords;
  dword values[capacity];
  dword b_offsets[capacity];             // in dwords, within a panel
  index_t row_starts[a_panel_rows + 1];  // rows past the last are empty
};

struct sparse_job {
  const sparse_panel* a;
  index_t rows;
  packed_panels b;
  accumulator_target sums;
  prefetchers* ahead;
};

struct sparse_kernels {
  bool (*list_nonzeros)(const fetched_rows& a, index_t rows, index_t lines, index_t nr,
                        sparse_panel& listed);
  bool (*is_finite)(const packed_panels& b, index_t lines, index_t depth);
  void (*multiply)(const sparse_job& job);
};

// `isa::append_nonzero(values, magnitude_bits, tags, value_list, tag_list)` writes the lanes that
// have any of those bits to the front of a register's room in each list, and returns their number.
template <class Unit>
class sparse_unit {
  using isa = typename Unit::isa;
  static constexpr int kr = Unit::spec.kr;
  using lanes = accumulator<Unit>;
  using bits = typename isa::u32;
  // No int16 value in use is -32768, so this mask works for those too.
  static constexpr dword magnitude_bits = kr == 1 ? 0x7fffffffU : 0x7fff7fffU;

  // Gives up, mostly within the first row, if the micro-kernel would be faster.
  static bool list_nonzeros(const fetched_rows& a, index_t rows, index_t lines, index_t nr,
                            sparse_panel& listed) {
    const index_t depth = a.covered() / kr;
    // Listing costs as much as one vector of the micro-kernel.
    const index_t vectors = ceil_div(lines, isa::width);
    const index_t max_per_row = depth * (vectors - 1) * Unit::spec.sparse_percent / (100 * vectors);
    if (depth * kr < min_sparse_depth || max_per_row == 0 ||
        (kr == 2 && ends_in_half_a_dword(a.parts())))
      return false;

    bool is_sparse = true;
    isa::run([&]() LOWPREC_INLINE {
      const auto stride = static_cast<dword>(nr);
      index_t count = 0;
      for (index_t row = 0; row < rows && is_sparse; ++row) {
        listed.row_starts[row] = count;
        for (index_t s = 0; s < a.segment_count; ++s) {
          const segment part = a.segments[s];
          const std::byte* source = a.rows[row] + part.byte_offset;
          bits offsets = (bits::iota() + static_cast<dword>(part.column / kr)) * stride;
          for_each_register<isa>(0, part.length / kr, [&](index_t i, int n) LOWPREC_INLINE {
            count += isa::append_nonzero(isa::template load<dword>(source + i * dword_bytes, n),
                                         magnitude_bits, offsets, listed.values + count,
                                         listed.b_offsets + count);
            offsets = offsets + stride * isa::width;
          });
        }
        // Past the first rows, giving up wastes their listing, so it takes a clearer case.
        is_sparse = count <= (row < 4 ? row + 2 : row + row / 4 + 2) * max_per_row;
      }
      std::fill(listed.row_starts + rows, std::end(listed.row_starts), count);
    });
    return is_sparse;
  }

  static bool is_finite(const packed_panels& b, index_t lines, index_t depth) {
    if (std::same_as<lanes, bits>) return true;  // infinity and NaN are in the scales
    // One more than an exponent of all ones carries into the place of the sign.
    constexpr dword exponent_unit = kr == 1 ? 0x00800000U : 0x00800080U;
    const index_t steps = ceil_div(depth, kr);
    dword carries = 0;
    isa::run([&]() LOWPREC_INLINE {
      bits found = 0U;
      const auto scan = [&](const dword* first, index_t count, index_t stride) LOWPREC_INLINE {
        for (index_t i = 0; i < count; ++i) {
          const bits dwords = isa::template load<dword>(first + i * stride, isa::width);
          found = found | ((dwords & magnitude_bits) + exponent_unit);
        }
      };
      index_t line = 0;
      for (; line + b.nr <= lines; line += b.nr) {
        scan(b.at(line, 0), steps * b.nr / isa::width, isa::width);
      }
      for (; line < lines; line += isa::width) scan(b.at(line, 0), steps, b.nr);
      carries = fold_lanes<isa>(found & ~magnitude_bits, maximum{});
    });
    return carries == 0;
  }

  template <int Registers>
  static void multiply_vectors(const sparse_job& shared_job) {
    Unit::run([&]() LOWPREC_INLINE {
      const sparse_job job = shared_job;
      const dword* b[Registers];
      unroll<Registers>([&](int j) LOWPREC_INLINE {
        b[j] = job.b.at(job.sums.lines.begin + index_t{j} * isa::width, 0);
      });

      const auto add_term = [&](lanes(&sums)[Registers], index_t term) LOWPREC_INLINE {
        const bits factor = job.a->values[term];
        const dword offset = job.a->b_offsets[term];
        unroll<Registers>([&](int j) LOWPREC_INLINE {
          sums[j] =
              Unit::dot(factor, isa::template load<dword>(b[j] + offset, isa::width), sums[j]);
        });
      };

      // One narrow row has too few sums to hide the latency of adding to them.
      constexpr int together = Registers <= 2 ? 3 : (Registers <= 4 ? 2 : 1);
      for (index_t row = 0; row < job.rows; row += together) {
        if (row % 6 == 0) job.ahead->advance(6 * Registers);
        lanes sums[together][Registers];
        const index_t* const starts = job.a->row_starts + row;
        index_t shortest = max_kc_dwords;
        unroll<together>([&](int i) LOWPREC_INLINE {
          unroll<Registers>([&](int j) LOWPREC_INLINE { sums[i][j] = zero_accumulator<Unit>(); });
          shortest = smaller(shortest, starts[i + 1] - starts[i]);
        });
        for (index_t n = 0; n < shortest; ++n) {
          unroll<together>([&](int i) LOWPREC_INLINE { add_term(sums[i], starts[i] + n); });
        }
        unroll<together>([&](int i) LOWPREC_INLINE {
          for (index_t term = starts[i] + shortest; term < starts[i + 1]; ++term)
            add_term(sums[i], term);
        });
        job.sums.store_tile<Unit>(sums, row, job.rows - row);
      }
    });
  }

  // There are few widths, because each is a kernel to compile. The widest is bound by the
  // general-purpose registers, one of which holds the address of each vector of B.
  static void multiply(const sparse_job& job) {
    index_t line = job.sums.lines.begin;
    const auto take = [&](index_t vectors, void (*kernel)(const sparse_job&)) {
      const index_t lines = vectors * isa::width;
      for (; job.sums.lines.end - line > lines - isa::width; line += lines)
        kernel({job.a, job.rows, job.b, job.sums.part(line, lines), job.ahead});
    };
    take(9, multiply_vectors<9>);
    take(4, multiply_vectors<4>);
    take(2, multiply_vectors<2>);
    take(1, multiply_vectors<1>);
  }

 public:
  static constexpr sparse_kernels kernels{list_nonzeros, is_finite, multiply};
};

}  // namespace lowprec::detail::cpu
