// Chooses how a product is computed, from its shapes and types, a CPU's table
// and a number of threads. Only cuts along k change the bits of a result, so those ignore the
// threads.
#pragma once

#include <concepts>
#include <optional>

#include "lowprec/cpu/product/plan/conv_choice.hpp"
#include "lowprec/cpu/product/plan/small.hpp"

namespace lowprec::detail::cpu {

class planner : public conv_choice {
 public:
  planner(const cpu_table& table, index_t threads) : conv_choice(table), threads_(threads) {}

  // For the CPU at hand.
  template <class Dispatch>
  static planner of(allowed_units allowed, index_t threads = 1) {
    return {active_table<Dispatch>(allowed.suit_tiles()), threads};
  }

  product_plan plan(const gemm_problem& problem) const {
    // An `int8_operand` has lost its own values, which leaves no choice.
    if (problem.a.storage == storage_kind::int8 || problem.b.storage == storage_kind::int8)
      return completed(int8_outline(problem, *int8_unit()), problem.reused);
    if (const auto small = plan_if_small(problem)) return *small;
    return fastest(problem, problem.reused);
  }

  LOWPREC_DETAIL_ON_DEMAND
  product_plan plan(const conv_problem& problem) const { return fastest(problem, {}); }

  // The unit to prepack filters for, or null if products of about `rows` read them faster as they
  // are. A matrix comes as filters of one pixel, whose strides are 0.
  const unit* prepacking_unit(const operand_shape<4>& w, index_t groups, index_t rows,
                              allowed_units allowed) const {
    const bool is_matrix = w.stride(1) == 0 && w.stride(2) == 0;
    const unit& chosen = cheapest_float_unit(allowed);
    // Dot products read a matrix of few columns faster, and few rows in floats if k is long.
    const bool suits_dots =
        is_matrix &&
        (w.extent(0) <= gemv_mr || (chosen.kr == 1 && rows <= chosen.lanes &&
                                    suits_gemv_dots(rows, w.extent(3), is_narrow(w), allowed)));
    return rows <= gemv_mr || suits_dots || has_small_groups(w, groups) ? nullptr : &chosen;
  }

 private:
  template <class Problem>
  product_plan fastest(const Problem& problem, reused_operands reused) const {
    const product_plan wider = completed(outline_without_int8(problem));
    const bool may_quantize =
        problem.allowed.int8 && wider.has_micro_kernel() && !wider.b_is_prepacked;
    const unit* const chosen = may_quantize ? int8_unit() : nullptr;
    if (chosen == nullptr) return wider;
    const product_plan quantized = int8_outline(problem, *chosen);
    const bool pays = least_extent(quantized) >= chosen->min_extent &&
                      time_of(quantized, problem) < time_of(wider, problem);
    return pays ? completed(quantized, reused) : wider;
  }

  std::optional<product_plan> plan_if_small(const gemm_problem& problem) const {
    const auto& [a, b, batch, allowed, reused, type, takes_c_transposed, b_block_length] = problem;
    small_problem sizes{batch,
                        a.extent(0),
                        b.extent(0),
                        a.extent(1),
                        {a.stride(0), a.stride(1)},
                        {b.stride(0), b.stride(1)},
                        0};
    const auto units = small_units::of(table_, allowed, type, a.is_float, b.element_bytes);
    const bool is_prepacked = b.storage == storage_kind::prepacked && units.reads_prepacked;
    if (is_prepacked) set_prepacked(*units.chosen, sizes);
    small_plan small;
    if (!a.is_array() || !(b.is_array() || is_prepacked) || !plan_small(sizes, units, small))
      return {};
    share_small(sizes, units, threads_, small);
    return product_plan{
        .algorithm = small.is_gemv ? method::small_gemv
                                   : (small.is_dots ? method::small_dots : method::small_gemm),
        .unit = units.chosen,
        .groups = batch,
        .m = small.swaps_operands ? sizes.n : sizes.m,
        .n = small.swaps_operands ? sizes.m : sizes.n,
        .k = sizes.k,
        .swaps_operands = small.swaps_operands,
        .a_is_k_major = small.a_is_k_major,
        .b_is_k_major = small.b_is_k_major,
        .b_is_prepacked = is_prepacked,
        .mc = small.mc,
        .nc = small.nc,
        .kc = small.kc,
        .nr = small.nr,
        .k_per_split = sizes.k,
        .threads = small.is_gemv ? smaller(small.threads, batch) : small.threads};
  }

