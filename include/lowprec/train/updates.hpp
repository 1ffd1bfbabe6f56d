// Update policies: how a small step survives a narrow weight.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "lowprec/number/limits.hpp"
#include "lowprec/ops/cursor.hpp"

namespace lowprec {

/// Steps go to an fp32 copy, and the weight is that copy rounded to nearest.
struct master_copy {};
/// The same master in two bytes less: a bfloat16 weight and the 16 bits that follow it.
struct split_master {};
/// What rounding takes from a step is kept in a bfloat16, and added to the next step.
struct kahan {};
/// The new weight is rounded stochastically, so small steps add up on average.
struct stochastic_update {};
/// The new weight is rounded to nearest. A step under half the gap to the next value is lost.
struct direct_update {};

template <class T>
concept update_policy = std::same_as<T, master_copy> || std::same_as<T, split_master> ||
    std::same_as<T, kahan> || std::same_as<T, stochastic_update> || std::same_as<T, direct_update>;

namespace detail {

// Brings any bits, NaN included, within the magnitude that has the bits `largest`.
template <class Lane>
LOWPREC_LANEWISE Lane limited(const Lane& x, std::uint32_t largest) {
  const auto bits = lane::to_bits(x);
  return lane::from_bits(lane::min(bits & 0x7fffffffU, largest) | (bits & 0x80000000U));
}

// The same for a result of arithmetic, which is no signalling NaN, and which may be flushed.
template <class Lane>
LOWPREC_LANEWISE Lane limited_result(const Lane& x, std::uint32_t largest) {
  if constexpr (requires { &Lane::min_magnitude; }) {
    return Lane::min_magnitude(x, lane::from_bits(largest));
  } else {
    return limited(x, largest);
  }
}

template <class T, class Lane>
LOWPREC_LANEWISE Lane finite_in(const Lane& x) {
  constexpr auto largest = lane::to_bits(decode<format_of<T>>(codes<format_of<T>>::largest));
  return limited_result(x, largest);
}

// Stores any results as finite values.
template <class Cursor, class T, class Rounding = nearest_even>
LOWPREC_LANEWISE void store_finite(const Cursor& at, T* array, const typename Cursor::lanes& values,
                                   const Rounding& rounding = {}) {
  at.store(array, finite_in<T>(values), rounding, within_range{});
}

template <class Lane>
LOWPREC_LANEWISE auto same_bits(const Lane& a, const Lane& b) {
  return lane::to_bits(a) == lane::to_bits(b);
}

template <class Lane>
LOWPREC_LANEWISE Lane finite_or_zero(const Lane& x) {
  return lane::select(lane::is_finite(x), x, 0.0F);
}

template <class Lane>
LOWPREC_LANEWISE auto magnitude_bits(const Lane& x) {
  return lane::to_bits(x) & 0x7fffffffU;
}

inline constexpr std::uint32_t largest_float = 0x7f7fffffU;
inline constexpr std::uint32_t largest_master = 0x7f7f7fffU;  // that rounds to a finite bfloat16

template <class T, class Cursor>
LOWPREC_LANEWISE auto nearest_in(const Cursor& /*at*/, const typename Cursor::lanes& x) {
  return lane_array<typename Cursor::isa, T>::rounded(x).widened();
}

// A tensor's weights under an update policy. `extra` has one element beside each weight if the
// policy `keeps_extra`. Anybody may write the weights, so that element counts only while the value
// that it gives still rounds to the weight. Every form has
//   value(at)                      the weights, as exactly as they are known
//   unchecked(at)                  the same if nobody else wrote them, in fewer instructions
//   doubt(at)                      above `most_doubt` at least where those differ or are not finite
//   drop_stale(at)                 if it `keeps_extra`: clears those of overwritten weights
//   assign(at, values)             replaces them
//   add(at, value, change, noise)  takes a step from a `value` that is not in doubt
//   loses(at, value, change)       where that step would leave no trace, not even on average
template <class Update, class Weight>
struct kept_weights {
  using update = Update;
  using extra_type = float;
  static constexpr bool keeps_extra = false;

