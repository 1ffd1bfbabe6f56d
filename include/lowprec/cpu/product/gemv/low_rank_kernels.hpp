// The kernels of ops/machinery/low_rank.hpp, for one block of a factor. They read and write the
// wide matrix where it lies, and only the small operand is packed, in dwords of `kr` steps.
#pragma once

#include <type_traits>

#include "lowprec/cpu/product/fold.hpp"
#include "lowprec/cpu/product/gemm/accumulators.hpp"
#include "lowprec/ops/epilogue.hpp"

namespace lowprec::detail::cpu {

// A tile takes this many of the hidden columns, and the packed operand has zeros up to a multiple.
inline constexpr int rank_tile = 8;
// With more, GEMM's tiles are full and its packing is repaid.
inline constexpr index_t max_low_rank = 48;
// The columns of the wide matrix that one task of a gradient sums down. Every tile divides it.
inline constexpr index_t low_rank_strip = 64;

struct low_rank_job {
  array_view<const bfloat16, 2> input;
  const dword* packed;
  index_t stride;  // between the packed rows
  array_view<bfloat16, 2> output;
  float_factors epilogue;
};

template <class Unit>
class low_rank_kernels {
  using lanes = typename Unit::f32;
  using bits = typename Unit::u32;
  static constexpr int width = Unit::width;
  static constexpr int kr = Unit::spec.kr;
  // Of a tile of `down` or `gradient`, whose sums then take half of the registers.
  static constexpr int tile_side = width / rank_tile;

 public:
  // Dot products along the input's rows. A packed row is one of the factor's.
  static void down(const low_rank_job& shared_job) {
    Unit::run([&]() LOWPREC_INLINE {
      const low_rank_job job = shared_job;
      for (index_t first = 0; first < job.output.extent(1); first += rank_tile) {
        for (index_t row = 0; row < job.input.extent(0); row += tile_side)
          down_tile(job, row, first);
      }
    });
  }

  // A packed row is one step of the factor's rank.
  static void up(const low_rank_job& shared_job) {
    Unit::run([&]() LOWPREC_INLINE {
      const low_rank_job job = shared_job;
      for (index_t row = 0; row < job.input.extent(0); row += up_rows) up_rows_from(job, row);
    });
  }

  // For one strip of the input. A packed row is one step down the hidden matrix.
  static void gradient(const low_rank_job& shared_job) {
    Unit::run([&]() LOWPREC_INLINE {
      const low_rank_job job = shared_job;
      const index_t rank = job.output.extent(0);
      const index_t columns = job.output.extent(1);
      alignas(line_bytes) float sums[max_low_rank][low_rank_strip];
      std::fill_n(sums[0], round_up(rank, rank_tile) * low_rank_strip, 0.0F);
      for (index_t row = 0; row < job.input.extent(0); row += gradient_rows) {
        for_each_register<Unit, tile_side>(0, columns, [&](index_t i, int count) LOWPREC_INLINE {
          for (index_t first = 0; first < rank; first += rank_tile)
            gradient_tile(job, row, i, count, first, &sums[first][i]);
        });
      }
      for (index_t j = 0; j < rank; ++j) {
        for (index_t i = 0; i < columns; i += width) {
          const output_site<Unit, bfloat16> site(&job.output(j, i), job.output.stride(1), j, i,
                                                 static_cast<int>(smaller(columns - i, width)));
          site.store(job.epilogue(load_lanes<Unit>(&sums[j][i]), site), nearest_or_flushed{},
                     no_saturate{});
        }
      }
    });
  }

 private:
  static constexpr int up_rows = 4;
  static constexpr index_t gradient_rows = 64;  // which stay in the cache for all tiles of a strip

  LOWPREC_INLINE static bits load_steps(const bfloat16* source, int count) {
    if constexpr (kr == 2) {
      return Unit::load_pairs(source, count);
    } else {
      return lane::to_bits(load_lanes<Unit>(source, count));
    }
  }

  // Rows past the last repeat it, so that a tile may run over the edge.
  template <class T>
  LOWPREC_INLINE static T* row_of(const array_view<T, 2>& matrix, index_t row) {
    return matrix.data() + smaller(row, matrix.extent(0) - 1) * matrix.stride(0);
  }

  template <class T>
  LOWPREC_INLINE static index_t bytes_of_rows(const array_view<T, 2>& matrix, index_t rows) {
    return rows * matrix.stride(0) * index_t{sizeof(T)};
  }

  LOWPREC_INLINE static void down_tile(const low_rank_job& job, index_t row, index_t first) {
    lanes sums[width];
    unroll<width>([&](int n) LOWPREC_INLINE { sums[n] = 0.0F; });
    const dword* const factor = job.packed + first * job.stride;
    for_each_register<Unit, kr>(0, job.input.extent(1), [&](index_t k, int count) LOWPREC_INLINE {
      bits x[tile_side];
      unroll<tile_side>([&](int i) LOWPREC_INLINE {
        const bfloat16* const source = row_of(job.input, row + i) + k;
        prefetch_far(source, bytes_of_rows(job.input, 4));
        x[i] = load_steps(source, count);
      });
      unroll<rank_tile>([&](int j) LOWPREC_INLINE {
        const bits w = Unit::template load<dword>(factor + j * job.stride + (k >> (kr - 1)), width);
        unroll<tile_side>([&](int i) LOWPREC_INLINE {
          sums[i * rank_tile + j] = Unit::dot(x[i], w, sums[i * rank_tile + j]);
        });
      });
    });
    const auto results = lane_array<Unit, bfloat16>::rounded(
        fold_together<Unit, width>(sums, plus{}) * job.epilogue.alpha, nearest_or_flushed{});
    const auto count = static_cast<int>(smaller(job.output.extent(1) - first, rank_tile));
    for (int i = 0; i < tile_side && row + i < job.output.extent(0); ++i) {
      bfloat16* const target = &job.output(row + i, first);
      unroll<rank_tile>([&](int j) LOWPREC_INLINE {
        if (j < count) target[j] = results.lane[i * rank_tile + j];
      });
    }
  }

