// A B that is packed once and for all: the kernels' panels, each over the whole sum. It keeps its
// own element type, because with few rows of A the time goes into reading it.
#pragma once

#include <algorithm>
#include <cstring>

#include "lowprec/cpu/product/kernel.hpp"
#include "lowprec/cpu/scratch.hpp"

namespace lowprec::detail::cpu {

struct stored_panels {
  index_t per_word;
  index_t panel_lines;
  index_t panels;  // in a group
  index_t panel_size;
  operand source{};  // only its data and its copy

  stored_panels(const kernel_set& kernels, index_t lines, index_t depth)
      : per_word(kernels.per_word),
        panel_lines(smaller(kernels.most_vectors * kernels.width, round_up(lines, kernels.width))),
        panels(ceil_div(lines, panel_lines)),
        panel_size(round_up(depth, per_word) * panel_lines) {}

  // In elements. `line` starts a panel, and `k` a word.
  index_t offset(index_t group, index_t line, index_t k) const {
    return (group * panels + line / panel_lines) * panel_size + k * panel_lines;
  }

  // Where it lies if the kernels can read that, or else widened in `room`.
  packed_panels block(index_t group, range lines, range depth, const packed_panels& room) const {
    if (source.is_packed_type) {
      const std::byte* first =
          source.data + offset(group, lines.begin, depth.begin) * source.stored_size;
      return {const_cast<word*>(reinterpret_cast<const word*>(first)), panel_lines,
              panel_size / per_word};
    }
    for (index_t line = lines.begin; line < lines.end; line += panel_lines) {
      const index_t first = offset(group, line, depth.begin);
      source.copy({.source = source.data,
                   .offsets = &first,
                   .rows = 1,
                   .step = 1,
                   .part = {0, length_of(depth), 0},
                   .target = reinterpret_cast<std::byte*>(room.at(line - lines.begin, 0)),
                   .target_stride = 0});
    }
    return room;
  }

  // With one panel in a block, what follows it in memory is needed next.
  void prefetch_after(index_t group, range lines, range depth, index_t sums,
                      prefetcher& ahead) const {
    ahead.start(source.data, source.stored_size,
                {offset(group, lines.begin, depth.end), length_of(depth), panel_size,
                 ceil_div(lines.size(), panel_lines)},
                sums);
  }

  // Packs all of `b`, which the kernels read as `Packed`.
  template <class Packed, class T>
  void fill(const kernel_set& kernels, const operand& b, index_t groups, T* target) const {
    constexpr index_t piece = 256;
    const lease<staging_area> staging;
    const lease<staging_area> room;
    for (index_t number = 0; number < groups * panels; ++number) {
      const range lines = range{0, b.lines()}.piece(number % panels * panel_lines, panel_lines);
      for (index_t k = 0; k < b.depth(); k += piece) {
        const range depth = range{0, b.depth()}.piece(k, piece);
        std::fill_n(room->bytes, length_of(depth) * index_t{sizeof(Packed)}, std::byte{});
        kernels.pack_panels(b, number / panels, lines, depth, *staging,
                            {reinterpret_cast<word*>(room->bytes), panel_lines, 0});
        for (index_t i = 0; i < length_of(depth); ++i) {
          Packed value;
          std::memcpy(static_cast<void*>(&value), room->bytes + i * index_t{sizeof value},
                      sizeof value);
          target[number * panel_size + k * panel_lines + i] = static_cast<T>(value);
        }
      }
    }
  }

 private:
  index_t length_of(range depth) const { return round_up(depth.size(), per_word) * panel_lines; }
};

}  // namespace lowprec::detail::cpu
