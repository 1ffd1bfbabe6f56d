// Plans a product that is too small to repay the layouts of the others. Every product of plain
// matrices asks this first, so it takes only a few dozen instructions.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/plan/blocking.hpp"

namespace lowprec::detail::cpu {

// In elements, between rows of A or columns of B, and along k.
struct plain_strides {
  index_t line;
  index_t step;
};

struct small_problem {
  index_t batch;
  index_t m;
  index_t n;
  index_t k;
  plain_strides a;
  plain_strides b;
  index_t b_panel_size;  // in elements if B is prepacked, and otherwise 0
};

// Describes B as `prepack` has laid it out: in panels, with a row for each step.
inline void set_prepacked(const unit& chosen, small_problem& problem) {
  problem.b = {1, prepacked_nr(chosen, problem.n)};
  problem.b_panel_size = round_up(problem.k, chosen.ku) * problem.b.step;
}

// What the types leave a small product on one CPU.
struct small_units {
  const cpu_table* table;
  const unit* chosen;  // it reads A where it lies
  float slower_by;     // than the packed GEMM's, for each multiply-add
  float unprefetched;  // what each loses besides, where the packed GEMM would prefetch
  index_t min_integer_extent;
  bool has_gemv;
  bool reads_prepacked;  // `prepack` lays B out for this unit
  bool widens_a;
  index_t b_bytes;  // of an element

