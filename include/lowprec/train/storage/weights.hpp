// Update policies: how a small step survives a narrow weight.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "lowprec/ops/launch.hpp"
#include "lowprec/train/storage/finite.hpp"

namespace lowprec {

/// Steps go to an fp32 copy, and the weight is that copy rounded to nearest.
struct master_copy {};
/// An fp32 master, stored as the bfloat16 weight and its lower 16 bits, which saves two bytes.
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

template <class T, class Cursor>
LOWPREC_LANEWISE auto nearest_in(const Cursor& /*at*/, const typename Cursor::lanes& x) {
  return lane_array<typename Cursor::isa, T>::rounded(x).widened();
}

// A tensor's weights under an update policy. If the policy `keeps_extra`, `extra` has a master, or
// a part of one, for each weight. Users may overwrite the weights, so a master counts only while it
// is in sync: it still rounds to its weight, and that is finite. Every form has
//   master(at)               the weights, as exactly as they are known
//   master_unchecked(at)     the same for weights that are in sync, in fewer instructions
//   mismatch(at)             above `max_in_sync` for every stale master. A tie may be too, which
//                            only takes the slow path
//   drop_stale(at)           if it `keeps_extra`: resets the masters of overwritten weights
//   assign(at, values)       replaces the weights
//   apply_change(at, master, change, noise)   adds to a master that is in sync, and rounds it
template <class Update, class Weight>
struct weight_storage {
  using update = Update;
  using extra_type = float;
  static constexpr bool keeps_extra = false;

  Weight* weights;
  extra_type* extra;

