// The micro-kernel: a panel of A times a panel of B, in tiles of mr by nr accumulators. It is
// written once, over a unit's `dot`.
#pragma once

#include <bit>
#include <cstring>
#include <utility>

#include "lowprec/cpu/product/pack.hpp"
#include "lowprec/cpu/product/pack_int16.hpp"
#include "lowprec/cpu/product/sparse.hpp"

namespace lowprec::detail::cpu {

struct panel_job {
  const fetched_rows* a;
  index_t rows;
  const dword* b;
  index_t b_stride;
  accumulator_target sums;
  prefetchers* ahead;
};

template <class Unit, int Mr, int Registers>
LOWPREC_INLINE inline void multiply_tile(const panel_job& job, index_t first_row) {
  using isa = typename Unit::isa;
  using bits = typename isa::u32;
  constexpr int log_kr = std::countr_zero(unsigned{Unit::spec.kr});

  accumulator<Unit> sums[Mr][Registers];
  unroll<Mr * Registers>(
      [&](int n) LOWPREC_INLINE { sums[n / Registers][n % Registers] = zero_accumulator<Unit>(); });
  const std::byte* a[Mr];
  unroll<Mr>([&](int i) LOWPREC_INLINE { a[i] = job.a->rows[first_row + i]; });

  // A rank-kr update. `Part` is what is read of each dword of A.
  const auto step = [&]<class Part>(Part of_a, index_t offset, const dword* b) LOWPREC_INLINE {
    bits b_row[Registers];
    unroll<Registers>([&](int j) LOWPREC_INLINE {
      b_row[j] = isa::template load<dword>(b + j * isa::width, isa::width);
    });
    unroll<Mr>([&](int i) LOWPREC_INLINE {
      std::memcpy(&of_a, a[i] + offset, sizeof of_a);
      const bits broadcast = dword{of_a};
      unroll<Registers>(
          [&](int j) LOWPREC_INLINE { sums[i][j] = Unit::dot(broadcast, b_row[j], sums[i][j]); });
    });
  };

  // A row of A is one segment, or for a convolution one for each run of taps within the image.
  index_t offset = 0;
  const dword* b = nullptr;
  const segment* const segments_end = job.a->segments + job.a->segment_count;
  for (const segment* part = job.a->segments; part != segments_end; ++part) {
    b = job.b + (part->column >> log_kr) * job.b_stride;
    const index_t end = part->byte_offset + (part->length >> log_kr) * dword_bytes;
    for (offset = part->byte_offset; offset != end; offset += dword_bytes, b += job.b_stride)
      step(dword{}, offset, b);
  }
  // bfloat16 is read in place, so an odd k has no padding. Integers are always packed, and padded.
  if constexpr (Unit::spec.element == packed_type::bf16) {
    if (job.a->ends_in_half_a_dword()) step(std::uint16_t{}, offset, b);
  }
  job.sums.store_tile<Unit>(sums, first_row, job.rows - first_row);
}

template <class Unit, int Registers>
void micro_kernel(const panel_job& shared_job) {
  Unit::run([&]() LOWPREC_INLINE {
    constexpr int mr = Unit::spec.mr[Registers - 1];
    constexpr int edge_mr = short_mr(mr);
    static_assert(a_panel_rows % mr == 0);
    const panel_job job = shared_job;
    index_t row = 0;
    for (; job.rows - row > mr - edge_mr; row += mr) {
      job.ahead->advance(mr * Registers);
      multiply_tile<Unit, mr, Registers>(job, row);
    }
    for (; row < job.rows; row += edge_mr) {
      job.ahead->advance(edge_mr * Registers);
      multiply_tile<Unit, edge_mr, Registers>(job, row);
    }
  });
}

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
  void (*pack_a)(const operand&, index_t, range, range, staging_area&, staging_area&,
                 fetched_rows&);
  void (*pack_b)(const operand&, index_t, range, range, staging_area&, const packed_panels&);
  void (*add)(const float*, float*, index_t);
  bool stores_bfloat16;
  const sparse_kernels* sparse = nullptr;
  // For integers: whether a tile of these two panels would be exact enough.
  bool (*suits)(const energy_profile&, const energy_profile&) = nullptr;

  void multiply(const panel_job& job) const {
    micro_kernels[ceil_div(job.sums.lines.size(), spec->lanes) - 1](job);
  }
};

template <class Unit, int... Widths>
constexpr unit_kernels gather_kernels(std::integer_sequence<int, Widths...> /*widths*/) {
  using isa = typename Unit::isa;
  constexpr const unit& spec = Unit::spec;
  static_assert(spec.lanes == isa::width && a_panel_rows % spec.lanes == 0 &&
                spec.b_block_kib * 1024 <= max_b_block_bytes &&
                spec.max_kc <= max_kc_dwords * spec.kr);
  using float_packer = packer<std::conditional_t<spec.kr == 1, isa, Unit>, spec.kr>;
  using packers =
      std::conditional_t<spec.element == packed_type::int16, int16_packer<isa>, float_packer>;

  unit_kernels kernels{&spec,           {micro_kernel<Unit, Widths + 1>...},
                       packers::pack_a, packers::pack_b,
                       add_sums<isa>,   stores_directly<Unit, bfloat16>};
  if constexpr (spec.sparse_percent > 0) kernels.sparse = &sparse_unit<Unit>::kernels;
  if constexpr (spec.element == packed_type::int16) {
    static_assert(spec.max_kc == int16_block);
    kernels.suits = suits_int16<isa>;
  }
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
template <class Dispatch, bool Bf16, bool Int16>
const unit_kernels& kernels_for(const unit& chosen) {
  if constexpr (Bf16) {
    if (chosen.element == packed_type::bf16)
      return *find_kernels<Dispatch, packed_type::bf16>(chosen);
  }
  if constexpr (Int16) {
    if (chosen.element == packed_type::int16)
      return *find_kernels<Dispatch, packed_type::int16>(chosen);
  }
  return *find_kernels<Dispatch, packed_type::f32>(chosen);
}

using kernel_finder = const unit_kernels& (*)(const unit&);

}  // namespace lowprec::detail::cpu
