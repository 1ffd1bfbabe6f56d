// Makes a plan from a product's shapes and types, a CPU's table and a number of threads. These
// functions are pure. Only cuts along k change the bits of a result, so those ignore the threads.
#pragma once

#include <bit>
#include <cstdint>

#include "lowprec/cpu/product/plan.hpp"
#include "lowprec/ops/conv.hpp"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/ops/prepacked.hpp"

namespace lowprec::detail::cpu {

// The units that are exact enough for a product, besides fp32.
struct allowed_units {
  bool bf16 = false;
  bool int16 = false;

  template <class Matmul, class A, class B>
  static constexpr allowed_units of() {
    return {fits_in<format_of<A>, formats::bfloat16> && fits_in<format_of<B>, formats::bfloat16>,
            std::same_as<Matmul, block_int16>};
  }

  constexpr bool has(packed_type element) const {
    return element == packed_type::f32 || (element == packed_type::bf16 ? bf16 : int16);
  }
};

enum class storage_kind { array, decoded, prepacked };

// A view without its memory and its type.
template <std::size_t Rank>
struct operand_shape {
  index_t extents[Rank];
  index_t strides[Rank];
  index_t element_bytes;
  storage_kind storage;
  bool is_contiguous;

  template <class View>
  static operand_shape of(const View& array) {
    constexpr storage_kind other =
        is_in_panels<View> ? storage_kind::prepacked : storage_kind::decoded;
    operand_shape made{{},
                       {},
                       sizeof(typename View::value_type),
                       is_view<View> ? storage_kind::array : other,
                       Rank == 4 && array.is_contiguous()};
    for (std::size_t axis = 0; axis < Rank; ++axis) {
      made.extents[axis] = array.extent(axis);
      made.strides[axis] = array.stride(axis);
    }
    return made;
  }

  index_t extent(std::size_t axis) const { return extents[axis]; }
  index_t stride(std::size_t axis) const { return strides[axis]; }
  bool is_array() const { return storage == storage_kind::array; }
};

// A is m by k, and B is n by k: transposed, as in CuTe.
struct gemm_problem {
  operand_shape<2> a;
  operand_shape<2> b;
  index_t batch;
  allowed_units allowed;
};

enum class conv_pass { forward, backward_data, backward_weights };

// x, w and y stand for their gradients too.
struct conv_problem {
  conv_pass pass;
  conv_geometry geometry;
  operand_shape<4> x;
  operand_shape<4> w;
  operand_shape<4> y;
  allowed_units allowed;
};

class planner {
  using method = product_plan::method;

 public:
  planner(const cpu_table& table, index_t threads) : table_(table), threads_(threads) {}

  product_plan plan(const gemm_problem& problem) const {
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
    if (can_stream_b && plan.m <= gemv_rows(b, problem.allowed)) plan.algorithm = method::gemv;
    plan.a_is_k_major = plan.algorithm == method::gemv || runs_along_rows(a);
    complete(plan, problem.allowed);
    return plan;
  }

