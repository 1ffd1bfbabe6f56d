// The packers of `block_int16`. They pack floats first, and then scale each line of the block to
// integers, two in a dword.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

#include "lowprec/cpu/product/fold.hpp"
#include "lowprec/cpu/product/pack/floats.hpp"
#include "lowprec/cpu/product/pack/integer_scale.hpp"
#include "lowprec/cpu/scratch.hpp"

namespace lowprec::detail::cpu {

template <class Isa>
class int16_packer {
  using floats = packer<Isa, 1, 100>;
  using bits = typename Isa::u32;
  using int16_scale = integer_scale<typename Isa::f32, largest_int16>;
  static constexpr index_t width = Isa::width;

 public:
  static void pack_b(const operand& b, index_t group, range lines, range depth,
                     staging_area& staging, const packed_panels& target) {
    // As many as fit, in panels of one register.
    constexpr index_t max_together = 96;
    const index_t together = max_together / target.nr * target.nr;
    static_assert(max_together * int16_block * dword_bytes <= index_t{sizeof(staging_area)});
    const thread_scratch<staging_area> buffer;
    const packed_panels wide{reinterpret_cast<dword*>(buffer->bytes), width, int16_block * width};
    for (index_t line = lines.begin; line < lines.end; line += together) {
      const range some = lines.piece(line, together);
      floats::pack_b(b, group, some, depth, staging, wide);
      for (index_t i = 0; i < some.size(); i += width) {
        const index_t first = line - lines.begin + i;
        narrow_panel(wide.at(i, 0), depth.size(), target.at(first, 0), target.nr,
                     target.scales + first);
      }
      for (index_t i = 0; i < some.size(); i += target.nr) {
        const index_t first = line - lines.begin + i;
        profile_panel(wide.at(i, 0), ceil_div(smaller(some.size() - i, target.nr), width),
                      depth.size(), target.scales + first, target.profiles[first / target.nr]);
      }
    }
  }

  static void pack_a(const operand& a, index_t group, range lines, range depth,
                     staging_area& staging, staging_area& buffer, fetched_rows& a_panel) {
    const thread_scratch<staging_area> wide;
    floats::pack_a(a, group, lines, depth, staging, *wide, a_panel);
    constexpr index_t stride = padded_row_bytes(int16_block * 2);
    const bool has_gaps = narrow_rows(a_panel, lines.size(), depth.size(), buffer.bytes, stride);
    a_panel.list_panel(buffer.bytes, stride, lines.size());
    has_gaps ? a_panel.place_by_column(2) : a_panel.set_one_segment(round_up(depth.size(), 2));
  }

 private:
  LOWPREC_INLINE static bits integers(const typename Isa::f32& values,
                                      const typename Isa::f32& inverse) {
    return low_integers(values, inverse) & 0xffffU;
  }

  LOWPREC_INLINE static bits magnitudes(const void* source, int count = width) {
    return Isa::template load<dword>(source, count) & 0x7fffffffU;
  }

  static void narrow_panel(const dword* source, index_t depth, dword* target, index_t stride,
                           float* scales) {
    Isa::run([=]() LOWPREC_INLINE {
      bits largest = 0U;
      for (index_t k = 0; k < depth; ++k)
        largest = lane::max(largest, magnitudes(source + k * width));
      const int16_scale scale(largest);
      store_lanes<Isa>(scales, scale.value);
      const auto step = [&](index_t k) LOWPREC_INLINE {
        return integers(lane::from_bits(Isa::template load<dword>(source + k * width, width)),
                        scale.inverse);
      };
      for (index_t k = 0; k < depth; k += 2) {
        Isa::template store<dword>(target + k / 2 * stride,
                                   k + 1 < depth ? step(k) | step(k + 1) << 16 : step(k), width);
      }
    });
  }