  product_plan outline_without_int8(const gemm_problem& problem) const {
    product_plan plan{.groups = problem.batch, .swaps_operands = should_swap(problem)};
    const operand_shape<2>& a = plan.swaps_operands ? problem.b : problem.a;
    const operand_shape<2>& b = plan.swaps_operands ? problem.a : problem.b;
    plan.m = a.extent(0), plan.n = b.extent(0), plan.k = a.extent(1);
    plan.b_is_prepacked = b.storage == storage_kind::prepacked;
    plan.b_is_k_major = runs_along_rows(b);

    const std::size_t b_axis = plan.b_is_k_major ? 1 : 0;
    // A decoder reads along its own rows, which a lone row or column may not be.
    const bool can_stream_b = !plan.b_is_prepacked &&
                              (b.extent(b_axis) == 1 || b.stride(b_axis) == 1) &&
                              (b.is_array() || smaller(plan.n, plan.k) > 1);
    if (can_stream_b && suits_gemv(plan.m, b, problem.allowed))
      choose_gemv(plan, b, problem.allowed);
    plan.a_is_k_major = plan.is_gemv() || runs_along_rows(a);
    choose_unit(plan, problem.allowed, 1);
    // Where GEMV reads B as it lies, a bf16 unit needs pairs of bfloat16 there.
    plan.widens_a = plan.is_gemv() && !((b.is_bfloat16 || plan.decodes_b) && plan.b_is_k_major &&
                                        plan.unit->element == packed_type::bf16);
    // Swapped, the product is C^T = B^T A^T, and a column-major C takes its rows as they are.
    plan.transposes_sums = plan.swaps_operands && !problem.takes_c_transposed;
    return plan.is_gemv() ? plan : over_codes(problem).value_or(plan);
  }

  // The plan that multiplies B's codes on a bf16 unit, if that is faster than fp32. It then beats
  // int16 too, which must convert both operands.
  std::optional<product_plan> over_codes(const gemm_problem& problem) const {
    const auto& [a, b, batch, allowed, reused, type, takes_c_transposed, b_block_length] = problem;
    if (b_block_length < min_scaled_steps || b_block_length > max_scaled_steps ||
        b.storage != storage_kind::blocks || b.stride(1) != 1 ||
        smaller(b.extent(0), b.extent(1)) <= 1)
      return {};
    const unit* const chosen = cheapest_of(
        [](const unit& each) { return each.element == packed_type::bf16 && !each.is_matrix(); });
    const float scaling = table_.block_scaling_cost / static_cast<float>(b_block_length);
    if (chosen == nullptr || cost_of(*chosen, 1) + scaling >= 1) return {};
    return product_plan{.unit = chosen,
                        .m = a.extent(0),
                        .n = b.extent(0),
                        .k = a.extent(1),
                        .a_is_k_major = runs_along_rows(a),
                        .k_per_scale = b_block_length};
  }

  // The matrix product that a pass becomes under this algorithm.
  product_plan outline(const conv_problem& problem, method algorithm) const {
    const auto& [pass, geometry, x, w, y, allowed] = problem;
    product_plan plan{.algorithm = algorithm,
                      .a_is_k_major = pass != conv_pass::backward_weights,
                      .b_is_prepacked = w.storage == storage_kind::prepacked};
    const bool has_taps_first = plan.is_direct() || algorithm == method::few_channels;
    plan.groups = plan.is_direct() ? 1 : geometry.groups;
    plan.group_size = plan.is_direct() ? w.extent(3) : 0;
    plan.b_is_k_major = pass == conv_pass::forward && !plan.is_direct();

    const auto pixels = [](const operand_shape<4>& tensor) {
      return tensor.extent(0) * tensor.extent(1) * tensor.extent(2);
    };
    const index_t taps = taps_of(problem);
    const index_t patch = taps * w.extent(3);
    const index_t filters = w.extent(0) / plan.groups;
    if (pass == conv_pass::forward) {
      plan.m = pixels(y), plan.n = filters, plan.k = patch;
    } else if (plan.algorithm == method::col2im) {
      plan.m = pixels(y), plan.n = patch, plan.k = filters;
      plan.slice_rows = col2im_rows(problem);
    } else if (pass == conv_pass::backward_data) {
      plan.m = pixels(x), plan.n = x.extent(3) / plan.groups,
      plan.k = taps * patch_channels(problem);
    } else {
      // In a packed GEMM dy goes first, because it is the one that may be sparse.
      plan.m = has_taps_first ? patch : filters, plan.n = has_taps_first ? filters : patch,
      plan.k = pixels(y);
      plan.transposes_sums = has_taps_first;
    }
    return plan;
  }

