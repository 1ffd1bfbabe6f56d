// The products of ops/machinery/low_rank.hpp over bfloat16: each packs its small operand, and then
// shares out all blocks of the factor in one parallel region.
#pragma once

#include <algorithm>
#include <cstddef>

#include "lowprec/cpu/product/gemv/low_rank_kernels.hpp"
#include "lowprec/cpu/product/plan/planner.hpp"
#include "lowprec/cpu/workers.hpp"
#include "lowprec/ops/machinery/low_rank.hpp"

namespace lowprec::detail::cpu {

template <class Dispatch>
class low_rank {
  using input = array_view<const bfloat16, 2>;
  using output = array_view<bfloat16, 2>;
  using weights = low_rank_factor<const bfloat16>;

 public:
  // With fewer rows, the kernels would not repay packing the factor.
  static bool suits(index_t rows, index_t rank) {
    return rank <= max_low_rank && rows >= larger(64, 12 * rank) && code().kr > 0;
  }

  template <class Exec>
  static bool down(const Exec& exec, const input& wide, const weights& factor, const output& hidden,
                   float alpha, buffer<std::byte, Exec>& workspace) {
    if (!suits(wide.extent(0), factor.rank())) return false;
    const index_t stride = padded_width(factor) / code().kr;
    dword* const packed = zeros(workspace, round_up(factor.rank(), rank_tile) * stride);
    for_each_padded(factor, [&](const auto& own, index_t place) {
      pack(own.values, packed + place / code().kr, stride, 1);
    });
    share_rows(thread_pool(exec), wide, factor, [&](const auto& own, index_t place, auto band) {
      code().down({own.of_wide(band(wide)),
                   packed + place / code().kr,
                   stride,
                   own.of_hidden(band(hidden)),
                   {alpha}});
    });
    return true;
  }

  // It overwrites or adds, so `beta` is 0 or 1.
  template <class Exec>
  static bool up(const Exec& exec, const input& hidden, const weights& factor, const output& wide,
                 float_factors epilogue, buffer<std::byte, Exec>& workspace) {
    if (!suits(wide.extent(0), factor.rank())) return false;
    const index_t stride = padded_width(factor);
    dword* const packed = zeros(workspace, ceil_div(factor.rank(), code().kr) * stride);
    for_each_padded(factor, [&](const auto& own, index_t place) {
      pack(transposed(own.values), packed + place, 1, stride);
    });
    share_rows(thread_pool(exec), wide, factor, [&](const auto& own, index_t place, auto band) {
      code().up(
          {own.of_hidden(band(hidden)), packed + place, stride, own.of_wide(band(wide)), epilogue});
    });
    return true;
  }

  // A task sums down all rows, so there are no partial sums to add up.
  template <class Exec>
  static bool gradient(const Exec& exec, const input& hidden, const input& wide,
                       const low_rank_factor<bfloat16>& result, float_factors epilogue,
                       buffer<std::byte, Exec>& workspace) {
    if (!suits(wide.extent(0), result.rank())) return false;
    const index_t stride = hidden.extent(1) + rank_tile;  // a block's last tile may run over
    dword* const packed = zeros(workspace, ceil_div(hidden.extent(0), code().kr) * stride);
    pack(transposed(hidden), packed, 1, stride);
    share(thread_pool(exec), padded_width(result) / low_rank_strip, wide, [&](index_t task) {
      for_each_padded(result, [&](const auto& own, index_t place) {
        const index_t first = task * low_rank_strip - place;
        if (first < 0 || first >= own.width()) return;
        const index_t count = smaller(own.width() - first, low_rank_strip);
        code().gradient({sliced(own.of_wide(wide), 1, first, count), packed + own.first_hidden,
                         stride, sliced(own.values, 1, first, count), epilogue});
      });
    });
    return true;
  }

 private:
  struct unit_code {
    int kr = 0;  // where the CPU has no such kernels
    void (*down)(const low_rank_job&) = nullptr;
    void (*up)(const low_rank_job&) = nullptr;
    void (*gradient)(const low_rank_job&) = nullptr;
  };