  LOWPREC_INLINE static void up_rows_from(const low_rank_job& job, index_t row) {
    const index_t rank = job.input.extent(1);
    alignas(line_bytes) dword hidden[up_rows][round_up(max_low_rank, width)];
    bfloat16* targets[up_rows];
    unroll<up_rows>([&](int i) LOWPREC_INLINE {
      targets[i] = row_of(job.output, row + i);
      for (index_t k = 0; k < rank; k += kr * width) {
        const auto count = static_cast<int>(smaller(rank - k, kr * width));
        Unit::template store<dword>(hidden[i] + k / kr,
                                    load_steps(row_of(job.input, row + i) + k, count), width);
      }
    });
    const bool adds = !is_zero(job.epilogue.beta);
    const index_t ahead = bytes_of_rows(job.output, up_rows);

    const auto tile = [&](index_t column, int count) LOWPREC_INLINE {
      lanes sums[up_rows][2];
      unroll<up_rows>([&](int i) LOWPREC_INLINE { sums[i][0] = sums[i][1] = 0.0F; });
      const dword* factor = job.packed + column;
      for (index_t step = 0; step * kr < rank; ++step, factor += job.stride) {
        unroll<2>([&](int j) LOWPREC_INLINE {
          const bits w = Unit::template load<dword>(factor + j * width, width);
          unroll<up_rows>([&](int i) LOWPREC_INLINE {
            sums[i][j] = Unit::dot(hidden[i][step], w, sums[i][j]);
          });
        });
      }
      unroll<2 * up_rows>([&](int n) LOWPREC_INLINE {
        lanes& sum = sums[n / 2][n % 2];
        const bfloat16* const old = targets[n / 2] + column + n % 2 * width;
        sum = adds ? lane::mul_add(sum, job.epilogue.alpha,
                                   load_lanes<Unit>(old, share(count, n % 2)))
                   : sum * job.epilogue.alpha;
      });
      // All rows have been read by now, so a repeated one only gets the same values again.
      unroll<up_rows>([&](int i) LOWPREC_INLINE {
        prefetch_far(targets[i] + column, ahead);
        store_pair(targets[i] + column, sums[i], count);
      });
    };
    for_each_register<Unit, 2>(0, job.output.extent(1), tile);
  }

  // How many of `count` elements fall to this register.
  LOWPREC_INLINE static int share(int count, int number) {
    return std::clamp(count - number * width, 0, width);
  }

  LOWPREC_INLINE static void store_pair(bfloat16* target, const lanes (&values)[2], int count) {
    if constexpr (stores_directly<Unit, bfloat16>) {
      Unit::store_bfloat16_pair(target, values[0], values[1], count);
    } else {
      unroll<2>([&](int j) LOWPREC_INLINE {
        store_lanes<Unit>(target + j * width, values[j], share(count, j));
      });
    }
  }

  LOWPREC_INLINE static void gradient_tile(const low_rank_job& job, index_t first_row,
                                           index_t column, int count, index_t first,
                                           float* earlier) {
    lanes sums[rank_tile][tile_side];
    const auto each_sum = [&](const auto& f) LOWPREC_INLINE {
      unroll<width>([&](int n) LOWPREC_INLINE {
        const int j = n / tile_side;
        f(sums[j][n % tile_side], earlier + j * low_rank_strip + n % tile_side * width);
      });
    };
    each_sum([](lanes& sum, const float* place) LOWPREC_INLINE { sum = load_lanes<Unit>(place); });
    const index_t end = smaller(first_row + gradient_rows, job.input.extent(0));
    const index_t ahead = bytes_of_rows(job.input, gradient_rows);
    const dword* hidden = job.packed + first_row / kr * job.stride + first;
    const index_t stride = job.input.stride(0);
    index_t offset = first_row * stride + column;
    for (index_t row = first_row; row < end;
         row += kr, hidden += job.stride, offset += kr * stride) {
      const bfloat16* const source = job.input.data() + offset;
      prefetch_far(source, ahead);
      bits x[tile_side];
      if constexpr (kr == 2) {
        const bfloat16* const next = row + 1 < end ? source + stride : source;
        prefetch_far(next, ahead);
        Unit::zip_words(load_steps(source, count), load_steps(next, count), x[0], x[1]);
      } else {
        unroll<tile_side>(
            [&](int i) LOWPREC_INLINE { x[i] = load_steps(source + i * width, share(count, i)); });
      }
      unroll<rank_tile>([&](int j) LOWPREC_INLINE {
        const bits h = hidden[j];
        unroll<tile_side>([&](int i)
                              LOWPREC_INLINE { sums[j][i] = Unit::dot(h, x[i], sums[j][i]); });
      });
    }
    each_sum([](const lanes& sum, float* place) LOWPREC_INLINE { store_lanes<Unit>(place, sum); });
  }
};

}  // namespace lowprec::detail::cpu
