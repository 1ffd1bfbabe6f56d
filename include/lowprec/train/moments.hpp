// State policies: how a rule's moments are stored.
#pragma once

#include <concepts>
#include <cstdint>

#include "lowprec/train/block8.hpp"
#include "lowprec/train/updates.hpp"

namespace lowprec {

/// A byte for each moment, in blocks of 32 that share a scale, rounded stochastically.
struct block8 {};

template <class T>
concept state_policy =
    std::same_as<T, float> || std::same_as<T, bfloat16> || std::same_as<T, block8>;

namespace detail {

// The moments of a tensor, one array after another, or none while `values` is null. Every form has
//   stride_for(size)       how many of `storage` one of those arrays takes
//   from(moment, first)    the same from a later moment, and from a multiple of 32 elements, on
//   revise<Stores, M...>(team, begin, end, noises, f)
// which calls `f(at, moments)` over a range and, if it `Stores`, keeps what that leaves in them.
template <class State>
struct kept_moments {
  using storage = State;

  State* values;
  index_t stride;

  // Whole cache lines of any type.
  static index_t stride_for(index_t size) { return round_up(size, 32); }
  static kept_moments in(storage* memory, index_t size) { return {memory, stride_for(size)}; }
  kept_moments from(int moment, index_t first) const {
    return {values + moment * stride + first, stride};
  }

  template <bool Stores, int... M, class Team, class F>
  LOWPREC_LANEWISE void revise(const Team& team, index_t begin, index_t end,
                               [[maybe_unused]] const noise* noises, const F& f) const {
    using lanes = typename Team::lanes;
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      lanes moments[larger(sizeof...(M), 1)];
      moments[0] = 0.0F;
      ((moments[M] = values == nullptr ? lanes(0.0F) : at.load(values + M * stride)), ...);
      f(at, moments);
      if (Stores && values != nullptr) (store(at, values + M * stride, moments[M], noises[M]), ...);
    });
  }

 private:
  // Rounded to nearest, a narrow second moment would never decay: 0.999 * v rounds back to v.
  template <class Cursor>
  LOWPREC_LANEWISE static void store(const Cursor& at, State* moment,
                                     const typename Cursor::lanes& value,
                                     [[maybe_unused]] const noise& source) {
    if constexpr (std::same_as<State, float>) {
      at.store(moment, finite_in<State>(value));
    } else {
      at.store(moment, finite_in<State>(value), source);
    }
  }
};

// One member of a team takes a whole block, so that finding its top needs no barrier.
template <>
struct kept_moments<block8> {
  using storage = std::uint8_t;
  static constexpr int block = 32;

  storage* values;
  storage* headers;
  index_t stride;

  static index_t stride_for(index_t size) {
    return round_up(size, block) + round_up(ceil_div(size, block), block);
  }
  static kept_moments in(storage* memory, index_t size) {
    return {memory, memory == nullptr ? nullptr : memory + round_up(size, block), stride_for(size)};
  }
  kept_moments from(int moment, index_t first) const {
    return {values + moment * stride + first, headers + moment * stride + first / block, stride};
  }

  template <bool Stores, int... M, class Team, class F>
  LOWPREC_LANEWISE void revise(const Team& team, index_t begin, index_t end, const noise* noises,
                               const F& f) const {
    team.each_index(ceil_div(end - begin, block), [&](index_t i) LOWPREC_INLINE {
      const index_t first = begin + i * block;
      // A constant length spares whole blocks the masks.
      if (first + block <= end) return revise_block<Stores, Team, M...>(first, block, noises, f);
      revise_block<Stores, Team, M...>(first, end - first, noises, f);
    });
  }

 private:
  template <bool Stores, class Team, int... M, class F>
  LOWPREC_LANEWISE void revise_block(index_t first, index_t length,
                                     [[maybe_unused]] const noise* noises, const F& f) const {
    using isa = typename Team::isa;
    using bits = typename Team::bits;
    constexpr index_t slots = larger(sizeof...(M), 1);
    [[maybe_unused]] bits revised[slots][block / isa::width];
    for (int part = 0; part < block / isa::width; ++part) {
      const cursor<isa> at = part_of<isa>(first, length, part);
      typename Team::lanes moments[slots];
      moments[0] = 0.0F;
      ((moments[M] = values == nullptr ? typename Team::lanes(0.0F) : load(at, M)), ...);
      if (at.count > 0) f(at, moments);
      ((revised[M][part] = lane::to_bits(
            limited(lane::select(at.active(), moments[M], 0.0F), block8_code<bits>::highest_top))),
       ...);
    }
    if (Stores && values != nullptr) (store<isa>(first, M, revised[M], noises[M]), ...);
  }

  template <class Isa>
  LOWPREC_LANEWISE static cursor<Isa> part_of(index_t first, index_t length, int part) {
    const index_t offset = part * Isa::width;
    return {first + offset, static_cast<int>(smaller(larger(length - offset, 0), Isa::width))};
  }

  // The arrays end in whole blocks, so codes move as whole registers.
  template <class Isa>
  LOWPREC_LANEWISE typename Isa::f32 load(const cursor<Isa>& at, int moment) const {
    const std::uint32_t header = headers[moment * stride + at.index / block];
    const auto codes = cursor<Isa>{at.index, Isa::width}.load_words(values + moment * stride);
    return lane::from_bits(block8_code<typename Isa::u32>(header).decode(codes));
  }

  template <class Isa>
  LOWPREC_LANEWISE void store(index_t first, int moment,
                              const typename Isa::u32 (&parts)[block / Isa::width],
                              const noise& source) const {
    using bits = typename Isa::u32;
    bits magnitude = 0U;
    bits with_sign = 0U;
    for (const bits& part : parts) {
      magnitude = lane::max(magnitude, part & 0x7fffffffU);
      with_sign = lane::max(with_sign, part);
    }
    const bits header = block8_code<bits>::header_for(fold_into_each<Isa>(magnitude, maximum{}),
                                                      fold_into_each<Isa>(with_sign, maximum{}));
    cursor<Isa>{first / block, 1}.store_words(headers + moment * stride, header);
    const block8_code<bits> code(header);
    for (int part = 0; part < block / Isa::width; ++part) {
      const cursor<Isa> at{first + part * Isa::width, Isa::width};
      at.store_words(values + moment * stride, code.encode(parts[part], source.at<bits>(at.index)));
    }
  }
};

// Moves one `block8` moment in from `source`, or out to `target`. A bfloat16 holds it exactly.
template <class Kept>
struct moment_transfer_body {
  Kept kept;
  const bfloat16* source;
  bfloat16* target;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const noise fixed({});
    kept.template revise<true, 0>(
        team, begin, end, &fixed,
        [&](const typename Team::cursor& at, typename Team::lanes(&moment)[1]) LOWPREC_INLINE {
          if (target != nullptr) return at.store(target, moment[0], exact{});
          moment[0] = at.load(source);
        });
  }
};

}  // namespace detail
}  // namespace lowprec
