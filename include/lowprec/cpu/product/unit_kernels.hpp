// Gathers the packers and micro-kernels of each unit, and finds those that a plan has chosen.
#pragma once

#include <type_traits>
#include <utility>

#include "lowprec/cpu/product/gemm/amx_kernel.hpp"
#include "lowprec/cpu/product/gemm/narrow_kernel.hpp"
#include "lowprec/cpu/product/gemm/sparse.hpp"
#include "lowprec/cpu/product/pack/floats.hpp"
#include "lowprec/cpu/product/pack/int16.hpp"
#include "lowprec/cpu/product/pack/int8.hpp"
#include "lowprec/cpu/product/plan/problem.hpp"

namespace lowprec::detail::cpu {

// `count` is a whole number of registers.
template <class Isa>
void add_sums(const float* added, float* sums, index_t count) {
  Isa::run([=]() LOWPREC_INLINE {
    for (index_t i = 0; i < count; i += Isa::width)
      store_lanes<Isa>(sums + i, load_lanes<Isa>(sums + i) + load_lanes<Isa>(added + i));
  });
}

// A unit's code, for the loops around it, which know no type.
struct unit_kernels {
  const unit* spec;
  void (*micro_kernels[4])(const panel_job&);  // by their width in registers, less one
  void (*add)(const float*, float*, index_t);
  bool stores_directly[3];  // each `stored_type`
  void (*pack_a)(const operand&, index_t, range, range, staging_area&, staging_area&,
                 fetched_rows&) = nullptr;
  void (*pack_b)(const operand&, index_t, range, range, staging_area&,
                 const packed_panels&) = nullptr;
  int8_kernels int8{};  // in place of those two
  // For plain matrices, of floats or of bfloat16.
  void (*transpose_lines)(const fetched_rows&, dword*, index_t) = nullptr;
  void (*interleave)(const std::byte*, index_t, index_t, index_t, dword*, index_t) = nullptr;
  const sparse_kernels* sparse = nullptr;
  // For int16: whether a tile of these two panels would be exact enough.
  bool (*suits)(const energy_profile&, const energy_profile&) = nullptr;

  bool stores(stored_type type) const { return stores_directly[static_cast<int>(type)]; }

  void multiply(const panel_job& job) const {
    micro_kernels[spec->registers_for(job.sums.lines.size()) - 1](job);
  }
};

template <class Unit, int Registers>
constexpr auto micro_kernel_of() {
  if constexpr (requires { typename Unit::tiles; }) {
    return amx_kernel<Unit, Registers>;
  } else if constexpr (Unit::spec.sums_in_16_bits()) {
    return narrow_kernel<Unit, Registers>::multiply;
  } else {
    return micro_kernel<Unit, Registers>;
  }
}

template <class Unit, int... Widths>
constexpr unit_kernels gather_kernels(std::integer_sequence<int, Widths...> /*widths*/) {
  using isa = typename Unit::isa;
  constexpr const unit& spec = Unit::spec;
  static_assert(spec.lanes == isa::width && a_panel_rows % spec.lanes == 0 &&
                spec.b_block_kib * 1024 <= max_b_block_bytes &&
                spec.max_kc <= max_kc_dwords * spec.kr);

  unit_kernels kernels{&spec,
                       {micro_kernel_of<Unit, Widths + 1>()...},
                       add_sums<isa>,
                       {true, stores_directly<Unit, bfloat16>, stores_directly<Unit, half>}};
  const auto take = [&]<class Packer>(Packer /*packer*/) {
    kernels.pack_a = Packer::pack_a, kernels.pack_b = Packer::pack_b;
    if constexpr (!spec.is_integer() && !spec.is_matrix())
      kernels.transpose_lines = Packer::transpose_lines, kernels.interleave = Packer::interleave;
  };
  if constexpr (spec.element == packed_type::f32) {
    take(packer<isa, 1, spec.sparse_percent>{});
  } else if constexpr (spec.element == packed_type::bf16) {
    using pairs = typename Unit::pair_isa;
    take(std::conditional_t<spec.is_matrix(), dense_packer<pairs, spec.ku>,
                            packer<pairs, 2, spec.sparse_percent>>{});
  } else if constexpr (spec.element == packed_type::int16) {
    static_assert(spec.max_kc == int16_block);
    take(int16_packer<isa>{});
    kernels.suits = suits_int16<isa>;
  } else {
    kernels.int8.lanes = spec.lanes;
    kernels.int8.pack = int8_packer<isa>::template pack<rotation_size, spec.sums_in_16_bits()>;
    kernels.int8.a_offset = takes_unsigned_a<Unit> || spec.sums_in_16_bits() ? 128 : 0;
    if constexpr (takes_unsigned_a<Unit>) kernels.int8.find_compensation = find_compensation<Unit>;
  }
  static_assert(spec.max_registers() * spec.lanes <= max_nr);
  if constexpr (spec.sparse_percent > 0) kernels.sparse = &sparse_unit<Unit>::kernels;
  return kernels;
}

template <class Unit>
inline constexpr unit_kernels kernels_of =
    gather_kernels<Unit>(std::make_integer_sequence<int, Unit::spec.max_registers()>{});

// Null unless `chosen` multiplies `Element`.
template <class Dispatch, packed_type Element>
const unit_kernels* find_kernels(const unit& chosen) {
  const unit_kernels* found = nullptr;
  visit_unit<Dispatch, Element>(chosen,
                                [&]<class Unit>(Unit /*unit*/) { found = &kernels_of<Unit>; });
  return found;
}

// A program compiles only the units that its products are allowed.
template <class Dispatch, allowed_units Allowed>
const unit_kernels& kernels_for(const unit& chosen) {
  constexpr auto bf16 = Allowed.bf16 ? packed_type::bf16 : packed_type::f32;
  constexpr auto int16 = Allowed.int16 ? packed_type::int16 : packed_type::f32;
  constexpr auto int8 = Allowed.int8 ? packed_type::int8 : packed_type::f32;
  constexpr const unit_kernels* (*finders[])(const unit&) = {
      find_kernels<Dispatch, packed_type::f32>, find_kernels<Dispatch, bf16>,
      find_kernels<Dispatch, int16>, find_kernels<Dispatch, int8>};
  return *finders[static_cast<int>(chosen.element)](chosen);
}

}  // namespace lowprec::detail::cpu
