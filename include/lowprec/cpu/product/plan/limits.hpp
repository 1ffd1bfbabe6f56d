// The sizes of a thread's scratch memory, which are fixed. Every plan stays within them.
#pragma once

#include <cstdint>

#include "lowprec/core/integer.hpp"

namespace lowprec::detail::cpu {

// Kernels load 32 bits at a time: `kr` elements that are neighbours along k.
using dword = std::uint32_t;
inline constexpr index_t dword_bytes = sizeof(dword);

// Rows of A that are loaded together. Every `mr` and every register's width divides it.
inline constexpr index_t a_panel_rows = 48;
// The largest kc, in dwords. A tile's rows then take a quarter to a half of L1.
inline constexpr index_t max_kc_dwords = 576;
inline constexpr index_t max_nr = 64;
inline constexpr index_t max_nc = 576;
inline constexpr index_t max_b_block_bytes = index_t{512} << 10;
// Accumulators that a task keeps from one block of k to the next: a megabyte.
inline constexpr index_t max_task_sums = index_t{1} << 18;

// Split-K is for outputs of at most this many elements, which are too small to share otherwise.
inline constexpr index_t max_split_sums = index_t{1} << 16;
inline constexpr index_t max_splits = 16;

// GEMV takes this many rows of A at once. As dot products it takes several such groups, while B's
// lines stay in the cache.
inline constexpr int gemv_mr = 4;
inline constexpr int max_gemv_rows = 24;
// Dot products take this many last rows one by one, where a whole tile would be mostly empty.
constexpr index_t lone_rows(index_t rows) { return rows > gemv_mr && rows % gemv_mr == 1 ? 1 : 0; }
// A row of A's block and a row of the accumulators each fit L1, while B streams past in long runs.
inline constexpr index_t gemv_block = 4096;

// For several rows, a narrow B is decoded into L1, in so many lines of so many steps.
inline constexpr index_t decoded_gemv_lines = 4;
inline constexpr index_t decoded_gemv_steps = 1024;

// Over blocks, GEMV decodes the scales of this many steps at a time. Every block's length divides
// it.
inline constexpr index_t block_gemv_span = 1024;

// Small products work on the stack: with blocks of so many dwords of k and of B, and so many sums.
inline constexpr index_t small_kc_dwords = 64;
inline constexpr index_t small_b_dwords = 4096;
inline constexpr index_t small_sums = 64 * a_panel_rows;
inline constexpr index_t small_dot_steps = 512;  // of A's rows, that are widened at a time
// A larger matrix is worth sharing among threads.
inline constexpr index_t max_small_gemv_size = index_t{1} << 17;

// AVX-512 has so many lanes. It alone loads part of a register as fast as a whole one.
inline constexpr int masked_lanes = 16;

// A direct convolution's filters, and the most channels in one of its groups.
inline constexpr index_t max_direct_taps = 81;
inline constexpr index_t max_direct_group = 16;
// The filters of a task's channels take about so much of L1.
inline constexpr index_t direct_filter_bytes = index_t{24} << 10;
// It goes through each rectangle of positions once for each register of channels, so a rectangle
// must stay in L2.
inline constexpr index_t direct_block_sums = 24576;
inline constexpr index_t min_direct_pixels = 64;
inline constexpr index_t max_direct_pixels = 1024;
// A rectangle's pixels are listed. Half of the room is for the spare column of each row.
inline constexpr index_t max_listed_pixels = max_b_block_bytes / index_t{sizeof(void*)} / 2;
// The rows of a padded block have room for whole tiles of so many positions.
inline constexpr int tile_pixels = 8;
// For an image of few channels: the elements of a patch, and of a padded block.
inline constexpr index_t max_few_channel_patch = 192;
inline constexpr index_t max_padded_pixels = 12288;
// The most floats in a slice of an image, with its padding.
inline constexpr index_t max_slice_floats = index_t{1} << 17;

// A shorter block would not repay multiplying its codes, and then scaling their sums.
inline constexpr index_t min_scaled_steps = 32;
inline constexpr index_t max_scaled_steps = 256;  // which fits any kc

// int8 has a scale for each block of a line, and rotates within a block.
inline constexpr index_t int8_block = 256;
// A patch has one scale anyway, so filters take longer blocks, which spare rescaling.
inline constexpr index_t max_filter_block = 576;
inline constexpr int rotation_size = 64;
inline constexpr int pixel_rotation_size = 32;  // because a pixel may have few channels
// The steps that a unit without a dot product of bytes adds up in 16 bits.
inline constexpr int narrow_run = 32;
// A product quantises an operand of at most this many elements once for all of its threads.
inline constexpr index_t max_shared_int8 = index_t{16} << 20;
// A thread keeps rows of A with at most this many from one task to the next.
inline constexpr index_t max_kept_int8 = index_t{1} << 20;

}  // namespace lowprec::detail::cpu