  static small_units of(const cpu_table& table, allowed_units allowed, shared_type type,
                        bool a_is_float, index_t b_bytes) {
    small_units made{&table, table.units[0], 0,      0, largest_span, type != shared_type::none,
                     false,  false,          b_bytes};
    const auto cost_of = [&](const unit* each) { return each->cost.on(table.maker); };
    float least = cost_of(made.chosen);
    for (const unit* each : table.units) {
      if (each == nullptr || each->is_integer() || !allowed.has(each->element)) continue;
      least = std::min(least, cost_of(each));
      if (type == shared_type::bfloat16 && !each->is_matrix() &&
          cost_of(each) < cost_of(made.chosen))
        made.chosen = each;
    }
    for (const unit* each : table.units) {
      if (each == nullptr || !allowed.has(each->element) || cost_of(each) >= least) continue;
      const float pays_from =
          each->element == packed_type::int8 ? table.quantizing_cost / (least - cost_of(each)) : 0;
      made.min_integer_extent = smaller(made.min_integer_extent,
                                        larger(each->min_extent, static_cast<index_t>(pays_from)));
    }
    made.slower_by = cost_of(made.chosen) - least;
    made.reads_prepacked = made.slower_by == 0;
    made.widens_a = made.chosen->kr == 1 && !a_is_float;
    made.unprefetched = table.small_slowdown * cost_of(made.chosen);
    return made;
  }
};

// As in `product_plan`. It has no initialisers, because clearing it would take a tenth of the time.
struct small_plan {
  bool is_gemv;
  bool is_dots;
  bool swaps_operands;
  bool a_is_k_major;
  bool b_is_k_major;
  index_t mc;
  index_t nc;
  index_t kc;
  index_t nr;
  index_t threads;
};

// Each of a few rows, or columns, meets the other operand on its own.
[[gnu::always_inline]] inline bool plan_small_gemv(const small_problem& problem,
                                                   const small_units& units, small_plan& plan) {
  const auto& [batch, m, n, k, a, b, b_panel_size] = problem;
  const bool swaps = n < m;
  const index_t vectors = swaps ? n : m;
  const index_t lines = swaps ? m : n;
  const plain_strides& matrix = swaps ? a : b;
  if (!units.has_gemv || vectors > gemv_mr || k > gemv_block || lines > max_small_gemv_size ||
      lines * k > max_small_gemv_size)
    return false;
  const bool dots = k == 1 ? lines == 1 || matrix.line != 1 : matrix.step == 1;
  if (!dots && lines > 1 && matrix.line != 1) return false;
  if (vectors > 1) {
    // In cycles for each line. The micro-kernel fills few lanes, or must transpose the lines.
    const index_t steps = units.chosen->dwords_for(k);
    const index_t of_dots =
        vectors * (units.chosen->registers_for(steps) + units.table->folding_cycles);
    if (!dots || of_dots >= (swaps ? steps : steps / 2)) return false;
  }
  plan = {true, false, swaps, true, dots, 1, lines, k, 0, 1};
  return true;
}

// The time of `rows` by `lines` dot products in tiles, each `registers` long.
inline index_t dot_cycles(const cpu_table& table, index_t rows, index_t lines, index_t registers) {
  const index_t tiled = lone_rows(rows) > 0 ? rows + 1 : round_up(rows, gemv_mr);
  return tiled * round_up(lines, gemv_mr) * (registers + table.tile_folding_cycles);
}

[[gnu::always_inline]] inline bool plan_small_dots(const small_problem& problem,
                                                   const small_units& units, small_plan& plan) {
  const auto& [batch, m, n, k, a, b, b_panel_size] = problem;
  const unit& chosen = *units.chosen;
  const index_t least = smaller(m, n);
  if (k < 2 * chosen.lanes || a.step != 1 || b.step != 1 || least < (units.has_gemv ? 3 : 2) ||
      least > max_gemv_rows || n > max_small_gemv_size || k > max_small_gemv_size ||
      n * k > max_small_gemv_size)
    return false;
  const cpu_table& table = *units.table;
  const index_t steps = chosen.dwords_for(k);
  const index_t across = chosen.registers_for(n);
  const index_t registers = chosen.registers_for(steps);
  // The tiles decode an 8-bit B again for each `gemv_mr` rows.
  const index_t decoding = units.b_bytes == 1 ? table.decoding_cycles : 0;
  const index_t of_dots = dot_cycles(table, m, n, registers + registers * decoding / gemv_mr) +
                          table.storing_cycles * m * across;
  if (of_dots >= (round_up(m, gemv_mr) + table.transposing_cycles + decoding) * across * steps)
    return false;
  plan = {false, true, false, true, true, m, n, units.widens_a ? smaller(k, small_dot_steps) : k,
          0,     1};
  return true;
}

[[gnu::always_inline]] inline bool plan_small_gemm(const small_problem& problem,
                                                   const small_units& units, small_plan& plan) {
  const auto& [batch, m, n, k, a, b, b_panel_size] = problem;
  const unit& chosen = *units.chosen;
  // A is best read along k, and B across it.
  plan = {false,       false, false, a.step == 1 || k == 1,
          b.line != 1, m,     0,     smaller(k, small_kc_dwords * chosen.kr),
          0,           1};
  if ((!plan.a_is_k_major && a.line != 1) || (plan.b_is_k_major && b.step != 1 && k > 1) ||
      smaller(smaller(m, n), k) >= units.min_integer_extent)
    return false;

  plan.nc = plan.nr =
      b_panel_size > 0 ? b.step
                       : chosen.lanes * (n <= chosen.lanes ? 1 : cheapest_registers(chosen, m, n));
  index_t packings = m <= gemv_mr ? 1 : 0;  // of B, that the other algorithms would spare
  if (plan.kc < k) {
    plan.mc = small_sums / plan.nr / a_panel_rows * a_panel_rows;
    packings += (m - 1) / plan.mc;
  } else if (n > plan.nr) {
    const index_t steps = chosen.dwords_for(k);
    // A transposition writes whole squares.
    const index_t rows = plan.b_is_k_major ? chosen.registers_for(steps) * chosen.lanes : steps;
    plan.nc = smaller(smaller(small_b_dwords / rows, max_nc), n + plan.nr - 1) / plan.nr * plan.nr;
  }

  if (b_panel_size > 0) packings = 0;

  const cpu_table& table = *units.table;
  const float slower_by = units.slower_by + (k < table.min_prefetched_k ? 0 : units.unprefetched);
  const auto rows = static_cast<float>(m);
  const float of_b = static_cast<float>(larger(n, chosen.lanes)) * static_cast<float>(k);
  const float lost = of_b * (rows * slower_by + static_cast<float>(packings) * table.packing_cost);
  const float saved = (batch == 1 ? table.call_cost : 0) + table.matrix_cost;
  if (n > gemv_mr || b_panel_size > 0) return lost <= saved + rows * table.row_cost;
  // GEMV fills its lanes, but adds them up for each sum if it takes dot products.
  const auto sums = static_cast<float>(plan.a_is_k_major ? m * n : 0);
  return lost + rows * of_b * chosen.cost.usual <= saved + sums * table.row_cost;
}

// Fills in `plan` and returns true, if the product is small.
[[gnu::always_inline]] inline bool plan_small(const small_problem& problem,
                                              const small_units& units, small_plan& plan) {
  if (problem.k == 0) return false;
  if (problem.b_panel_size == 0 &&
      (plan_small_dots(problem, units, plan) || plan_small_gemv(problem, units, plan)))
    return true;
  return plan_small_gemm(problem, units, plan);
}

// Only a product with this much is worth asking how many threads there are.
inline bool may_share(const small_problem& problem, const small_units& units) {
  return useful_threads(problem.batch, problem.m, problem.n, problem.k, *units.table, 2) > 1;
}

inline void share_small(const small_problem& problem, const small_units& units, index_t threads,
                        small_plan& plan) {
  const cpu_table& table = *units.table;
  plan.threads = useful_threads(problem.batch, problem.m, problem.n, problem.k, table, threads);
  if (plan.is_gemv || plan.threads == 1) return;
  const index_t cuts = ceil_div(2 * plan.threads, problem.batch * ceil_div(problem.n, plan.nc));
  plan.mc = smaller(plan.mc, round_up(ceil_div(problem.m, cuts), a_panel_rows));
}

}  // namespace lowprec::detail::cpu
