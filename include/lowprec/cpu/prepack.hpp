// Packs weights once, for many products.
#pragma once

#include "lowprec/cpu/product/conv/im2col.hpp"
#include "lowprec/cpu/product/pack/prepacked.hpp"
#include "lowprec/ops/prepacked.hpp"

namespace lowprec::detail::cpu {

// Takes filters, or a matrix as filters of one pixel. Returns false for those that are read faster
// as they are.
template <class Dispatch, class Input, class T, class Exec>
bool prepack(const array_view<const T, 4>& w, const prepack_options& options,
             buffer<T, Exec>& memory) {
  constexpr allowed_units allowed = allowed_units::of<as_stored, Input, T>();
  const auto shape = operand_shape<4>::of(w);
  const unit* const chosen = planner(active_table<Dispatch>(allowed.suit_tiles()), 1)
                                 .prepacking_unit(shape, options.groups, options.rows, allowed);
  if (chosen == nullptr || w.size() == 0) return false;

  layout filters;
  describe_filters(shape, options.groups, filters);
  const unit_kernels& kernels = kernels_for<Dispatch, allowed>(*chosen);
  const operand b =
      operand::of(operand_data::of<Dispatch>(w.data()), *chosen, chosen->element, filters, true);
  const prepacked_b panels(*chosen, filters.rows(), filters.columns());
  T* const target = memory.shaped({panels.offset(options.groups, 0, 0)}).data();
  chosen->element == packed_type::bf16 ? panels.fill<bfloat16>(kernels, b, options.groups, target)
                                       : panels.fill<float>(kernels, b, options.groups, target);
  return true;
}

}  // namespace lowprec::detail::cpu
