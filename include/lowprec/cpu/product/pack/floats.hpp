// The packers: rearrange fetched rows into the order that the micro-kernel reads.
// They see only dwords, so they are compiled once for all element types.
#pragma once

#include <algorithm>
#include <bit>
#include <type_traits>

#include "lowprec/core/unroll.hpp"
#include "lowprec/cpu/product/pack/operand.hpp"

namespace lowprec::detail::cpu {

// A block of B: panels of `nr` lines, each holding one row of dwords per step.
struct packed_panels {
  dword* dwords;
  index_t nr;
  index_t panel_dwords;
  float* scales = nullptr;             // of lines that hold integers
  energy_profile* profiles = nullptr;  // of such panels

  dword* at(index_t line, index_t step) const {
    return dwords + line / nr * panel_dwords + step * nr + line % nr;
  }
};

// Reads a square of dwords with `load(row)` and writes its transpose. Each round combines the rows
// whose numbers differ in one bit.
template <class Isa, class Load>
LOWPREC_INLINE inline void store_transposed(const Load& load, dword* target, index_t stride) {
  constexpr int size = Isa::width;
  using bits = typename Isa::u32;
  bits rows[size];
  const auto round = [&](int distance, const auto& combine) LOWPREC_INLINE {
    unroll<size>([&](int i) LOWPREC_INLINE {
      if ((i & distance) == 0) combine(rows[i], rows[i | distance]);
    });
  };
  unroll<size>([&](int i) LOWPREC_INLINE { rows[i] = load(i); });
  if constexpr (requires { &Isa::unzip_quads; }) {
    const auto zip = [](bits& a, bits& b) LOWPREC_INLINE { Isa::zip_within_quads(a, b); };
    const auto unzip = [](bits& a, bits& b) LOWPREC_INLINE { Isa::unzip_quads(a, b); };
    round(2, zip), round(1, zip), round(4, unzip);
    if constexpr (size > 8) round(8, unzip);
  } else {
    unroll<std::countr_zero(unsigned{size})>([&](int i) LOWPREC_INLINE {
      round(size / 2 >> i, [](bits& a, bits& b) LOWPREC_INLINE { Isa::zip(a, b, a, b); });
    });
  }
  unroll<size>([&](int i) LOWPREC_INLINE {
    Isa::template store<dword>(target + i * stride, rows[i], size);
  });
}

// As `zip`, for 16-bit words.
template <class Isa>
LOWPREC_INLINE inline void zip_words(const typename Isa::u32& a, const typename Isa::u32& b,
                                     typename Isa::u32& low, typename Isa::u32& high) {
  if constexpr (requires { &Isa::zip_words; }) {
    Isa::zip_words(a, b, low, high);
  } else {
    Isa::zip((a & 0xffffU) | b << 16, a >> 16 | (b & 0xffff0000U), low, high);
  }
}

// Lane `i` pairs element `i` of `low` with that of `high`. Both hold bfloat16.
template <class Isa>
LOWPREC_INLINE inline typename Isa::u32 load_zipped(const void* low, const void* high, int count) {
  if constexpr (requires { &Isa::load_zipped; }) {
    return Isa::load_zipped(low, high, count);
  } else {
    return Isa::template load<std::uint16_t>(low, count) |
           lane::to_bits(load_lanes<Isa>(static_cast<const bfloat16*>(high), count));
  }
}

// Makes the dwords of one step from its `Kr` rows, for the `count` lines from `line` on, which fit
// `Kr` registers. Calls `f(line, dwords)` for each. A null `last` stands for zeros.
template <class Isa, int Kr, class Last, class F>
LOWPREC_INLINE inline void interleave_rows(const std::byte* first, [[maybe_unused]] Last last,
                                           index_t line, int count, const F& f) {
  if constexpr (Kr == 1) {
    f(line, Isa::template load<dword>(first + line * dword_bytes, count));
  } else {
    typename Isa::u32 second = 0U;
    if constexpr (std::is_pointer_v<Last>) second = Isa::load_pairs(last + 2 * line, count);
    typename Isa::u32 low;
    typename Isa::u32 high;
    zip_words<Isa>(Isa::load_pairs(first + 2 * line, count), second, low, high);
    f(line, low);
    if (count > Isa::width) f(line + Isa::width, high);
  }
}

// `Kr` elements, neighbours in the sum, make a dword. A's rows are contiguous wherever at most
// `SparsePercent` of it is nonzero, because the sparse kernels need that.
template <class Isa, int Kr, int SparsePercent>
class packer {
  using bits = typename Isa::u32;

