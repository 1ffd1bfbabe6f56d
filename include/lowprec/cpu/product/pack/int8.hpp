// The packers of `block_int8`: they rotate a micro-panel of an operand, and scale each of its lines
// to int8.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "lowprec/cpu/product/gemm/micro_kernel.hpp"
#include "lowprec/cpu/product/pack/floats.hpp"
#include "lowprec/cpu/product/pack/integer_scale.hpp"
#include "lowprec/cpu/product/pack/rotation.hpp"

namespace lowprec::detail::cpu {

template <class Lanes>
using int8_scale = integer_scale<Lanes, 127>;

// A's scales carry this much of the rotations' gain and B's the rest, so that neither overflows.
inline constexpr float a_gain = 8;

// The floats of the largest micro-panel, whether its rows are lines or steps.
struct alignas(line_bytes) int8_staging {
  static constexpr index_t as_lines = max_nr * padded_row_bytes(max_filter_block * dword_bytes);
  static constexpr index_t as_steps = max_filter_block * padded_row_bytes(max_nr * dword_bytes);
  std::byte bytes[std::max(as_lines, as_steps)];
  // A micro-panel on its way to memory that threads share.
  alignas(line_bytes) std::byte micro_panel[max_nr * (2 * dword_bytes + int8_block)];
};

// Some rows of an operand's layout, with zeros up to `padded_rows` by `padded_columns`: where they
// lie if the rotation can read that, or else as floats in `staging`.
inline source_rows rows_to_rotate(const operand& source, index_t group, range rows, range columns,
                                  index_t padded_rows, index_t padded_columns, bool reads_bfloat16,
                                  int8_staging& staging) {
  const layout& shape = *source.shape;
  const band& owner = shape.band_of(rows.begin);
  if ((source.is_packed_type || (source.is_bfloat16 && reads_bfloat16)) && shape.step == 1 &&
      padded_rows == rows.size() && owner.spaces_evenly(rows)) {
    run last{};
    shape.for_each_run(owner, columns, [&](const run& part) { last = part; });
    if (last.length == padded_columns) {
      const index_t first =
          group * shape.per_group.offset + owner.offset_of(rows.begin) + last.offset;
      return {source.data + first * source.stored_size,
              owner.offsets.strides[2] * source.stored_size, source.is_packed_type};
    }
  }
  const index_t stride = padded_row_bytes(padded_columns * dword_bytes);
  const index_t written = padded_columns == columns.size() ? rows.size() : 0;
  std::fill(staging.bytes + written * stride, staging.bytes + padded_rows * stride, std::byte{});
  source.copy_block(group, rows, columns, true, staging.bytes, stride);
  return {staging.bytes, stride, true};
}

// Only filters take the smaller rotation. They are few, so they are widened to spare two kernels.
constexpr bool rotates_bfloat16(int size) { return size == rotation_size; }

// Some lines of one micro-panel. int8_matrix.hpp has the layout.
struct int8_pack_job {
  source_rows source;
  bool is_k_major;
  index_t lines;
  index_t steps;
  index_t depth;  // with the zeros that complete the last rotation
  bool is_b;
  index_t nr;
  float offset;  // added to each integer
  dword* dwords;
  float* scales;
};

template <class Isa>
class int8_packer {
  using lanes = typename Isa::f32;
  using bits = typename Isa::u32;
  static constexpr int width = Isa::width;
  static constexpr index_t row_dwords = int8_block / dword_bytes;

 public:
  // `Size` is that of the rotation.
  template <int Size, bool HasNarrowSums = false>
  static void pack(const int8_pack_job& job) {
    alignas(line_bytes) float rotated[width * max_filter_block];
    alignas(line_bytes) dword steps[width * row_dwords];
    alignas(line_bytes) float inverses[width];
    const float gain = job.is_b ? rotation_gain(Size) / a_gain : a_gain;
    auto rotate_lines = job.is_k_major ? rotate<float, Size, true> : rotate<float, Size, false>;
    if constexpr (rotates_bfloat16(Size)) {
      if (!job.source.holds_floats)
        rotate_lines =
            job.is_k_major ? rotate<bfloat16, Size, true> : rotate<bfloat16, Size, false>;
    }
    for (index_t line = 0; line < job.lines; line += width) {
      dword* const target = job.dwords + (job.is_b ? line : line * row_dwords);
      rotate_lines(job, line, rotated, gain, inverses);
      if constexpr (HasNarrowSums) bound_narrow_sums(job, rotated, job.scales + line, inverses);
      round_steps(job, rotated, inverses, job.is_b ? target : steps, job.is_b ? job.nr : width);
      if (!job.is_b) steps_to_rows(steps, job.depth / dword_bytes, target);
    }
  }

