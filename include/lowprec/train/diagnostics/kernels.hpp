// What diagnostics measure on an executor. Neither kernel writes anything that training reads.
#pragma once

#include <cstdint>
#include <limits>

#include "lowprec/train/diagnostics/record.hpp"
#include "lowprec/train/optimizer/update.hpp"

namespace lowprec::detail {

// A value's bin is its exponent field as a float. Zeros and saturated values have extra bins.
struct histogram_bin {
  static constexpr std::uint32_t non_finite = 255;
  static constexpr std::uint32_t zero = 256;
  static constexpr std::uint32_t saturated = 257;
  static constexpr std::uint32_t count = 258;
};

template <class T>
struct histogram_body {
  const T* values;
  std::int64_t* totals;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    using isa = typename Team::isa;
    using bits = typename Team::bits;
    std::uint16_t counts[histogram_bin::count] = {};
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const bits magnitude = lane::to_bits(at.load(values)) & 0x7fffffffU;
      const bits bin = lane::select(
          magnitude == 0U, bits(histogram_bin::zero),
          lane::select(magnitude == largest, bits(histogram_bin::saturated), magnitude >> 23));
      alignas(16) std::uint32_t bins[isa::width];
      isa::template store<std::uint32_t>(bins, bin, isa::width);
      for (int i = 0; i < at.count; ++i) ++counts[bins[i]];
    });
    for (std::uint32_t bin = 0; bin < histogram_bin::count; ++bin) {
      if (counts[bin] != 0) team.add_to(totals + bin, counts[bin]);
    }
  }

  static constexpr std::uint32_t largest = lane::to_bits(float{std::numeric_limits<T>::max()});
  static_assert(chunk_size <= 0xffff);
};

template <class T, class Exec>
exponent_histogram histogram_of(const Exec& exec, const void* values, index_t size) {
  buffer<std::int64_t, Exec> totals(histogram_bin::count, exec);
  launch_ranges(exec, size, histogram_body<T>{static_cast<const T*>(values), totals.data()});
  std::int64_t counts[histogram_bin::count];
  totals.copy_to(counts, histogram_bin::count);

  exponent_histogram found{{},
                           counts[histogram_bin::zero],
                           counts[histogram_bin::non_finite],
                           counts[histogram_bin::saturated]};
  std::copy_n(counts, found.bins.size(), found.bins.begin());
  found.bins[histogram_body<T>::largest >> 23U] += found.saturated;
  return found;
}

struct update_tally {
  float intended = 0;  // magnitudes
  float lost = 0;
  std::uint32_t tensor = 0;
};

// Where `apply_change` would round a change away entirely, and not keep it even on average.
template <class Update, class Weight, class Cursor, class Lane>
LOWPREC_LANEWISE auto is_lost([[maybe_unused]] const weight_storage<Update, Weight>& storage,
                              const Cursor& at, Lane value, const Lane& change) {
  if constexpr (std::same_as<Update, kahan>) value = storage.compensation(at);
  using held_in = std::conditional_t<std::same_as<Update, direct_update>, Weight, float>;
  return same_bits(nearest_in<held_in>(at, value + change), value);
}

// Runs a pass without storing, so that the real one is the same code with or without diagnostics.
template <class Pass>
struct dry_run_kernel {
  Pass pass;
  update_tally* tallies;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using lanes = typename Team::lanes;
    lanes intended = 0.0F;
    lanes lost = 0.0F;
    pass.template for_each_change<false>(
        team, item,
        [&](const auto& tensor, const typename Team::cursor& at, const lanes& weight,
            const lanes& change) LOWPREC_INLINE {
          const lanes size =
              lane::select(at.active(), lane::min(lane::abs(change), 0x1p100F), 0.0F);
          intended = intended + size;
          lost = lost + lane::select(is_lost(tensor.storage, at, weight, change), size, 0.0F);
        });
    const update_tally found{team_sum(team, intended), team_sum(team, lost),
                             static_cast<std::uint32_t>(pass.work.items[item].tensor)};
    if (team.leads()) tallies[item] = found;
  }
};

}  // namespace lowprec::detail