 public:
  // Packs a block of B.
  static void pack_b(const operand& b, index_t group, range lines, range depth,
                     staging_area& staging, const packed_panels& target) {
    fetched_rows fetched;
    if (b.is_k_major) {
      for (index_t line = lines.begin; line < lines.end; line += width) {
        b.fetch(group, lines.piece(line, width), depth, {width * Kr, Kr, false, true}, staging,
                fetched);
        transpose_lines(fetched, target.at(line - lines.begin, 0), target.nr);
      }
      return;
    }
    if (Kr == 1 && !b.is_decoded() && b.shape->has_contiguous_rows())
      return widen_steps(b, group, lines, depth, target);
    if (lines.size() <= target.nr &&
        interleave_in_place(b, group, lines, depth, target.dwords, target.nr))
      return;
    for (index_t step = 0; step * Kr < depth.size(); step += fetched_steps) {
      const index_t steps = fetch_steps(b, group, lines, depth, step, staging, fetched);
      copy_steps(fetched, steps, {target.at(0, step), target.nr, target.panel_dwords});
    }
  }

  // Unlike in BLIS, A is not interleaved: the micro-kernel broadcasts from pointers to its rows.
  // They point into A itself if that is k-major and of the unit's type, and otherwise into a
  // converted, interleaved or transposed copy in `buffer`.
  static void pack_a(const operand& a, index_t group, range lines, range depth,
                     staging_area& staging, staging_area& buffer, fetched_rows& a_panel) {
    a_panel.step_bytes = dword_bytes;
    if (a.is_k_major) return a.fetch(group, lines, depth, {Kr, Kr, true, true}, buffer, a_panel);

    const index_t stride = padded_row_bytes(round_up(depth.size(), width * Kr) * element_bytes);
    auto* const dwords = reinterpret_cast<dword*>(buffer.bytes);
    bool transposes = true;
    for (index_t step = 0; step * Kr < depth.size(); step += fetched_steps) {
      const index_t steps = fetch_steps(a, group, lines, depth, step, staging, a_panel);
      if (step == 0) transposes = looks_sparse(a_panel, steps);
      if (!transposes && step == 0 &&
          interleave_in_place(a, group, lines, depth, dwords, a_panel_rows))
        break;
      transposes ? transpose_steps(a_panel, steps, dwords + step, stride / dword_bytes)
                 : copy_steps(a_panel, steps, {dwords + step * a_panel_rows, a_panel_rows, 0});
    }
    if (!transposes) a_panel.step_bytes = a_panel_rows * dword_bytes;
    a_panel.list_panel(buffer.bytes, transposes ? stride : dword_bytes, lines.size());
    a_panel.set_one_segment(round_up(depth.size(), Kr));
  }

  static void transpose_lines(const fetched_rows& fetched, dword* target, index_t stride) {
    Isa::run([&]() LOWPREC_INLINE {
      for_each_square<Kr>(fetched, [&](index_t step, index_t offset, int count) LOWPREC_INLINE {
        store_transposed<Isa>(
            [&](int line) LOWPREC_INLINE { return load_line(fetched.rows[line] + offset, count); },
            target + step * stride, stride);
      });
    });
  }

  // Writes a row of dwords for each `Kr` of some evenly spaced rows. Zeros fill its last register,
  // as far as `stride` allows.
  static void interleave(const std::byte* first, index_t row_bytes, index_t rows, index_t lines,
                         dword* target, index_t stride) {
    Isa::run([=]() LOWPREC_INLINE {
      // Copies, which no store can change.
      const index_t source_stride = row_bytes;
      const index_t target_stride = stride;
      const auto copy = [&](range some, int count) LOWPREC_INLINE {
        const std::byte* row = first;
        dword* step = target;
        const auto copy_step = [&](auto last) LOWPREC_INLINE {
          const auto store = [&](index_t line, const bits& dwords) LOWPREC_INLINE {
            Isa::template store<dword>(
                step + line, dwords,
                count == Kr * width ? width
                                    : static_cast<int>(smaller(target_stride - line, width)));
          };
          for (index_t line = some.begin; line < some.end; line += Kr * width)
            interleave_rows<Isa, Kr>(row, last, line, count, store);
        };
        index_t left = rows;
        for (; left >= Kr; left -= Kr, row += Kr * source_stride, step += target_stride)
          copy_step(row + (Kr - 1) * source_stride);
        if (Kr > 1 && left > 0) copy_step(nullptr);
      };
      // The rows' ends go last, so that their masks are made once.
      const auto rest = static_cast<int>(lines & (Kr * width - 1));
      const index_t whole = lines - rest;
      if (whole > 0) copy({0, whole}, Kr * width);
      if (rest > 0) copy({whole, whole + 1}, rest);
    });
  }

