// Gives kernels pointers to rows of an operand: in place, or converted into a staging buffer.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstring>
#include <span>

#include "lowprec/cpu/product/pack/convert.hpp"
#include "lowprec/cpu/product/pack/int16_error.hpp"
#include "lowprec/cpu/product/prefetch.hpp"

namespace lowprec::detail::cpu {

// A stretch of columns that is contiguous in each fetched row.
struct segment {
  index_t column;  // counted from the first one fetched
  index_t length;
  index_t byte_offset;
};

inline bool ends_in_half_a_dword(std::span<const segment> segments) {
  return !segments.empty() && segments.back().length % 2 != 0;
}

// `count` pointers `stride` apart, and then `repeats` of the last.
template <class Byte>
void list_evenly(Byte* first, index_t stride, index_t count, index_t repeats, Byte** list) {
  index_t i = 0;
  for (; i + 2 <= count; i += 2)
    list[i] = first + i * stride, list[i + 1] = first + (i + 1) * stride;
  for (; i < count + repeats; ++i) list[i] = first + smaller(i, count - 1) * stride;
}

struct fetched_rows {
  const std::byte* rows[a_panel_rows];
  segment segments[max_kc_dwords];
  index_t segment_count;
  index_t step_bytes = dword_bytes;  // from one dword of a row to its next
  float scales[a_panel_rows];        // of rows that hold integers
  energy_profile profile;            // likewise

  std::span<const segment> parts() const {
    return {segments, static_cast<std::size_t>(segment_count)};
  }
  index_t covered() const {
    index_t columns = 0;
    for (const segment& part : parts()) columns += part.length;
    return columns;
  }
  // For a copy, in which each segment lies at its own columns.
  void place_by_column(index_t element_bytes) {
    for (index_t s = 0; s < segment_count; ++s)
      segments[s].byte_offset = segments[s].column * element_bytes;
  }
  void list_panel(const std::byte* first, index_t stride, index_t count) {
    list_evenly(first, stride, count, a_panel_rows - count, rows);
  }
  void set_one_segment(index_t length) { segments[0] = {0, length, 0}, segment_count = 1; }
};

// What a kernel requires of the segments that it reads. The multiples are powers of two.
struct segment_needs {
  index_t column_multiple;
  index_t length_multiple;
  bool skips_gaps;
  bool takes_any_end = false;  // for the segment that ends with the last column
};

// A or B. Code that serves both says "lines" for the rows of A or the columns of B, "depth" for k,
// and "step" for an index along k.
struct operand {
  const std::byte* data;  // the elements, or their decoder
  index_t stored_size;    // zero for a decoder, which leaves nothing to prefetch
  bool is_float;
  bool is_bfloat16;
  copy_function (*copy_for)(const unit&, packed_type);

  // `bind` sets these, once there is a plan.
  const layout* shape = nullptr;
  bool is_k_major = true;  // a row of the layout runs along k; otherwise it is one step of k
  bool is_packed_type = false;
  index_t packed_size = 0;  // of an element of the kernel's type
  copy_function copy = nullptr;

  template <class Dispatch, class T>
  static operand of(const T* elements) {
    return {reinterpret_cast<const std::byte*>(elements), sizeof(T), std::same_as<T, float>,
            std::same_as<T, bfloat16>, copy_kernel<Dispatch, T>};
  }

  // `source` outlives the result.
  template <class Dispatch, class Decoder>
  requires is_decoder<Decoder>
  static operand of(const Decoder& source) {
    return {reinterpret_cast<const std::byte*>(&source), 0, false, false,
            copy_kernel<Dispatch, Decoder>};
  }

  void bind(const unit& chosen, packed_type target, const layout& matrix, bool rows_run_along_k) {
    shape = &matrix;
    is_k_major = rows_run_along_k;
    is_packed_type = target == packed_type::bf16 ? is_bfloat16 : is_float;
    packed_size = target == packed_type::bf16 ? 2 : 4;
    copy = copy_for(chosen, target);
  }

  bool is_decoded() const { return stored_size == 0; }
  index_t lines() const { return is_k_major ? shape->rows() : shape->columns; }
  index_t depth() const { return is_k_major ? shape->columns : shape->rows(); }

  void prefetch(index_t group, range some_lines, range steps, index_t sums,
                prefetcher& ahead) const {
    if (some_lines.size() == 0 || steps.size() == 0) return;
    ahead.start(data, stored_size,
                is_k_major ? shape->locate(group, some_lines, steps)
                           : shape->locate(group, steps, some_lines),
                sums);
  }