  product_plan outline_without_int8(const conv_problem& problem) const {
    product_plan plan = outline(problem, algorithm_for(problem));
    // Groups of one channel would be copied into pairs a few elements at a time.
    const bool reads_patches_along_k = plan.algorithm == method::packed_gemm && plan.a_is_k_major;
    const bool suits_bf16_dot =
        plan.b_is_prepacked || !reads_patches_along_k || patch_channels(problem) != 1;
    const bool may_pair = plan.is_direct() ? has_pairs_in_place(problem) : suits_bf16_dot;
    const bool may_scale = !plan.is_direct() && plan.algorithm != method::few_channels;
    choose_unit(plan, {problem.allowed.bf16 && may_pair, problem.allowed.int16 && may_scale},
                density_of(plan, problem));
    return plan;
  }

  // The share of A that is not zero by its layout. Under a stride, most taps miss the pixels of dy.
  static float density_of(const product_plan& /*plan*/, const gemm_problem& /*problem*/) {
    return 1;
  }
  static float density_of(const product_plan& plan, const conv_problem& problem) {
    if (plan.algorithm == method::col2im) return 1;
    return 1 / (static_cast<float>(problem.down().divisor) *
                static_cast<float>(problem.across().divisor));
  }

  static index_t least_extent(const product_plan& plan) {
    return smaller(smaller(plan.m, plan.n), plan.k);
  }

  // The algorithm of a GEMM.

  bool should_swap(const gemm_problem& problem) const {
    const auto& [a, b, batch, allowed, reused, type, takes_c_transposed, b_block_length] = problem;
    if (b.storage == storage_kind::prepacked) return false;
    const index_t m = a.extent(0);
    const index_t n = b.extent(0);
    if (suits_gemv(smaller(m, n), n < m ? a : b, allowed)) return n < m;
    return m < n && m <= table_.max_swapped_m && a.extent(1) >= table_.min_swapped_k &&
           runs_along_rows(b);
  }

  void choose_gemv(product_plan& plan, const operand_shape<2>& b, allowed_units allowed) const {
    const bool is_fp4 = b.storage == storage_kind::fp4_blocks;
    const bool has_blocks = plan.b_is_k_major && (is_fp4 || b.storage == storage_kind::blocks);
    if (has_blocks && is_fp4 && plan.m <= gemv_mr && allowed.int8 && table_.shuffles_bytes) {
      plan.algorithm = method::int8_gemv;
      return;
    }
    // The other kernels decode blocks again for each row, and anything else for each tile of rows.
    plan.decodes_b = is_narrow(b) && plan.b_is_k_major &&
                     plan.m >= (has_blocks ? gemv_mr : gemv_mr + 1) &&
                     plan.k >= table_.min_gemv_dot_k;
    plan.algorithm = has_blocks && !plan.decodes_b ? method::block_gemv : method::gemv;
  }

  static bool is_narrow(const auto& b) { return !b.is_array() || b.element_bytes == 1; }

  // Whether GEMV of so many rows with this B is faster than packing it.
  bool suits_gemv(index_t rows, const operand_shape<2>& b, allowed_units allowed) const {
    return rows <= gemv_mr ||
           (b.stride(1) == 1 && suits_gemv_dots(rows, b.extent(1), is_narrow(b), allowed));
  }

  // Compares the times for a tile's lines of B. The swapped GEMM pads the rows to whole registers,
  // and a tile of one register is bound by its loads, unless decoding holds it up more.
  bool suits_gemv_dots(index_t rows, index_t k, bool decodes, allowed_units allowed) const {
    const unit& packed = cheapest_float_unit(allowed);
    if (k < table_.min_gemv_dot_k || rows > max_gemv_rows || packed.is_matrix()) return false;
    const index_t registers = packed.registers_for(packed.dwords_for(k));
    const index_t padded = larger(round_up(rows, packed.lanes), decodes ? 0 : packed.lanes * 5 / 4);
    return dot_cycles(table_, rows, gemv_mr, registers) < gemv_mr * padded * registers;
  }

  // int8.

  static product_plan int8_outline(const gemm_problem& problem, const unit& chosen) {
    // The micro-kernel stores rows, so a column-major C is computed as its transpose.
    const bool swaps = problem.takes_c_transposed && problem.batch == 1 && problem.a.is_array() &&
                       problem.b.is_array();
    const operand_shape<2>& a = swaps ? problem.b : problem.a;
    const operand_shape<2>& b = swaps ? problem.a : problem.b;
    return {.algorithm = method::int8_gemm,
            .unit = &chosen,
            .groups = problem.batch,
            .m = a.extent(0),
            .n = b.extent(0),
            .k = a.extent(1),
            .swaps_operands = swaps,
            .a_is_k_major = runs_along_rows(a),
            .b_is_k_major = runs_along_rows(b),
            .a_is_prepacked = a.storage == storage_kind::int8,
            .b_is_prepacked = b.storage == storage_kind::int8};
  }

