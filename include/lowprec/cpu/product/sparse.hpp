// Kernels for a strip of A that is mostly zeros, as gradients are behind a ReLU and a max-pool.
//
// They add the remaining terms in the micro-kernel's order, so both give the same sums, but for
// the sign of one that underflows to zero. A zero times infinity is not zero, so they are used only
// with a block of B that is finite.
#pragma once

#include <algorithm>
#include <iterator>

#include "lowprec/cpu/product/pack.hpp"
#include "lowprec/cpu/product/sums.hpp"

namespace lowprec::detail::cpu {

struct alignas(line_bytes) sparse_strip {
  static constexpr index_t capacity = (strip_rows + 1) * most_words;
  word values[capacity];
  word b_offsets[capacity];            // in words, within a panel
  index_t row_starts[strip_rows + 1];  // rows past the last are empty
};

struct sparse_job {
  const sparse_strip* a;
  index_t rows;
  packed_panels b;
  sums_target sums;
  lookahead* ahead;
};

struct sparse_kernels {
  bool (*list_nonzeros)(const fetched_rows& a, index_t rows, index_t lines, index_t panel_lines,
                        sparse_strip& listed);
  bool (*is_finite)(const packed_panels& b, index_t lines, index_t depth);
  void (*multiply)(const sparse_job& job);
};

// `Isa::append_nonzero(values, magnitude_bits, tags, value_list, tag_list)` writes the lanes that
// have any of those bits to the front of a register's room in each list, and returns their number.
template <class Isa, class Unit, int PerWord>
class sparse_unit {
  using lanes = sum_lanes<Unit>;
  using bits = typename Isa::u32;
  // No integer in use has only its top bit set, so these serve for them too.
  static constexpr word magnitude_bits = PerWord == 1 ? 0x7fffffffU : 0x7fff7fffU;

  // Gives up, mostly within the first row, if the micro-kernel would be faster.
  static bool list_nonzeros(const fetched_rows& a, index_t rows, index_t lines, index_t panel_lines,
                            sparse_strip& listed) {
    index_t depth = 0;
    for (index_t s = 0; s < a.segment_count; ++s) depth += a.segments[s].length / PerWord;
    // Listing costs as much as one vector of the micro-kernel.
    const index_t vectors = ceil_div(lines, Isa::width);
    const index_t most_per_row = depth * (vectors - 1) * Isa::sparse_percent / (100 * vectors);
    constexpr index_t least_depth = 64;  // below which the loops' ends cost more than is saved
    if (depth * PerWord < least_depth || most_per_row == 0 ||
        (PerWord == 2 && a.ends_in_half_a_word()))
      return false;

    bool is_sparse = true;
    Isa::run([&]() LOWPREC_INLINE {
      const auto stride = static_cast<word>(panel_lines);
      index_t count = 0;
      for (index_t row = 0; row < rows && is_sparse; ++row) {
        listed.row_starts[row] = count;
        for (index_t s = 0; s < a.segment_count; ++s) {
          const segment part = a.segments[s];
          const std::byte* source = a.rows[row] + part.byte_offset;
          bits offsets = (bits::iota() + static_cast<word>(part.column / PerWord)) * stride;
          for_each_register<Isa>(0, part.length / PerWord, [&](index_t i, int n) LOWPREC_INLINE {
            count += Isa::append_nonzero(Isa::template load<word>(source + i * word_bytes, n),
                                         magnitude_bits, offsets, listed.values + count,
                                         listed.b_offsets + count);
            offsets = offsets + stride * Isa::width;
          });
        }
        // Past the first rows, giving up wastes their listing, so it takes a clearer case.
        is_sparse = count <= (row < 4 ? row + 2 : row + row / 4 + 2) * most_per_row;
      }
      std::fill(listed.row_starts + rows, std::end(listed.row_starts), count);
    });
    return is_sparse;
  }

