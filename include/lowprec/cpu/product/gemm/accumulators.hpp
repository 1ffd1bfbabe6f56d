// Where a micro-kernel's accumulators go: to an fp32 buffer, or to the output itself.
#pragma once

#include <concepts>
#include <type_traits>

#include "lowprec/core/unroll.hpp"
#include "lowprec/cpu/product/pack/operand.hpp"

namespace lowprec::detail::cpu {

// What a unit sums in: floats, or integers that stand for themselves times two scales.
template <class Unit>
using accumulator =
    std::conditional_t<Unit::spec.is_integer(), typename Unit::u32, typename Unit::f32>;

template <class Unit>
LOWPREC_INLINE inline accumulator<Unit> zero_accumulator() {
  return std::conditional_t<std::same_as<accumulator<Unit>, typename Unit::f32>, float, dword>{0};
}

template <class Unit>
concept multiplies_bfloat16 = (Unit::spec.element == packed_type::bf16);

// The types that a unit's kernels store themselves, because it takes few instructions. A product
// of bfloat16 too seldom ends in half to be worth compiling.
template <class Unit, class T>
concept stores_directly = std::same_as<T, float> ||
                          (std::same_as<T, bfloat16>&& requires { &Unit::store_bfloat16_pair; }) ||
                          (std::same_as<T, half> && !multiplies_bfloat16<Unit> &&
                           requires { &Unit::store_half; });

enum class stored_type { f32, bf16, f16 };

template <class T>
inline constexpr stored_type stored_type_of = std::same_as<T, float>
                                                  ? stored_type::f32
                                                  : (std::same_as<T, half> ? stored_type::f16
                                                                           : stored_type::bf16);

// Calls `f` with a value of the type, which is one that the unit stores.
template <class Unit, class F>
LOWPREC_INLINE inline void visit_stored([[maybe_unused]] stored_type type, const F& f) {
  if constexpr (stores_directly<Unit, bfloat16>) {
    if (type == stored_type::bf16) return f(bfloat16{});
  }
  if constexpr (stores_directly<Unit, half>) {
    if (type == stored_type::f16) return f(half{});
  }
  f(float{});
}

// `count` lanes, which end within the last register.
template <class Isa, class T, int Registers>
LOWPREC_INLINE inline void store_registers(T* target, const typename Isa::f32 (&values)[Registers],
                                           int count) {
  constexpr int width = Isa::width;
  constexpr int together = std::same_as<T, bfloat16> ? 2 : 1;
  unroll<(Registers + together - 1) / together>([&](int i) LOWPREC_INLINE {
    const int j = i * together;
    const int some = j + together < Registers ? together * width : count - j * width;
    if constexpr (together == 2) {
      if (j + 1 < Registers)
        return Isa::store_bfloat16_pair(target + j * width, values[j], values[(j + 1) % Registers],
                                        some);
    }
    store_lanes<Isa>(target + j * width, values[j], some, nearest_or_flushed{});
  });
}

// The rows of C that the micro-kernel stores itself, when the epilogue is only `alpha * sum +
// bias`, rounded to nearest. With a short sum, going through memory to the epilogue would take as
// long as the multiplications.
struct direct_rows {
  std::byte* rows[a_panel_rows];
  stored_type type;
  float alpha;
  const float* bias;   // null if there is none, and alpha is 1
  index_t offset = 0;  // in bytes, from each of the rows
};

struct accumulator_target {
  float* first;
  index_t stride;
  bool adds;                            // to what is there
  range lines;                          // within the task
  const direct_rows* output = nullptr;  // if the sums are complete, and it can take them
  const float* row_scales = nullptr;
  const float* column_scales = nullptr;  // from the first of `lines` on, as the next is too
  const dword* compensation = nullptr;   // where sums start, for an A whose zero point is 128

