// A B that is packed once and for all: the kernels' panels, each over the whole sum. It keeps its
// own element type, because with few rows of A the time goes into reading it.
#pragma once

#include <algorithm>
#include <cstring>

#include "lowprec/cpu/product/plan/blocking.hpp"
#include "lowprec/cpu/product/unit_kernels.hpp"
#include "lowprec/cpu/scratch.hpp"

namespace lowprec::detail::cpu {

struct prepacked_b {
  index_t kr;
  index_t ku;
  index_t nr;
  index_t panels;  // in a group
  index_t panel_size;

  prepacked_b(const unit& chosen, index_t lines, index_t depth)
      : kr(chosen.kr),
        ku(chosen.ku),
        nr(prepacked_nr(chosen, lines)),
        panels(ceil_div(lines, nr)),
        panel_size(round_up(depth, ku) * nr) {}

  // In elements. `line` starts a panel, and `k` a dword.
  index_t offset(index_t group, index_t line, index_t k) const {
    return (group * panels + line / nr) * panel_size + k * nr;
  }

  // Where it lies if the kernels can read that, or else widened in `buffer`.
  packed_panels block(const operand& source, index_t group, range lines, range depth,
                      const packed_panels& buffer) const {
    if (source.is_packed_type) {
      const std::byte* first =
          source.data + offset(group, lines.begin, depth.begin) * source.stored_size;
      return {const_cast<dword*>(reinterpret_cast<const dword*>(first)), nr, panel_size / kr};
    }
    for (index_t line = lines.begin; line < lines.end; line += nr) {
      const index_t first = offset(group, line, depth.begin);
      source.copy({source.data,
                   &first,
                   1,
                   1,
                   {0, length_of(depth), 0},
                   reinterpret_cast<std::byte*>(buffer.at(line - lines.begin, 0)),
                   0});
    }
    return buffer;
  }

  // With one panel in a block, what follows it in memory is needed next.
  void prefetch_after(const operand& source, index_t group, range lines, range depth, index_t sums,
                      prefetcher& ahead) const {
    ahead.start(source.data, source.stored_size,
                {offset(group, lines.begin, depth.end), length_of(depth), panel_size,
                 ceil_div(lines.size(), nr)},
                sums);
  }

  // Packs all of `b`, which the kernels read as `Packed`.
  template <class Packed, class T>
  void fill(const unit_kernels& kernels, const operand& b, index_t groups, T* target) const {
    constexpr index_t piece = 256;
    const thread_scratch<staging_area> staging;
    const thread_scratch<staging_area> buffer;
    for (index_t number = 0; number < groups * panels; ++number) {
      const range lines = range{0, b.lines()}.piece(number % panels * nr, nr);
      for (index_t k = 0; k < b.depth(); k += piece) {
        const range depth = range{0, b.depth()}.piece(k, piece);
        std::fill_n(buffer->bytes, length_of(depth) * index_t{sizeof(Packed)}, std::byte{});
        kernels.pack_b(b, number / panels, lines, depth, *staging,
                       {reinterpret_cast<dword*>(buffer->bytes), nr, 0});
        for (index_t i = 0; i < length_of(depth); ++i) {
          Packed value;
          std::memcpy(static_cast<void*>(&value), buffer->bytes + i * index_t{sizeof value},
                      sizeof value);
          target[number * panel_size + k * nr + i] = static_cast<T>(value);
        }
      }
    }
  }

 private:
  index_t length_of(range depth) const { return round_up(depth.size(), ku) * nr; }
};

}  // namespace lowprec::detail::cpu
