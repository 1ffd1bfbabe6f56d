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

template <class Isa>
inline constexpr kernel_set int16_kernels = [] {
  kernel_set kernels = kernels_for<Isa, typename Isa::int16_unit, 2, int16_packer<Isa>>;
  kernels.suits = suits_int16<Isa>;
  kernels.wider = &kernels_for<Isa, float_unit<Isa>, 1>;
  return kernels;
}();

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
        return f(unit{}, bfloat16{}, kernels_for<Isa, unit, 2, packer<unit, 2>>);
    }
    if constexpr (std::same_as<Matmul, block_int16> && requires { typename Isa::int16_unit; }) {
      if (repays_int16(shape) && Dispatch::allows_int16()) {
        return f(isa, float{}, int16_kernels<Isa>);
      }
    }
    f(isa, float{}, kernels_for<Isa, float_unit<Isa>, 1>);
  });
}

// The most rows that take dot products with a B that lies along the sum, instead of packing. Up to
// a register's width, the micro-kernel's tiles would be one register wide, and wait for their
// loads.
template <class Dispatch, class A, class B>
index_t most_unpacked_rows(index_t depth) {
  constexpr index_t least_depth = 512;  // which pays for folding the sums
  // B is widened again for every few rows, and bytes take the longest.
  constexpr index_t most_for_type = sizeof(B) == 1 ? most_dotted_rows / 2 : most_dotted_rows;
  index_t most = few_rows;
  if (depth < least_depth) return most;
  with_kernels<Dispatch, as_stored, A, B>({}, true, [&](auto, auto, const kernel_set& kernels) {
    if (kernels.per_word == 1) most = smaller(kernels.width, most_for_type);
  });
  return most;
}

}  // namespace lowprec::detail::cpu
