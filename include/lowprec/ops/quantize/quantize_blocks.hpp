// Between floats and block formats.
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>

#include "lowprec/number/limits.hpp"
#include "lowprec/ops/quantize/block_units.hpp"
#include "lowprec/ops/quantize/quantize.hpp"

namespace lowprec {

enum class block_scaling {
  /// As the formats' makers define it. A power of two puts a block's largest value in the top
  /// binade, and any other scale is rounded to nearest. That value may then clamp.
  ocp,
  fitted,  ///< The least scale under which nothing clamps.
};

struct block_options {
  block_scaling scales = block_scaling::ocp;
  /// If not null, grows by the number of finite values that were clamped.
  std::int64_t* clamped = nullptr;
};

namespace detail {

// Finds a scale in each lane, from the largest magnitude of that lane's block. The scale is capped,
// so that the largest element times the scale cannot overflow a float.
template <class Isa, class Format>
class block_scale {
  using lanes = typename Isa::f32;
  using bits = typename Isa::u32;
  using scale_type = typename Format::scale;
  using element_type = block_element<typename Format::element_type>;
  static constexpr std::uint32_t top = element_type::max_exponent;
  static constexpr bool is_power_of_two = codes<format_of<scale_type>>::is_scale;

 public:
  static constexpr float limit = element_type::largest;
  // Two divisions can leave a block's largest value a rounding error above the limit.
  static constexpr float clamps_above = is_power_of_two ? limit : limit * (1 + 0x1p-21F);

  LOWPREC_LANEWISE block_scale(const bits& amax, block_scaling scaling, float of_tensor)
      : amax_(lane::from_bits(amax)) {
    const bool fits = scaling == block_scaling::fitted;
    if constexpr (is_power_of_two) {
      constexpr std::uint32_t past_limit = ~lane::to_bits(float{limit}) & 0x7fffffU;
      const bits exponent = (amax + (fits ? past_limit : 0)) >> 23;
      scale_ = lane::from_bits(lane::min(lane::max(exponent, top), 254U) - top);
      factor_ = lane::from_bits((bits(254U) - lane::to_bits(scale_)) << 23);
    } else {
      scale_ = lane::min(lane::max(amax_ / float{limit} / of_tensor, FLT_MIN),
                         lane::from_bits((254U - top) << 23U));
      if constexpr (!std::same_as<scale_type, float>) {
        using stored = lane_array<Isa, scale_type>;
        scale_ = (fits ? stored::rounded(scale_, upward{}, saturate{})
                       : stored::rounded(scale_, nearest_even{}, saturate{}))
                     .widened();
      }
      factor_ = scale_ * of_tensor;
    }
  }

  // A block that is not finite gets NaN.
  LOWPREC_LANEWISE void store(scale_type* target, int count) const {
    const auto is_finite = lane::is_finite(amax_);
    if constexpr (is_power_of_two) {
      Isa::template store<std::uint8_t>(
          target, lane::select(is_finite, lane::to_bits(scale_), 0xffU), count);
    } else {
      store_lanes<Isa>(target, lane::select(is_finite, scale_, lane::from_bits(0x7fc00000U)),
                       count);
    }
  }

  // In the elements' range, or a little over. Zero where the scale is zero or NaN.
  LOWPREC_LANEWISE lanes scaled_down(const lanes& x) const {
    return lane::select(lane::is_finite(amax_) && factor_ > 0.0F,
                        is_power_of_two ? x * factor_ : x / factor_, 0.0F);
  }

 private:
  lanes amax_;
  lanes scale_;   // or the code of a power of two, whose least is subnormal as a float
  lanes factor_;  // the divisor, or the reciprocal of a power of two
};

template <class Format, class Source, class Target, class Rounding>
struct quantize_blocks_kernel {
  using unit = typename block_units<Format::length>::unit;

  block_units<Format::length> units;
  Source source;
  Target target;
  typename Format::scale* scales;
  const float* tensor_scale;  // or null
  block_options options;
  Rounding rounding;

  // On a GPU, neighbouring threads share a block if they can, and so touch neighbouring memory.
  // Says whether they did.
  template <class Team, class Quantize>
  LOWPREC_LANEWISE bool share_blocks([[maybe_unused]] const Team& team,
                                     [[maybe_unused]] index_t item,
                                     [[maybe_unused]] const Quantize& quantize) const {
    if constexpr (has_whole_form<Team> && std::is_pointer_v<Source>) {
      using isa = typename Team::isa;
      using bits = typename Team::bits;
      const index_t begin = item * chunk_size;
      const index_t end = units.end_of_range(item);
      if (Format::length > isa::warp_elements || !units.is_flat(units.grid) ||
          !suits_whole_form<Team, Format::length>(end - begin, source, address_of(target)))
        return false;
      team.prefetch(source, begin, end);
      typename Team::whole{}.each(begin, end, [&](const auto& at) LOWPREC_INLINE {
        quantize(
            at.index / Format::length, at.index % Format::length == 0 ? 1 : 0,
            [&](const auto& f) LOWPREC_INLINE { f(at); },
            [&](const bits& amax) LOWPREC_INLINE {
              return bits(isa::template join_neighbours<Format::length / isa::width>(
                  fold_lanes<isa>(amax, maximum{}), maximum{}));
            });
      });
      return true;
    } else {
      return false;
    }
  }

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using isa = typename Team::isa;
    using bits = typename Team::bits;
    using cursor = typename Team::cursor;
    using scale_type = block_scale<isa, Format>;
    const float of_tensor = tensor_scale != nullptr ? *tensor_scale : 1;
    const auto prepared = prepare(rounding);
    bits clamped = 0U;