  product_plan int8_outline(const conv_problem& problem, const unit& chosen) const {
    product_plan plan = outline(problem, method::int8_gemm);
    plan.unit = &chosen;
    if (!problem.is_wgrad() && taps_of(problem) > 1 && plan.m > 0 && plan.k > 0 &&
        plan.k <= chosen.max_kc && patch_channels(problem) % pixel_rotation_size == 0 &&
        chosen.ku <= pixel_rotation_size && !chosen.sums_in_16_bits()) {
      plan.slice_rows = int8_slice_rows(problem);
      plan.mc = plan.slice_rows * problem.across().positions;
      if (plan.slice_rows > 0) plan.algorithm = method::int8_image;
    }
    return plan;
  }

  // The rows of the output whose patches are quantised together, or 0 if too few fit. It decides
  // the scales, so it follows from shapes alone.
  index_t int8_slice_rows(const conv_problem& problem) const {
    const window_axis down = problem.down();
    const window_axis across = problem.across();
    if (down.divisor != 1 || across.divisor != 1) return 0;
    const index_t rows =
        max_slice_floats / patch_channels(problem) / across.reach(across.positions);
    if (rows < down.reach(smaller(down.positions, 2))) return 0;
    const index_t cuts = ceil_div(table_.slice_tasks, problem.x.extent(0));
    const index_t wanted = larger(ceil_div(down.positions, cuts), 4 * down.margin());
    return even_blocks(down.positions, smaller(wanted, (rows - down.reach(1)) / down.stride + 1),
                       1);
  }

  // Estimates the time of one group, in fp32 multiply-adds.
  template <class Problem>
  float time_of(const product_plan& plan, const Problem& problem) const {
    const auto times = [](index_t a, index_t b) {
      return static_cast<float>(a) * static_cast<float>(b);
    };
    const float cost = cost_of(*plan.unit, density_of(plan, problem));
    if (plan.unit->element != packed_type::int8)
      return times(plan.m, plan.n) * static_cast<float>(plan.k) * cost;

    index_t depth = round_up(plan.k, rotation_size);
    float elements = times(plan.m + plan.n, depth);
    if constexpr (std::same_as<Problem, conv_problem>) {
      if (plan.algorithm == method::int8_image) {
        depth = plan.k;
        elements = times(plan.m, patch_channels(problem)) *
                       times(problem.down().stride, problem.across().stride) +
                   times(plan.n, depth);
      } else if (taps_of(problem) > 1) {
        elements *= 2;  // patches are gathered first, padding and all
      }
    }
    return elements * table_.quantizing_cost +
           times(plan.m, plan.n) *
               (static_cast<float>(depth) * cost +
                static_cast<float>(ceil_div(depth, int8_block)) * table_.rescaling_cost);
  }

  // The unit, and then the blocks.

  // Chooses among all units but int8. It always finds one, because fp32 suits any product.
  void choose_unit(product_plan& plan, allowed_units allowed, float density) const {
    allowed.int8 = false;
    plan.unit = cheapest_of(
        [&](const unit& each) {
          return allowed.has(each.element) && each.min_extent <= least_extent(plan) &&
                 (!each.is_matrix() ||
                  (plan.has_micro_kernel() && plan.algorithm != method::few_channels));
        },
        density);
    if (plan.unit->element == packed_type::int16) plan.fallback = &cheapest_float_unit({});
  }

  product_plan completed(product_plan plan, reused_operands reused = {}) const {
    plan.prefetches_c = plan.k >= table_.min_prefetched_k ||
                        plan.m > table_.min_prefetched_sums / larger(plan.n, 1);
    choose_split(plan, table_);
    if (plan.unit->element == packed_type::int8) {
      choose_int8_blocks(plan, reused);
      prefer_going_along_rows(plan, threads_);
    } else if (plan.is_direct()) {
      choose_direct_blocks(plan, table_);
    } else {
      plan.has_micro_kernel() ? choose_packed_blocks(plan) : choose_streamed_blocks(plan);
    }
    choose_threads(plan, table_, threads_);
    // What only one task reads is quantised where it is needed, and stays in that core's cache.
    const bool threads_own_rows = plan.goes_along_rows && plan.row_blocks() >= plan.threads;
    plan.shares_a = plan.shares_a && (plan.a_is_prepacked || reused.a ||
                                      (plan.column_blocks() > 1 && !threads_own_rows));
    plan.shares_b = plan.shares_b && (plan.b_is_prepacked || reused.b || plan.row_blocks() > 1);
    return plan;
  }

  index_t threads_;
};

}  // namespace lowprec::detail::cpu
