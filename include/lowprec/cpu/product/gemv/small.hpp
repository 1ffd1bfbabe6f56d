// A small matrix times a vector of its type. The sums stay in registers until they are stored.
#pragma once

#include "lowprec/cpu/product/fold.hpp"
#include "lowprec/cpu/product/gemm/accumulators.hpp"

namespace lowprec::detail::cpu {

struct small_gemv_shape {
  index_t lines;
  index_t depth;
  index_t stride;  // of the matrix, along the axis that is not contiguous
  index_t x_step;
  bool is_k_major;
};

// y = alpha * matrix * x. `y` holds floats, or else bfloat16.
using small_gemv_function = void (*)(const small_gemv_shape& shape, const void* matrix,
                                     const void* x, void* y, bool holds_floats, float alpha);

// With `Bf16Dot`, `Isa` is a unit that multiplies pairs of bfloat16.
template <class Isa, class T, bool Bf16Dot>
class small_gemv {
  using lanes = typename Isa::f32;
  static constexpr int width = Isa::width;
  static constexpr int per_register = Bf16Dot ? 2 * width : width;
  static constexpr int chains = 4;  // of sums, which hide each other's latency

 public:
  static void run(const small_gemv_shape& shape, const void* matrix, const void* x, void* y,
                  bool holds_floats, float alpha) {
    const auto* const typed = static_cast<const T*>(x);
    const small_gemv job{shape, static_cast<const T*>(matrix), typed, y, holds_floats, alpha};
    if (shape.x_step != 1) [[unlikely]]
      return run_gathered(job);
    job.multiply();
  }

  const small_gemv_shape& shape;
  const T* matrix;
  const T* x;
  void* y;
  bool holds_floats;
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
    if constexpr (stores_directly<Isa, bfloat16>) {
      if (!holds_floats) return store_registers<Isa>(static_cast<bfloat16*>(y) + line, sums, count);
    }
    store_registers<Isa>(static_cast<float*>(y) + line, sums, count);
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

}  // namespace lowprec::detail::cpu
