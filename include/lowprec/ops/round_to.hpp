// Rounds floats or doubles to a format that is chosen at run time, and leaves them in their type.
#pragma once

#include <concepts>
#include <cstddef>

#include "lowprec/number/runtime_format.hpp"
#include "lowprec/ops/elementwise.hpp"

namespace lowprec {
namespace detail {

// Each array is a pointer or a view.
template <class Wide, class Rounding, class Source, class Target>
struct round_to_body {
  Source source;
  Target target;
  format_rounder<Wide> rounder;
  Rounding rounding;
  bool outgrows_caches;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const auto prepared = prepare(rounding);
    store_each(team, target, begin, end, outgrows_caches, nearest_even{}, no_saturate{},
               [&](const typename Team::cursor& at) LOWPREC_INLINE {
                 prefetch_ahead(at, source);
                 return rounded(at, prepared);
               });
  }

  template <class Isa, class Prepared>
  LOWPREC_LANEWISE auto rounded(const cursor<Isa>& at, const Prepared& prepared) const {
    const auto drawn = draw<typename Isa::u32>(prepared, at.index);
    if constexpr (std::same_as<Wide, float>) {
      return lane::from_bits(rounder(lane::to_bits(at.load(source)), drawn));
    } else {
      using wide = wide_lanes<Isa>;
      return wide::from_bits(rounder(wide::to_bits(at.load(source)), for_doubles<Isa>(drawn)));
    }
  }
};

// Unchecked. Each array is a pointer to `size` contiguous elements, or a view of that many.
template <class Exec, class Wide, class Rounding, class Source, class Target>
void round_arrays(const Exec& exec, index_t size, const Source& source, const Target& target,
                  const format_rounder<Wide>& rounder, const Rounding& rounding) {
  launch_ranges(exec, size,
                round_to_body<Wide, Rounding, Source, Target>{source, target, rounder, rounding,
                                                              size >= min_streamed_size<Wide>});
}

}  // namespace detail

/// Sets each element of `target` to that of `source`, rounded to a value of `format`. Both arrays
/// hold floats, or both doubles, and they may be the same array.
template <class Exec, class From, std::size_t FromRank, class To, std::size_t ToRank,
          class Rounding = nearest_even, class Overflow = no_saturate>
void round_to(const Exec& exec, const array_view<From, FromRank>& source,
              const array_view<To, ToRank>& target, const runtime_format& format,
              const Rounding& rounding = {}, Overflow overflow = {}) {
  static_assert(std::same_as<const From, const To> &&
                    (std::same_as<const To, const float> || std::same_as<const To, const double>),
                "lowprec: round_to takes two arrays of float, or two of double");
  detail::check_policies<Rounding, Overflow>();
  const detail::format_rounder<To> rounder("round_to", format, overflow);
  detail::with_elementwise_arrays(
      "round_to", exec,
      [&](const auto& to, const auto& from) {
        detail::round_arrays(exec, target.size(), from, to, rounder,
                             detail::checked_rounding("round_to", exec, rounding));
      },
      target, source);
}

}  // namespace lowprec