 private:
  static constexpr index_t width = Isa::width;
  static constexpr index_t element_bytes = dword_bytes / Kr;
  static constexpr index_t fetched_steps = a_panel_rows / Kr / width * width;

  // A plain matrix of steps needs no rearranging, so it is widened straight into the panels. They
  // have no room for what a decoder writes past the end of a row.
  static void widen_steps(const operand& b, index_t group, range lines, range depth,
                          const packed_panels& target) {
    for (index_t k = depth.begin; k < depth.end; k += a_panel_rows) {
      dword* first = target.at(0, k - depth.begin);
      for (index_t line = lines.begin; line < lines.end; line += target.nr) {
        b.copy_block(group, depth.piece(k, a_panel_rows), lines.piece(line, target.nr), false,
                     reinterpret_cast<std::byte*>(first), target.nr * dword_bytes);
        first += target.panel_dwords;
      }
    }
  }

  // A plain matrix of the unit's type needs no list of its rows. Returns whether it is one.
  static bool interleave_in_place(const operand& source, index_t group, range lines, range depth,
                                  dword* target, index_t stride) {
    if (!source.is_packed_type || depth.size() == 0 || !source.shape->has_contiguous_rows())
      return false;
    const band& owner = source.shape->band_of(depth.begin);
    if (!owner.spaces_evenly(depth)) return false;
    const index_t first =
        group * source.shape->per_group.offset + owner.offset_of(depth.begin) + lines.begin;
    interleave(source.data + first * element_bytes, owner.offsets.strides[2] * element_bytes,
               depth.size(), lines.size(), target, stride);
    return true;
  }

  // Fetches the rows that make the next steps, and returns how many steps they are.
  static index_t fetch_steps(const operand& source, index_t group, range lines, range depth,
                             index_t step, staging_area& staging, fetched_rows& fetched) {
    const range rows = depth.piece(depth.begin + step * Kr, fetched_steps * Kr);
    const bool has_half_dword = rows.size() % Kr != 0;
    if (has_half_dword) {
      const index_t stride = padded_row_bytes(lines.size() * element_bytes);
      std::memset(staging.bytes + rows.size() * stride, 0, static_cast<std::size_t>(stride));
      source.copy_block(group, rows, lines, true, staging.bytes, stride);
      fetched.list_panel(staging.bytes, stride, rows.size() + 1);
      fetched.set_one_segment(lines.size());
    } else {
      source.fetch(group, rows, lines, {width, 1, false}, staging, fetched);
    }
    return ceil_div(rows.size(), Kr);
  }

  // The dwords of one line, for `count` elements.
  LOWPREC_INLINE static bits load_line(const std::byte* source, int count) {
    if constexpr (Kr == 1) {
      return Isa::template load<dword>(source, count);
    } else {
      return Isa::load_pairs(source, count);
    }
  }

  // The dwords of one step, for `count` lines.
  LOWPREC_INLINE static bits load_step(const std::byte* const* rows, index_t offset, int count) {
    if constexpr (Kr == 1) {
      return Isa::template load<dword>(rows[0] + offset, count);
    } else {
      return load_zipped<Isa>(rows[0] + offset, rows[1] + offset, count);
    }
  }

  // f(lane's number, byte offset, elements) for each register of the segments.
  template <int PerLane, class F>
  LOWPREC_INLINE static void for_each_square(const fetched_rows& fetched, const F& f) {
    for (index_t s = 0; s < fetched.segment_count; ++s) {
      const segment part = fetched.segments[s];
      for_each_register<Isa, PerLane>(0, part.length, [&](index_t i, int count) LOWPREC_INLINE {
        f((part.column + i) / PerLane, part.byte_offset + i * element_bytes, count);
      });
    }
  }

  static void transpose_steps(const fetched_rows& fetched, index_t steps, dword* target,
                              index_t stride) {
    Isa::run([&]() LOWPREC_INLINE {
      for_each_square<1>(fetched, [&](index_t line, index_t offset, int count) LOWPREC_INLINE {
        for (index_t first = 0; first < steps; first += width) {
          store_transposed<Isa>(
              [&](int step) LOWPREC_INLINE {
                return load_step(fetched.rows + (first + step) * Kr, offset, count);
              },
              target + line * stride + first, stride);
        }
      });
    });
  }

