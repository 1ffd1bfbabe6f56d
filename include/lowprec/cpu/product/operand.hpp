// The loader: brings rows of an operand, of any type and layout, within reach of the kernels.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "lowprec/cpu/launch.hpp"
#include "lowprec/cpu/product/int16_error.hpp"
#include "lowprec/cpu/product/layout.hpp"
#include "lowprec/cpu/product/lookahead.hpp"
#include "lowprec/ops/cursor.hpp"
#include "lowprec/ops/decoded.hpp"

namespace lowprec::detail::cpu {

// Kernels work in 32-bit words: one float, or two bfloat16 that are neighbours in the sum.
using word = std::uint32_t;
inline constexpr index_t word_bytes = sizeof(word);

// Rows that are fetched together. Every tile's height and register's width divides it.
inline constexpr index_t strip_rows = 48;
// Words in a fetched row. A tile's rows of A then take a quarter to a half of L1.
inline constexpr index_t most_words = 576;

// Room for a register past the end, in an odd number of cache lines so that rows do not compete for
// the same sets.
constexpr index_t padded_row_bytes(index_t bytes) {
  return (round_up(bytes, line_bytes) + line_bytes) | line_bytes;
}

struct alignas(line_bytes) staging_area {
  std::byte bytes[strip_rows * padded_row_bytes(most_words * word_bytes)];
};

// The same run of several rows, to be written to contiguous rows of the kernel's type. Each copy
// is padded with zeros to a whole register.
struct copy_job {
  const void* source;
  const index_t* offsets;
  index_t rows;
  index_t step;
  run part;
  std::byte* target;
  index_t target_stride;
};

template <class Isa, int PerLane, class T, class Packed>
LOWPREC_INLINE inline void copy_register(const T* source, index_t step, int count, Packed* target) {
  if constexpr (PerLane == 2) {
    Isa::template store<word>(target, Isa::load_pairs(source, count), Isa::width);
  } else {
    store_lanes<Isa>(target, gather_lanes<Isa>(source, step, count), Isa::width, exact{});
  }
}

template <class Isa, class Packed, class T>
void copy_run(const copy_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    const copy_job job = shared_job;
    const T* const first = static_cast<const T*>(job.source) + job.part.offset;
    const auto copy_rows = [&]<int PerLane>(std::integral_constant<int, PerLane>,
                                            index_t step) LOWPREC_INLINE {
      for (index_t row = 0; row < job.rows; ++row) {
        const T* source = first + job.offsets[row];
        // Rows are too short and too far apart for the hardware to foresee.
        const T* later = first + job.offsets[smaller(row + 4, job.rows - 1)];
        auto* target = reinterpret_cast<Packed*>(job.target + row * job.target_stride);
        for_each_register<Isa, PerLane>(
            0, job.part.length, [&](index_t i, int count) LOWPREC_INLINE {
              __builtin_prefetch(later + i * step);
              copy_register<Isa, PerLane>(source + i * step, step, count, target + i);
            });
      }
    };
    constexpr int unchanged_per_lane = std::same_as<T, Packed> ? word_bytes / sizeof(T) : 1;
    job.step == 1 ? copy_rows(std::integral_constant<int, unchanged_per_lane>{}, 1)
                  : copy_rows(std::integral_constant<int, 1>{}, job.step);
  });
}

// The same from a decoder, which reads each of its own rows apart.
template <class Isa, class Packed, class Pointer>
void decode_run(const copy_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    const copy_job job = shared_job;
    const auto source = *static_cast<const decoder<Pointer>*>(job.source);
    for (index_t row = 0; row < job.rows; ++row) {
      auto* const target = reinterpret_cast<Packed*>(job.target + row * job.target_stride);
      for (index_t done = 0; done < job.part.length;) {
        const index_t offset = job.part.offset + job.offsets[row] + done * job.step;
        const index_t number = offset / source.grid.columns;
        const index_t column = offset % source.grid.columns;
        const auto reader = source.row(number);
        const auto later = source.row(smaller(number + 4, source.grid.rows - 1));
        const index_t length =
            job.step == 1 ? smaller(job.part.length - done, source.grid.columns - column) : 1;
        for_each_register<Isa>(0, length, [&](index_t i, int count) LOWPREC_INLINE {
          later.prefetch(column + i);
          store_lanes<Isa>(target + done + i, reader.template load<Isa>(column + i, count),
                           Isa::width, exact{});
        });
        done += length;
      }
    }
  });
}

