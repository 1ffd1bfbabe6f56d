// Between floats and block formats.
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lowprec/number/limits.hpp"
#include "lowprec/ops/decoded.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/ops/launch.hpp"

namespace lowprec {

/// For scales that are powers of two. Any other is always fitted.
enum class block_scaling {
  ocp,  ///< As in the MX standard: a block's largest value lands in the top binade, and may clamp.
  fitted,  ///< The least power of two under which nothing clamps. Better for training.
};

struct block_options {
  block_scaling scales = block_scaling::ocp;
  /// If not null, grows by the number of finite values that were clamped.
  std::int64_t* clamped = nullptr;
};

namespace detail {

// Shares out the blocks of an array. One member of a team takes a unit: a block along a row, or a
// register's width of blocks down columns.
template <index_t Length>
struct block_units {
  static constexpr index_t per_item = chunk_size / Length;
  scale_grid<Length> grid;

  struct unit {
    index_t row;
    index_t column;
    index_t scale;
    index_t length;  // of its blocks
    int blocks;
  };

  template <class Exec, class Kernel>
  void launch_over(const Exec& exec, const Kernel& kernel) const {
    launch(exec, ceil_div(grid.scales(), per_item), chunk_size, kernel);
  }

  // f(unit) for those whose first scale belongs to the item.
  template <class Team, class F>
  LOWPREC_LANEWISE void for_each(const Team& team, index_t item, const F& f) const {
    constexpr index_t width = Team::isa::width;
    const index_t across = grid.scale_columns();
    const index_t end = smaller((item + 1) * per_item, grid.scale_rows() * across);
    if (grid.runs_along_rows()) {
      return team.each_index(end - item * per_item, [&](index_t i) LOWPREC_INLINE {
        const index_t scale = item * per_item + i;
        const index_t column = scale % across * Length;
        f(unit{scale / across, column, scale, smaller(grid.columns - column, Length), 1});
      });
    }
    const index_t per_row = ceil_div(across, width);
    const auto units_before = [&](index_t scale) LOWPREC_INLINE {
      return scale / across * per_row + ceil_div(scale % across, width);
    };
    const index_t first = units_before(item * per_item);
    team.each_index(units_before(end) - first, [&](index_t i) LOWPREC_INLINE {
      const index_t band = (first + i) / per_row;
      const index_t column = (first + i) % per_row * width;
      f(unit{band * Length, column, band * across + column,
             smaller(grid.rows - band * Length, Length),
             static_cast<int>(smaller(across - column, width))});
    });
  }

  // f(row, column, cursor) for each register of a unit.
  template <class Isa, class F>
  LOWPREC_LANEWISE void for_each_register(const unit& own, const F& f) const {
    const bool along = grid.runs_along_rows();
    for (index_t i = 0; i < own.length; i += along ? Isa::width : 1) {
      const index_t row = own.row + (along ? 0 : i);
      const index_t column = own.column + (along ? i : 0);
      const int count = along ? static_cast<int>(smaller(own.length - i, Isa::width)) : own.blocks;
      f(row, column, cursor<Isa>{row * grid.columns + column, count});
    }
  }
};

template <class T, class Format, class Source, class Target, class Rounding>
struct quantize_blocks_kernel {
  using scale_type = typename Format::scale;
  using unit = typename block_units<Format::length>::unit;

  block_units<Format::length> units;
  Source source;
  Target target;
  scale_type* scales;
  block_options options;
  Rounding rounding;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using isa = typename Team::isa;
    using bits = typename Team::bits;
    using cursor = typename Team::cursor;
    const auto prepared = prepare(rounding);
    bits clamped = 0U;
    units.for_each(team, item, [&](const unit& own) LOWPREC_INLINE {
      bits amax = 0U;
      units.template for_each_register<isa>(
          own, [&](index_t, index_t, const cursor& at) LOWPREC_INLINE {
            amax = lane::max(amax, lane::to_bits(lane::abs(at.load(source))));
          });
      if (units.grid.runs_along_rows()) amax = fold_into_each<isa>(amax, maximum{});

      const auto is_finite = lane::is_finite(lane::from_bits(amax));
      const auto rescale = store_scale<isa>(own, amax);
      units.template for_each_register<isa>(
          own, [&](index_t, index_t, const cursor& at) LOWPREC_INLINE {
            const auto x = lane::select(
                is_finite, is_power_of_two ? at.load(source) * rescale : at.load(source) / rescale,
                0.0F);
            clamped = lane::select(lane::abs(x) > clamps_above, clamped + 1U, clamped);
            at.store(target, lane::clamp_magnitude(x, limit), prepared, within_range{});
          });
    });
    if (options.clamped == nullptr) return;
    const std::uint32_t count = team.reduce(fold_lanes<isa>(clamped, plus{}), plus{});
    if (team.leads() && count > 0) team.add_to(options.clamped, count);
  }

