// Converts runs of an operand to the type that a unit multiplies. This is the only code of a packed
// product that knows an operand's element type.
#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lowprec/cpu/launch.hpp"
#include "lowprec/cpu/product/layout.hpp"
#include "lowprec/cpu/product/plan/limits.hpp"
#include "lowprec/cpu/product/plan/units.hpp"
#include "lowprec/cpu/product/prefetch.hpp"
#include "lowprec/ops/machinery/cursor.hpp"
#include "lowprec/ops/quantize/block_units.hpp"
#include "lowprec/ops/quantize/decoded.hpp"

namespace lowprec::detail::cpu {

// Room for a register past the end, in an odd number of cache lines so that rows do not compete for
// the same sets.
constexpr index_t padded_row_bytes(index_t bytes) {
  return (round_up(bytes, line_bytes) + line_bytes) | line_bytes;
}

struct alignas(line_bytes) staging_area {
  std::byte bytes[a_panel_rows * padded_row_bytes(max_kc_dwords * dword_bytes)];
};

// One range of columns in several rows, to be written to contiguous rows of the kernel's type. Each
// copy is padded with zeros to a whole register.
struct copy_job {
  const void* source;
  const index_t* offsets;
  index_t rows;
  index_t step;
  run part;
  std::byte* target;
  index_t target_stride;
};

// A unit that multiplies bfloat16 may round two registers at once. It flushes subnormals, as its
// products do anyway.
template <class Isa, class Packed>
concept packs_two_registers = std::same_as<Packed, bfloat16> && requires {
  &Isa::store_flushed_bfloat16;
};

// It may also look fp8 up in a table of its magnitudes, in half of the instructions that widen it.
template <class Isa, class T, class Packed>
concept looks_up_pairs = std::same_as<Packed, bfloat16> &&
    (std::same_as<T, float8_e4m3fn> || std::same_as<T, float8_e5m2>)&&requires {
  &Isa::look_up_pairs;
};

template <class T>
alignas(line_bytes) inline constexpr auto magnitudes_in_bfloat16 = [] {
  std::array<std::uint16_t, 128> table{};
  for (std::size_t code = 0; code < table.size(); ++code)
    table[code] = static_cast<std::uint16_t>(std::bit_cast<dword>(every_value<T>[code]) >> 16U);
  return table;
}();

template <class Isa, int PerLane, class T, class Packed>
LOWPREC_INLINE inline void copy_register(const T* source, index_t step, int count, Packed* target) {
  if constexpr (PerLane == 2 && !std::same_as<T, Packed>) {
    Isa::template store<dword>(
        target, Isa::look_up_pairs(source, count, magnitudes_in_bfloat16<T>.data()), Isa::width);
  } else if constexpr (PerLane == 2) {
    Isa::template store<dword>(target, Isa::load_pairs(source, count), Isa::width);
  } else {
    store_lanes<Isa>(target, gather_lanes<Isa>(source, step, count), Isa::width, exact{});
  }
}

template <class Isa, class Packed, class T>
void copy_run(const copy_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    const copy_job job = shared_job;
    const T* const first = static_cast<const T*>(job.source) + job.part.offset;
    const auto copy_rows = [&]<int PerLane>(std::integral_constant<int, PerLane>,
                                            index_t step) LOWPREC_INLINE {
      for (index_t row = 0; row < job.rows; ++row) {
        const T* source = first + job.offsets[row];
        // Rows are too short and too far apart for the hardware to foresee.
        const T* later = first + job.offsets[smaller(row + 4, job.rows - 1)];
        auto* target = reinterpret_cast<Packed*>(job.target + row * job.target_stride);
        for_each_register<Isa, PerLane>(
            0, job.part.length, [&](index_t i, int count) LOWPREC_INLINE {
              __builtin_prefetch(later + i * step);
              copy_register<Isa, PerLane>(source + i * step, step, count, target + i);
            });
      }
    };
    constexpr int per_lane = std::same_as<T, Packed> || looks_up_pairs<Isa, T, Packed>
                                 ? dword_bytes / sizeof(Packed)
                                 : 1;
    job.step == 1 ? copy_rows(std::integral_constant<int, per_lane>{}, 1)
                  : copy_rows(std::integral_constant<int, 1>{}, job.step);
  });
}

