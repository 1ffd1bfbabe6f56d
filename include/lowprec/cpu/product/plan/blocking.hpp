// Cuts a product, whose algorithm and unit are chosen, into blocks for the caches and tasks for
// the threads.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "lowprec/cpu/product/plan/plan.hpp"
#include "lowprec/cpu/product/plan/problem.hpp"

namespace lowprec::detail::cpu {

// The size, a multiple of `step`, of the fewest equal blocks of at most `most` that cover
// `total`.
inline index_t even_blocks(index_t total, index_t most, index_t step) {
  return round_up(total <= most ? total : ceil_div(total, ceil_div(total, most)), step);
}

// The width of the tiles that take the fewest cycles, counting those wasted at the edges.
inline index_t cheapest_registers(const unit& chosen, index_t m, index_t n) {
  const index_t all = chosen.registers_for(n);
  index_t best = chosen.max_registers();
  if (all <= best) return all;

  constexpr index_t fma_cost = 96;
  constexpr index_t load_cost = 120;
  const auto cost_of_panel = [&](index_t registers) -> index_t {
    if (registers == 0) return 0;
    // A step of k is bound by its multiply-adds or by its loads, which cost a quarter more.
    const int mr = chosen.mr[registers - 1];
    return round_up(m, short_mr(mr)) *
           larger(fma_cost * registers, load_cost * (mr + registers) / mr);
  };
  const auto cost = [&](index_t r) { return all / r * cost_of_panel(r) + cost_of_panel(all % r); };
  for (index_t registers = best - 1; registers > 1; --registers) {
    if (cost(registers) < cost(best)) best = registers;
  }
  return best;
}

// The panels of a B that is laid out beforehand, when its products are not yet known.
inline index_t prepacked_nr(const unit& chosen, index_t n) {
  return smaller(chosen.max_registers() * chosen.lanes, round_up(n, chosen.lanes));
}

inline index_t panel_width(const product_plan& plan) {
  return plan.b_is_prepacked ? prepacked_nr(*plan.unit, plan.n)
                             : cheapest_registers(*plan.unit, plan.m, plan.n) * plan.unit->lanes;
}

// A task keeps its sums from one block of k to the next.
inline index_t tallest_mc(const product_plan& plan) {
  if (plan.kc >= plan.k_per_split) return round_up(larger(plan.m, 1), a_panel_rows);
  const index_t rows = max_task_sums / plan.nc;
  return even_blocks(plan.m, larger(rows / a_panel_rows, 1) * a_panel_rows, a_panel_rows);
}

inline void choose_split(product_plan& plan, const cpu_table& table) {
  index_t step =
      plan.unit->element == packed_type::int8 ? int8_block : larger(plan.k_per_scale, 32);
  if (plan.streams_blocks()) step = block_gemv_span;
  const bool can_split =
      plan.k >= 2 * table.min_k_per_split &&
      (!plan.is_gemv() || plan.n <= table.max_split_gemv_n) &&
      plan.m <= max_split_sums / round_up(plan.n, plan.unit->lanes) / plan.groups;
  plan.k_per_split = round_up(larger(plan.k, 1), step);
  if (!can_split) return;
  const auto wanted =
      static_cast<std::uint64_t>(smaller(plan.k / table.min_k_per_split, max_splits));
  plan.k_per_split = round_up(ceil_div(plan.k, static_cast<index_t>(std::bit_floor(wanted))), step);
  plan.splits = ceil_div(plan.k, plan.k_per_split);
}

// The columns of a packed block of B, before any are shared among threads.
inline index_t packed_columns(const product_plan& plan) {
  const unit& chosen = *plan.unit;
  // With one panel of A, a block of B is used once, and the next should arrive meanwhile.
  const index_t columns =
      plan.b_is_prepacked && plan.m <= a_panel_rows
          ? plan.nr
          : smaller(chosen.b_block_kib * 1024 * chosen.kr / (plan.kc * dword_bytes), max_nc);
  return even_blocks(plan.n, columns / plan.nr * plan.nr, plan.nr);
}

inline void choose_packed_blocks(product_plan& plan) {
  const unit& chosen = *plan.unit;
  // A panel that must be transposed is read down its columns, so it is kept shallow.
  const index_t max_kc =
      plan.a_is_k_major ? chosen.max_kc : smaller(chosen.max_kc, max_kc_dwords / 3 * chosen.kr);
  const index_t step = larger(larger(chosen.lanes * chosen.kr, chosen.ku), plan.k_per_scale);
  plan.kc = even_blocks(plan.k_per_split, max_kc / step * step, step);
  plan.nr = panel_width(plan);
  // Enough to fill cache lines of any output type. col2im adds whole patches.
  plan.stored_columns =
      plan.algorithm == product_plan::method::col2im ? max_nc : round_up(64, plan.nr);

  plan.nc = packed_columns(plan);
  plan.mc = tallest_mc(plan);
}

inline void choose_streamed_blocks(product_plan& plan) {
  plan.nr = plan.unit->lanes;
  plan.kc = even_blocks(plan.k_per_split, plan.m == 1 ? 4 * gemv_block : gemv_block,
                        plan.streams_blocks() ? block_gemv_span : plan.nr);
  if (plan.decodes_b) plan.kc = even_blocks(plan.k_per_split, decoded_gemv_steps, 128);
  plan.nc = even_blocks(plan.n, gemv_block, plan.nr);
  plan.mc = plan.m;
}

// A task takes all taps. A register holds whole groups, and a unit that multiplies pairs holds
// twice as many, unless it pairs pixels.
inline void choose_direct_blocks(product_plan& plan, const cpu_table& table) {
  const bool is_wgrad = !plan.a_is_k_major;
  const index_t kr = is_wgrad ? 1 : plan.unit->kr;
  const index_t patch = is_wgrad ? plan.m : plan.k;
  plan.nr = plan.unit->lanes * kr / plan.group_size * plan.group_size;
  plan.kc = plan.k_per_split;
  const index_t channels = smaller(direct_filter_bytes * kr / (patch * dword_bytes), max_nc);
  plan.nc = even_blocks(plan.n, larger(channels / plan.nr, 1) * plan.nr, plan.nr);
  plan.mc = plan.m;
  plan.block_pixels = std::clamp(direct_block_sums / plan.nc, min_direct_pixels, max_direct_pixels);
  plan.prefetches_c = (is_wgrad ? plan.k : plan.m) * plan.n > table.max_cached_sums;
}

// An operand that fits the shared memory is quantised once for all tasks, unless the planner later
// finds that only one task reads it. If A does not fit, shallow and wide blocks of B spare
// quantising it again.
inline void choose_int8_blocks(product_plan& plan, reused_operands reused) {
  const unit& chosen = *plan.unit;
  const bool is_gemm = plan.algorithm == product_plan::method::int8_gemm;
  plan.nr = panel_width(plan);
  plan.stored_columns = round_up(64, plan.nr);
  const auto fits = [&](index_t lines, index_t panel, bool is_reused) {
    return is_gemm && (plan.groups == 1 || is_reused) &&
           round_up(lines, panel) <= max_shared_int8 / round_up(plan.k, int8_block);
  };
  plan.shares_a = plan.a_is_prepacked || fits(plan.m, a_panel_rows, reused.a);
  plan.shares_b = plan.b_is_prepacked || fits(plan.n, plan.nr, reused.b);

  const index_t max_kc = plan.shares_a || !is_gemm ? chosen.max_kc : 4 * int8_block;
  plan.k_per_scale = is_gemm ? int8_block : even_blocks(plan.k, max_filter_block, rotation_size);
  plan.kc = even_blocks(plan.k_per_split, max_kc, plan.k_per_scale);
  const index_t columns = smaller(chosen.b_block_kib * 1024 / plan.kc, max_nc);
  plan.nc = even_blocks(plan.n, columns / plan.nr * plan.nr, plan.nr);
  if (is_gemm) plan.mc = tallest_mc(plan);  // an image has its slices
}

// Where B is shared, a thread should rather go along a few rows of A. It alone then quantises them,
// from the cache in which it made them, and only B passes between the cores. The rows stay in L2,
// while small blocks of B stream past.
inline void prefer_going_along_rows(product_plan& plan, index_t threads) {
  const unit& chosen = *plan.unit;
  const index_t depth = round_up(plan.k_per_split, int8_block);
  // The faster the unit, the more rows it takes to give B the time to arrive.
  const index_t least = round_up(static_cast<index_t>(24 / chosen.cost.usual), a_panel_rows);
  if (!plan.shares_b || smaller(least, round_up(plan.m, a_panel_rows)) > max_kept_int8 / depth)
    return;
  const index_t room = chosen.b_block_kib * 1024 / 4;  // for the rows, and for a block of B
  // Few rows would not repay sharing a large B, which tasks of all rows quantise in their caches.
  if (plan.m <= 8 * a_panel_rows && !plan.b_is_prepacked && plan.n > 8 * room / depth) return;
  const index_t tallest = larger(smaller(room / depth, 8 * a_panel_rows), least);
  const index_t rows =
      plan.m <= tallest ? tallest : smaller(tallest, larger(plan.m / threads, a_panel_rows));
  plan.goes_along_rows = true;
  plan.mc = even_blocks(plan.m, rows / a_panel_rows * a_panel_rows, a_panel_rows);
  plan.kc = even_blocks(plan.k_per_split, chosen.max_kc, int8_block);
  plan.nc =
      even_blocks(plan.n, std::clamp(room / plan.kc, plan.nr, max_nc) / plan.nr * plan.nr, plan.nr);
}

// Arranges for a stage that follows an int8 GEMM, and reads `parts` pieces of each row of C side by
// side. It cannot be fused if no task completes its sums, or if a piece starts within a panel of B.
inline bool plan_fusion(product_plan& plan, index_t parts) {
  if (plan.splits > 1 || (parts > 1 && plan.n % (parts * plan.nr) != 0)) return false;
  plan.fused_parts = parts;
  plan.nc = even_blocks(plan.n / parts, plan.nc, plan.nr);
  return true;
}

inline index_t useful_threads(index_t groups, index_t m, index_t n, index_t k,
                              const cpu_table& table, index_t threads) {
  const double work = static_cast<double>(groups * larger(m, 16)) * static_cast<double>(n) *
                      static_cast<double>(k + 32);
  if (work < 2 * table.min_work_per_thread) return 1;
  return work < table.min_work_per_thread * static_cast<double>(threads)
             ? static_cast<index_t>(work / table.min_work_per_thread)
             : threads;
}

// Every task packs its own block of B, so threads never wait for each other. Cutting rows repeats
// that packing, and cutting columns repeats the reading of A, unless both are shared.
inline void choose_threads(product_plan& plan, const cpu_table& table, index_t threads) {
  plan.threads = useful_threads(plan.groups, plan.m, plan.n, plan.k, table, threads);
  // A depthwise task with less than a register of channels would sum its taps in another order.
  const bool keeps_order = plan.algorithm != product_plan::method::depthwise ||
                           plan.nr == masked_lanes || plan.n % plan.nr == 0;
  while (plan.threads > 1 && plan.tasks() < table.tasks_per_thread * plan.threads) {
    // Beyond one task for each thread, cuts only even out their loads, and must be cheap.
    const index_t tasks = plan.tasks();
    const bool needed = (plan.shares_a && plan.shares_b) || plan.goes_along_rows ||
                        tasks < plan.threads ||
                        (tasks < 4 * plan.threads && tasks % plan.threads != 0);
    const bool can_cut_rows = plan.algorithm != product_plan::method::int8_image &&
                              !(plan.is_direct() && !plan.a_is_k_major) &&
                              plan.mc >= (needed ? 2 : 10) * a_panel_rows;
    const bool can_cut_columns = keeps_order && plan.nc >= (needed ? 2 * plan.nr : max_nc);
    if (can_cut_rows && ((plan.mc > plan.nc && !plan.goes_along_rows) || !can_cut_columns)) {
      plan.mc = round_up(ceil_div(plan.mc, 2), a_panel_rows);
    } else if (can_cut_columns) {
      plan.nc = round_up(ceil_div(plan.nc, 2), plan.nr);
    } else {
      return;
    }
  }
}

}  // namespace lowprec::detail::cpu