 private:
  static constexpr float limit = std::numeric_limits<T>::max();

  static constexpr bool is_power_of_two = codes<format_of<scale_type>>::is_scale;
  // Two divisions can leave a block's largest value a rounding error above the limit.
  static constexpr float clamps_above = is_power_of_two ? limit : limit * (1 + 0x1p-22F);

  // Returns the scale, or for a power of two its reciprocal. It is never so large that the largest
  // element times it would overflow a float.
  template <class Isa>
  LOWPREC_LANEWISE auto store_scale(const unit& own, const typename Isa::u32& amax) const {
    using bits = typename Isa::u32;
    using lanes = typename Isa::f32;
    constexpr auto top = std::uint32_t{codes<format_of<T>>::max_exponent};
    const auto is_finite = lane::is_finite(lane::from_bits(amax));
    if constexpr (is_power_of_two) {
      constexpr std::uint32_t past_limit = ~lane::to_bits(float{limit}) & 0x7fffffU;
      const bits exponent =
          (amax + (options.scales == block_scaling::fitted ? past_limit : 0)) >> 23;
      const bits code = lane::min(lane::max(exponent, top), 254U) - top;
      Isa::template store<std::uint8_t>(scales + own.scale, lane::select(is_finite, code, 0xffU),
                                        own.blocks);
      return lane::from_bits((bits(254U) - code) << 23);
    } else {
      lanes scale = lane::min(lane::max(lane::from_bits(amax) / float{limit}, FLT_MIN),
                              lane::from_bits((254U - top) << 23U));
      if constexpr (!std::same_as<scale_type, float>)
        scale = lane_array<Isa, scale_type>::rounded(scale, upward{}, saturate{}).widened();
      store_lanes<Isa>(scales + own.scale,
                       lane::select(is_finite, scale, lane::from_bits(0x7fc00000U)), own.blocks);
      return scale;
    }
  }
};

template <class Decoder, class Target, class Rounding, class Overflow>
struct dequantize_blocks_kernel {
  Decoder source;
  Target target;
  Rounding rounding;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using isa = typename Team::isa;
    const block_units<Decoder::length> units{source.grid};
    const auto prepared = prepare(rounding);
    units.for_each(team, item, [&](const auto& own) LOWPREC_INLINE {
      units.template for_each_register<isa>(
          own, [&](index_t row, index_t column, const typename Team::cursor& at) LOWPREC_INLINE {
            at.store(target, source.row(row).template load<isa>(column, at.count), prepared,
                     Overflow{});
          });
    });
  }
};

}  // namespace detail

/// Chooses each block's scale and rounds its values. Finite values clamp. A block that holds
/// infinity or NaN gets a NaN scale, which makes all of it NaN.
template <class Exec, class From, std::size_t Rank, class Values, class Scale, index_t Length,
          class Rounding = nearest_even>
void quantize(const Exec& exec, const array_view<From, Rank>& source,
              const block_scaled_view<Values, Scale, Length>& target,
              const block_options& options = {}, const Rounding& rounding = {}) {
  constexpr std::string_view name = "quantize";
  detail::check_element_types<Scale>();
  detail::check_policies<Rounding, saturate>();
  detail::with_checked_arrays(
      name, exec, source, target.values, rounding,
      [&]<class Source, class Target>(const Source& from, const Target& to) {
        detail::check_operand(name, exec, "the scales", target.scales, "the source", source);
        detail::check_reach(name, exec, "the count of clamped values", options.clamped);
        const detail::block_units<Length> units{
            detail::scale_grid<Length>::of(source.shape(), target.direction)};
        units.launch_over(
            exec,
            detail::quantize_blocks_kernel<typename Values::value_type, block_format<Length, Scale>,
                                           Source, Target, Rounding>{
                units, from, to, target.scales.data(), options, rounding});
      });
}

/// `target = values * scales`
template <class Exec, class Values, class Scale, index_t Length, class To, std::size_t Rank,
          class Rounding = nearest_even, class Overflow = no_saturate>
void dequantize(const Exec& exec, const block_scaled_view<Values, Scale, Length>& source,
                const array_view<To, Rank>& target, const Rounding& rounding = {},
                Overflow /*overflow*/ = {}) {
  detail::check_policies<Rounding, Overflow>();
  detail::with_checked_arrays(
      "dequantize", exec, source.values, target, rounding,
      [&]<class Target>(const auto& /*values*/, const Target& to) {
        detail::check_operand("dequantize", exec, "the scales", source.scales, "the target",
                              target);
        auto from = detail::readable(source).data();
        detail::block_units<Length>{from.grid}.launch_over(
            exec, detail::dequantize_blocks_kernel<decltype(from), Target, Rounding, Overflow>{
                      from, to, rounding});
      });
}

}  // namespace lowprec
