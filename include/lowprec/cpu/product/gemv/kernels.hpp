// GEMV: kernels for an A of very few rows. Each element of B is used so seldom that packing it
// would cost more than the product, so it is widened in registers on its way from memory.
#pragma once

#include <cstring>
#include <type_traits>

#include "lowprec/core/unroll.hpp"
#include "lowprec/cpu/product/fold.hpp"
#include "lowprec/cpu/product/pack/operand.hpp"

namespace lowprec::detail::cpu {

// sums += a * b. `sums` is padded to whole registers, and several rows to a multiple of `gemv_mr`.
// So is `a`, except for dot products.
struct gemv_job {
  std::byte* a;      // floats, or bfloat16 where `dot_lines` takes pairs
  index_t a_stride;  // in bytes
  index_t rows;
  const void* b;
  index_t b_offset;
  index_t b_stride;  // between the rows of its layout
  bool b_is_k_major;
  index_t lines;
  index_t depth;
  float* sums;
  index_t sums_stride;
  index_t lines_after = 0;  // that follow, and are worth prefetching

  template <class T>
  const T* row_of_a(index_t row) const {
    return reinterpret_cast<const T*>(a + row * a_stride);
  }
};

using gemv_function = void (*)(const gemv_job&);

template <class Isa>
concept loads_e4m3_pairs = requires {
  &Isa::load_e4m3_pair;
};

// What the sums of `add_e4m3_pair` are yet to be multiplied by.
inline constexpr float e4m3_pair_gain = 256;

template <class Isa>
LOWPREC_INLINE inline auto add_e4m3_pair(const float8_e4m3fn* b, const float* a,
                                         const typename Isa::f32& sum) {
  typename Isa::f32 low;
  typename Isa::f32 high;
  Isa::load_e4m3_pair(b, low, high);
  return lane::mul_add(high, load_lanes<Isa>(a + Isa::width),
                       lane::mul_add(low, load_lanes<Isa>(a), sum));
}

// A stretch of a row of B's layout.
template <class Source>
class row_of_b {
 public:
  row_of_b() = default;
  LOWPREC_INLINE row_of_b(const gemv_job& job, index_t row)
      : first_(static_cast<Source>(job.b) + job.b_offset + row * job.b_stride) {}

  template <class Isa>
  LOWPREC_INLINE auto load(index_t i, int count) const {
    return load_lanes<Isa>(first_ + i, count);
  }
  LOWPREC_INLINE Source at(index_t i) const { return first_ + i; }
  LOWPREC_INLINE void prefetch(index_t i) const { __builtin_prefetch(first_ + i, 0, 2); }

 private:
  Source first_;
};

template <class Decoder>
requires is_decoder<Decoder>
class row_of_b<Decoder> {
 public:
  row_of_b() = default;
  LOWPREC_INLINE row_of_b(const gemv_job& job, index_t row)
      : reader_(static_cast<const Decoder*>(job.b)->row(job.b_offset / job.b_stride + row)),
        first_(job.b_offset % job.b_stride) {}

  template <class Isa>
  LOWPREC_INLINE auto load(index_t i, int count) const {
    return reader_.template load<Isa>(first_ + i, count);
  }
  LOWPREC_INLINE void prefetch(index_t i) const { reader_.prefetch(first_ + i); }