    // `each(f)` visits the registers, and `join` gives each lane the amax of its block.
    const auto quantize = [&](index_t first_scale, int count, const auto& each,
                              const auto& join) LOWPREC_INLINE {
      bits amax = 0U;
      each([&](const auto& at) LOWPREC_INLINE {
        amax = lane::max(amax, lane::to_bits(lane::abs(at.load(source))));
      });
      const scale_type scale(join(amax), options.scales, of_tensor);
      if (count > 0) scale.store(scales + first_scale, count);
      each([&](const auto& at) LOWPREC_INLINE {
        const auto x = scale.scaled_down(at.load(source));
        clamped =
            lane::select(lane::abs(x) > float{scale_type::clamps_above}, clamped + 1U, clamped);
        at.store(target, lane::clamp_magnitude(x, scale_type::limit), prepared, within_range{});
      });
    };

    if (units.are_squares()) {
      const unit own = units.square(item);
      quantize(
          own.scale, team.leads() ? 1 : 0,
          [&](const auto& f) LOWPREC_INLINE { units.for_each_shared(team, own, f); },
          [&](const bits& amax)
              LOWPREC_INLINE { return bits(lane::to_bits(largest_of(team, amax))); });
    } else if (!share_blocks(team, item, quantize)) {
      const bool along = units.grid.spans_columns();
      units.for_each(team, item, [&](const unit& own) LOWPREC_INLINE {
        quantize(
            own.scale, along ? 1 : static_cast<int>(own.columns),
            [&](const auto& f) LOWPREC_INLINE {
              units.template for_each_register<isa>(
                  own, [&](index_t, index_t, const cursor& at) LOWPREC_INLINE { f(at); });
            },
            [&](const bits& amax)
                LOWPREC_INLINE { return along ? fold_into_each<isa>(amax, maximum{}) : amax; });
      });
    }

    if (options.clamped == nullptr) return;
    const std::uint32_t count = team.reduce(fold_lanes<isa>(clamped, plus{}), plus{});
    if (team.leads() && count > 0) team.add_to(options.clamped, count);
  }
};

// Turns a tensor's amax into the scale under which it is the largest element of the largest block.
// The bounds keep a value times both scales a normal float.
struct fit_tensor_kernel {
  float* scale;
  float range;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    if (team.leads()) *scale = lane::max(lane::min(*scale, 0x1.fffp127F) / range, 0x1p-100F);
  }
};

template <class Decoder, class Target, class Rounding, class Overflow>
struct dequantize_blocks_kernel {
  block_units<Decoder::length> units;  // along rows, whichever way the blocks lie
  Decoder source;
  const float* tensor_scale;  // or null
  Target target;
  Rounding rounding;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using isa = typename Team::isa;
    const float of_tensor = tensor_scale != nullptr ? *tensor_scale : 1;
    const auto prepared = prepare(rounding);
    if constexpr (has_whole_form<Team> && std::is_pointer_v<Target>) {
      // Neighbouring threads of a GPU then store neighbouring memory.
      if (units.is_flat(source.grid)) {
        using form =
            std::conditional_t<std::same_as<Target, float*>, typename Team::for_floats, Team>;
        return form{}.each(item * chunk_size, units.end_of_range(item), [&](const auto& at) {
          const auto values = source.row(0).template load<typename form::isa>(at.index, at.count);
          at.store(target, values * of_tensor, prepared, Overflow{});
        });
      }
    }
    units.for_each(team, item, [&](const auto& own) LOWPREC_INLINE {
      units.template for_each_register<isa>(
          own, [&](index_t row, index_t column, const typename Team::cursor& at) LOWPREC_INLINE {
            at.store(target, source.row(row).template load<isa>(column, at.count) * of_tensor,
                     prepared, Overflow{});
          });
    });
  }
};

// A `block_scaled_view`, or a `scaled_view` of one.
template <class T>
concept in_blocks = std::same_as<decltype(detail::values_of(std::declval<T>()).direction), blocks>;

// Empty for a format without one.
template <in_blocks Blocks>
auto tensor_scale_of(const Blocks& array) {
  if constexpr (is_scaled<Blocks>) {
    return array.scales;
  } else {
    return array_view<float, 1>{};
  }
}