  template <class Cursor>
  LOWPREC_LANEWISE auto master(const Cursor& at) const {
    return at.load(weights);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto master_unchecked(const Cursor& at) const {
    return at.load(weights);
  }

  static constexpr std::uint32_t max_in_sync = largest_float;

  template <class Cursor>
  LOWPREC_LANEWISE auto mismatch(const Cursor& at) const {
    return magnitude_bits(at.load(weights));
  }

  template <class Cursor>
  LOWPREC_LANEWISE void assign(const Cursor& at, const typename Cursor::lanes& values) const {
    at.store(weights, values, nearest_even{}, saturate_keep_inf{});
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void apply_change(const Cursor& at, const Lane& value, const Lane& change,
                                     [[maybe_unused]] const noise& source) const {
    if constexpr (std::same_as<Update, stochastic_update>) {
      store_finite(at, weights, value + change, source);
    } else {
      store_finite(at, weights, value + change);
    }
  }
};

template <class Weight>
struct weight_storage<master_copy, Weight> {
  using update = master_copy;
  using extra_type = float;
  static constexpr bool keeps_extra = true;
  static constexpr std::uint32_t largest =
      std::same_as<Weight, bfloat16> ? largest_master : largest_float;

  Weight* weights;
  extra_type* extra;

  template <class Lane>
  LOWPREC_LANEWISE static Lane as_master(const Lane& values) {
    return clamp_bits(finite_or_zero(values), largest);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto master(const Cursor& at) const {
    const auto full = at.load(extra);
    const auto weight = at.load(weights);
    return lane::select(same_bits(nearest_in<Weight>(at, clamp_to_finite<Weight>(full)), weight),
                        full, weight);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto master_unchecked(const Cursor& at) const {
    return at.load(extra);
  }

  // For bfloat16 it subtracts their bits, which is far cheaper than rounding: they are in sync
  // within 0x7fff, under half an ulp. A master is always finite, and far from a weight that is not.
  static constexpr std::uint32_t max_in_sync = std::same_as<Weight, bfloat16> ? 0xfffe : 0;

  template <class Cursor>
  LOWPREC_LANEWISE auto mismatch(const Cursor& at) const {
    const auto weight = lane::to_bits(at.load(weights));
    if constexpr (std::same_as<Weight, bfloat16>) {
      return lane::to_bits(at.load(extra)) - weight + 0x7fffU;
    } else {
      return lane::to_bits(nearest_in<Weight>(at, at.load(extra))) ^ weight;
    }
  }

  template <class Cursor>
  LOWPREC_LANEWISE void drop_stale(const Cursor& at) const {
    at.store(extra, finite_or_zero(master(at)));
  }

  template <class Cursor>
  LOWPREC_LANEWISE void assign(const Cursor& at, const typename Cursor::lanes& values) const {
    at.store(extra, as_master(values));
    at.store(weights, values, nearest_even{}, saturate_keep_inf{});
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void apply_change(const Cursor& at, const Lane& value, const Lane& change,
                                     const noise& /*source*/) const {
    // Stores the master, and the weight rounded to nearest even. Neither can overflow.
    const Lane sum = clamp_result(value + change, largest);
    at.store(extra, sum);
    at.store(weights, std::same_as<Weight, bfloat16> ? sum : clamp_to_finite<Weight>(sum),
             nearest_even{}, within_range{});
  }
};

// With ties away from zero, the top one of the lower bits tells whether the weight was rounded up.
// With ties to even it would not, and the master would need a 33rd bit.
template <>
struct weight_storage<split_master, bfloat16> {
  using update = split_master;
  using extra_type = std::uint16_t;
  static constexpr bool keeps_extra = true;

  bfloat16* weights;
  extra_type* extra;

  template <class Cursor>
  LOWPREC_LANEWISE auto master(const Cursor& at) const {
    const auto full = master_unchecked(at);
    return lane::select(exceeds(mismatch(at), max_in_sync), at.load(weights), full);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto master_unchecked(const Cursor& at) const {
    const auto lower = at.load_words(extra);
    return lane::from_bits((lane::to_bits(at.load(weights)) - ((lower & 0x8000U) << 1)) | lower);
  }

  // Beyond this, the weight is not finite, or is a zero that the user wrote over one rounded up.
  static constexpr std::uint32_t max_in_sync = largest_master;

  template <class Cursor>
  LOWPREC_LANEWISE auto mismatch(const Cursor& at) const {
    return magnitude_bits(master_unchecked(at));
  }

  template <class Cursor>
  LOWPREC_LANEWISE void drop_stale(const Cursor& at) const {
    at.store_words(extra, lane::to_bits(finite_or_zero(master(at))) & 0xffffU);
  }

  template <class Cursor>
  LOWPREC_LANEWISE void assign(const Cursor& at, const typename Cursor::lanes& values) const {
    const auto special = lane::select(lane::is_nan(values),
                                      typename Cursor::lanes(lane::from_bits(0x7fc00000U)), values);
    split(at, lane::select(lane::is_finite(values), clamp_bits(values, largest_master), special));
  }

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void apply_change(const Cursor& at, const Lane& value, const Lane& change,
                                     const noise& /*source*/) const {
    split(at, clamp_result(value + change, largest_master));
  }

 private:
  template <class Cursor>
  LOWPREC_LANEWISE void split(const Cursor& at, const typename Cursor::lanes& full) const {
    at.store(weights, lane::from_bits(lane::to_bits(full) + 0x8000U), exact{});
    at.store_words(extra, lane::to_bits(full) & 0xffffU);
  }
};

// Even for half weights the compensation is a bfloat16, because it would underflow a half.
template <class Weight>
struct weight_storage<kahan, Weight> {
  using update = kahan;
  using extra_type = bfloat16;
  static constexpr bool keeps_extra = true;
  // 2^119, which has a finite sum with any weight.
  static constexpr std::uint32_t largest_extra = (127U + 119U) << 23U;

  Weight* weights;
  extra_type* extra;

  template <class Cursor>
  LOWPREC_LANEWISE auto master(const Cursor& at) const {
    const auto weight = at.load(weights);
    return weight + compensation(at);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto master_unchecked(const Cursor& at) const {
    return at.load(weights) + at.load(extra);
  }

  static constexpr std::uint32_t max_in_sync = largest_float;

  template <class Cursor>
  LOWPREC_LANEWISE auto mismatch(const Cursor& at) const {
    const auto sum = master_unchecked(at);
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
                                 clamp_bits(values - at.load(weights), largest_extra), 0.0F));
  }

  // Rounded to nearest, the compensation would itself lose any step under 2^-9 of its size.
  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void apply_change(const Cursor& at, const Lane& /*value*/, const Lane& change,
                                     const noise& source) const {
    const Lane before = at.load(weights);
    const Lane owed = at.load(extra) + change;
    // Without a change, a compensation of exactly half a gap must not move the weight.
    store_finite(at, weights, lane::select(change == 0.0F, before, before + owed));
    at.store(extra, clamp_result(owed - (at.load(weights) - before), largest_extra), source,
             within_range{});
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto compensation(const Cursor& at) const {
    return lane::select(is_stale(at, master_unchecked(at)), typename Cursor::lanes(0.0F),
                        at.load(extra));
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
};

// A float weight needs no help, whatever the policy says.
template <class Update, class Weight>
using weight_storage_for =
    weight_storage<std::conditional_t<std::same_as<Weight, float>, direct_update, Update>, Weight>;

}  // namespace detail
}  // namespace lowprec