  // The same for some of its lines.
  accumulator_target part(index_t line, index_t count) const {
    accumulator_target some = *this;
    some.first += line - lines.begin;
    if (column_scales != nullptr) some.column_scales += line - lines.begin;
    some.lines = lines.piece(line, count);
    return some;
  }

  // Writes a register tile to the fp32 buffer or, after the last block of k, straight to C. Only
  // `rows` of it are valid.
  template <class Unit, class Sum, int Rows, int Registers>
  LOWPREC_INLINE void store_tile(const Sum (&sums)[Rows][Registers], index_t first_row,
                                 index_t rows) const {
    typename Unit::f32 totals[Rows][Registers];
    const auto add_up = [&](bool with_earlier, bool with_scales) LOWPREC_INLINE {
      unroll<Rows>([&](int i) LOWPREC_INLINE {
        unroll<Registers>([&](int j) LOWPREC_INLINE {
          totals[i][j] =
              with_partial_sum<Unit>(sums[i][j], first_row + smaller(i, rows - 1),
                                     index_t{j} * Unit::width, with_earlier, with_scales);
        });
      });
    };
    constexpr bool may_scale = multiplies_bfloat16<Unit> && !Unit::spec.is_matrix();
    if (may_scale && column_scales != nullptr) [[unlikely]] {
      adds ? add_up(true, true) : add_up(false, true);
    } else {
      adds ? add_up(true, false) : add_up(false, false);
    }

    const auto each_row = [&](const auto& f) LOWPREC_INLINE {
      unroll<Rows>([&](int i) LOWPREC_INLINE {
        if (i == 0 || i < rows) f(totals[i], first_row + i);
      });
    };
    if (output == nullptr) {
      return each_row([&](const auto& values, index_t row) LOWPREC_INLINE {
        store_registers<Unit>(first + row * stride, values, Registers * Unit::width);
      });
    }
    if (output->bias != nullptr) {
      unroll<Registers>([&](int j) LOWPREC_INLINE {
        const auto bias = load_lanes<Unit>(output->bias + lines.begin + j * Unit::width);
        unroll<Rows>([&](int i) LOWPREC_INLINE {
          totals[i][j] = lane::mul_add(totals[i][j], output->alpha, bias);
        });
      });
    }
    visit_stored<Unit>(output->type, [&]<class T>(T /*type*/) LOWPREC_INLINE {
      std::byte* const* const starts = output->rows;
      const index_t offset = output->offset + lines.begin * index_t{sizeof(T)};
      each_row([&](const auto& values, index_t row) LOWPREC_INLINE {
        store_registers<Unit>(reinterpret_cast<T*>(starts[row] + offset), values,
                              static_cast<int>(lines.size()));
      });
    });
  }

 private:
  template <class Unit, class Sum>
  LOWPREC_INLINE typename Unit::f32 with_partial_sum(const Sum& sum, index_t row, index_t line,
                                                     bool with_earlier,
                                                     [[maybe_unused]] bool with_scales) const {
    const float* const earlier = first + row * stride + line;
    if constexpr (std::same_as<Sum, typename Unit::f32>) {
      if (!with_scales) return with_earlier ? sum + load_lanes<Unit>(earlier) : sum;
      const auto of_columns = load_lanes<Unit>(column_scales + line);
      return with_earlier ? lane::mul_add(sum, of_columns, load_lanes<Unit>(earlier))
                          : sum * of_columns;
    } else {
      const auto of_columns = load_lanes<Unit>(column_scales + line);
      // int8 has no fallback for large values, so its scales meet first, and may cancel.
      constexpr bool is_int8 = Unit::spec.element == packed_type::int8;
      const auto scaled = (is_int8 ? of_columns : lane::to_float(sum)) * row_scales[row];
      const auto other = is_int8 ? lane::to_float(sum) : of_columns;
      return with_earlier ? lane::mul_add(scaled, other, load_lanes<Unit>(earlier))
                          : scaled * other;
    }
  }
};

}  // namespace lowprec::detail::cpu