// Unchecked. `source` is what a cursor takes.
template <class Exec, class Source, in_blocks Blocks, class Rounding>
void quantize_to_blocks(const Exec& exec, const Source& source, const Blocks& target,
                        const block_options& options, const Rounding& rounding) {
  const auto& [values, scales, direction] = values_of(target);
  using format = typename std::remove_cvref_t<decltype(values_of(target))>::format;
  const auto of_tensor = tensor_scale_of(target);
  if constexpr (is_scaled<Blocks>) {
    const scaled_items whole{values.size(), 1};
    launch_ranges(exec, 1, clear_body{of_tensor});
    whole.launch_over(exec, values.size(), measure_kernel<Source>{whole, source, of_tensor});
    launch(exec, 1, 1,
           fit_tensor_kernel{of_tensor.data(),
                             block_element<typename format::element_type>::largest *
                                 float{std::numeric_limits<typename format::scale>::max()}});
  }
  const block_units<format::length> units{
      scale_grid<format::length>::of(values.shape(), direction)};
  units.launch_over(
      exec, quantize_blocks_kernel<format, Source, decltype(values.data()), Rounding>{
                units, source, values.data(), scales.data(), of_tensor.data(), options, rounding});
}

// Unchecked. `target` is what a cursor takes.
template <class Exec, in_blocks Blocks, class Target, class Rounding, class Overflow>
void dequantize_blocks(const Exec& exec, const Blocks& source, const Target& target,
                       const Rounding& rounding, Overflow /*overflow*/) {
  auto from = readable(values_of(source)).data();
  using decoder_type = decltype(from);
  const block_units<decoder_type::length> units{
      {from.grid.rows, from.grid.columns, blocks::along_rows}};
  units.launch_over(exec, dequantize_blocks_kernel<decoder_type, Target, Rounding, Overflow>{
                              units, from, tensor_scale_of(source).data(), target, rounding});
}

// Checks blocks beside a plain array, and calls `f` with that as a cursor takes it.
template <class Exec, in_blocks Blocks, class T, std::size_t Rank, class F>
void with_plain_array(std::string_view operation, const Exec& exec, const Blocks& array,
                      std::string_view name, const array_view<T, Rank>& plain, const F& f) {
  static_assert(Blocks::rank == Rank, "lowprec: source and target must have the same rank");
  const auto& [values, scales, direction] = values_of(array);
  const auto of_tensor = tensor_scale_of(array);
  check_shape(operation, name, plain, values.shape());
  check_reach(operation, exec, name, plain);
  check_operand(operation, exec, "the values", memory_of(values), name, plain);
  check_operand(operation, exec, "the scales", scales, name, plain);
  check_operand(operation, exec, "the tensor's scale", of_tensor, name, plain);
  detail::check_apart(operation, "the tensor's scale", of_tensor, "the scales", scales);
  detail::check_apart(operation, "the tensor's scale", of_tensor, "the values", memory_of(values));
  plain.is_contiguous() ? f(plain.data()) : f(plain);
}

}  // namespace detail

/// Chooses the scales and rounds the values. Finite values clamp. A block that holds infinity or
/// NaN gets a NaN scale, which makes all of it NaN.
template <class Exec, class From, std::size_t Rank, detail::in_blocks Blocks,
          class Rounding = nearest_even>
void quantize(const Exec& exec, const array_view<From, Rank>& source, const Blocks& target,
              const block_options& options = {}, const Rounding& rounding = {}) {
  constexpr std::string_view name = "quantize";
  detail::check_element_types<typename decltype(detail::values_of(target).scales)::element_type,
                              From>();
  detail::check_policies<Rounding, saturate>();
  detail::check_reach(name, exec, "the count of clamped values", options.clamped);
  const array_view<const From, Rank> plain = source;
  detail::with_plain_array(name, exec, target, "the source", plain, [&](const auto& from) {
    detail::quantize_to_blocks(exec, from, target, options,
                               detail::checked_rounding(name, exec, rounding));
  });
}

/// `target = values * scales`
template <class Exec, detail::in_blocks Blocks, class To, std::size_t Rank,
          class Rounding = nearest_even, class Overflow = no_saturate>
void dequantize(const Exec& exec, const Blocks& source, const array_view<To, Rank>& target,
                const Rounding& rounding = {}, Overflow overflow = {}) {
  constexpr std::string_view name = "dequantize";
  detail::check_element_types<To>();
  detail::check_policies<Rounding, Overflow>();
  detail::check_distinct_elements(name, "the target", target);
  detail::with_plain_array(name, exec, source, "the target", target, [&](const auto& to) {
    detail::dequantize_blocks(exec, source, to, detail::checked_rounding(name, exec, rounding),
                              overflow);
  });
}

}  // namespace lowprec