// A stretch of columns that is contiguous in each fetched row.
struct segment {
  index_t column;  // counted from the first one fetched
  index_t length;
  index_t byte_offset;
};

struct fetched_rows {
  const std::byte* rows[strip_rows];
  segment segments[most_words];
  index_t segment_count;
  float scales[strip_rows];  // of rows that hold integers
  energy_profile profile;    // likewise

  bool ends_in_half_a_word() const {
    return segment_count > 0 && segments[segment_count - 1].length % 2 != 0;
  }
};

// What the reader of fetched rows can cope with. The multiples are powers of two.
struct segment_needs {
  index_t column_multiple;
  index_t length_multiple;
  bool skips_gaps;
  bool takes_any_end = false;  // for the segment that ends with the last column
};

// A matrix whose "lines" are the rows of A or the columns of B, and whose "depth" is summed over.
struct operand {
  const layout* shape;
  bool rows_are_lines;    // otherwise the layout's rows are the steps of the sum
  const std::byte* data;  // the elements, or their decoder
  index_t stored_size;    // zero for a decoder, which leaves nothing to prefetch
  index_t packed_size;    // of an element of the kernel's type
  bool is_packed_type;
  void (*copy)(const copy_job&);

  template <class Isa, class Packed, class T>
  static operand of(const T* data, const layout& shape, bool rows_are_lines) {
    return {&shape,
            rows_are_lines,
            reinterpret_cast<const std::byte*>(data),
            sizeof(T),
            sizeof(Packed),
            std::same_as<T, Packed>,
            copy_run<Isa, Packed, T>};
  }

  // `source` outlives the operand.
  template <class Isa, class Packed, class Pointer>
  static operand of(const decoder<Pointer>& source, const layout& shape, bool rows_are_lines) {
    return {&shape,
            rows_are_lines,
            reinterpret_cast<const std::byte*>(&source),
            0,
            sizeof(Packed),
            false,
            decode_run<Isa, Packed, Pointer>};
  }

  bool is_decoded() const { return stored_size == 0; }
  index_t lines() const { return rows_are_lines ? shape->rows() : shape->columns(); }
  index_t depth() const { return rows_are_lines ? shape->columns() : shape->rows(); }

  void prefetch(index_t group, range some_lines, range steps, index_t sums,
                prefetcher& ahead) const {
    if (some_lines.size() == 0 || steps.size() == 0) return;
    ahead.start(data, stored_size,
                rows_are_lines ? shape->locate(group, some_lines, steps)
                               : shape->locate(group, steps, some_lines),
                sums);
  }

  // Points at a block of the layout where it lies if that will do, or else at a converted copy.
  // Pointers past the last row repeat it, so that a tile may run over the edge.
  void fetch(index_t group, range rows, range columns, segment_needs needs, staging_area& staging,
             fetched_rows& fetched) const {
    const band& owner = shape->band_of(rows.begin);
    if (rows.end > owner.rows.end || !find_segments(owner, columns, needs, fetched)) {
      fetched.segments[0] = {0, round_up(columns.size(), needs.length_multiple), 0};
      fetched.segment_count = 1;
      stage(group, rows, columns, true, staging, fetched);
    } else if (!point_at_source(group, owner, rows, staging, fetched)) {
      stage(group, rows, columns, false, staging, fetched);
    }
    std::fill(fetched.rows + rows.size(), fetched.rows + strip_rows, fetched.rows[rows.size() - 1]);
  }