  static bool is_finite(const packed_panels& b, index_t lines, index_t depth) {
    if (std::same_as<lanes, bits>) return true;  // their scales carry what is not
    // One more than an exponent of all ones carries into the place of the sign.
    constexpr word exponent_unit = PerWord == 1 ? 0x00800000U : 0x00800080U;
    const index_t steps = ceil_div(depth, PerWord);
    word carries = 0;
    Isa::run([&]() LOWPREC_INLINE {
      bits found = 0U;
      const auto scan = [&](const word* first, index_t count, index_t stride) LOWPREC_INLINE {
        for (index_t i = 0; i < count; ++i) {
          const bits words = Isa::template load<word>(first + i * stride, Isa::width);
          found = found | ((words & magnitude_bits) + exponent_unit);
        }
      };
      index_t line = 0;
      for (; line + b.panel_lines <= lines; line += b.panel_lines) {
        scan(b.at(line, 0), steps * b.panel_lines / Isa::width, Isa::width);
      }
      for (; line < lines; line += Isa::width) scan(b.at(line, 0), steps, b.panel_lines);
      carries = fold_lanes<Isa>(found & ~magnitude_bits, maximum{});
    });
    return carries == 0;
  }

  template <int Vectors>
  static void multiply_vectors(const sparse_job& shared_job) {
    Unit::run([&]() LOWPREC_INLINE {
      const sparse_job job = shared_job;
      const word* b[Vectors];
      unroll<Vectors>([&](int j) LOWPREC_INLINE {
        b[j] = job.b.at(job.sums.lines.begin + index_t{j} * Isa::width, 0);
      });

      const auto add_term = [&](lanes(&sums)[Vectors], index_t term) LOWPREC_INLINE {
        const bits factor = job.a->values[term];
        const word offset = job.a->b_offsets[term];
        unroll<Vectors>([&](int j) LOWPREC_INLINE {
          sums[j] = Unit::dot(factor, Isa::template load<word>(b[j] + offset, Isa::width), sums[j]);
        });
      };

      // One narrow row has too few sums to hide the latency of adding to them.
      constexpr int together = Vectors <= 2 ? 3 : (Vectors <= 4 ? 2 : 1);
      for (index_t row = 0; row < job.rows; row += together) {
        if (row % 6 == 0) job.ahead->advance(6 * Vectors);
        lanes sums[together][Vectors];
        const index_t* const starts = job.a->row_starts + row;
        index_t shortest = most_words;
        unroll<together>([&](int i) LOWPREC_INLINE {
          unroll<Vectors>([&](int j) LOWPREC_INLINE { sums[i][j] = no_sum<Unit>(); });
          shortest = smaller(shortest, starts[i + 1] - starts[i]);
        });
        for (index_t n = 0; n < shortest; ++n) {
          unroll<together>([&](int i) LOWPREC_INLINE { add_term(sums[i], starts[i] + n); });
        }
        unroll<together>([&](int i) LOWPREC_INLINE {
          for (index_t term = starts[i] + shortest; term < starts[i + 1]; ++term)
            add_term(sums[i], term);
        });
        job.sums.put<Unit>(sums, row, job.rows - row);
      }
    });
  }

  // Few sizes, because each is a kernel to compile. Every vector takes an integer register.
  static void multiply(const sparse_job& job) {
    index_t line = job.sums.lines.begin;
    const auto take = [&](index_t vectors, void (*kernel)(const sparse_job&)) {
      const index_t lines = vectors * Isa::width;
      for (; job.sums.lines.end - line > lines - Isa::width; line += lines)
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

// Null for an instruction set that cannot list quickly.
template <class Isa, class Unit, int PerWord>
constexpr const sparse_kernels* sparse_kernels_of() {
  if constexpr (requires { &Isa::append_nonzero; }) {
    return &sparse_unit<Isa, Unit, PerWord>::kernels;
  } else {
    return nullptr;
  }
}

}  // namespace lowprec::detail::cpu