  // Rotates pixels into `target`, writes the largest magnitude of each, and returns that of all.
  static dword rotate_pixels(const source_rows& source, index_t pixels, index_t channels,
                             float* target, dword* largest) {
    dword of_all = 0;
    const auto rotate = [&]<class T>(T /*type*/) {
      Isa::run([=, &of_all]() LOWPREC_INLINE {
        bits most = 0U;
        for (index_t first = 0; first < pixels; first += width) {
          const auto count = static_cast<int>(smaller(pixels - first, width));
          const bits of_each = rotation<Isa, pixel_rotation_size>::template in_rows<T>(
              source, first, count, channels, target + first * channels);
          Isa::template store<dword>(largest + first, of_each, count);
          most = lane::max(most, of_each);
        }
        of_all = fold_lanes<Isa>(most, maximum{});
      });
    };
    source.holds_floats ? rotate(float{}) : rotate(bfloat16{});
    return of_all;
  }

  // Gathers rotated floats into a row of int8. `parts` are those of the floats' int8 copy.
  static void round_segments(const float* source, std::span<const segment> parts, float inverse,
                             float offset, std::byte* target) {
    Isa::run([=]() LOWPREC_INLINE {
      for (const segment part : parts)
        round_run(source + part.byte_offset, part.length, inverse, offset, target + part.column);
    });
  }

 private:
  template <class T, int Size, bool KMajor>
  static void rotate(const int8_pack_job& shared_job, index_t first_line, float* rotated,
                     float gain, float* inverses) {
    Isa::run([=, &shared_job]() LOWPREC_INLINE {
      const int8_pack_job job = shared_job;
      const auto count = static_cast<int>(smaller(job.lines - first_line, width));
      bits largest;
      if constexpr (KMajor) {
        largest =
            rotation<Isa, Size>::template of_rows<T>(job.source, first_line, job.depth, rotated);
      } else {
        largest = rotation<Isa, Size>::template of_columns<T>(job.source, first_line, count,
                                                              job.steps, rotated);
      }
      const int8_scale<lanes> scale(largest);
      store_lanes<Isa>(job.scales + first_line, scale.value * gain);
      store_lanes<Isa>(inverses, scale.inverse);
    });
  }

  // Coarsens the scales as far as narrow_kernel.hpp needs. Within a run, one sum takes the first
  // two bytes of each dword, and another the last two. After the rotation the values are about
  // normal, so this costs under half a bit.
  static void bound_narrow_sums(const int8_pack_job& job, const float* rotated, float* scales,
                                float* inverses) {
    // 181 * 181 fits 16 bits, and rounding adds at most 4 to the norm of 16 terms. A lone outlier
    // rotates into terms of one size, and with this limit they are integers.
    constexpr float max_norm = 4 * 44;
    // The instruction saturates at 255 * 128, for two bytes of A and a pair of B.
    constexpr float max_pair = 128 - 2;
    static_assert(narrow_run == 2 * 16);
    Isa::run([=, depth = job.depth, is_b = job.is_b]() LOWPREC_INLINE {
      const lanes inverse = load_lanes<Isa>(inverses);
      lanes most_squares = 0.0F;
      lanes most_in_pair = 0.0F;
      for (index_t k = 0; k < depth; k += narrow_run) {
        lanes squares[4] = {0.0F, 0.0F, 0.0F, 0.0F};
        unroll<narrow_run / 2>([&](int pair) LOWPREC_INLINE {
          const auto at = [&](int position) LOWPREC_INLINE {
            const index_t result = k + rotation<Isa, rotation_size>::result_at(position);
            return load_lanes<Isa>(rotated + result * width) * inverse;
          };
          const lanes first = at(2 * pair);
          const lanes second = at(2 * pair + 1);
          squares[pair % 4] = squares[pair % 4] + lane::mul_add(first, first, second * second);
          if (is_b) most_in_pair = lane::max(most_in_pair, lane::abs(first) + lane::abs(second));
        });
        most_squares =
            lane::max(most_squares, lane::max(squares[0] + squares[2], squares[1] + squares[3]));
      }
      const lanes excess = lane::max(
          lane::max(lane::sqrt(most_squares) * (1 / max_norm), most_in_pair * (1 / max_pair)),
          1.0F);
      store_lanes<Isa>(scales, load_lanes<Isa>(scales) * excess);
      store_lanes<Isa>(inverses, inverse / excess);
    });
  }