  // Estimates from the first register of lines whether the sparse kernels will take the panel.
  static bool looks_sparse(const fetched_rows& fetched, index_t steps) {
    if constexpr (SparsePercent == 0 || SparsePercent == 100) return SparsePercent == 100;
    const segment part = fetched.segments[0];
    const auto lines = static_cast<int>(smaller(part.length, width));
    index_t nonzeros = 0;
    Isa::run([&]() LOWPREC_INLINE {
      bits counts = 0U;
      for (index_t step = 0; step < steps; ++step) {
        const bits dwords = load_step(fetched.rows + step * Kr, part.byte_offset, lines);
        counts = counts + lane::min(dwords & (Kr == 1 ? 0x7fffffffU : 0x7fff7fffU), 1U);
      }
      nonzeros = fold_lanes<Isa>(counts, plus{});
    });
    return 100 * nonzeros <= SparsePercent * steps * lines;
  }

  // It fills one panel after another, because their rows may all fall into one set of the cache.
  static void copy_steps(const fetched_rows& fetched, index_t steps,
                         const packed_panels& panels) requires(Kr == 1) {
    Isa::run([&, panels]() LOWPREC_INLINE {
      for_each_square<1>(fetched, [&](index_t line, index_t offset, int count) LOWPREC_INLINE {
        dword* const first = panels.at(line, 0);
        for (index_t step = 0; step < steps; ++step)
          Isa::template store<dword>(first + step * panels.nr,
                                     load_step(fetched.rows + step, offset, count), width);
      });
    });
  }

  // Pairs come from the operand itself, so this follows its rows, as the hardware's prefetchers do.
  static void copy_steps(const fetched_rows& fetched, index_t steps,
                         const packed_panels& panels) requires(Kr == 2) {
    dword* places[max_nc / width];  // of each register of lines, in the first step
    const segment& last = fetched.segments[fetched.segment_count - 1];
    dword* panel = panels.dwords;
    for (index_t i = 0, line = 0; i * width < last.column + last.length; ++i, line += width) {
      if (line == panels.nr) line = 0, panel += panels.panel_dwords;
      places[i] = panel + line;
    }
    Isa::run([&, nr = panels.nr]() LOWPREC_INLINE {
      for (const segment part : fetched.parts()) {
        dword* const* const own = places + part.column / width;
        for (index_t step = 0; step < steps; ++step) {
          const std::byte* const first = fetched.rows[step * Kr] + part.byte_offset;
          const std::byte* const next = fetched.rows[step * Kr + 1] + part.byte_offset;
          const auto store = [&](index_t line, const bits& dwords) LOWPREC_INLINE {
            Isa::template store<dword>(own[line / width] + step * nr, dwords, width);
          };
          for_each_register<Isa, Kr>(0, part.length, [&](index_t line, int count) LOWPREC_INLINE {
            interleave_rows<Isa, Kr>(first, next, line, count, store);
          });
        }
      }
    });
  }
};

// For a matrix unit, which takes `Ku` steps at once, and an A with evenly spaced rows and no gaps.
template <class Isa, int Ku>
struct dense_packer {
  using pairs = packer<Isa, 2, 100>;

  static void pack_b(const operand& b, index_t group, range lines, range depth,
                     staging_area& staging, const packed_panels& target) {
    pairs::pack_b(b, group, lines, depth, staging, target);
    for (index_t line = 0; line < lines.size(); line += target.nr)
      std::fill(target.at(line, ceil_div(depth.size(), 2)),
                target.at(line, round_up(depth.size(), Ku) / 2), 0);
  }

  static void pack_a(const operand& a, index_t group, range lines, range depth,
                     staging_area& staging, staging_area& buffer, fetched_rows& a_panel) {
    const index_t stride = padded_row_bytes(2 * depth.size());
    a.is_k_major ? a.copy_block(group, lines, depth, true, buffer.bytes, stride)
                 : pairs::pack_a(a, group, lines, depth, staging, buffer, a_panel);
    const index_t padded = round_up(depth.size(), Ku);
    for (index_t i = 0; i < a_panel_rows; ++i) {
      std::byte* const row = buffer.bytes + i * stride;
      std::fill(row + 2 * depth.size(), row + 2 * padded, std::byte{});
      a_panel.rows[i] = row;
    }
    a_panel.set_one_segment(padded);
  }
};

}  // namespace lowprec::detail::cpu
