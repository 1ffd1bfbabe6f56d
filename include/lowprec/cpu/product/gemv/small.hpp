// A small product of few rows or columns, each of which is a GEMV of its own. The kernel keeps its
// sums in registers until they are stored.
#pragma once

#include <cstring>

#include "lowprec/cpu/product/fold.hpp"
#include "lowprec/cpu/product/small_product.hpp"

namespace lowprec::detail::cpu {

// With `Bf16Dot`, `Isa` is a unit that multiplies pairs of bfloat16.
template <class Isa, class T, bool Bf16Dot>
class small_gemv {
  using lanes = typename Isa::f32;
  static constexpr int width = Isa::width;
  static constexpr int per_register = Bf16Dot ? 2 * width : width;
  static constexpr int chains = 4;  // of sums, which hide each other's latency

 public:
  static void run(const small_gemv_shape& shape, const void* matrix, const void* x, void* y,
                  stored_type type, float alpha) {
    const auto* const typed = static_cast<const T*>(x);
    const small_gemv job{shape, static_cast<const T*>(matrix), typed, y, type, alpha};
    if (shape.x_step != 1) [[unlikely]]
      return run_gathered(job);
    job.multiply();
  }

  const small_gemv_shape& shape;
  const T* matrix;
  const T* x;
  void* y;
  stored_type type;
  float alpha;

 private:
  [[gnu::noinline]] static void run_gathered(small_gemv job) {
    alignas(T) std::byte gathered[gemv_block * sizeof(T)];
    for (index_t k = 0; k < job.shape.depth; ++k)
      std::memcpy(gathered + k * index_t{sizeof(T)}, job.x + k * job.shape.x_step, sizeof(T));
    job.x = reinterpret_cast<const T*>(gathered);
    job.multiply();
  }

  // Each form is a function of its own, so that the shortest save few registers.
  void multiply() const {
    if (!shape.is_k_major)
      return Isa::run([this]() LOWPREC_INLINE { small_gemv(*this).add_scaled_rows(); });
    const index_t rest = shape.lines % width < chains ? shape.lines % width : 0;
    if (rest < shape.lines)
      Isa::run([this, rest]()
                   LOWPREC_INLINE { small_gemv(*this).dot_together(shape.lines - rest); });
    if (rest > 0)
      Isa::run([this, rest]() LOWPREC_INLINE { small_gemv(*this).dot_each(shape.lines - rest); });
  }

  template <int Registers>
  LOWPREC_INLINE void store(lanes (&sums)[Registers], index_t line, int count) const {
    unroll<Registers>([&](int j) LOWPREC_INLINE { sums[j] = sums[j] * alpha; });
    visit_stored<Isa>(type, [&]<class Out>(Out /*type*/) LOWPREC_INLINE {
      store_registers<Isa>(static_cast<Out*>(y) + line, sums, count);
    });
  }

  LOWPREC_INLINE static auto load(const T* source, int count) {
    if constexpr (Bf16Dot) {
      return Isa::load_pairs(source, count);
    } else {
      return load_lanes<Isa>(source, count);
    }
  }

  LOWPREC_INLINE static lanes dot(const auto& a, const auto& b, const lanes& sum) {
    if constexpr (Bf16Dot) {
      return Isa::dot(a, b, sum);
    } else {
      return lane::mul_add(a, b, sum);
    }
  }

  // A register's worth of lines share the adding up of their lanes.
  LOWPREC_INLINE void dot_together(index_t end) const {
    const index_t depth = shape.depth;
    const index_t stride = shape.stride;
    for (index_t line = 0; line < end; line += width) {
      const auto lines = static_cast<int>(smaller(end - line, width));
      lanes sums[width];
      unroll<width>([&](int j) LOWPREC_INLINE { sums[j] = 0.0F; });
      for (index_t k = 0; k < depth; k += per_register) {
        const auto count = static_cast<int>(smaller(depth - k, per_register));
        const auto of_x = load(x + k, count);
        const T* source = matrix + line * stride + k;
        unroll<width>([&](int j) LOWPREC_INLINE {
          if (j < lines) [[likely]]
            sums[j] = dot(of_x, load(source, count), sums[j]);
          advance(source, stride);
        });
      }
      lanes folded[] = {fold_together<Isa, width>(sums, plus{})};
      store(folded, line, lines);
    }
  }

  LOWPREC_INLINE void dot_each(index_t first) const {
    const index_t depth = shape.depth;
    for (index_t line = first; line < shape.lines; ++line) {
      const T* const source = matrix + line * shape.stride;
      const lanes sums = in_chains<per_register>(
          depth, [&](index_t k, int count, const lanes& sum) LOWPREC_INLINE {
            return dot(load(x + k, count), load(source + k, count), sum);
          });
      lanes folded[] = {depth == 1 ? sums : fold_into_each<Isa>(sums, plus{})};
      store(folded, line, 1);
    }
  }