  // Copies a block. `target_stride` is a padded one.
  void copy_block(index_t group, range rows, range columns, bool zeroes_gaps, std::byte* target,
                  index_t target_stride) const {
    shape->for_each_piece(rows, strip_rows, [&](const band& owner, range piece) {
      index_t offsets[strip_rows];
      owner.list_offsets(piece, offsets);
      std::byte* first = target + (piece.begin - rows.begin) * target_stride;

      index_t covered = 0;
      shape->for_each_run(owner, columns, [&](const run& part) { covered += part.length; });
      const bool ends_in_half_a_word = columns.size() * packed_size % word_bytes != 0;
      if (zeroes_gaps && (covered < columns.size() || ends_in_half_a_word)) {
        std::memset(first, 0, static_cast<std::size_t>(piece.size() * target_stride));
      }
      shape->for_each_run(owner, columns, [&](run part) {
        part.offset += group * shape->per_group().offset;
        copy({data, offsets, piece.size(), shape->step(), part,
              first + (part.column - columns.begin) * packed_size, target_stride});
      });
    });
  }

 private:
  // Lists the band's runs with their offsets in the source, and says whether the reader copes.
  bool find_segments(const band& owner, range columns, segment_needs needs,
                     fetched_rows& fetched) const {
    bool suits = true;
    index_t covered = 0;
    fetched.segment_count = 0;
    shape->for_each_run(owner, columns, [&](const run& part) {
      const index_t column = part.column - columns.begin;
      const bool may_end = (part.length & (needs.length_multiple - 1)) == 0 ||
                           (needs.takes_any_end && part.column + part.length == columns.end);
      suits = suits && (column & (needs.column_multiple - 1)) == 0 && may_end;
      if (!suits) return;
      fetched.segments[fetched.segment_count++] = {column, part.length, part.offset * packed_size};
      covered += part.length;
    });
    return suits && (covered == columns.size() || needs.skips_gaps);
  }

  // Points into the source, or into a converted copy of the stretch of it that holds these rows.
  // Patches overlap, so that stretch is several times shorter than they are together.
  bool point_at_source(index_t group, const band& owner, range rows, staging_area& staging,
                       fetched_rows& fetched) const {
    if (shape->step() != 1 || fetched.segment_count == 0) return false;
    if (!is_packed_type && !shape->lies_in_dense_memory()) return false;
    index_t origin = group * shape->per_group().offset;
    const std::byte* base = data;

    if (!is_packed_type) {
      segment* const segments = fetched.segments;
      index_t row_length = 0;
      for (index_t s = 0; s < fetched.segment_count; ++s) row_length += segments[s].length;
      // In dense memory, offsets grow along both axes.
      const index_t skipped = segments[0].byte_offset;
      const segment& last = segments[fetched.segment_count - 1];
      const index_t first = owner.offset_of(rows.begin);
      const index_t length = owner.offset_of(rows.end - 1) - first +
                             (last.byte_offset - skipped) / packed_size + last.length;
      if (length >= rows.size() * row_length) return false;

      origin += skipped / packed_size;
      copy({data, &first, 1, 1, {0, length, origin}, staging.bytes, 0});
      for (index_t s = 0; s < fetched.segment_count; ++s) segments[s].byte_offset -= skipped;
      base = staging.bytes;
      origin = -first;
    }
    owner.for_each_row(rows,
                       [&, size = packed_size](index_t i, index_t offset, index_t /*number*/) {
                         fetched.rows[i] = base + (origin + offset) * size;
                       });
    return true;
  }

  void stage(index_t group, range rows, range columns, bool zeroes_gaps, staging_area& staging,
             fetched_rows& fetched) const {
    const index_t stride = padded_row_bytes(columns.size() * packed_size);
    copy_block(group, rows, columns, zeroes_gaps, staging.bytes, stride);
    for (index_t i = 0; i < rows.size(); ++i) fetched.rows[i] = staging.bytes + i * stride;
    for (index_t s = 0; s < fetched.segment_count; ++s) {
      fetched.segments[s].byte_offset = fetched.segments[s].column * packed_size;
    }
  }
};

}  // namespace lowprec::detail::cpu
