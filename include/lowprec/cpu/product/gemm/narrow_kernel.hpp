// The int8 micro-kernel of a CPU that has no dot product of bytes. Widening each product would
// leave it no faster than int16, so it adds up a run of steps in 16 bits first.
//
// Those sums cannot overflow, because the packer bounds the norm of the terms that share one, and a
// dot product is at most the product of two norms. A's zero point does overflow them, but that
// cancels exactly when they start at its negative.
#pragma once

#include "lowprec/cpu/product/gemm/micro_kernel.hpp"
#include "lowprec/cpu/product/plan/limits.hpp"

namespace lowprec::detail::cpu {

template <class Unit, int Registers>
class narrow_kernel {
  using bits = typename Unit::u32;
  static constexpr int run_steps = narrow_run / dword_bytes;

 public:
  static void multiply(const panel_job& shared_job) {
    Unit::run([&]() LOWPREC_INLINE {
      constexpr int mr = Unit::spec.mr[Registers - 1];
      constexpr int edge_mr = short_mr(mr);
      const panel_job job = shared_job;
      run runs[int8_block / narrow_run];
      const std::span<const run> all(runs, list_runs(job, runs));
      index_t row = 0;
      for (; job.rows - row > mr - edge_mr; row += mr) multiply_tile<mr>(job, all, row);
      for (; row < job.rows; row += edge_mr) multiply_tile<edge_mr>(job, all, row);
    });
  }

 private:
  struct run {
    dword starts[Registers][Unit::width];  // of its sums
    const dword* b;
    index_t offset;  // in each row of A
  };

  LOWPREC_INLINE static bits load(const dword* source) {
    return Unit::template load<dword>(source, Unit::width);
  }

  LOWPREC_INLINE static run* list_runs(const panel_job& job, run* next) {
    for (const segment& part : job.segments) {
      for (index_t k = 0; k < part.length; k += narrow_run, ++next) {
        next->b = job.b + (part.column + k) / dword_bytes * job.b_stride;
        next->offset = part.byte_offset + k;
        unroll<Registers>([&](int j) LOWPREC_INLINE {
          bits of_zero_point = 0U;
          unroll<run_steps>([&](int step) LOWPREC_INLINE {
            const bits b = load(next->b + step * job.b_stride + j * Unit::width);
            of_zero_point = Unit::narrow_dot(0x80808080U, b, of_zero_point);
          });
          Unit::template store<dword>(next->starts[j], Unit::negate_halves(of_zero_point),
                                      Unit::width);
        });
      }
    }
    return next;
  }

  template <int Mr>
  LOWPREC_INLINE static void multiply_tile(const panel_job& job, std::span<const run> runs,
                                           index_t first_row) {
    job.ahead->template advance<true>(Mr * Registers);
    const std::byte* a[Mr];
    unroll<Mr>([&](int i) LOWPREC_INLINE { a[i] = job.a[first_row + i]; });
    const auto each_sum = [](const auto& f) LOWPREC_INLINE {
      unroll<Mr * Registers>([&](int n) LOWPREC_INLINE { f(n / Registers, n % Registers); });
    };

    // The narrow sums fill the registers, so these lie in memory.
    bits totals[Mr][Registers];
    each_sum([&](int i, int j) LOWPREC_INLINE { totals[i][j] = 0U; });
    for (const run& own : runs) {
      bits sums[Mr][Registers];
      each_sum([&](int i, int j) LOWPREC_INLINE { sums[i][j] = load(own.starts[j]); });
      const dword* b = own.b;
      const index_t end = own.offset + narrow_run;
      for (index_t offset = own.offset; offset != end; offset += dword_bytes, b += job.b_stride) {
        bits b_row[Registers];
        unroll<Registers>([&](int j) LOWPREC_INLINE { b_row[j] = load(b + j * Unit::width); });
        unroll<Mr>([&](int i) LOWPREC_INLINE {
          dword of_a = 0;
          std::memcpy(&of_a, a[i] + offset, sizeof of_a);
          const bits broadcast = of_a;
          unroll<Registers>([&](int j) LOWPREC_INLINE {
            sums[i][j] = Unit::narrow_dot(broadcast, b_row[j], sums[i][j]);
          });
        });
      }
      each_sum([&](int i, int j)
                   LOWPREC_INLINE { totals[i][j] = totals[i][j] + Unit::add_halves(sums[i][j]); });
    }
    job.sums.store_tile<Unit>(totals, first_row, job.rows - first_row);
  }
};

}  // namespace lowprec::detail::cpu