 private:
  typename Decoder::row_reader reader_;
  index_t first_;
};

// B is contiguous along the sum: dot products of `Rows` rows with several lines at once, which
// hides the latency of the sums and of memory. With `Bf16Dot`, both are bfloat16 and need no
// widening.
template <class Isa, int Rows, int Lines, class Source, bool Bf16Dot>
LOWPREC_INLINE inline void dot_tile(const gemv_job& job, index_t row, index_t line) {
  using lanes = typename Isa::f32;
  constexpr index_t per_register = Bf16Dot ? 2 * Isa::width : Isa::width;
  row_of_b<Source> sources[Lines];
  row_of_b<Source> later[Lines];  // the hardware does not foresee the start of the next lines
  // Each pass over these lines fetches its share of the next ones.
  const int passes = Rows == 1 || job.rows <= Rows ? 1 : (job.rows > 2 * Rows ? 4 : 2);
  lanes sums[Rows * Lines];
  const std::conditional_t<Bf16Dot, bfloat16, float>* a[Rows];
  unroll<Rows>([&](int i) LOWPREC_INLINE {
    a[i] = job.row_of_a<std::remove_cvref_t<decltype(*a[0])>>(smaller(row + i, job.rows - 1));
  });
  unroll<Lines>([&](int j) LOWPREC_INLINE {
    sources[j] = {job, smaller(line + j, job.lines - 1)};
    later[j] = {job, smaller(line + Lines + (j & ~(passes - 1)) + (row / Rows & (passes - 1)),
                             job.lines + job.lines_after - 1)};
  });
  unroll<Rows * Lines>([&](int n) LOWPREC_INLINE { sums[n] = 0.0F; });
  const auto add = [&](index_t k, int count) LOWPREC_INLINE {
    unroll<Lines>([&](int j) LOWPREC_INLINE {
      later[j].prefetch(k);
      if constexpr (Bf16Dot) {
        const auto values = Isa::load_pairs(sources[j].at(k), count);
        unroll<Rows>([&](int i) LOWPREC_INLINE {
          sums[i * Lines + j] =
              Isa::dot(Isa::load_pairs(a[i] + k, count), values, sums[i * Lines + j]);
        });
      } else {
        const lanes values = sources[j].template load<Isa>(k, count);
        unroll<Rows>([&](int i) LOWPREC_INLINE {
          sums[i * Lines + j] =
              lane::mul_add(load_lanes<Isa>(a[i] + k, count), values, sums[i * Lines + j]);
        });
      }
    });
  };
  index_t k = 0;
  if constexpr (std::same_as<Source, const float8_e4m3fn*> && Rows == 1 && loads_e4m3_pairs<Isa>) {
    for (; k + 2 * Isa::width <= job.depth; k += 2 * Isa::width) {
      unroll<Lines>([&](int j) LOWPREC_INLINE {
        later[j].prefetch(k);
        sums[j] = add_e4m3_pair<Isa>(sources[j].at(k), a[0] + k, sums[j]);
      });
    }
    unroll<Lines>([&](int j) LOWPREC_INLINE { sums[j] = sums[j] * e4m3_pair_gain; });
  }
  for (; k + per_register <= job.depth; k += per_register) add(k, per_register);
  if (k < job.depth) add(k, static_cast<int>(job.depth - k));

  float shares[Isa::width];
  store_lanes<Isa>(shares, fold_together<Isa, Rows * Lines>(sums, plus{}));
  unroll<Rows>([&](int i) LOWPREC_INLINE {
    // A copy, so that the compiler may add a row's sums in one instruction.
    float totals[Lines];
    float* const target = job.sums + (row + i) * job.sums_stride + line;
    unroll<Lines>([&](int j) LOWPREC_INLINE {
      totals[j] = target[j] + shares[(i * Lines + j) * Isa::width / (Rows * Lines)];
    });
    std::memcpy(target, totals, sizeof totals);
  });
}

template <class Isa, int Rows, class Source, bool Bf16Dot>
LOWPREC_INLINE inline void dot_lines(const gemv_job& job) {
  constexpr int lines = smaller(Isa::width / Rows, 4);  // whose sums fold into one register
  for (index_t line = 0; line < job.lines; line += lines) {
    for (index_t row = 0; row < job.rows; row += Rows)
      dot_tile<Isa, Rows, lines, Source, Bf16Dot>(job, row, line);
  }
}

// B is contiguous along the output: a few of its rows at a time are scaled and added.
template <class Isa, int Rows, class Source>
LOWPREC_INLINE inline void add_scaled_rows(const gemv_job& job) {
  using lanes = typename Isa::f32;
  constexpr int together = 8;  // streams that the prefetchers follow with ease
  const auto add_rows = [&](index_t first, const auto& each_step) LOWPREC_INLINE {
    row_of_b<Source> sources[together];
    each_step([&](index_t k) LOWPREC_INLINE { sources[k] = {job, first + k}; });
    for_each_register<Isa>(0, job.lines, [&](index_t line, int count) LOWPREC_INLINE {
      lanes sums[Rows];
      unroll<Rows>([&](int i) LOWPREC_INLINE { sums[i] = 0.0F; });
      each_step([&](index_t k) LOWPREC_INLINE {
        const lanes values = sources[k].template load<Isa>(line, count);
        unroll<Rows>([&](int i) LOWPREC_INLINE {
          sums[i] = lane::mul_add(values, job.row_of_a<float>(i)[first + k], sums[i]);
        });
      });
      unroll<Rows>([&](int i) LOWPREC_INLINE {
        float* target = job.sums + i * job.sums_stride + line;
        store_lanes<Isa>(target, sums[i] + load_lanes<Isa>(target));
      });
    });
  };
  index_t first = 0;
  // With one row, a loop's own instructions would outnumber the rest.
  if constexpr (Rows == 1 && !is_decoder<Source>) {
    for (; first + together <= job.depth; first += together)
      add_rows(first, [](const auto& f) LOWPREC_INLINE { unroll<together>(f); });
  }
  for (; first < job.depth; first += together) {
    add_rows(first, [steps = smaller(job.depth - first, together)](const auto& f) LOWPREC_INLINE {
      for (index_t k = 0; k < steps; ++k) f(k);
    });
  }
}

// `Source` is a pointer to B's elements, or a decoder. Each form is a function of its own, which is
// far quicker to compile than all in one.
template <class Isa, class Source, bool Bf16Dot, int Rows>
void gemv_tiles(const gemv_job& job) {
  if (Bf16Dot || job.b_is_k_major)
    return Isa::run([&]() LOWPREC_INLINE { dot_lines<Isa, Rows, Source, Bf16Dot>(gemv_job(job)); });
  if constexpr (!Bf16Dot)
    Isa::run([&]() LOWPREC_INLINE { add_scaled_rows<Isa, Rows, Source>(gemv_job(job)); });
}

template <class Isa, class Source, bool Bf16Dot>
void gemv_rows(const gemv_job& job) {
  if (job.rows == 1) return gemv_tiles<Isa, Source, Bf16Dot, 1>(job);
  const index_t lone = job.b_is_k_major ? lone_rows(job.rows) : 0;
  if (lone == 0) return gemv_tiles<Isa, Source, Bf16Dot, gemv_mr>(job);
  // The last rows meet a few lines while those are still in the cache.
  constexpr index_t together = 32;
  for (index_t line = 0; line < job.lines; line += together) {
    gemv_job part = job;
    part.b_offset += line * job.b_stride, part.sums += line;
    part.lines = smaller(job.lines - line, together), part.rows -= lone;
    part.lines_after = job.lines - line - part.lines;
    gemv_tiles<Isa, Source, Bf16Dot, gemv_mr>(part);
    part.a += part.rows * job.a_stride, part.sums += part.rows * job.sums_stride, part.rows = lone;
    part.lines_after = 0;
    gemv_tiles<Isa, Source, Bf16Dot, 1>(part);
  }
}

}  // namespace lowprec::detail::cpu
