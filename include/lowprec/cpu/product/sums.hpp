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

template <class Unit>
concept converts_to_bfloat16 = requires {
  &Unit::store_flushed_bfloat16;
};

// The one type that a unit's kernels can store themselves, because it takes one instruction.
template <class Unit>
using direct_type = std::conditional_t<converts_to_bfloat16<Unit>, bfloat16, float>;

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
    sums_target some = *this;
    some.first += line - lines.begin;
    some.lines = lines.piece(line, count);
    return some;
  }

  // Takes a tile, of which `rows` exist.
  template <class Unit, class Sum, int Rows, int Vectors>
  LOWPREC_INLINE void put(const Sum (&sums)[Rows][Vectors], index_t first_row, index_t rows) const {
    typename Unit::f32 totals[Rows][Vectors];
    const auto add_up = [&](bool with_earlier) LOWPREC_INLINE {
      unroll<Rows>([&](int i) LOWPREC_INLINE {
        unroll<Vectors>([&](int j) LOWPREC_INLINE {
          totals[i][j] = total<Unit>(sums[i][j], first_row + smaller(i, rows - 1),
                                     index_t{j} * Unit::width, with_earlier);
        });
      });
    };
    adds ? add_up(true) : add_up(false);

    const auto each_row = [&](const auto& f) LOWPREC_INLINE {
      unroll<Rows>([&](int i) LOWPREC_INLINE {
        if (i == 0 || i < rows) f(totals[i], first_row + i);
      });
    };
    if (output == nullptr) {
      each_row([&](const auto& values, index_t row) LOWPREC_INLINE { keep<Unit>(values, row); });
    } else {
      const typename Unit::f32 alpha = output->alpha;
      const float* const bias = output->bias + lines.begin;
      each_row([&](const auto& values, index_t row)
                   LOWPREC_INLINE { finish<Unit>(values, row, alpha, bias); });
    }
  }

 private:
  template <class Unit, class Sum>
  LOWPREC_INLINE typename Unit::f32 total(const Sum& sum, index_t row, index_t line,
                                          bool with_earlier) const {
    const float* const earlier = first + row * stride + line;
    if constexpr (std::same_as<Sum, typename Unit::f32>) {
      return with_earlier ? sum + load_lanes<Unit>(earlier) : sum;
    } else {
      const auto scaled = lane::to_float(sum) * row_scales[row];
      const auto of_lines = load_lanes<Unit>(line_scales + lines.begin + line);
      return with_earlier ? lane::mul_add(scaled, of_lines, load_lanes<Unit>(earlier))
                          : scaled * of_lines;
    }
  }

  template <class Unit, int Vectors>
  LOWPREC_INLINE void keep(const typename Unit::f32 (&values)[Vectors], index_t row) const {
    unroll<Vectors>([&](int j) LOWPREC_INLINE {
      store_lanes<Unit>(first + row * stride + j * Unit::width, values[j]);
    });
  }

  template <class Unit, int Vectors>
  LOWPREC_INLINE void finish(const typename Unit::f32 (&values)[Vectors], index_t row,
                             const typename Unit::f32& alpha, const float* bias) const {
    constexpr int width = Unit::width;
    auto* const target = reinterpret_cast<direct_type<Unit>*>(output->rows[row]) + lines.begin;
    const int in_last = static_cast<int>(lines.size()) - (Vectors - 1) * width;
    const auto count = [&](int j) { return j + 1 < Vectors ? width : in_last; };
    const auto result = [&](int j) LOWPREC_INLINE {
      return lane::mul_add(values[j], alpha, load_lanes<Unit>(bias + j * width));
    };
    constexpr int pairs = converts_to_bfloat16<Unit> ? Vectors / 2 : 0;
    if constexpr (pairs > 0) {
      unroll<pairs>([&](int pair) LOWPREC_INLINE {
        const int j = 2 * pair;
        Unit::store_flushed_pairs(target + j * width, result(j), result(j + 1),
                                  width + count(j + 1));
      });
    }
    unroll<Vectors - 2 * pairs>([&](int i) LOWPREC_INLINE {
      const int j = 2 * pairs + i;
      store_lanes<Unit>(target + j * width, result(j), count(j), nearest_or_flushed{});
    });
  }
};

}  // namespace lowprec::detail::cpu
