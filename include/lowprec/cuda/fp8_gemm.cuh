// A scaled fp8 product on cuBLASLt, which wants both operands in aligned lines along the sum.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "lowprec/cuda/cublaslt.cuh"
#include "lowprec/cuda/launch.cuh"
#include "lowprec/ops/quantize/scaled.hpp"

namespace lowprec::detail::cuda::cublaslt {

// Copies a matrix of bytes to dense rows, padded with zeros. A thread takes 8 rows by 16 columns,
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

// An operand with a row for each line.
class fp8_operand {
 public:
  template <class T>
  fp8_operand(const array_view<const T, 2>& lines, const line_scales& scales)
      : lines_(reinterpret_cast<const std::uint8_t*>(lines.data()), lines.shape(), lines.strides()),
        type_(data_type<T>),
        scale_(scales.first),
        depth_(round_up(lines.extent(1), alignment)) {}

  // Of the copies that it needs, if any. The scale's pointer must be aligned too.
  std::size_t staged_bytes() const {
    return line_bytes() + (is_aligned(scale_) ? 0 : context::workspace_alignment);
  }

  // As cuBLASLt will see it.
  matrix_shape shape(cublasOperation_t operation) const {
    return {type_,     depth_, lines_.extent(0), line_bytes() > 0 ? depth_ : lines_.stride(0),
            operation, 0,      scale_ != nullptr};
  }

  column_major staged(const context& on, std::byte* memory, cublasOperation_t operation) const {
    column_major made{lines_.data(), shape(operation), scale_};
    if (line_bytes() > 0) {
      const line_up_kernel kernel{lines_, memory, depth_};
      launch(on, ceil_div(kernel.tiles(), line_up_kernel::tiles_per_item),
             line_up_kernel::tiles_per_item * thread_lanes::width, kernel);
      made.data = memory;
    }
    if (!is_aligned(scale_)) {
      auto* const copy = reinterpret_cast<float*>(memory + line_bytes());
      launch(on, 1, 1, copy_scale_kernel{scale_, copy});
      made.scale = copy;
    }
    return made;
  }

 private:
  std::size_t line_bytes() const {
    const bool is_ready = lines_.stride(1) == 1 && lines_.extent(1) == depth_ &&
                          lines_.stride(0) >= depth_ && lines_.stride(0) % alignment == 0 &&
                          is_aligned(lines_.data());
    return is_ready ? 0
                    : static_cast<std::size_t>(
                          round_up(lines_.extent(0) * depth_, context::workspace_alignment));
  }

  array_view<const std::uint8_t, 2> lines_;
  cudaDataType_t type_;
  const float* scale_;
  index_t depth_;
};

template <class T>
concept is_fp8 = std::same_as<T, float8_e4m3fn> || std::same_as<T, float8_e5m2>;

template <is_fp8 A, is_fp8 B, has_dense_kernels C, class Epilogue>
requires(std::same_as<A, float8_e4m3fn> || std::same_as<B, float8_e4m3fn>) bool try_gemm(
    context& on, const array_view<const A, 2>& a, const array_view<const B, 2>& b,
    const array_view<C, 2>& c,
    const output_stage<chain<rescale, Epilogue>, nearest_even, no_saturate>& stage) {
  const auto& [of_a, of_b] = stage.epilogue.first;
  // Copies may take four more launches, and its sums are less exact, so it starts at a larger size.
  const index_t min_work = (index_t{1} << 21) * on.multiprocessors();
  const auto result = plan_result(min_work, c, a.extent(1), stage.epilogue.second);
  // Beside a float result, its fp8 kernels take only a 16-bit bias.
  if (!on.has_fp8_cores() || of_a.stride != 0 || of_b.stride != 0 || !result ||
      (std::same_as<C, float> && result->then.bias != nullptr)) {
    return false;
  }
  fp8_operand left(a, of_a);
  fp8_operand right(transposed(b), of_b);
  if (result->turns) std::swap(left, right);
  const std::size_t copies = left.staged_bytes() + right.staged_bytes();
  const auto room = on.workspace_beside(copies);
  if (!room) return false;
  auto& lt = on.shared<library>();
  auto chosen = lt.plan_for(result->of(left.shape(CUBLAS_OP_T), right.shape(CUBLAS_OP_N), *room));
  return chosen && on.with_scratch(copies + chosen->workspace_bytes, [&](void* scratch) {
    auto* const memory = static_cast<std::byte*>(scratch);
    return multiply(on, lt, *chosen, left.staged(on, memory, CUBLAS_OP_T),
                    right.staged(on, memory + left.staged_bytes(), CUBLAS_OP_N), *result,
                    memory + copies);
  });
}

}  // namespace lowprec::detail::cuda::cublaslt
