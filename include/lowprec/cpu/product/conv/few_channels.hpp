// Convolutions of an image with few channels. Its patches are too short to be worth gathering, so
// the micro-kernels read them from a padded copy, in which each channel counts as a pixel. A unit
// that multiplies pairs gets a pixel with one below it, which serves any stride.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/conv/window_pass.hpp"
#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

// A plane has a dword for each padded pixel. The second has pairs whose lower pixel is zero.
inline constexpr index_t plane_bytes = padded_row_bytes(max_padded_pixels * dword_bytes);
static_assert(2 * plane_bytes <= index_t{sizeof(staging_area)});
// A block of pixels has about this many dwords of dy, or of sums, so that it stays in L1.
inline constexpr index_t pixel_block_dwords = 6144;

// Copies what a block reads to the planes, and returns their width. A pixel is paired with the one
// `distance` rows below.
inline index_t pad_block(const product& work, const window_pass& pass, const pixel_block& block,
                         index_t distance, bool also_alone, worker_scratch& scratch) {
  const index_t kr = work.plan.unit->kr;
  const auto& [down, across, strides, pixel_strides, is_wgrad, is_dgrad] = pass;
  const operand& x = work.a;
  const index_t pitch = padded_width(across, block.columns.size());
  const index_t height = padded_height(down, block.rows.size());
  const index_t top = block.rows.begin * down.stride - down.padding;
  const index_t left = block.columns.begin * across.stride - across.padding;
  const range rows = part_within(top, down.reach(block.rows.size()), down.source);
  const range columns = part_within(left, across.reach(block.columns.size()), across.source);

  std::byte* const image = kr == 1 ? scratch.a_panel.bytes : scratch.staging.bytes;
  const index_t row_bytes = pitch * x.packed_size;
  std::fill_n(image, height * row_bytes, std::byte{});
  for (index_t row = rows.begin; row < rows.end && columns.size() > 0; row += a_panel_rows) {
    const range some = rows.piece(row, a_panel_rows);
    index_t offsets[a_panel_rows];
    for (index_t i = 0; i < some.size(); ++i)
      offsets[i] = block.image * strides.image + (top + row + i) * strides.row;
    x.copy({x.data,
            offsets,
            some.size(),
            strides.pixel,
            {0, columns.size(), (left + columns.begin) * strides.pixel},
            image + row * row_bytes + columns.begin * x.packed_size,
            row_bytes});
  }
  if (kr == 1) return pitch;
  if (distance > 0)
    work.kernels->interleave(image, distance * row_bytes, 2, (height - distance) * pitch,
                             reinterpret_cast<dword*>(scratch.a_panel.bytes),
                             plane_bytes / dword_bytes);
  if (also_alone)
    work.kernels->interleave(image, 0, 1, height * pitch,
                             reinterpret_cast<dword*>(scratch.a_panel.bytes + plane_bytes),
                             plane_bytes / dword_bytes);
  return pitch;
}

// Packs a block of dy as B, with no gaps between its pixels. `pixel` is the number of its first.
inline void pack_dy(const product& work, const window_pass& pass, const pixel_block& block,
                    index_t pixel, range columns, worker_scratch& scratch) {
  const index_t kr = work.plan.unit->kr;
  const operand& dy = work.b;
  const per_axis& strides = pass.pixel_strides;
  const index_t row_size = block.columns.size() * columns.size();
  const bool is_dense = strides.channel == 1 && strides.pixel == columns.size() &&
                        (block.rows.size() == 1 || strides.row == row_size);
  const index_t offset =
      pass.pixel_offset(block.image, block.rows.begin, block.columns.begin) + columns.begin;
  const std::byte* dense =
      kr == 1 ? reinterpret_cast<std::byte*>(scratch.b_block) : scratch.staging.bytes;
  auto* const copy = const_cast<std::byte*>(dense);
  if (is_dense && dy.is_packed_type && kr > 1) {
    dense = dy.data + offset * dy.stored_size;
  } else if (is_dense) {
    dy.copy({dy.data, &offset, 1, 1, {0, block.rows.size() * row_size, 0}, copy, 0});
  } else {
    dy.copy_block(0, {pixel, pixel + block.size()}, columns, false, copy,
                  columns.size() * dy.packed_size);
  }
  if (kr > 1)
    work.kernels->interleave(dense, row_size * dy.packed_size, block.rows.size(), row_size,
                             scratch.b_block, row_size);
}