  // `source` has `vectors` panels of one register.
  static void profile_panel(const dword* source, index_t vectors, index_t depth,
                            const float* scales, energy_profile& profile) {
    profile.clear();
    Isa::run([&, source, vectors, depth]() LOWPREC_INLINE {
      for (index_t k = 0; k < depth; k += width) {
        typename Isa::f32 squares[width];
        unroll<width>([&](int i) LOWPREC_INLINE { squares[i] = FLT_MIN; });
        for (index_t v = 0; v < vectors; ++v) {
          unroll<width>([&](int i) LOWPREC_INLINE {
            if (k + i >= depth) return;
            const auto x = lane::from_bits(
                Isa::template load<dword>(source + (v * int16_block + k + i) * width, width));
            squares[i] = lane::mul_add(x, x, squares[i]);
          });
        }
        store_lanes<Isa>(profile.energy + k, fold_together<Isa, width>(squares, plus{}));
      }
      profile.normalize<Isa>(scales, vectors * width, depth);
    });
  }

  // Rows are short, so several share the loops, the folding and the division.
  static constexpr int rows_together = 4;

  LOWPREC_INLINE static void narrow_together(const std::byte* const* rows,
                                             std::span<const segment> parts, std::byte* target,
                                             index_t stride, float* scales, float* energy) {
    const std::byte* sources[rows_together];
    bits largest[rows_together];
    unroll<rows_together>([&](int i) LOWPREC_INLINE { sources[i] = rows[i], largest[i] = 0U; });
    const auto each_register = [&](const auto& f) LOWPREC_INLINE {
      for (const segment part : parts) {
        for_each_register<Isa>(0, part.length, [&](index_t k, int count) LOWPREC_INLINE {
          f(part.byte_offset + k * dword_bytes, part.column + k, count);
        });
      }
    };
    each_register([&](index_t offset, index_t column, int count) LOWPREC_INLINE {
      auto squares = load_lanes<Isa>(energy + column);
      unroll<rows_together>([&](int i) LOWPREC_INLINE {
        const bits size = magnitudes(sources[i] + offset, count);
        largest[i] = lane::max(largest[i], size);
        squares = lane::mul_add(lane::from_bits(size), lane::from_bits(size), squares);
      });
      store_lanes<Isa>(energy + column, squares);
    });

    const int16_scale scale(fold_together<Isa, rows_together>(largest, maximum{}));
    float shares[2][width];
    store_lanes<Isa>(shares[0], scale.value);
    store_lanes<Isa>(shares[1], scale.inverse);
    typename Isa::f32 inverses[rows_together];
    unroll<rows_together>([&](int i) LOWPREC_INLINE {
      scales[i] = shares[0][i * width / rows_together];
      inverses[i] = shares[1][i * width / rows_together];
    });
    each_register([&](index_t offset, index_t column, int count) LOWPREC_INLINE {
      unroll<rows_together>([&](int i) LOWPREC_INLINE {
        const auto values = lane::from_bits(Isa::template load<dword>(sources[i] + offset, count));
        Isa::template store<std::uint16_t>(target + i * stride + 2 * column,
                                           integers(values, inverses[i]), width);
      });
    });
  }

  // Each segment goes to its own columns. Returns whether the gaps between them may be skipped, and
  // otherwise fills them with zeros.
  static bool narrow_rows(fetched_rows& a_panel, index_t rows, index_t depth, std::byte* target,
                          index_t stride) {
    const std::span<const segment> parts = a_panel.parts();
    const bool has_whole_dwords = std::all_of(parts.begin(), parts.end(), [](const segment& part) {
      return (part.column | part.length) % 2 == 0;
    });
    if (!has_whole_dwords) std::memset(target, 0, static_cast<std::size_t>(rows * stride));

    a_panel.profile.clear();
    Isa::run([&a_panel, parts, rows, depth, target, stride]() LOWPREC_INLINE {
      for (index_t row = 0; row < rows; row += rows_together)
        narrow_together(a_panel.rows + row, parts, target + row * stride, stride,
                        a_panel.scales + row, a_panel.profile.energy);
      a_panel.profile.normalize<Isa>(a_panel.scales, round_up(rows, rows_together), depth);
    });
    return has_whole_dwords && a_panel.covered() < depth;
  }
};

}  // namespace lowprec::detail::cpu