  product_plan plan(const conv_problem& problem) const {
    const auto& [pass, geometry, x, w, y, allowed] = problem;
    product_plan plan{.algorithm = algorithm_for(problem),
                      .a_is_k_major = pass != conv_pass::backward_weights,
                      .b_is_prepacked = w.storage == storage_kind::prepacked};
    const bool is_depthwise =
        plan.algorithm == method::depthwise || plan.algorithm == method::one_channel;
    plan.groups = is_depthwise ? 1 : geometry.groups;
    plan.b_is_k_major = pass == conv_pass::forward && !is_depthwise;

    const auto pixels = [](const operand_shape<4>& tensor) {
      return tensor.extent(0) * tensor.extent(1) * tensor.extent(2);
    };
    const index_t taps = w.extent(1) * w.extent(2);
    const index_t patch = taps * w.extent(3);
    const index_t filters = w.extent(0) / plan.groups;
    index_t patch_channels = w.extent(3);
    if (pass == conv_pass::forward) {
      plan.m = pixels(y), plan.n = filters, plan.k = patch;
    } else if (plan.algorithm == method::col2im) {
      plan.m = pixels(y), plan.n = patch, plan.k = filters;
      plan.col2im_rows = col2im_rows(problem);
    } else if (pass == conv_pass::backward_data) {
      patch_channels = w.extent(0) / geometry.groups;
      plan.m = pixels(x), plan.n = x.extent(3) / plan.groups, plan.k = taps * patch_channels;
    } else {
      // In a packed GEMM dy goes first, because it is the one that may be sparse.
      plan.m = is_depthwise ? patch : filters, plan.n = is_depthwise ? filters : patch,
      plan.k = pixels(y);
    }

    // Patches of one channel would be copied into pairs a few elements at a time.
    const bool reads_patches_along_k = plan.algorithm == method::packed_gemm && plan.a_is_k_major;
    const bool suits_bf16_dot =
        plan.b_is_prepacked || !reads_patches_along_k || patch_channels != 1;
    complete(plan,
             {allowed.bf16 && suits_bf16_dot && !is_depthwise, allowed.int16 && !is_depthwise});
    return plan;
  }

  // The unit to prepack filters for, or null if products of about `rows` read them faster as they
  // are. A matrix comes as filters of one pixel, whose strides are 0.
  const unit* prepacking_unit(const operand_shape<4>& w, index_t groups, index_t rows,
                              allowed_units allowed) const {
    const bool is_matrix = w.stride(1) == 0 && w.stride(2) == 0;
    const index_t few = is_matrix ? gemv_dot_rows(w.extent(3), w.element_bytes, allowed) : gemv_mr;
    return rows <= few || has_depthwise_filters(w, groups) ? nullptr : &cheapest_unit(allowed, 0);
  }

  static index_t prepacked_nr(const unit& chosen, index_t n) {
    return smaller(chosen.max_registers() * chosen.lanes, round_up(n, chosen.lanes));
  }

 private:
  // The algorithm.

  bool should_swap(const gemm_problem& problem) const {
    const auto& [a, b, batch, allowed] = problem;
    if (b.storage == storage_kind::prepacked) return false;
    const index_t m = a.extent(0);
    const index_t n = b.extent(0);
    if (smaller(m, n) <= gemv_rows(n < m ? a : b, allowed)) return n < m;
    return m < n && m <= table_.max_swapped_m && a.extent(1) >= table_.min_swapped_k &&
           runs_along_rows(b);
  }

  // The most rows for which GEMV with this B is faster than packing it.
  index_t gemv_rows(const operand_shape<2>& b, allowed_units allowed) const {
    return b.is_array() && b.stride(1) == 1 ? gemv_dot_rows(b.extent(1), b.element_bytes, allowed)
                                            : gemv_mr;
  }

  // For m up to a register's lanes, the swapped GEMM's tiles are one register wide and bound by
  // loads, so dot products win. But they convert B again for each `gemv_mr` rows, which is slowest
  // for 8-bit types.
  index_t gemv_dot_rows(index_t k, index_t element_bytes, allowed_units allowed) const {
    if (k < table_.min_gemv_dot_k) return gemv_mr;
    const unit& packed = cheapest_unit(allowed, 0);
    if (packed.kr > 1) return gemv_mr;
    return smaller(packed.lanes, element_bytes == 1 ? max_gemv_rows / 2 : max_gemv_rows);
  }

  static bool has_depthwise_filters(const operand_shape<4>& w, index_t groups) {
    return groups > 1 && w.extent(0) == groups && w.extent(3) == 1 &&
           w.extent(1) * w.extent(2) <= max_depthwise_taps;
  }

