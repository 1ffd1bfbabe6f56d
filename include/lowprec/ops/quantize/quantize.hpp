// Between floats and narrow values with scales.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "lowprec/number/limits.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/quantize/scaled.hpp"

namespace lowprec {

enum class scaling {
  fitted,  ///< Each scale becomes the least power of two that keeps its finite values in range.
  given,   ///< The scales are read. This takes one pass.
};

struct quantize_options {
  scaling scales = scaling::fitted;
  extent margin = 0;  ///< A fitted scale leaves room for values 2^margin times as large.
  /// If not null, gets the largest magnitude under each scale, infinity and NaN included.
  float* amax = nullptr;
  /// If not null, grows by the number of finite values that were clamped.
  std::int64_t* clamped = nullptr;
};

namespace detail {

inline constexpr index_t largest_margin = 64;

inline void check_margin(std::string_view operation, index_t margin) {
  if (margin < 0 || margin > largest_margin) {
    fail(operation, "margin must be from 0 to ", largest_margin, ", not ", margin);
  }
}

// The scale is a power of two, so that dividing by it is exact and a value is rounded only once. It
// and its reciprocal are normal floats.
template <class T>
LOWPREC_HOST_DEVICE float fitted_scale(float amax, index_t margin) {
  constexpr index_t largest = lane::to_bits(float{std::numeric_limits<T>::max()});
  constexpr index_t binade = index_t{1} << 23;
  if (lane::to_bits(amax) == 0) return 1;
  const index_t exponent = ceil_div(lane::to_bits(amax) - largest + 256 * binade, binade) - 256;
  const index_t biased = 127 + smaller(larger(exponent + margin, -126), 126);
  return lane::from_bits(static_cast<std::uint32_t>(biased * binade));
}

template <class Team>
LOWPREC_LANEWISE float largest_of(const Team& team, const typename Team::bits& magnitudes) {
  return lane::from_bits(
      team.reduce(fold_lanes<typename Team::isa>(magnitudes, maximum{}), maximum{}));
}

// Raises `*amax` to the largest finite magnitude in a range, or to the largest of all.
template <bool OnlyFinite = true, class Team, class Source>
LOWPREC_LANEWISE void measure_range(const Team& team, const Source& source, index_t begin,
                                    index_t end, float* amax) {
  typename Team::bits largest = 0U;
  prefetch_range(team, source, begin, end);
  team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
    const auto x = at.load(source);
    const auto raised = lane::max(largest, lane::to_bits(lane::abs(x)));
    largest = OnlyFinite ? lane::select(lane::is_finite(x), raised, largest) : raised;
  });
  const float found = largest_of(team, largest);
  if (team.leads()) team.raise_to(amax, found);
}

// Where a quantiser writes its statistics. Either may be null.
struct range_watch {
  float* amax;
  std::int64_t* clamped;
};

template <class T, class Team, class Source, class Target, class Prepared>
LOWPREC_LANEWISE void quantize_range(const Team& team, const Source& source, const Target& target,
                                     index_t begin, index_t end, float scale,
                                     const Prepared& rounding, range_watch watch) {
  using cursor = typename Team::cursor;
  using bits = typename Team::bits;
  constexpr float limit = std::numeric_limits<T>::max();
  const float factor = 1 / scale;
  bits largest = 0U;
  prefetch_range(team, source, begin, end);
  team.each(begin, end, [&](const cursor& at) LOWPREC_INLINE {
    const auto x = at.load(source);
    largest = lane::max(largest, lane::to_bits(lane::abs(x)));
    at.store(target, x * factor, rounding, within_range{});
  });
  const float amax = largest_of(team, largest);
  if (watch.amax != nullptr && team.leads()) team.raise_to(watch.amax, amax);
  if (lane::is_finite(amax * factor) && lane::abs(amax * factor) <= limit) return;

  // In the rare case of an overflow, a second pass clamps the values and counts those that it
  // clamps.
  bits clamped = 0U;
  team.each(begin, end, [&](const cursor& at) LOWPREC_INLINE {
    const auto x = at.load(source);
    const auto clamps = lane::is_finite(x) && lane::abs(x * factor) > limit;
    clamped = lane::select(clamps, clamped + 1U, clamped);
    at.store(target, lane::select(clamps, lane::clamp_magnitude(x * factor, limit), x * factor),
             rounding, no_saturate{});
  });
  const std::uint32_t count = team.reduce(fold_lanes<typename Team::isa>(clamped, plus{}), plus{});
  if (watch.clamped != nullptr && team.leads()) team.add_to(watch.clamped, count);
}

