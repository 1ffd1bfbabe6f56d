// Where the kernels leave their registers: in a block of sums, or in the output itself.
#pragma once

#include <concepts>
#include <utility>

#include "lowprec/cpu/product/operand.hpp"
#include "lowprec/cpu/product/unroll.hpp"

namespace lowprec::detail::cpu {

// What a unit sums in: floats, or integers that stand for themselves times two scales.
template <class Unit>
using sum_lanes =
    decltype(Unit::dot(std::declval<typename Unit::u32>(), std::declval<typename Unit::u32>(), {}));

template <class Unit>
LOWPREC_INLINE inline sum_lanes<Unit> no_sum() {
  return std::conditional_t<std::same_as<sum_lanes<Unit>, typename Unit::f32>, float, word>{0};
}

// The one type that a unit's kernels can store themselves, because it takes one instruction.
template <class Unit>
using direct_type = std::conditional_t < requires {
  &Unit::store_flushed_bfloat16;
}
, bfloat16, float > ;

// A strip of an output that is `alpha * sum + bias`, rounded to nearest. With a short sum, going
// through memory to the epilogue would take as long as the multiplications.
struct direct_rows {
  std::byte* rows[strip_rows];
  float alpha;
  const float* bias;
};

struct sums_target {
  float* first;
  index_t stride;
  bool adds;                            // to what is there
  range lines;                          // within the task
  const direct_rows* output = nullptr;  // if the sums are complete, and it can take them
  const float* row_scales = nullptr;
  const float* line_scales = nullptr;

  // The same for some of its lines.
  sums_target part(index_t line, index_t count) const {
    return {first + (line - lines.begin),
            stride,
            adds,
            lines.piece(line, count),
            output,
            row_scales,
            line_scales};
  }

  // Takes a tile, of which `rows` exist.
  template <class Unit, class Sum, int Rows, int Vectors>
  LOWPREC_INLINE void put(const Sum (&sums)[Rows][Vectors], index_t first_row, index_t rows) const {
    constexpr index_t width = Unit::width;
    typename Unit::f32 values[Rows][Vectors];
    const auto each_row = [&](const auto& f) LOWPREC_INLINE {
      unroll<Rows>([&](int i) LOWPREC_INLINE {
        if (i == 0 || i < rows) f(values[i], first_row + i);
      });
    };
    unroll<Rows * Vectors>([&](int n) LOWPREC_INLINE {
      const int i = n / Vectors;
      const int j = n % Vectors;
      if constexpr (std::same_as<Sum, typename Unit::f32>) {
        values[i][j] = sums[i][j];
      } else {
        const float of_row = row_scales[first_row + smaller(i, rows - 1)];
        values[i][j] = lane::to_float(sums[i][j]) *
                       (load_lanes<Unit>(line_scales + lines.begin + j * width) * of_row);
      }
    });
    if (adds) {
      unroll<Rows * Vectors>([&](int n) LOWPREC_INLINE {
        const float* const before =
            first + (first_row + smaller(n / Vectors, rows - 1)) * stride + n % Vectors * width;
        values[n / Vectors][n % Vectors] =
            values[n / Vectors][n % Vectors] + load_lanes<Unit>(before);
      });
    }
    if (output == nullptr) {
      return each_row([&](const auto& row, index_t number) LOWPREC_INLINE {
        unroll<Vectors>([&](int j) LOWPREC_INLINE {
          store_lanes<Unit>(first + number * stride + j * width, row[j]);
        });
      });
    }
    const typename Unit::f32 alpha = output->alpha;
    const float* const bias = output->bias + lines.begin;
    const auto count_of = [last = static_cast<int>(lines.size() - (Vectors - 1) * width)](int j) {
      return j + 1 < Vectors ? Unit::width : last;
    };
    each_row([&](const auto& row, index_t number) LOWPREC_INLINE {
      auto* const target = reinterpret_cast<direct_type<Unit>*>(output->rows[number]) + lines.begin;
      const auto result = [&](int j) LOWPREC_INLINE {
        return lane::mul_add(row[j], alpha, load_lanes<Unit>(bias + j * width));
      };
      constexpr int twos = requires { &Unit::store_flushed_pairs; }
      ? Vectors / 2 : 0;
      if constexpr (twos > 0) {
        unroll<twos>([&](int j) LOWPREC_INLINE {
          Unit::store_flushed_pairs(target + 2 * j * width, result(2 * j), result(2 * j + 1),
                                    Unit::width + count_of(2 * j + 1));
        });
      }
      unroll<Vectors - 2 * twos>([&](int i) LOWPREC_INLINE {
        const int j = 2 * twos + i;
        store_lanes<Unit>(target + j * width, result(j), count_of(j), nearest_or_flushed{});
      });
    });
  }
};

}  // namespace lowprec::detail::cpu