  Weight* weights;
  extra_type* extra;

  template <class Cursor>
  LOWPREC_LANEWISE auto value(const Cursor& at) const {
    return at.load(weights);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto unchecked(const Cursor& at) const {
    return at.load(weights);
  }

  static constexpr std::uint32_t most_doubt = largest_float;

  template <class Cursor>
  LOWPREC_LANEWISE auto doubt(const Cursor& at) const {
    return magnitude_bits(at.load(weights));
  }

  template <class Cursor>
  LOWPREC_LANEWISE void assign(const Cursor& at, const typename Cursor::lanes& values) const {
    at.store(weights, values, nearest_even{}, saturate_keep_inf{});
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, const Lane& value, const Lane& change,
                            [[maybe_unused]] const noise& source) const {
    if constexpr (std::same_as<Update, stochastic_update>) {
      store_finite(at, weights, value + change, source);
    } else {
      store_finite(at, weights, value + change);
    }
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE static auto loses(const Cursor& at, const Lane& value, const Lane& change) {
    using held_in = std::conditional_t<std::same_as<Update, stochastic_update>, float, Weight>;
    return same_bits(nearest_in<held_in>(at, value + change), value);
  }
};

template <class Weight>
struct kept_weights<master_copy, Weight> {
  using update = master_copy;
  using extra_type = float;
  static constexpr bool keeps_extra = true;
  static constexpr std::uint32_t largest =
      std::same_as<Weight, bfloat16> ? largest_master : largest_float;

  Weight* weights;
  extra_type* extra;

  template <class Lane>
  LOWPREC_LANEWISE static Lane as_master(const Lane& values) {
    return limited(finite_or_zero(values), largest);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto value(const Cursor& at) const {
    const auto master = at.load(extra);
    const auto weight = at.load(weights);
    return lane::select(same_bits(nearest_in<Weight>(at, finite_in<Weight>(master)), weight),
                        master, weight);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto unchecked(const Cursor& at) const {
    return at.load(extra);
  }

  // For bfloat16, the distance of the two as integers, which is far cheaper than rounding. A master
  // is always finite, and far from a weight that is not.
  static constexpr std::uint32_t most_doubt = std::same_as<Weight, bfloat16> ? 0xfffe : 0;

  template <class Cursor>
  LOWPREC_LANEWISE auto doubt(const Cursor& at) const {
    const auto weight = lane::to_bits(at.load(weights));
    if constexpr (std::same_as<Weight, bfloat16>) {
      return lane::to_bits(at.load(extra)) - weight + 0x7fffU;
    } else {
      return lane::to_bits(nearest_in<Weight>(at, at.load(extra))) ^ weight;
    }
  }

  template <class Cursor>
  LOWPREC_LANEWISE void drop_stale(const Cursor& at) const {
    at.store(extra, finite_or_zero(value(at)));
  }

  template <class Cursor>
  LOWPREC_LANEWISE void assign(const Cursor& at, const typename Cursor::lanes& values) const {
    at.store(extra, as_master(values));
    at.store(weights, values, nearest_even{}, saturate_keep_inf{});
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, const Lane& value, const Lane& change,
                            const noise& /*source*/) const {
    const Lane sum = limited_result(value + change, largest);
    at.store(extra, sum);
    at.store(weights, std::same_as<Weight, bfloat16> ? sum : finite_in<Weight>(sum), nearest_even{},
             within_range{});
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE static auto loses(const Cursor& /*at*/, const Lane& value, const Lane& change) {
    return same_bits(value + change, value);
  }
};

// With ties away from zero, the top one of the lower bits tells whether the weight was rounded up.
// With ties to even it would not, and the master would need a 33rd bit.
template <>
struct kept_weights<split_master, bfloat16> {
  using update = split_master;
  using extra_type = std::uint16_t;
  static constexpr bool keeps_extra = true;

  bfloat16* weights;
  extra_type* extra;

  template <class Cursor>
  LOWPREC_LANEWISE auto value(const Cursor& at) const {
    const auto master = unchecked(at);
    return lane::select(exceeds(doubt(at), most_doubt), at.load(weights), master);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto unchecked(const Cursor& at) const {
    const auto lower = at.load_words(extra);
    return lane::from_bits((lane::to_bits(at.load(weights)) - ((lower & 0x8000U) << 1)) | lower);
  }

  // More means a weight that is not finite, or a written zero, which has nothing to borrow.
  static constexpr std::uint32_t most_doubt = largest_master;

  template <class Cursor>
  LOWPREC_LANEWISE auto doubt(const Cursor& at) const {
    return magnitude_bits(unchecked(at));
  }

  template <class Cursor>
  LOWPREC_LANEWISE void drop_stale(const Cursor& at) const {
    at.store_words(extra, lane::to_bits(finite_or_zero(value(at))) & 0xffffU);
  }

  template <class Cursor>
  LOWPREC_LANEWISE void assign(const Cursor& at, const typename Cursor::lanes& values) const {
    const auto special = lane::select(lane::is_nan(values),
                                      typename Cursor::lanes(lane::from_bits(0x7fc00000U)), values);
    split(at, lane::select(lane::is_finite(values), limited(values, largest_master), special));
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, const Lane& value, const Lane& change,
                            const noise& /*source*/) const {
    split(at, limited_result(value + change, largest_master));
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE static auto loses(const Cursor& /*at*/, const Lane& value, const Lane& change) {
    return same_bits(value + change, value);
  }

 private:
  template <class Cursor>
  LOWPREC_LANEWISE void split(const Cursor& at, const typename Cursor::lanes& master) const {
    at.store(weights, lane::from_bits(lane::to_bits(master) + 0x8000U), exact{});
    at.store_words(extra, lane::to_bits(master) & 0xffffU);
  }
};

// The compensation is a bfloat16 beside a half too, for whose subnormals it would be too small.
template <class Weight>
struct kept_weights<kahan, Weight> {
  using update = kahan;
  using extra_type = bfloat16;
  static constexpr bool keeps_extra = true;
  // 2^119, which has a finite sum with any weight.
  static constexpr std::uint32_t largest_extra = (127U + 119U) << 23U;

  Weight* weights;
  extra_type* extra;

  template <class Cursor>
  LOWPREC_LANEWISE auto value(const Cursor& at) const {
    const auto weight = at.load(weights);
    return weight + compensation(at);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto unchecked(const Cursor& at) const {
    return at.load(weights) + at.load(extra);
  }

  static constexpr std::uint32_t most_doubt = largest_float;

  template <class Cursor>
  LOWPREC_LANEWISE auto doubt(const Cursor& at) const {
    const auto sum = unchecked(at);
    return lane::select(is_stale(at, sum), typename Cursor::bits(~0U), magnitude_bits(sum));
  }

  template <class Cursor>
  LOWPREC_LANEWISE void drop_stale(const Cursor& at) const {
    at.store(extra, lane::select(lane::is_finite(at.load(weights)), compensation(at), 0.0F),
             exact{});
  }

  template <class Cursor>
  LOWPREC_LANEWISE void assign(const Cursor& at, const typename Cursor::lanes& values) const {
    at.store(weights, values, nearest_even{}, saturate_keep_inf{});
    at.store(extra, lane::select(lane::is_finite(values),
                                 limited(values - at.load(weights), largest_extra), 0.0F));
  }

  // Rounded to nearest, the compensation would itself lose any step under 2^-9 of its size.
  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, const Lane& /*value*/, const Lane& change,
                            const noise& source) const {
    const Lane before = at.load(weights);
    const Lane owed = at.load(extra) + change;
    // Without a change, a compensation of exactly half a gap must not move the weight.
    store_finite(at, weights, lane::select(change == 0.0F, before, before + owed));
    at.store(extra, limited_result(owed - (at.load(weights) - before), largest_extra), source,
             within_range{});
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE auto loses(const Cursor& at, const Lane& /*value*/, const Lane& change) const {
    const Lane owed = compensation(at);
    return same_bits(owed + change, owed);
  }

 private:
  // Rounding leaves at most half the gap to the next weight. More belongs to an overwritten one.
  template <class Cursor, class Lane>
  LOWPREC_LANEWISE auto is_stale(const Cursor& at, const Lane& sum) const {
    constexpr float half_gap_at_one = 0.5F / (1U << format_of<Weight>::mantissa_bits);
    Lane binade = lane::from_bits(lane::to_bits(sum) & 0x7f800000U);
    if constexpr (std::same_as<Weight, half>) binade = lane::max(binade, 0x1p-14F);  // subnormals
    return lane::abs(at.load(extra)) > binade * half_gap_at_one;
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto compensation(const Cursor& at) const {
    return lane::select(is_stale(at, unchecked(at)), typename Cursor::lanes(0.0F), at.load(extra));
  }
};

// A float weight needs no help, whatever the policy says.
template <class Update, class Weight>
using weights_under =
    kept_weights<std::conditional_t<std::same_as<Weight, float>, direct_update, Update>, Weight>;

// Makes weights that somebody else wrote fit for `unchecked` and `add`, and returns them. One that
// is not finite would spoil its moments, so it stands aside as a zero until `restore_non_finite`.
template <class Kept, class Cursor>
LOWPREC_LANEWISE auto settle_doubt(const Kept& kept, const Cursor& at) {
  const auto weight = at.load(kept.weights);
  if constexpr (Kept::keeps_extra) kept.drop_stale(at);
  at.store(kept.weights, finite_or_zero(weight), exact{});
  return weight;
}

// A step does not hide a NaN.
template <class Kept, class Cursor, class Lane>
LOWPREC_LANEWISE void restore_non_finite(const Kept& kept, const Cursor& at, const Lane& before) {
  at.store(kept.weights, lane::select(lane::is_finite(before), at.load(kept.weights), before),
           exact{});
}

// Runs `step` over a strip. Overwritten weights are rare, and a test for them inside the step's own
// loops would cost it a tenth or more, so a short loop looks first.
template <class Kept, class Strip, class Step>
LOWPREC_LANEWISE void with_sound_weights(const Kept& kept, const Strip& part, const Step& step) {
  using isa = typename Strip::isa;
  typename isa::u32 doubt = 0U;
  const auto look = [&](int /*i*/, const cursor<isa>& at)
                        LOWPREC_INLINE { doubt = lane::max(doubt, kept.doubt(at)); };
  if (Strip::registers % 4 == 0 && part.size == Strip::registers * isa::width) {
    for (int i = 0; i < Strip::registers; i += 4) {
      look(i, part.at(i, isa::width)), look(i, part.at(i + 1, isa::width));
      look(i, part.at(i + 2, isa::width)), look(i, part.at(i + 3, isa::width));
    }
  } else {
    part.each(look);
  }
  const bool is_in_doubt = fold_lanes<isa>(doubt, maximum{}) > Kept::most_doubt;

  typename isa::f32 before[Strip::registers];
  if (is_in_doubt)
    part.each([&](int i, const cursor<isa>& at)
                  LOWPREC_INLINE { before[i] = settle_doubt(kept, at); });
  step();
  if (is_in_doubt)
    part.each([&](int i, const cursor<isa>& at)
                  LOWPREC_INLINE { restore_non_finite(kept, at, before[i]); });
}

// Moves exact values in from `source` or out to `target`. With neither, it drops all that
// `extra` knows beyond the weights.
template <class Kept>
struct weight_transfer_body {
  Kept kept;
  const float* source = nullptr;
  float* target = nullptr;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      if (target != nullptr) return at.store(target, kept.value(at));
      kept.assign(at, source != nullptr ? at.load(source) : at.load(kept.weights));
    });
  }
};

}  // namespace detail
}  // namespace lowprec