// Cuts an array into items that each lie under one scale.
struct scaled_items {
  index_t run;  // neighbouring elements that share a scale
  index_t scales;

  struct item {
    index_t begin;
    index_t end;
    index_t scale;
  };

  template <class Scaled>
  static scaled_items of(const Scaled& array) {
    index_t run = 1;
    for (std::size_t axis = array.is_per_tensor() ? 0 : array.axis + 1; axis < Scaled::rank;
         ++axis) {
      run *= array.values.extent(axis);
    }
    return {run, array.scales.size()};
  }

  LOWPREC_HOST_DEVICE item operator[](index_t number) const {
    const index_t per_run = ceil_div(run, chunk_size);
    const index_t row = number / per_run;
    const index_t begin = row * run + number % per_run * chunk_size;
    return {begin, smaller(begin + chunk_size, (row + 1) * run), row % scales};
  }

  template <class Exec, class Kernel>
  void launch_over(const Exec& exec, index_t size, const Kernel& kernel) const {
    if (size > 0)
      launch(exec, size / run * ceil_div(run, chunk_size), smaller(run, chunk_size), kernel);
  }
};

template <class Source, bool OnlyFinite = true>
struct measure_kernel {
  scaled_items items;
  Source source;
  array_view<float, 1> amax;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t number) const {
    const auto item = items[number];
    measure_range<OnlyFinite>(team, source, item.begin, item.end, &amax(item.scale));
  }
};

// Turns each amax into its scale, which is NaN if the amax is not finite.
template <class T>
struct fit_body {
  array_view<float, 1> values;
  index_t margin;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each_index(end - begin, [&](index_t i) LOWPREC_INLINE {
      const float amax = values(begin + i);
      values(begin + i) = lane::is_finite(amax) ? fitted_scale<T>(amax, margin)
                                                : lane::from_bits(codes<binary32>::nan);
    });
  }
};

struct clear_body {
  array_view<float, 1> values;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each_index(end - begin, [&](index_t i) LOWPREC_INLINE { values(begin + i) = 0; });
  }
};

template <class T, class Source, class Target, class Rounding>
struct quantize_kernel {
  scaled_items items;
  Source source;
  Target target;
  array_view<const float, 1> scales;
  Rounding rounding;
  range_watch watch;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t number) const {
    const auto item = items[number];
    quantize_range<T>(team, source, target, item.begin, item.end, scales(item.scale),
                      prepare(rounding),
                      {watch.amax == nullptr ? nullptr : watch.amax + item.scale, watch.clamped});
  }
};

template <class Source, class Target, class Rounding, class Overflow>
struct dequantize_kernel {
  scaled_items items;
  Source source;
  Target target;
  array_view<const float, 1> scales;
  Rounding rounding;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t number) const {
    const auto item = items[number];
    const float scale = scales(item.scale);
    const auto prepared = prepare(rounding);
    team.each(item.begin, item.end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(target, at.load(source) * scale, prepared, Overflow{});
    });
  }
};

template <class Exec, class From, std::size_t Rank, class Scaled>
void check_quantize_options(const Exec& exec, const array_view<From, Rank>& source,
                            const Scaled& target, const quantize_options& options) {
  constexpr std::string_view name = "quantize";
  check_margin(name, options.margin);
  const auto amax = view(options.amax, options.amax == nullptr ? 0 : target.scales.size());
  check_operand(name, exec, "amax", amax, "the source", source);
  detail::check_apart(name, "amax", amax, "the target", memory_of(target.values));
  check_operand(name, exec, "the scales", target.scales, "the target", memory_of(target.values));
  detail::check_apart(name, "amax", amax, "the scales", target.scales);
  check_reach(name, exec, "the count of clamped values", options.clamped);
  if (options.scales == scaling::fitted) {
    if (std::is_const_v<typename decltype(target.scales)::element_type>) {
      fail(name,
           "the scales are const, so they cannot be fitted; pass {.scales = lp::scaling::given}");
    }
    detail::check_distinct_elements(name, "the scales", target.scales);
    detail::check_apart(name, "the scales", target.scales, "the source", source);
  } else if constexpr (backend<Exec>::is_host_memory) {
    for (index_t i = 0; i < target.scales.size(); ++i) {
      const float scale = target.scales(i);
      check_range(name, "a scale", scale, scale >= 0x1p-126F && scale <= 0x1p126F,
                  "from 2^-126 to 2^126");
    }
  }
}