// Whole blocks that follow each other in memory, as their scales then do too.
template <class Isa, class Decoder, class Packed>
LOWPREC_INLINE inline void decode_blocks(const Decoder& source, index_t first, index_t count,
                                         Packed* target) {
  using pointer = decltype(source.codes);
  constexpr index_t length = Decoder::length;
  constexpr index_t block_bytes =
      std::is_pointer_v<pointer> ? length
                                 : length * block_element<typename Decoder::code_type>::bits / 8;
  const auto* const codes = address_of(source.codes) + first / length * block_bytes;
  const auto* const scales = source.scales + first / length;
  const index_t blocks = count / length;

  // The next tile lies either beside this one or below it.
  const index_t below = source.grid.columns / length * max_nr;
  const index_t beside = larger(blocks * block_bytes, line_bytes);
  prefetch_far(scales, below * index_t{sizeof *scales});
  prefetch_far(scales, line_bytes / 2);
  for (index_t i = 0; i < blocks * block_bytes; i += line_bytes)
    prefetch_far(codes, i + beside), prefetch_far(codes, i + below * block_bytes);

  // The register that starts at `i`, of block `n`.
  const auto values = [&](index_t n, index_t i) LOWPREC_INLINE {
    return load_lanes<Isa>(pointer{codes + n * block_bytes} + i) * value_of(scales[n]);
  };
  index_t n = 0;
  if constexpr (packs_two_registers<Isa, Packed> && length % Isa::width == 0) {
    constexpr index_t together = length % (2 * Isa::width) == 0 ? 1 : 2;
    for (; n + together <= blocks; n += together) {
      for (index_t i = 0; i < together * length; i += 2 * Isa::width) {
        const index_t next = i + Isa::width;
        Isa::store_bfloat16_pair(target + n * length + i, values(n + i / length, i % length),
                                 values(n + next / length, next % length), 2 * Isa::width);
      }
    }
  }
  for (; n < blocks; ++n) {
    for (index_t i = 0; i < length; i += Isa::width)
      store_lanes<Isa>(target + n * length + i, Decoder::narrowed(values(n, i)), Isa::width,
                       exact{});
  }
}

// The same as `copy_run` from a decoder, which reads each of its own rows apart.
template <class Isa, class Packed, class Decoder>
void decode_run(const copy_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    const copy_job job = shared_job;
    const auto source = *static_cast<const Decoder*>(job.source);
    const bool has_whole_blocks = source.scales != nullptr && job.step == 1 &&
                                  block_units<Decoder::length>::is_flat(source.grid) &&
                                  job.part.length % Decoder::length == 0;
    for (index_t row = 0; row < job.rows; ++row) {
      auto* const target = reinterpret_cast<Packed*>(job.target + row * job.target_stride);
      const index_t first = job.part.offset + job.offsets[row];
      if (has_whole_blocks && first % Decoder::length == 0) {
        decode_blocks<Isa>(source, first, job.part.length, target);
        continue;
      }
      for (index_t done = 0; done < job.part.length;) {
        const index_t offset = first + done * job.step;
        const index_t number = offset / source.grid.columns;
        const index_t column = offset % source.grid.columns;
        const auto reader = source.row(number);
        const auto later = source.row(smaller(number + 4, source.grid.rows - 1));
        const index_t length =
            job.step == 1 ? smaller(job.part.length - done, source.grid.columns - column) : 1;
        for_each_register<Isa>(0, length, [&](index_t i, int count) LOWPREC_INLINE {
          later.prefetch(column + i);
          store_lanes<Isa>(target + done + i, reader.template load<Isa>(column + i, count),
                           Isa::width, exact{});
        });
        done += length;
      }
    }
  });
}

using copy_function = void (*)(const copy_job&);

// `Source` is an element type or a decoder. The copies write `target`, or floats for integers.
template <class Dispatch, class Source>
copy_function copy_kernel(const unit& chosen, packed_type target) {
  copy_function found = nullptr;
  const auto take = [&]<class Isa, class Packed>(Isa /*isa*/, Packed /*type*/) {
    if constexpr (is_decoder<Source>) {
      found = decode_run<Isa, Packed, Source>;
    } else {
      found = copy_run<Isa, Packed, Source>;
    }
  };
  using values =
      std::conditional_t<std::same_as<Source, std::int8_t>, bfloat16, decoded_type<Source>>;
  if constexpr (fits_in<format_of<values>, formats::bfloat16>) {
    if (target == packed_type::bf16)
      visit_unit<Dispatch, packed_type::bf16>(
          chosen, [&]<class Unit>(Unit) { take(typename Unit::pair_isa{}, bfloat16{}); });
  }
  if (found == nullptr) Dispatch::visit([&](auto isa) { take(isa, float{}); });
  return found;
}

}  // namespace lowprec::detail::cpu