// The forward pass. A has a row for each position, which points into the planes, and a segment for
// each kr rows of taps. B is the filters, packed once for the task.
//
//   for each rectangle of positions    it is padded into the planes
//     for each 48 positions of a row
//       for each panel of filters      the micro-kernel, which stores to C or to the scratch's sums
LOWPREC_DETAIL_ON_DEMAND
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a loop nest is best read in one piece
void sum_over_taps(const product& work, const window_pass& pass, const task& t,
                   worker_scratch& scratch) {
  const auto& [down, across, source_strides, pixel_strides, is_wgrad, is_dgrad] = pass;
  const index_t kr = work.plan.unit->kr;
  const index_t nr = work.plan.nr;
  const packed_panels filters{scratch.b_block, nr,
                              round_up(work.b.depth() / kr, work.lanes()) * nr};
  work.kernels->pack_b(work.b, 0, t.columns, {0, work.b.depth()}, scratch.staging, filters);
  fetched_rows a;
  list_evenly<const std::byte>(scratch.a_panel.bytes, across.stride * dword_bytes, a_panel_rows, 0,
                               a.rows);
  const bool is_direct = work.c.direct.applies;
  direct_rows output;
  if (is_direct)
    work.c.list_rows(0, {0, smaller(across.positions, a_panel_rows)}, t.columns.begin,
                     work.c.widen_bias(0, t.columns, work.lanes(), scratch.bias), output);

  const range lines{0, t.columns.size()};
  const index_t stride = round_up(lines.size(), work.lanes());
  const index_t most =
      is_direct ? t.rows.size() : larger(pixel_block_dwords / stride, a_panel_rows);
  for (index_t pixel = t.rows.begin; pixel < t.rows.end;) {
    const pixel_block block = pass.first_block(t.rows.piece(pixel, most), max_padded_pixels);
    const index_t pitch = pad_block(work, pass, block, down.taps > 1 ? down.dilation : 0,
                                    down.taps % 2 != 0, scratch);
    const index_t width = block.columns.size();
    {
      const flushed_subnormals mode(kr == 1);
      for (index_t row = 0; row < block.rows.size(); ++row) {
        for (index_t column = 0; column < width; column += a_panel_rows) {
          float* const sums = scratch.sums + (is_direct ? 0 : (row * width + column) * stride);
          output.offset =
              work.c.stored_size *
              pass.pixel_offset(block.image, block.rows.begin + row, block.columns.begin + column);
          const index_t corner = row * down.stride * pitch + column * across.stride;
          a.segment_count = 0;
          for (index_t r = 0; r < down.taps; r += kr)
            a.segments[a.segment_count++] = {r * across.taps, across.taps * kr,
                                             (corner + r * down.dilation * pitch) * dword_bytes +
                                                 (r + kr > down.taps ? plane_bytes : 0)};

          const dword* b = filters.dwords;
          for (index_t line = 0; line < lines.end; line += nr, b += filters.panel_dwords) {
            const accumulator_target target{sums + line, stride, false, lines.piece(line, nr),
                                            is_direct ? &output : nullptr};
            work.kernels->multiply({a.rows, a.parts(), smaller(width - column, a_panel_rows), b, nr,
                                    target, nullptr, across.dilation * dword_bytes});
          }
        }
      }
    }
    if (!is_direct) work.c.store(0, {pixel, pixel + block.size()}, t.columns, scratch.sums, stride);
    pixel += block.size();
  }
}

// The weights' gradient. A has a row for each tap, which points into the planes, and a segment for
// each kr rows of positions. B is dy.
//
//   for each rectangle of positions    it is padded into the planes, and its part of dy is packed
//     for each 48 taps
//       for each panel of filters      the micro-kernel, which adds to the task's sums
LOWPREC_DETAIL_ON_DEMAND
void sum_over_pixels(const product& work, const window_pass& pass, const task& t,
                     worker_scratch& scratch) {
  const auto& [down, across, source_strides, pixel_strides, is_wgrad, is_dgrad] = pass;
  const index_t kr = work.plan.unit->kr;
  const range lines{0, t.columns.size()};
  const index_t stride = round_up(lines.size(), work.lanes());
  std::fill_n(scratch.sums, t.rows.size() * stride, 0.0F);
  // It decides the order of sums, so it does not follow the task's columns.
  index_t most = larger(pixel_block_dwords / smaller(work.plan.n, max_nc), 2 * tile_pixels) * kr;
  if (2 * across.positions * smaller(work.plan.n, max_nc) <= 4 * pixel_block_dwords)
    most = round_up(most, 2 * across.positions);

  fetched_rows a;
  for (index_t pixel = t.depth.begin; pixel < t.depth.end;) {
    const pixel_block block = pass.first_block(
        t.depth.piece(pixel, smaller(most, max_kc_dwords * across.positions)), max_padded_pixels);
    const index_t pitch = pad_block(work, pass, block, down.stride, false, scratch);
    pack_dy(work, pass, block, pixel, t.columns, scratch);
    pixel += block.size();
    a.segment_count = 0;
    for (index_t row = 0; row < block.rows.size(); row += kr)
      a.segments[a.segment_count++] = {row * block.columns.size(), kr * block.columns.size(),
                                       row * down.stride * pitch * dword_bytes};

    const flushed_subnormals mode(kr == 1);
    for (index_t first = t.rows.begin; first < t.rows.end; first += a_panel_rows) {
      const index_t taps = t.rows.piece(first, a_panel_rows).size();
      for (index_t i = 0, r = first / across.taps, s = first % across.taps; i < taps; ++i) {
        a.rows[i] =
            scratch.a_panel.bytes + (r * down.dilation * pitch + s * across.dilation) * dword_bytes;
        if (++s == across.taps) s = 0, ++r;
      }
      std::fill(a.rows + taps, a.rows + a_panel_rows, scratch.a_panel.bytes);

      float* const sums = scratch.sums + (first - t.rows.begin) * stride;
      for (index_t line = 0; line < lines.end; line += work.plan.nr) {
        const accumulator_target target{sums + line, stride, true, lines.piece(line, work.plan.nr)};
        work.kernels->multiply({a.rows, a.parts(), taps, scratch.b_block + line, lines.size(),
                                target, nullptr, across.stride * dword_bytes, true});
      }
    }
  }
  store_sums(work, t, t.columns, scratch.sums, stride);
}

LOWPREC_DETAIL_ON_DEMAND
void run_few_channels(const thread_pool& pool, const product& work, const window_pass& pass) {
  pool.share(work.plan.tasks(), work.plan.threads, [&](task_queue& queue) {
    const thread_scratch<worker_scratch> scratch;
    for (task t{}; t.take(queue, work.plan);)
      pass.is_wgrad ? sum_over_pixels(work, pass, t, *scratch)
                    : sum_over_taps(work, pass, t, *scratch);
  });
}

}  // namespace lowprec::detail::cpu