// Unchecked. `source` and `target` are what a cursor takes, and hold `size` elements.
template <class To, class Exec, class Source, class Target, class Scale, class Rounding>
void quantize_arrays(const Exec& exec, index_t size, scaled_items items, const Source& source,
                     const Target& target, const array_view<Scale, 1>& scales,
                     const quantize_options& options, const Rounding& rounding) {
  if constexpr (!std::is_const_v<Scale>) {
    if (options.scales == scaling::fitted) {
      launch_ranges(exec, items.scales, clear_body{scales});
      // fp6 and fp4 have no NaN of their own, so their scale has to show one.
      constexpr bool values_show_nan = codes<format_of<To>>::has_nan;
      items.launch_over(exec, size, measure_kernel<Source, values_show_nan>{items, source, scales});
      launch_ranges(exec, items.scales, fit_body<To>{scales, options.margin});
    }
  }
  if (options.amax != nullptr)
    launch_ranges(exec, items.scales, clear_body{view(options.amax, items.scales)});
  items.launch_over(exec, size,
                    quantize_kernel<To, Source, Target, Rounding>{
                        items, source, target, scales, rounding, {options.amax, options.clamped}});
}

}  // namespace detail

/// `target.values = source / scale`. Finite values clamp; infinity and NaN stay non-finite where
/// the format can say so. In fp6 and fp4 they make a fitted scale NaN.
template <class Exec, class From, std::size_t Rank, class To, class Scale, detail::any_view Values,
          class Rounding = nearest_even>
void quantize(const Exec& exec, const array_view<From, Rank>& source,
              const scaled_view<To, Rank, Scale, Values>& target,
              const quantize_options& options = {}, const Rounding& rounding = {}) {
  detail::check_element_types<To, From>();
  detail::check_policies<Rounding, saturate_keep_inf>();
  static_assert(
      std::numeric_limits<std::remove_cv_t<To>>::max_exponent <= 16,
      "lowprec: quantize writes a type of at most 5 exponent bits; use convert for others");
  const auto items = detail::scaled_items::of(target);
  detail::with_checked_arrays(
      "quantize", exec, source, target.values, [&](const auto& from, const auto& to) {
        detail::check_quantize_options(exec, source, target, options);
        detail::quantize_arrays<To>(exec, source.size(), items, from, to, target.scales, options,
                                    detail::checked_rounding("quantize", exec, rounding));
      });
}

/// `target = source.values * scale`
template <class Exec, class From, std::size_t Rank, class Scale, detail::any_view Values, class To,
          class Rounding = nearest_even, class Overflow = no_saturate>
void dequantize(const Exec& exec, const scaled_view<From, Rank, Scale, Values>& source,
                const array_view<To, Rank>& target, const Rounding& rounding = {},
                Overflow /*overflow*/ = {}) {
  detail::check_element_types<To, From>();
  detail::check_policies<Rounding, Overflow>();
  const auto items = detail::scaled_items::of(source);
  detail::with_checked_arrays(
      "dequantize", exec, source.values, target,
      [&]<class Source, class Target>(const Source& from, const Target& to) {
        detail::check_operand("dequantize", exec, "the scales", source.scales, "the target",
                              target);
        items.launch_over(exec, target.size(),
                          detail::dequantize_kernel<Source, Target, Rounding, Overflow>{
                              items, from, to, source.scales,
                              detail::checked_rounding("dequantize", exec, rounding)});
      });
}

}  // namespace lowprec