  LOWPREC_INLINE static void round_run(const float* source, index_t length, const lanes& inverse,
                                       float offset, std::byte* target) {
    for (index_t k = 0; k < length; k += pixel_rotation_size) {
      unroll<pixel_rotation_size / width>([&](int i) LOWPREC_INLINE {
        Isa::template store<std::uint8_t>(
            target + k + i * width,
            low_integers(load_lanes<Isa>(source + k + i * width), inverse, offset) & 0xffU, width);
      });
    }
  }

  // Lines past the last keep integers that mean nothing.
  static void round_steps(const int8_pack_job& job, const float* rotated, const float* inverses,
                          dword* target, index_t stride) {
    // Each integer is rounded with 128 more, so that it fills one byte of its float and leaves the
    // others constant. Then no mask is needed, and one constant takes back what is not wanted.
    constexpr auto constant = std::bit_cast<dword>(rounding_shift);
    const dword excess = constant ^ constant << 8U ^ (job.offset > 0 ? 0 : 0x80808080U);
    Isa::run([=, depth = job.depth]() LOWPREC_INLINE {
      const lanes inverse = load_lanes<Isa>(inverses);
      for (index_t k = 0; k < depth; k += 2 * width) {
        unroll<width / 2>([&](int step) LOWPREC_INLINE {
          bits four = excess;
          unroll<4>([&](int i) LOWPREC_INLINE {
            const index_t result = k + rotation<Isa, rotation_size>::result_at(4 * step + i);
            four = four ^ low_integers(load_lanes<Isa>(rotated + result * width), inverse, 128)
                              << 8 * i;
          });
          Isa::template store<dword>(target + (k / 4 + step) * stride, four, width);
        });
      }
    });
  }

  // In whole squares.
  static void steps_to_rows(const dword* steps, index_t count, dword* rows) {
    Isa::run([=]() LOWPREC_INLINE {
      for (index_t step = 0; step < count; step += width) {
        store_transposed<Isa>(
            [&](int i) LOWPREC_INLINE {
              return Isa::template load<dword>(steps + (step + i) * width, width);
            },
            rows + step, row_dwords);
      }
    });
  }
};

// Where the unit needs A unsigned, A gets 128 more, and each sum starts at -128 times B's total.
template <class Unit>
void find_compensation(const dword* micro_panel, index_t lines, index_t depth, index_t nr,
                       dword* compensation) {
  using bits = typename Unit::u32;
  Unit::run([=]() LOWPREC_INLINE {
    constexpr int chains = 4;
    for (index_t line = 0; line < lines; line += Unit::width) {
      bits totals[chains] = {0U, 0U, 0U, 0U};
      for (index_t step = 0; step < depth / dword_bytes; step += chains) {
        unroll<chains>([&](int i) LOWPREC_INLINE {
          totals[i] = Unit::dot(
              0x80808080U,
              Unit::template load<dword>(micro_panel + (step + i) * nr + line, Unit::width),
              totals[i]);
        });
      }
      Unit::template store<dword>(compensation + line,
                                  bits(0U) - (totals[0] + totals[1] + totals[2] + totals[3]),
                                  Unit::width);
    }
  });
}

// How a unit wants its operands quantised.
struct int8_kernels {
  int lanes = 0;
  int rotation = rotation_size;
  void (*pack)(const int8_pack_job&) = nullptr;
  void (*find_compensation)(const dword*, index_t, index_t, index_t, dword*) = nullptr;
  float a_offset = 0;  // its zero point
  // Only a convolution sets these, so that other programs do not compile them.
  dword (*rotate_pixels)(const source_rows&, index_t, index_t, float*, dword*) = nullptr;
  void (*round_segments)(const float*, std::span<const segment>, float, float,
                         std::byte*) = nullptr;
};

}  // namespace lowprec::detail::cpu
