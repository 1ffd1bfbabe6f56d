// The micro-kernel: a strip of A times a panel of B, one tile of registers at a time.
#pragma once

#include <cstring>
#include <iterator>
#include <utility>

#include "lowprec/cpu/product/pack.hpp"
#include "lowprec/cpu/product/sparse.hpp"

namespace lowprec::detail::cpu {

struct panel_job {
  const fetched_rows* a;
  index_t rows;
  const word* b;
  index_t b_stride;
  sums_target sums;
  lookahead* ahead;
};

// The unit that every instruction set has: one float in each word.
template <class Isa>
struct float_unit : Isa {
  LOWPREC_INLINE static auto dot(const typename Isa::u32& a, const typename Isa::u32& b,
                                 const typename Isa::f32& sum) {
    return lane::mul_add(lane::from_bits(a), lane::from_bits(b), sum);
  }
};

template <int PerWord>
constexpr index_t whole_words(index_t elements) {
  return elements >> (PerWord - 1);
}

template <class Isa, class Unit, int PerWord, int Rows, int Vectors>
LOWPREC_INLINE inline void multiply_tile(const panel_job& job, index_t first_row) {
  using bits = typename Isa::u32;

  sum_lanes<Unit> sums[Rows][Vectors];
  unroll<Rows * Vectors>([&](int n)
                             LOWPREC_INLINE { sums[n / Vectors][n % Vectors] = no_sum<Unit>(); });
  const std::byte* a[Rows];
  unroll<Rows>([&](int i) LOWPREC_INLINE { a[i] = job.a->rows[first_row + i]; });

  // `Word` is narrower for a last element that has no partner.
  const auto step = [&]<class Word>(Word a_word, index_t offset, const word* b) LOWPREC_INLINE {
    bits b_words[Vectors];
    unroll<Vectors>([&](int j) LOWPREC_INLINE {
      b_words[j] = Isa::template load<word>(b + j * Isa::width, Isa::width);
    });
    unroll<Rows>([&](int i) LOWPREC_INLINE {
      std::memcpy(&a_word, a[i] + offset, sizeof a_word);
      const bits a_words = word{a_word};
      unroll<Vectors>(
          [&](int j) LOWPREC_INLINE { sums[i][j] = Unit::dot(a_words, b_words[j], sums[i][j]); });
    });
  };

  index_t offset = 0;
  const word* b = nullptr;
  const segment* const segments_end = job.a->segments + job.a->segment_count;
  for (const segment* part = job.a->segments; part != segments_end; ++part) {
    b = job.b + whole_words<PerWord>(part->column) * job.b_stride;
    const index_t end = part->byte_offset + whole_words<PerWord>(part->length) * word_bytes;
    for (offset = part->byte_offset; offset != end; offset += word_bytes, b += job.b_stride)
      step(word{}, offset, b);
  }
  if constexpr (PerWord == 2) {
    if (job.a->ends_in_half_a_word()) step(std::uint16_t{}, offset, b);
  }
  job.sums.put<Unit>(sums, first_row, job.rows - first_row);
}

// The last rows of a strip take tiles of this height, where a whole one would waste more.
constexpr int short_tile_rows(int rows) { return rows > 6 ? 4 : 2; }

template <class Isa, class Unit, int PerWord, int Vectors>
void multiply_panel(const panel_job& shared_job) {
  Unit::run([&]() LOWPREC_INLINE {
    constexpr int rows = Unit::tile_rows[Vectors - 1];
    constexpr int few = short_tile_rows(rows);
    const panel_job job = shared_job;
    index_t row = 0;
    for (; job.rows - row > rows - few; row += rows) {
      job.ahead->advance(rows * Vectors);
      multiply_tile<Isa, Unit, PerWord, rows, Vectors>(job, row);
    }
    for (; row < job.rows; row += few) {
      job.ahead->advance(few * Vectors);
      multiply_tile<Isa, Unit, PerWord, few, Vectors>(job, row);
    }
  });
}

// `count` is a whole number of registers.
template <class Isa>
void add_sums(const float* added, float* sums, index_t count) {
  Isa::run([=]() LOWPREC_INLINE {
    for (index_t i = 0; i < count; i += Isa::width) {
      store_lanes<Isa>(sums + i, load_lanes<Isa>(sums + i) + load_lanes<Isa>(added + i));
    }
  });
}

// Everything about an instruction set and a unit that the portable loops need.
struct kernel_set {
  index_t width;
  index_t per_word;
  index_t most_steps;   // words in a block of the sum
  index_t block_bytes;  // for the packed block of B, which should stay in L2
  index_t most_vectors;
  struct {
    index_t rows;
    void (*multiply)(const panel_job&);
  } tiles[4];  // by their width in vectors, less one
  void (*pack_panels)(const operand&, index_t, range, range, staging_area&, const packed_panels&);
  void (*load_strip)(const operand&, index_t, range, range, staging_area&, staging_area&,
                     fetched_rows&);
  void (*add)(const float*, float*, index_t);
  const sparse_kernels* sparse;  // or null
  // For integers: which tiles they suit, and the kernels that take the others.
  bool (*suits)(const energy_profile&, const energy_profile&) = nullptr;
  const kernel_set* wider = nullptr;

  void multiply(const panel_job& job) const {
    tiles[ceil_div(job.sums.lines.size(), width) - 1].multiply(job);
  }
};

inline constexpr index_t largest_block_bytes = index_t{512} << 10;

template <class Isa, class Unit, int PerWord, class Packer, int... V>
constexpr kernel_set gather_kernels(std::integer_sequence<int, V...> /*tiles*/) {
  static_assert(Isa::block_bytes <= largest_block_bytes && strip_rows % Isa::width == 0 &&
                ((strip_rows % Unit::tile_rows[V] == 0) && ...));
  return {.width = Isa::width,
          .per_word = PerWord,
          .most_steps = Packer::most_steps,
          .block_bytes = Isa::block_bytes,
          .most_vectors = sizeof...(V),
          .tiles = {{Unit::tile_rows[V], multiply_panel<Isa, Unit, PerWord, V + 1>}...},
          .pack_panels = Packer::pack_panels,
          .load_strip = Packer::load_strip,
          .add = add_sums<Isa>,
          .sparse = sparse_kernels_of<Isa, Unit, PerWord>()};
}

template <class Isa, class Unit, int PerWord, class Packer = packer<Isa, PerWord>>
inline constexpr kernel_set kernels_for = gather_kernels<Isa, Unit, PerWord, Packer>(
    std::make_integer_sequence<int, std::size(Unit::tile_rows)>{});

}  // namespace lowprec::detail::cpu