  method algorithm_for(const conv_problem& problem) const {
    const auto& [pass, geometry, x, w, y, allowed] = problem;
    if (pass == conv_pass::backward_data && suits_col2im(problem)) return method::col2im;
    const operand_shape<4>& windowed = pass == conv_pass::backward_data ? y : x;
    if (!windowed.is_array() || !w.is_array()) return method::packed_gemm;
    const index_t taps = w.extent(1) * w.extent(2);
    if (pass == conv_pass::backward_weights && x.extent(3) == 1 && taps <= max_depthwise_taps &&
        taps * w.extent(0) <= table_.max_one_channel_weights) {
      return method::one_channel;
    }
    const bool is_depthwise = windowed.stride(3) == 1 && has_depthwise_filters(w, geometry.groups);
    return is_depthwise ? method::depthwise : method::packed_gemm;
  }

  bool suits_col2im(const conv_problem& problem) const {
    const window_axis& down = problem.geometry.vertical;
    const index_t taps = down.taps * problem.geometry.horizontal.taps;
    const index_t channels = problem.w.extent(3);
    const index_t filters = problem.w.extent(0) / problem.geometry.groups;
    return channels <= table_.max_col2im_channels && filters >= 2 * channels &&
           filters <= table_.max_col2im_filters && taps > 1 && taps <= max_nc / channels &&
           col2im_rows(problem) >= smaller(4 * down.margin() + 1, down.source);
  }

  // It decides the order of sums, so it follows from shapes alone.
  index_t col2im_rows(const conv_problem& problem) const {
    const window_axis& down = problem.geometry.vertical;
    const window_axis& across = problem.geometry.horizontal;
    const index_t row_size = (across.source + 2 * across.padding) * problem.w.extent(3);
    const index_t cuts = ceil_div(table_.col2im_tasks, problem.x.extent(0));
    const index_t wanted = larger(ceil_div(down.source, cuts), 8 * down.margin());
    return smaller(col2im_floats / row_size - 2 * down.margin(), smaller(wanted, down.source));
  }

  // The unit, the split and the blocks.

  void complete(product_plan& plan, allowed_units allowed) const {
    plan.unit = &cheapest_unit(allowed, smaller(smaller(plan.m, plan.n), plan.k));
    if (plan.unit->element == packed_type::int16) plan.fallback = &cheapest_unit({}, 0);
    plan.prefetches_c = plan.k >= table_.min_prefetched_k;
    choose_split(plan);
    const bool packs = plan.algorithm == method::packed_gemm || plan.algorithm == method::col2im;
    packs ? choose_packed_blocks(plan) : choose_streamed_blocks(plan);
    choose_threads(plan);
  }

  const unit& cheapest_unit(allowed_units allowed, index_t min_extent) const {
    const unit* best = table_.units[0];  // fp32
    for (const unit* each : table_.units) {
      if (each != nullptr && allowed.has(each->element) && each->min_extent <= min_extent &&
          each->cost < best->cost)
        best = each;
    }
    return *best;
  }

  void choose_split(product_plan& plan) const {
    const bool can_split =
        plan.k >= 2 * table_.min_k_per_split &&
        (plan.algorithm != method::gemv || plan.n <= table_.max_split_gemv_n) &&
        plan.m <= max_split_sums / round_up(plan.n, plan.unit->lanes) / plan.groups;
    plan.k_per_split = round_up(larger(plan.k, 1), 32);
    if (!can_split) return;
    const auto wanted =
        static_cast<std::uint64_t>(smaller(plan.k / table_.min_k_per_split, max_splits));
    plan.k_per_split = round_up(ceil_div(plan.k, static_cast<index_t>(std::bit_floor(wanted))), 32);
    plan.splits = ceil_div(plan.k, plan.k_per_split);
  }

