// Which kernels take a product. The choice follows from its types and its shape alone.
#pragma once

#include <concepts>

#include "lowprec/cpu/product/int16.hpp"
#include "lowprec/cpu/product/tiling.hpp"
#include "lowprec/ops/matmul.hpp"

namespace lowprec::detail::cpu {

// Scaling an element costs as much as about 16 of its products save.
inline bool repays_int16(const product_shape& shape) {
  return shape.rows >= 32 && shape.columns >= 32 && shape.depth >= 32;
}

// Calls `f(isa, packed, kernels)` with the fastest kernels that multiply an `A` by a `B` as exactly
// as `Matmul` asks, and a value of the element type that their packers read.
template <class Dispatch, class Matmul, class A, class B, class F>
void with_kernels(const product_shape& shape, bool suits_pairs, const F& f) {
  Dispatch::visit([&]<class Isa>(Isa isa) {
    if constexpr (fits_in<format_of<A>, formats::bfloat16> &&
                  fits_in<format_of<B>, formats::bfloat16> &&
                  requires { typename Isa::pair_unit; }) {
      using unit = typename Isa::pair_unit;
      if (suits_pairs && Dispatch::allows_pairs())
        return f(unit{}, bfloat16{}, kernels_for<Isa, unit, 2>);
    }
    if constexpr (std::same_as<Matmul, block_int16> && requires { typename Isa::int16_unit; }) {
      if (repays_int16(shape) && Dispatch::allows_int16()) {
        return f(isa, float{}, kernels_for<Isa, typename Isa::int16_unit, 2, int16_packer<Isa>>);
      }
    }
    f(isa, float{}, kernels_for<Isa, float_unit<Isa>, 1>);
  });
}

}  // namespace lowprec::detail::cpu
