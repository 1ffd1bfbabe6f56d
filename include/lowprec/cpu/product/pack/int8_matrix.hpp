// An operand in int8, or a part of one, as the micro-kernel reads it.
#pragma once

#include <cstddef>
#include <cstring>

#include "lowprec/core/view.hpp"
#include "lowprec/cpu/product/pack/int8.hpp"
#include "lowprec/cpu/subnormals.hpp"

namespace lowprec::detail::cpu {

// Room for a matrix of so many integers. Each block of a line has two dwords besides.
template <index_t Integers>
struct alignas(line_bytes) int8_memory {
  std::byte bytes[Integers + Integers / rotation_size * 2 * dword_bytes];
};

// A panel is 48 rows of A, or nr columns of B. A micro-panel is its share of one block of k. The
// memory holds panel after panel, and within a panel block after block. A micro-panel has
//   the scales          one for each line
//   the compensation    likewise, for a B whose unit needs A unsigned
//   the integers        for A a row for each line, and for B a row of nr dwords for each four steps
struct int8_matrix {
  const int8_kernels* kernels;
  bool is_b;
  index_t panel_lines;
  index_t block;  // in steps
  range lines;    // that it holds, as its source counts them
  range depth;
  std::byte* memory;
  bool is_shared = false;  // other threads read it
  index_t blocks = ceil_div(depth.size(), block);
  index_t padded_lines = round_up(lines.size(), panel_lines);

  // The same layout for a part of it, in other memory.
  int8_matrix part(range some_lines, range steps, std::byte* room) const {
    return {kernels, is_b, panel_lines, block, some_lines, steps, room};
  }

  index_t micro_panels() const { return padded_lines / panel_lines * blocks; }
  index_t micro_panel_bytes() const { return panel_lines * (2 * dword_bytes + block); }
  index_t bytes() const { return micro_panels() * micro_panel_bytes(); }

  struct micro_panel {
    float* scales;
    dword* compensation;
    std::byte* integers;
  };

  // `line` starts a panel, and `k` a block.
  micro_panel at(index_t line, index_t k) const { return parts_of(memory + offset_of(line, k)); }

  void prefetch(range some_lines, range steps, index_t sums, prefetcher& ahead) const {
    ahead.start(memory, 1,
                {offset_of(some_lines.begin, steps.begin), used_bytes(steps),
                 blocks * micro_panel_bytes(), ceil_div(some_lines.size(), panel_lines)},
                sums);
  }

  // Quantises a tile of the source, which starts at a whole register of lines and at a whole block.
  // The micro-panels that it meets are taken in the order that the source has in memory, and
  // `numbers` may select some of them.
  void fill(const operand& source, index_t group, range tile_lines, range tile_depth,
            int8_staging& staging, range numbers = {0, largest_span}) const {
    const flushed_subnormals mode(true);
    const index_t first = tile_lines.begin - (tile_lines.begin - lines.begin) % panel_lines;
    const index_t down = ceil_div(tile_lines.end - first, panel_lines);
    const index_t along = ceil_div(tile_depth.size(), block);
    const bool by_line = source.is_k_major;
    for (index_t i = numbers.begin; i < smaller(numbers.end, down * along); ++i) {
      const index_t panel = first + (by_line ? i / along : i % down) * panel_lines;
      const range own{larger(panel, tile_lines.begin),
                      smaller(panel + panel_lines, tile_lines.end)};
      const range steps =
          tile_depth.piece(tile_depth.begin + (by_line ? i % along : i / down) * block, block);
      const index_t padded = round_up(steps.size(), kernels->rotation);
      const bool takes_bf16 = rotates_bfloat16(kernels->rotation);
      const source_rows rows =
          by_line ? rows_to_rotate(source, group, own, steps, round_up(own.size(), kernels->lanes),
                                   padded, takes_bf16, staging)
                  : rows_to_rotate(source, group, steps, own, steps.size(), own.size(), takes_bf16,
                                   staging);
      // Ordinary stores would first fetch each line from the caches of the cores that read it last,
      // which takes as long as quantising. `memcpy` replaces whole lines without that.
      const bool is_staged = is_shared && own == lines.piece(panel, panel_lines);
      std::byte* const place = memory + offset_of(panel, steps.begin);
      const micro_panel whole = parts_of(is_staged ? staging.micro_panel : place);
      const index_t skipped = own.begin - panel;
      auto* const target =
          reinterpret_cast<dword*>(whole.integers + skipped * (is_b ? dword_bytes : block));
      kernels->pack({rows, by_line, own.size(), steps.size(), padded, is_b, panel_lines,
                     is_b ? 0 : kernels->a_offset, target, whole.scales + skipped});
      if (is_b && kernels->find_compensation != nullptr)
        kernels->find_compensation(target, own.size(), padded, panel_lines,
                                   whole.compensation + skipped);
      if (is_staged)
        std::memcpy(place, staging.micro_panel, static_cast<std::size_t>(used_bytes(steps)));
    }
  }

  micro_panel parts_of(std::byte* first) const {
    auto* const words = reinterpret_cast<dword*>(first);
    return {reinterpret_cast<float*>(words), words + panel_lines,
            reinterpret_cast<std::byte*>(words + 2 * panel_lines)};
  }

  // Of a panel. B leaves the end of a short block unused.
  index_t used_bytes(range steps) const {
    const index_t all = round_up(steps.size(), block);
    return all / block * micro_panel_bytes() -
           (is_b ? all - round_up(steps.size(), kernels->rotation) : 0) * panel_lines;
  }

  index_t offset_of(index_t line, index_t k) const {
    return ((line - lines.begin) / panel_lines * blocks + (k - depth.begin) / block) *
           micro_panel_bytes();
  }
};

}  // namespace lowprec::detail::cpu
