// Packs weights once, for many products.
#pragma once

#include "lowprec/cpu/patches.hpp"
#include "lowprec/cpu/product/choice.hpp"
#include "lowprec/cpu/product/depthwise.hpp"
#include "lowprec/cpu/product/stored_panels.hpp"
#include "lowprec/ops/prepacked.hpp"

namespace lowprec::detail::cpu {

inline bool is_depthwise(const tensor_shape& w, index_t groups) {
  return groups > 1 && w.extents.image == groups && w.extents.channel == 1 &&
         w.extents.row * w.extents.pixel <= most_depthwise_taps;
}

// Takes filters, or a matrix as filters of one pixel. Returns false for those that are read faster
// as they are.
template <class Dispatch, class Input, class T, class Exec>
bool prepack(const array_view<const T, 4>& w, const prepack_options& options,
             buffer<T, Exec>& memory) {
  const bool is_matrix = w.stride(1) == 0 && w.stride(2) == 0;  // real pixels have strides
  const index_t few = is_matrix ? most_unpacked_rows<Dispatch, Input, T>(w.extent(3)) : few_rows;
  if (options.rows <= few || w.size() == 0 || is_depthwise(w, options.groups)) return false;
  layout filters;
  describe_filters(w, options.groups, filters);
  with_kernels<Dispatch, as_stored, Input, T>(
      {}, true, [&]<class Isa, class Packed>(Isa, Packed, const kernel_set& kernels) {
        const stored_panels panels(kernels, filters.rows(), filters.columns());
        panels.fill<Packed>(kernels, operand::of<Isa, Packed>(w.data(), filters, true),
                            options.groups,
                            memory.shaped({panels.offset(options.groups, 0, 0)}).data());
      });
  return true;
}

}  // namespace lowprec::detail::cpu
