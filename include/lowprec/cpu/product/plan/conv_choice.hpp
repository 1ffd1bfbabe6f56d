// The part of the planner that chooses the algorithm of a convolution.
#pragma once

#include "lowprec/cpu/product/plan/plan.hpp"
#include "lowprec/cpu/product/plan/unit_choice.hpp"

namespace lowprec::detail::cpu {

class conv_choice : public unit_choice {
 protected:
  using method = product_plan::method;
  using unit_choice::unit_choice;

  method algorithm_for(const conv_problem& problem) const {
    const auto& [pass, geometry, x, w, y, allowed] = problem;
    if (pass == conv_pass::backward_data && suits_col2im(problem)) return method::col2im;
    if (!problem.source().is_array() || !w.is_array()) return method::packed_gemm;
    if (pass != conv_pass::backward_data && has_few_channels(problem)) return method::few_channels;
    const bool can_slide = problem.source().stride(3) == 1 &&
                           (!problem.is_wgrad() || (y.is_array() && y.stride(3) == 1)) &&
                           has_room(problem.down(), problem.across(), max_listed_pixels);
    if (!can_slide || !has_small_groups(w, geometry.groups)) return method::packed_gemm;
    if (w.extent(3) == 1) return method::depthwise;
    return packs_groups_faster(problem) ? method::packed_gemm : method::grouped;
  }

  // Each group has as many filters as channels, and fits a register.
  bool has_small_groups(const operand_shape<4>& w, index_t groups) const {
    const index_t size = w.extent(3);
    return groups > 1 && size >= 1 && size <= table_.units[0]->lanes &&
           w.extent(0) == groups * size && w.extent(1) * w.extent(2) <= max_direct_taps;
  }

  // A direct convolution pairs the channels of a group, or for the weights' gradient its pixels.
  static bool has_pairs_in_place(const conv_problem& problem) {
    const index_t size = problem.w.extent(3);
    return problem.source().is_bfloat16 &&
           (problem.is_wgrad() ? size > 1 && problem.y.is_bfloat16 : size % 2 == 0);
  }

  static index_t taps_of(const conv_problem& problem) {
    return problem.w.extent(1) * problem.w.extent(2);
  }
  static index_t patch_channels(const conv_problem& problem) {
    return problem.pass == conv_pass::backward_data ? problem.w.extent(0) / problem.geometry.groups
                                                    : problem.w.extent(3);
  }

  // The rows of a slice. They decide the order of sums, so they follow from the shapes alone.
  index_t col2im_rows(const conv_problem& problem) const {
    const window_axis& down = problem.geometry.vertical;
    const window_axis& across = problem.geometry.horizontal;
    const index_t row_size = (across.source + 2 * across.padding) * problem.w.extent(3);
    const index_t cuts = ceil_div(table_.slice_tasks, problem.x.extent(0));
    const index_t wanted = larger(ceil_div(down.source, cuts), 8 * down.margin());
    return smaller(max_slice_floats / row_size - 2 * down.margin(), smaller(wanted, down.source));
  }

 private:
  // A group that fills a register suits the micro-kernel too. Each algorithm has a share of its
  // time left for multiplying. The direct one loses a tap's time on rotating its sums, and the
  // lanes that pairs leave empty.
  bool packs_groups_faster(const conv_problem& problem) const {
    const unit& chosen = cheapest_float_unit(problem.allowed);
    if (problem.w.extent(3) < chosen.lanes || chosen.kr == 1) return false;
    if (chosen.is_matrix() || !has_pairs_in_place(problem)) return true;
    if (problem.is_wgrad()) return false;
    const index_t channels = problem.x.extent(3);
    const auto taps = static_cast<float>(taps_of(problem));
    const auto filled = static_cast<float>(channels) /
                        static_cast<float>(round_up(channels, index_t{chosen.lanes} * chosen.kr));
    const float steps = taps * static_cast<float>(chosen.lanes);
    return steps / (steps + table_.row_steps) > filled * taps / (taps + 1);
  }

  static bool has_room(const window_axis& down, const window_axis& across, index_t pixels) {
    return padded_height(down, 1) <= pixels / padded_width(across, 1);
  }

  bool has_few_channels(const conv_problem& problem) const {
    const operand_shape<4>& x = problem.x;
    const index_t channels = x.extent(3);
    const index_t taps = taps_of(problem);
    // A matrix unit repays gathering all but the shortest patches.
    if (channels > 1 && cheapest_float_unit(problem.allowed).is_matrix()) return false;
    const bool has_even_rows =
        channels == 1 || (problem.across().dilation == 1 && x.stride(2) == channels * x.stride(3));
    return problem.geometry.groups == 1 && channels >= 1 && channels <= table_.max_few_channels &&
           has_even_rows && taps > 1 && taps <= max_few_channel_patch / channels &&
           has_room(problem.down(), problem.across_elements(), max_padded_pixels);
  }

  bool suits_col2im(const conv_problem& problem) const {
    const window_axis& down = problem.geometry.vertical;
    const index_t taps = down.taps * problem.geometry.horizontal.taps;
    const index_t channels = problem.w.extent(3);
    const index_t filters = problem.w.extent(0) / problem.geometry.groups;
    // A faster unit leaves the adding up a larger share.
    const bool is_fast = cheapest_float_unit(problem.allowed).cost.on(table_.maker) < 1;
    const bool has_short_patches = channels <= table_.max_col2im_channels / (is_fast ? 2 : 1) &&
                                   filters <= table_.max_col2im_filters &&
                                   taps <= max_nc / channels;
    // Any other algorithm would leave most of its lanes empty. col2im cannot split its sums.
    const bool fills_few_lanes =
        2 * channels <= table_.units[0]->lanes && filters < 2 * table_.min_k_per_split;
    return (has_short_patches || fills_few_lanes) && filters >= 2 * channels && taps > 1 &&
           col2im_rows(problem) >= smaller(4 * down.margin() + 1, down.source);
  }
};

}  // namespace lowprec::detail::cpu