  // Points at a block of the layout where it lies if that will do, or else at a converted copy.
  // Pointers past the last row repeat it, so that a tile may run over the edge.
  void fetch(index_t group, range rows, range columns, segment_needs needs, staging_area& staging,
             fetched_rows& fetched) const {
    const band& owner = shape->band_of(rows.begin);
    if (rows.end > owner.rows.end || !find_segments(owner, columns, needs, fetched)) {
      fetched.set_one_segment(round_up(columns.size(), needs.length_multiple));
      copy_to_staging(group, rows, columns, true, staging, fetched);
    } else if (!point_at_source(group, owner, rows, staging, fetched)) {
      copy_to_staging(group, rows, columns, false, staging, fetched);
    }
    std::fill(fetched.rows + rows.size(), fetched.rows + a_panel_rows,
              fetched.rows[rows.size() - 1]);
  }

  // Copies a block. `target_stride` is a padded one.
  void copy_block(index_t group, range rows, range columns, bool zeroes_gaps, std::byte* target,
                  index_t target_stride) const {
    shape->for_each_piece(rows, a_panel_rows, [&](const band& owner, range piece) {
      index_t offsets[a_panel_rows];
      owner.for_each_row(
          piece, [&](index_t i, index_t offset, index_t /*number*/) { offsets[i] = offset; });
      std::byte* first = target + (piece.begin - rows.begin) * target_stride;

      index_t covered = 0;
      shape->for_each_run(owner, columns, [&](const run& part) { covered += part.length; });
      const bool has_half_dword = columns.size() * packed_size % dword_bytes != 0;
      if (zeroes_gaps && (covered < columns.size() || has_half_dword)) {
        std::memset(first, 0, static_cast<std::size_t>(piece.size() * target_stride));
      }
      shape->for_each_run(owner, columns, [&](run part) {
        part.offset += group * shape->per_group.offset;
        copy({data, offsets, piece.size(), shape->step, part,
              first + (part.column - columns.begin) * packed_size, target_stride});
      });
    });
  }

 private:
  // Lists the band's runs with their offsets in the source, and says whether they meet `needs`.
  bool find_segments(const band& owner, range columns, segment_needs needs,
                     fetched_rows& fetched) const {
    bool suits = true;
    fetched.segment_count = 0;
    shape->for_each_run(owner, columns, [&](const run& part) {
      const index_t column = part.column - columns.begin;
      const bool may_end = (part.length & (needs.length_multiple - 1)) == 0 ||
                           (needs.takes_any_end && part.column + part.length == columns.end);
      suits = suits && (column & (needs.column_multiple - 1)) == 0 && may_end;
      if (!suits) return;
      fetched.segments[fetched.segment_count++] = {column, part.length, part.offset * packed_size};
    });
    return suits && (needs.skips_gaps || fetched.covered() == columns.size());
  }

  // Points into the source, or into a converted copy of the stretch of it that holds these rows.
  // Patches overlap, so that stretch is several times shorter than they are together.
  bool point_at_source(index_t group, const band& owner, range rows, staging_area& staging,
                       fetched_rows& fetched) const {
    if (shape->step != 1 || fetched.segment_count == 0) return false;
    if (!is_packed_type && !shape->lies_in_dense_memory) return false;
    index_t origin = group * shape->per_group.offset;
    const std::byte* base = data;

    if (!is_packed_type) {
      segment* const segments = fetched.segments;
      // In dense memory, offsets grow along both axes.
      const index_t skipped = segments[0].byte_offset;
      const segment& last = segments[fetched.segment_count - 1];
      const index_t first = owner.offset_of(rows.begin);
      const index_t length = owner.offset_of(rows.end - 1) - first +
                             (last.byte_offset - skipped) / packed_size + last.length;
      if (length >= rows.size() * fetched.covered()) return false;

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

  void copy_to_staging(index_t group, range rows, range columns, bool zeroes_gaps,
                       staging_area& staging, fetched_rows& fetched) const {
    const index_t stride = padded_row_bytes(columns.size() * packed_size);
    copy_block(group, rows, columns, zeroes_gaps, staging.bytes, stride);
    list_evenly<const std::byte>(staging.bytes, stride, rows.size(), 0, fetched.rows);
    fetched.place_by_column(packed_size);
  }
};

}  // namespace lowprec::detail::cpu