  // Matrix units and narrow registers are left to GEMM.
  static const unit_code& code() {
    static const unit_code found = [] {
      constexpr allowed_units allowed{.bf16 = true};
      const unit& chosen = planner::of<Dispatch>(allowed).cheapest_float_unit(allowed);
      unit_code of_unit;
      const auto take = [&]<class Unit>(Unit /*unit*/) {
        if constexpr (!Unit::spec.is_matrix() && Unit::width >= rank_tile) {
          using kernels = low_rank_kernels<Unit>;
          of_unit = {Unit::spec.kr, kernels::down, kernels::up, kernels::gradient};
        }
      };
      visit_unit<Dispatch, packed_type::f32>(chosen, take);
      visit_unit<Dispatch, packed_type::bf16>(chosen, take);
      return of_unit;
    }();
    return found;
  }

  // f(block, its first column if each block is padded to whole strips). Returns the width of all.
  static index_t for_each_padded(const auto& factor, const auto& f) {
    index_t place = 0;
    factor.for_each([&](const auto& own) {
      f(own, place);
      place += round_up(own.width(), low_rank_strip);
    });
    return place;
  }
  static index_t padded_width(const auto& factor) {
    return for_each_padded(factor, [](const auto& /*own*/, index_t /*place*/) {});
  }

  static dword* zeros(auto& workspace, index_t count) {
    auto* const first = reinterpret_cast<dword*>(workspace.shaped({count * dword_bytes}).data());
    std::fill_n(first, count, 0U);
    return first;
  }

  // The matrix's rows are lines, and run along the sum.
  static void pack(const input matrix, dword* target, index_t line_stride, index_t step_stride) {
    const index_t lines = matrix.extent(0);
    const index_t depth = matrix.extent(1);
    // The longer loop goes inside.
    const auto fill = [=](index_t first, index_t end, const auto& dword_at) {
      const auto set = [=](index_t line, index_t step) {
        target[line * line_stride + step * step_stride] = dword_at(line, step);
      };
      for (index_t line = 0; lines < depth && line < lines; ++line) {
        for (index_t step = first; step < end; ++step) set(line, step);
      }
      for (index_t step = first; lines >= depth && step < end; ++step) {
        for (index_t line = 0; line < lines; ++line) set(line, step);
      }
    };
    const auto at = [=](index_t line, index_t k) { return dword{matrix(line, k).bits()}; };
    if (code().kr == 1)
      return fill(0, depth, [=](index_t i, index_t k) { return at(i, k) << 16U; });
    fill(0, depth / 2,
         [=](index_t i, index_t k) { return at(i, 2 * k) | at(i, 2 * k + 1) << 16U; });
    fill(depth / 2, ceil_div(depth, 2), [=](index_t i, index_t k) { return at(i, 2 * k); });
  }

  // f(number) for `count` pieces of `wide`. Each thread starts with neighbouring ones, as in a
  // launch, so it finds the rows that it has written.
  static void share(const thread_pool& pool, index_t count, const input& wide, const auto& f) {
    constexpr index_t elements_per_thread = 1 << 16;  // which take a few microseconds
    const profile_part part("adapters", {wide.size() * index_t{sizeof(bfloat16)}});
    const index_t workers =
        larger(smaller(smaller(wide.size() / elements_per_thread, count), pool.size()), 1);
    const index_t rounds = ceil_div(count, workers);
    const auto work = [&](task_queue& queue) {
      const flushed_subnormals mode(true);
      for (index_t task = 0; queue.take(task);) {
        const index_t number = task % workers * rounds + task / workers;
        if (number < count) f(number);
      }
    };
    pool.share(workers * rounds, workers, work, dealing::by_worker);
  }

  // f(block, its padded place, a function that takes one task's rows of a matrix)
  static void share_rows(const thread_pool& pool, const input& wide, const weights& factor,
                         const auto& f) {
    constexpr index_t tasks_per_thread = 8;
    constexpr index_t multiple = 4;  // of every tile's rows
    const index_t rows = wide.extent(0);
    const index_t height = round_up(ceil_div(rows, tasks_per_thread * pool.size()), multiple);
    share(pool, ceil_div(rows, height), wide, [&](index_t task) {
      const auto band = [&](const auto& matrix) {
        return sliced(matrix, 0, task * height, smaller(rows - task * height, height));
      };
      for_each_padded(factor, [&](const auto& own, index_t place) { f(own, place, band); });
    });
  }
};

}  // namespace lowprec::detail::cpu
