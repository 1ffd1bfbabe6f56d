// State policies: how a rule's moments are stored.
#pragma once

#include <concepts>
#include <cstdint>

#include "lowprec/ops/launch.hpp"
#include "lowprec/train/storage/block8.hpp"
#include "lowprec/train/storage/finite.hpp"

namespace lowprec {

/// A byte for each moment, in blocks of 32 that share a scale, rounded stochastically.
struct block8 {};

template <class T>
concept state_policy =
    std::same_as<T, float> || std::same_as<T, bfloat16> || std::same_as<T, block8>;

namespace detail {

// The moments of a tensor, one array after another, or none while `values` is null. Every form has
//   stride_for(size)       how many of `stored_type` one of those arrays takes
//   from(moment, first)    the same from a later moment, and from a multiple of 32 elements, on
//   load, store            one register or, if `unit` is above 1, a `register_block` aligned to it
template <class State>
struct moment_storage {
  using stored_type = State;
  static constexpr int unit = 1;

  State* values;
  index_t stride;

  // Whole cache lines of any type.
  static index_t stride_for(index_t size) { return round_up(size, 32); }
  static moment_storage in(stored_type* memory, index_t size) { return {memory, stride_for(size)}; }
  moment_storage from(int moment, index_t first) const {
    return {values + moment * stride + first, stride};
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto load(int moment, const Cursor& at) const {
    return at.load(values + moment * stride);
  }

  // Rounded to nearest, a narrow second moment would never decay: 0.999 * v rounds back to v.
  // Hashing would be half of a step's work, so it reuses the weight's noise, times an odd number.
  template <class Cursor>
  LOWPREC_LANEWISE void store(int moment, const Cursor& at, const typename Cursor::lanes& lanes,
                              const noise& of_weights) const {
    using bits = typename Cursor::bits;
    const auto odd = static_cast<std::uint32_t>(mix(static_cast<std::uint64_t>(moment)) | 1U);
    const bits fraction = of_weights.at<bits>(at.index) * odd;
    store_finite(at, values + moment * stride, lanes, drawn_noise<bits>{fraction});
  }
};

// One thread holds whole blocks of 32, so finding their scales needs no barrier. The arrays end in
// whole blocks too, so codes move as whole registers.
template <>
struct moment_storage<block8> {
  using stored_type = std::uint8_t;
  static constexpr int block = 32;
  static constexpr int unit = block;

  stored_type* values;
  stored_type* headers;
  index_t stride;

  static index_t stride_for(index_t size) {
    return round_up(size, block) + round_up(ceil_div(size, block), block);
  }
  static moment_storage in(stored_type* memory, index_t size) {
    return {memory, memory == nullptr ? nullptr : memory + round_up(size, block), stride_for(size)};
  }
  moment_storage from(int moment, index_t first) const {
    return {values + moment * stride + first, headers + moment * stride + first / block, stride};
  }

  template <class Block, class Lanes>
  LOWPREC_LANEWISE void load(int moment, const Block& part, Lanes* lanes) const {
    using isa = typename Block::isa;
    each_block(moment, part, [&](int first, const stored_type* header) LOWPREC_INLINE {
      const block8_code<typename isa::u32> code(std::uint32_t{*header});
      for (int i = first; i < first + block / isa::width; ++i) {
        lanes[i] = lane::from_bits(
            code.decode(part.at(i, isa::width).load_words(values + moment * stride)));
      }
    });
  }

  template <class Block, class Lanes>
  LOWPREC_LANEWISE void store(int moment, const Block& part, Lanes* lanes,
                              const noise& source) const {
    using isa = typename Block::isa;
    using bits = typename isa::u32;
    using code = block8_code<bits>;
    part.each([&](int i, const auto& at) LOWPREC_INLINE {
      lanes[i] = lane::select(at.active(), clamp_result(lanes[i], code::highest_top), 0.0F);
    });
    each_block(moment, part, [&](int first, stored_type* header) LOWPREC_INLINE {
      bits joined = 0U;
      for (int i = first; i < first + block / isa::width; ++i) {
        joined = join_headers{}(joined, code::header_for(lane::to_bits(lanes[i])));
      }
      cursor<isa>{0, 1}.store_words(header, fold_into_each<isa>(joined, join_headers{}));
    });
    each_block(moment, part, [&](int first, const stored_type* header) LOWPREC_INLINE {
      const code of_block(std::uint32_t{*header});
      for (int i = first; i < first + block / isa::width; ++i) {
        const cursor<isa> at = part.at(i, isa::width);
        at.store_words(values + moment * stride,
                       of_block.encode(lane::to_bits(lanes[i]), source.at<bits>(at.index)));
      }
    });
  }

 private:
  // f(number of its first register, header)
  template <class Block, class F>
  LOWPREC_LANEWISE void each_block(int moment, const Block& part, const F& f) const {
    constexpr int registers = block / Block::isa::width;
    stored_type* const first = headers + moment * stride + part.first / block;
    for (int i = 0; i < Block::registers / registers; ++i) {
      if (i * block < part.size) f(i * registers, first + i);
    }
  }
};

// Moves one `block8` moment in from `source`, or out to `target`. A bfloat16 holds it exactly.
template <class Storage>
struct moment_transfer_body {
  Storage moments;
  const bfloat16* source;
  bfloat16* target;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    each_register_block<Storage::unit>(
        team, begin, end, [&]<class Block>(const Block& part) LOWPREC_INLINE {
          typename Team::lanes lanes[Block::registers];
          moments.load(0, part, lanes);
          part.each([&](int i, const typename Team::cursor& at) LOWPREC_INLINE {
            if (target != nullptr) return at.store(target, lanes[i], exact{});
            lanes[i] = at.load(source);
          });
          if (target == nullptr) moments.store(0, part, lanes, noise({}));
        });
  }
};

}  // namespace detail
}  // namespace lowprec