  // Sums with `add(k, count, sum)` over pieces of the depth.
  template <int Piece, class Add>
  LOWPREC_INLINE static lanes in_chains(index_t depth, const Add& add) {
    lanes total = 0.0F;
    index_t k = 0;
    if (depth >= chains * Piece) {
      lanes sums[chains] = {0.0F, 0.0F, 0.0F, 0.0F};
      for (; k + chains * Piece <= depth; k += chains * Piece)
        unroll<chains>([&](int i) LOWPREC_INLINE { sums[i] = add(k + i * Piece, Piece, sums[i]); });
      total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    for (; k < depth; k += Piece)
      total = add(k, static_cast<int>(smaller(depth - k, Piece)), total);
    return total;
  }

  LOWPREC_INLINE void add_scaled_rows() const {
    const index_t depth = shape.depth;
    const index_t stride = shape.stride;
    const index_t lines = shape.lines;
    alignas(line_bytes) float factors[gemv_block];
    for (index_t k = 0; k < depth; k += width)
      store_lanes<Isa>(factors + k,
                       load_lanes<Isa>(x + k, static_cast<int>(smaller(depth - k, width))));

    index_t line = 0;
    for (; line + chains * width <= lines; line += chains * width) {
      lanes sums[chains] = {0.0F, 0.0F, 0.0F, 0.0F};
      for (index_t k = 0; k < depth; ++k) {
        unroll<chains>([&](int j) LOWPREC_INLINE {
          sums[j] = lane::mul_add(load_lanes<Isa>(matrix + k * stride + line + j * width),
                                  factors[k], sums[j]);
        });
      }
      store(sums, line, chains * width);
    }
    for (; line < lines; line += width) {
      const auto count = static_cast<int>(smaller(lines - line, width));
      lanes sums[] = {in_chains<1>(depth, [&](index_t k, int /*count*/,
                                              const lanes& sum) LOWPREC_INLINE {
        return lane::mul_add(load_lanes<Isa>(matrix + k * stride + line, count), factors[k], sum);
      })};
      store(sums, line, count);
    }
  }
};

template <class Dispatch, class T>
small_gemv_function small_gemv_kernel([[maybe_unused]] const unit& chosen) {
  small_gemv_function found = nullptr;
  if constexpr (std::same_as<T, bfloat16>) {
    visit_unit<Dispatch, packed_type::bf16>(chosen, [&]<class Unit>(Unit) {
      if constexpr (!Unit::spec.is_matrix()) found = small_gemv<Unit, T, true>::run;
    });
  }
  if (found == nullptr)
    Dispatch::visit([&]<class Isa>(Isa) { found = small_gemv<Isa, T, false>::run; });
  return found;
}

// Whether the kernel can store its sums itself.
inline bool stores_in_place(const small_product& work, const scale_and_bias& direct) {
  return direct.applies && direct.bias == nullptr && work.code->kernels->stores(direct.type) &&
         (work.gemv.lines == 1 || (work.plan.swaps_operands ? work.c_row : work.c_column) == 1);
}

// Some sums of row or column `i`, whose first element is at `offset` of C, through the epilogue.
inline void store_vector(const small_product& work, const small_arrays& arrays, index_t group,
                         index_t i, index_t offset, range lines, const float* sums) {
  const bool swaps = work.plan.swaps_operands;
  if (swaps && !work.code->ignores_position) {
    for (index_t row = lines.begin; row < lines.end; row += a_panel_rows)
      store_small(work, arrays, group, lines.piece(row, a_panel_rows), {i, i + 1},
                  sums + (row - lines.begin), 1);
    return;
  }
  const index_t number = group * work.m + i;
  const index_t step = swaps ? work.c_row : work.c_column;
  work.code->store(
      arrays.c, arrays.stage,
      {sums, 0, 1, &offset, &number, step, {lines.begin, lines.size(), lines.begin * step}});
}

// Nothing is packed. The loops: each row of A, or each column of B if the operands are swapped;
// then blocks of the other operand's lines, unless the kernel stores straight to C.
[[gnu::noinline]] inline void run_small_gemv(const small_product& work, const small_arrays& arrays,
                                             index_t group) {
  const small_code& code = *work.code;
  const bool swaps = work.plan.swaps_operands;
  const index_t size = code.a.size;
  const auto* const a = static_cast<const std::byte*>(arrays.a) + group * work.per_group.a * size;
  const auto* const b = static_cast<const std::byte*>(arrays.b) + group * work.per_group.b * size;
  const auto multiply = [&](index_t i, range lines, void* y, stored_type type, float alpha) {
    small_gemv_shape shape = work.gemv;
    shape.lines = lines.size();
    const index_t of_a = (swaps ? lines.begin : i) * work.a.line * size;
    const index_t of_b = (swaps ? i : lines.begin) * work.b.line * size;
    const flushed_subnormals mode(work.is_worth_flushing());
    code.gemv(shape, swaps ? a + of_a : b + of_b, swaps ? b + of_b : a + of_a, y, type, alpha);
  };

  const range all{0, work.gemv.lines};
  const index_t spacing = swaps ? work.c_column : work.c_row;
  alignas(line_bytes) float sums[gemv_block];
  for (index_t i = 0; i < smaller(work.m, work.n); ++i) {
    const index_t offset = group * work.per_group.c + i * spacing;
    if (stores_in_place(work, arrays.direct)) {
      multiply(i, all, static_cast<std::byte*>(arrays.c) + offset * code.c_size, arrays.direct.type,
               arrays.direct.alpha);
      continue;
    }
    for (index_t line = 0; line < all.end; line += gemv_block) {
      multiply(i, all.piece(line, gemv_block), sums, stored_type::f32, 1);
      store_vector(work, arrays, group, i, offset, all.piece(line, gemv_block), sums);
    }
  }
}

}  // namespace lowprec::detail::cpu
