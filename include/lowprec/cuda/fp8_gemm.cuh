// A scaled fp8 product on cuBLASLt, which wants both operands in aligned lines along the sum.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "lowprec/cuda/cublaslt.cuh"
#include "lowprec/cuda/launch.cuh"
#include "lowprec/ops/quantize/scaled.hpp"

namespace lowprec::detail::cuda::cublaslt {

// Copies an fp8 matrix to dense rows, padded with zeros. A thread takes 8 rows by 16 columns,
// and transposes them in registers if the source lies the other way.
struct line_up_kernel {
  static constexpr int height = thread_lanes::width;
  static constexpr index_t tiles_per_item = one_block::max_threads;
  using bits = thread_lanes::u32;

  array_view<const std::uint8_t, 2> source;
  std::byte* target;
  index_t padded_columns;

  LOWPREC_HOST_DEVICE index_t tiles_down() const { return ceil_div(source.extent(0), height); }
  // In whole warps of 8 down by 4 across, whose loads and stores both fill sectors of 32 bytes.
  LOWPREC_HOST_DEVICE index_t tiles() const {
    return round_up(tiles_down(), 8) * round_up(padded_columns / alignment, 4);
  }

  template <class Team>
  LOWPREC_DETAIL_DEVICE void operator()(const Team& team, index_t item) const {
    const index_t first = item * tiles_per_item;
    const index_t warps_down = ceil_div(tiles_down(), 8);
    team.each_index(smaller(tiles() - first, tiles_per_item), [&](index_t i) {
      const index_t warp = (first + i) / warp_size;
      const index_t row = (warp % warps_down * 8 + i % 8) * height;
      const index_t column = (warp / warps_down * 4 + i / 8 % 4) * alignment;
      if (row < source.extent(0) && column < padded_columns) copy_tile(row, column);
    });
  }

 private:
  LOWPREC_DETAIL_DEVICE void copy_tile(index_t row, index_t column) const {
    struct alignas(alignment) chunk {
      std::uint32_t words[alignment / 4];
    };
    const auto rows = static_cast<int>(smaller(source.extent(0) - row, height));
    bits words[alignment / 4] = {0U, 0U, 0U, 0U};
    LOWPREC_DETAIL_UNROLL()
    for (int j = 0; j < int{alignment}; ++j) {
      if (column + j < source.extent(1))
        words[j / 4] = words[j / 4] | down_a_column(&source(row, column + j), rows) << j % 4 * 8;
    }
    LOWPREC_DETAIL_UNROLL()
    for (int i = 0; i < height; ++i) {
      if (i < rows)
        *reinterpret_cast<chunk*>(target + (row + i) * padded_columns + column) = {
            {words[0].v[i], words[1].v[i], words[2].v[i], words[3].v[i]}};
    }
  }

  LOWPREC_DETAIL_DEVICE bits down_a_column(const std::uint8_t* first, int rows) const {
    if (source.stride(0) == 1) return thread_lanes::load<std::uint8_t>(first, rows);
    bits bytes = 0U;
    LOWPREC_DETAIL_UNROLL()
    for (int i = 0; i < height; ++i) {
      if (i < rows) bytes.v[i] = first[i * source.stride(0)];
    }
    return bytes;
  }
};

struct copy_scale_kernel {
  const float* source;
  float* target;

  template <class Team>
  LOWPREC_DETAIL_DEVICE void operator()(const Team& team, index_t /*item*/) const {
    if (team.leads()) *target = *source;
  }
};

// An operand with a row for each line. What cuBLASLt cannot read where it lies is copied first.
struct fp8_operand {
  array_view<const std::uint8_t, 2> lines;
  const float* scale;  // whose address must be aligned too
  matrix_shape shape;  // as cuBLASLt will see it
  std::size_t line_bytes = 0;
  std::size_t staged_bytes = 0;

  template <class T>
  fp8_operand(const array_view<const T, 2>& values, const line_scales& scales)
      : lines(reinterpret_cast<const std::uint8_t*>(values.data()), values.shape(),
              values.strides()),
        scale(scales.first),
        shape{data_type<T>,     round_up(values.extent(1), alignment),
              values.extent(0), values.stride(0),
              CUBLAS_OP_N,      0,
              scale != nullptr} {
    const index_t depth = shape.rows;
    if (lines.stride(1) != 1 || lines.extent(1) != depth || lines.stride(0) < depth ||
        lines.stride(0) % alignment != 0 || !are_aligned(lines.data())) {
      shape.leading = depth;
      line_bytes =
          static_cast<std::size_t>(round_up(shape.columns * depth, context::workspace_alignment));
    }
    staged_bytes = line_bytes + (are_aligned(scale) ? 0 : context::workspace_alignment);
  }

  column_major staged(const context& on, std::byte* memory) const {
    column_major made{lines.data(), shape, scale};
    if (line_bytes > 0) {
      const line_up_kernel kernel{lines, memory, shape.rows};
      launch(on, ceil_div(kernel.tiles(), line_up_kernel::tiles_per_item),
             line_up_kernel::tiles_per_item * thread_lanes::width, kernel);
      made.data = memory;
    }
    if (!are_aligned(scale)) {
      auto* const copy = reinterpret_cast<float*>(memory + line_bytes);
      launch(on, 1, 1, copy_scale_kernel{scale, copy});
      made.scale = copy;
    }
    return made;
  }
};

template <class T>
concept is_fp8 = std::same_as<T, float8_e4m3fn> || std::same_as<T, float8_e5m2>;

template <is_fp8 A, is_fp8 B, has_dense_kernels C, class Epilogue>
requires(std::same_as<A, float8_e4m3fn> || std::same_as<B, float8_e4m3fn>) bool try_gemm(
    context& on, const array_view<const A, 2>& a, const array_view<const B, 2>& b,
    const array_view<C, 2>& c,
    const output_stage<chain<rescale, Epilogue>, nearest_even, no_saturate>& stage) {
  const auto& [of_a, of_b] = stage.epilogue.first;
  // Copies may take four more launches, and the fp8 cores' sums are less exact, so only a large
  // product goes to cuBLASLt.
  const index_t min_work = (index_t{1} << 21) * on.multiprocessors();
  const auto to = result_for(min_work, c, a.extent(1), stage.epilogue.second);
  // With a float result, cuBLASLt's fp8 kernels take only a 16-bit bias.
  if (!on.has_fp8_cores() || of_a.stride != 0 || of_b.stride != 0 || !to ||
      (std::same_as<C, float> && to->bias != nullptr)) {
    return false;
  }
  fp8_operand left(a, of_a);
  fp8_operand right(transposed(b), of_b);
  if (to->is_transposed) std::swap(left, right);
  left.shape.operation = CUBLAS_OP_T;  // since its lines are stored as columns
  return multiply(on, left, right, *to);
}

}  // namespace lowprec::detail::cuda::cublaslt
