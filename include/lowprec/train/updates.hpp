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

// What a rule sees of a weight. One that is not finite would spoil its moments, or its neighbours.
template <class Lane>
LOWPREC_LANEWISE Lane finite_or_zero(const Lane& x) {
  return lane::select(lane::is_finite(x), x, 0.0F);
}

// Stores the weights that a step led to, from `before`. Those that were finite stay so, and the
// others stay as they were: a step does not hide a NaN.
template <class Cursor, class T, class Lane, class Rounding = nearest_even>
LOWPREC_LANEWISE void store_stepped(const Cursor& at, T* weights, const Lane& before,
                                    const Lane& after, const Rounding& rounding = {}) {
  // A bfloat16's infinity or NaN has no low bits that rounding could carry.
  using overflow = std::conditional_t<std::same_as<T, half>, no_saturate, within_range>;
  at.store(weights, lane::select(lane::is_finite(before), finite_in<T>(after), before), rounding,
           overflow{});
}

// The finite `T` that is nearest to each lane.
template <class T, class Isa>
LOWPREC_LANEWISE typename Isa::f32 nearest_finite(const typename Isa::f32& x) {
  if constexpr (std::same_as<T, bfloat16>) {
    return lane::from_bits(encode_in_place<format_of<T>, binary32, within_range>(
                               lane::to_bits(finite_in<T>(x)), nearest_even{}) &
                           0xffff0000U);
  } else {
    return lane_array<Isa, T>::rounded(finite_in<T>(x), nearest_even{}, within_range{}).widened();
  }
}

// A tensor's weights under an update policy. `extra` has one element beside each weight if the
// policy `keeps_extra`. Anybody may write the weights, so that element counts only while the value
// that it gives still rounds to the weight. Every form has
//   value(at)                      the weights, as exactly as they are known
//   assign(at, values)             replaces them
//   add(at, value, change, noise)  takes a step from `value`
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
  LOWPREC_LANEWISE void assign(const Cursor& at, const typename Cursor::lanes& values) const {
    at.store(weights, values, nearest_even{}, saturate_keep_inf{});
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, const Lane& value, const Lane& change,
                            [[maybe_unused]] const noise& source) const {
    if constexpr (std::same_as<Update, stochastic_update>) {
      store_stepped(at, weights, value, value + change, source);
    } else {
      store_stepped(at, weights, value, value + change);
    }
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE static auto loses(const Cursor& /*at*/, const Lane& value, const Lane& change) {
    using held_in = std::conditional_t<std::same_as<Update, stochastic_update>, float, Weight>;
    return same_bits(lane_array<typename Cursor::isa, held_in>::rounded(value + change).widened(),
                     value);
  }
};

template <class Weight>
struct kept_weights<master_copy, Weight> {
  using update = master_copy;
  using extra_type = float;
  static constexpr bool keeps_extra = true;

  Weight* weights;
  extra_type* extra;

  template <class Cursor>
  LOWPREC_LANEWISE auto value(const Cursor& at) const {
    const auto master = at.load(extra);
    const auto weight = at.load(weights);
    return lane::select(same_bits(nearest_finite<Weight, typename Cursor::isa>(master), weight),
                        master, weight);
  }

  template <class Cursor>
  LOWPREC_LANEWISE void assign(const Cursor& at, const typename Cursor::lanes& values) const {
    at.store(extra, values);
    at.store(weights, values, nearest_even{}, saturate_keep_inf{});
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, const Lane& value, const Lane& change,
                            const noise& /*source*/) const {
    const Lane sum = value + change;
    store_stepped(at, extra, value, sum);
    store_stepped(at, weights, value, sum);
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
    const auto weight = at.load(weights);
    const auto lower = at.load_words(extra);
    const auto master = (lane::to_bits(weight) - ((lower & 0x8000U) << 1)) | lower;
    // Out of range if somebody wrote a weight that is not finite, or a zero with nothing to borrow.
    return lane::select(exceeds(master & 0x7fffffffU, largest), weight, lane::from_bits(master));
  }

  template <class Cursor>
  LOWPREC_LANEWISE void assign(const Cursor& at, const typename Cursor::lanes& values) const {
    const auto special = lane::select(lane::is_nan(values),
                                      typename Cursor::lanes(lane::from_bits(0x7fc00000U)), values);
    split(at, lane::select(lane::is_finite(values), limited(values, largest), special));
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, const Lane& value, const Lane& change,
                            const noise& /*source*/) const {
    split(at, lane::select(lane::is_finite(value), limited_result(value + change, largest), value));
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE static auto loses(const Cursor& /*at*/, const Lane& value, const Lane& change) {
    return same_bits(value + change, value);
  }

 private:
  static constexpr std::uint32_t largest = 0x7f7f7fffU;  // whose weight is finite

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
    return weight + compensation(at, weight);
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
    const Lane owed = compensation(at, before) + change;
    // Without a change, a compensation of exactly half a gap must not move the weight.
    store_stepped(at, weights, before, lane::select(change == 0.0F, before, before + owed));
    at.store(extra, limited_result(owed - (at.load(weights) - before), largest_extra), source,
             within_range{});
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE auto loses(const Cursor& at, const Lane& /*value*/, const Lane& change) const {
    const Lane owed = compensation(at, at.load(weights));
    return same_bits(owed + change, owed);
  }

 private:
  // Rounding leaves at most half the gap to the next weight. More belongs to an overwritten one.
  template <class Cursor, class Lane>
  LOWPREC_LANEWISE Lane compensation(const Cursor& at, const Lane& weight) const {
    constexpr float half_gap_at_one = 0.5F / (1U << format_of<Weight>::mantissa_bits);
    const Lane stored = at.load(extra);
    Lane binade = lane::from_bits(lane::to_bits(weight + stored) & 0x7f800000U);
    if constexpr (std::same_as<Weight, half>) binade = lane::max(binade, 0x1p-14F);  // subnormals
    return lane::select(lane::abs(stored) > binade * half_gap_at_one, Lane(0.0F), stored);
  }
};

// A float weight needs no help, whatever the policy says.
template <class Update, class Weight>
using weights_under =
    kept_weights<std::conditional_t<std::same_as<Weight, float>, direct_update, Update>, Weight>;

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