  static void choose_packed_blocks(product_plan& plan) {
    const unit& chosen = *plan.unit;
    // A panel that must be transposed is read down its columns, so it is kept shallow.
    const index_t max_kc =
        plan.a_is_k_major ? chosen.max_kc : smaller(chosen.max_kc, max_kc_dwords / 3 * chosen.kr);
    plan.kc = even_blocks(plan.k_per_split, max_kc, chosen.lanes * chosen.kr);
    plan.nr = plan.b_is_prepacked ? prepacked_nr(chosen, plan.n)
                                  : cheapest_registers(plan) * chosen.lanes;
    // Enough to fill cache lines of any output type. col2im adds whole patches.
    plan.stored_columns = plan.algorithm == method::col2im ? max_nc : round_up(64, plan.nr);

    // With one panel of A, a block of B is used once, and the next should arrive meanwhile.
    const index_t columns =
        plan.b_is_prepacked && plan.m <= a_panel_rows
            ? plan.nr
            : smaller(chosen.b_block_kib * 1024 * chosen.kr / (plan.kc * dword_bytes), max_nc);
    plan.nc = even_blocks(plan.n, columns / plan.nr * plan.nr, plan.nr);
    const index_t rows = plan.kc < plan.k_per_split ? max_task_sums / plan.nc : plan.m;
    plan.mc = even_blocks(plan.m, larger(rows / a_panel_rows, 1) * a_panel_rows, a_panel_rows);
  }

  static void choose_streamed_blocks(product_plan& plan) {
    plan.nr = plan.unit->lanes;
    plan.kc = even_blocks(plan.k_per_split, plan.m == 1 ? 4 * gemv_block : gemv_block, plan.nr);
    plan.nc = even_blocks(plan.n, gemv_block, plan.nr);
    plan.mc = plan.m;
  }

  // The size, a multiple of `step`, of the fewest equal blocks of at most `most` that cover
  // `total`.
  static index_t even_blocks(index_t total, index_t most, index_t step) {
    return round_up(total <= most ? total : ceil_div(total, ceil_div(total, most)), step);
  }

  // The width of the tiles that take the fewest cycles, counting those wasted at the edges.
  static index_t cheapest_registers(const product_plan& plan) {
    const unit& chosen = *plan.unit;
    constexpr index_t fma_cost = 96;
    constexpr index_t load_cost = 120;
    const auto cost_of_panel = [&](index_t registers) -> index_t {
      if (registers == 0) return 0;
      // A step of k is bound by its multiply-adds or by its loads, which cost a quarter more.
      const int mr = chosen.mr[registers - 1];
      return round_up(plan.m, short_mr(mr)) *
             larger(fma_cost * registers, load_cost * (mr + registers) / mr);
    };
    const index_t all = ceil_div(plan.n, chosen.lanes);
    index_t best = chosen.max_registers();
    if (all <= best) return all;
    const auto cost = [&](index_t r) {
      return all / r * cost_of_panel(r) + cost_of_panel(all % r);
    };
    for (index_t registers = best - 1; registers > 1; --registers) {
      if (cost(registers) < cost(best)) best = registers;
    }
    return best;
  }

  // Every task packs its own block of B, so threads never wait for each other. Cutting rows repeats
  // that packing, and cutting columns repeats the reading of A.
  void choose_threads(product_plan& plan) const {
    const double work = static_cast<double>(plan.groups * larger(plan.m, 16)) *
                        static_cast<double>(plan.n) * static_cast<double>(plan.k + 32);
    plan.threads = work < table_.min_work_per_thread * static_cast<double>(threads_)
                       ? larger(static_cast<index_t>(work / table_.min_work_per_thread), 1)
                       : threads_;
    while (plan.threads > 1 && plan.tasks() < table_.tasks_per_thread * plan.threads) {
      // Beyond one task for each thread, cuts only even out their loads, and must be cheap.
      const index_t tasks = plan.tasks();
      const bool needed =
          tasks < plan.threads || (tasks < 4 * plan.threads && tasks % plan.threads != 0);
      const bool can_cut_rows = plan.mc >= (needed ? 2 : 10) * a_panel_rows;
      const bool can_cut_columns = plan.nc >= (needed ? 2 * plan.nr : max_nc);
      if (can_cut_rows && (plan.mc > plan.nc || !can_cut_columns)) {
        plan.mc = round_up(ceil_div(plan.mc, 2), a_panel_rows);
      } else if (can_cut_columns) {
        plan.nc = round_up(ceil_div(plan.nc, 2), plan.nr);
      } else {
        return;
      }
    }
  }

  const cpu_table& table_;
  index_t threads_;
};

}  // namespace lowprec::detail::cpu
