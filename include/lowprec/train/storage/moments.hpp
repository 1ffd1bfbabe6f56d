// State policies: how a rule's moments are stored.
#pragma once

#include <concepts>
#include <cstdint>

#include "lowprec/core/unroll.hpp"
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

// Hashing would be half of a step's work, so a moment takes the weight's noise times an odd number.
LOWPREC_HOST_DEVICE constexpr std::uint32_t noise_multiplier(int moment) {
  return static_cast<std::uint32_t>(mix(static_cast<std::uint64_t>(moment)) | 1U);
}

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

  // Whole cache lines of any type. Long arrays that lie a multiple of a large power of two apart
  // would compete for the same sets and banks.
  static index_t stride_for(index_t size) {
    const index_t whole = round_up(size, 32);
    return whole + (whole > 0 && whole % (index_t{1} << 22) == 0 ? 33 * 544 : 0);
  }
  static moment_storage in(stored_type* memory, index_t size) { return {memory, stride_for(size)}; }
  moment_storage from(int moment, index_t first) const {
    return {values + moment * stride + first, stride};
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto load(int moment, const Cursor& at) const {
    return at.load(values + moment * stride);
  }

  // Rounded to nearest, a narrow second moment would never decay: 0.999 * v rounds back to v.
  template <class Cursor>
  LOWPREC_LANEWISE void store(int moment, const Cursor& at, const typename Cursor::lanes& lanes,
                              const noise& of_weights) const {
    using bits = typename Cursor::bits;
    const bits fraction = of_weights.at<bits>(at.index) * noise_multiplier(moment);
    store_finite(at, values + moment * stride, lanes, drawn_noise<bits>{fraction});
  }
};

// A core holds whole blocks of 32, and so do four neighbouring threads of a GPU, so finding their
// scales needs no barrier. The arrays end in whole blocks too, so codes move as whole registers.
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
    const auto decode = [&](int i, const auto& at, const auto& code) LOWPREC_INLINE {
      lanes[i] = lane::from_bits(code.decode(at.load_words(values + moment * stride)));
    };
    if constexpr (is_share<Block>) {
      lanes[0] = 0.0F;
      if (part.size > 0) use_share(part, *headers_of(moment, part), decode);
    } else {
      each_register(moment, part, decode);
    }
  }

  // Comes before `store`, with other work in between while a core waits for the headers.
  template <class Block, class Lanes>
  LOWPREC_LANEWISE void prepare([[maybe_unused]] int moment, [[maybe_unused]] const Block& part,
                                [[maybe_unused]] Lanes* lanes) const {
    if constexpr (!is_share<Block>) write_headers(moment, part, lanes);
  }

  // `random` is the weights' noise.
  template <class Block, class Lanes, class Bits>
  LOWPREC_LANEWISE void store(int moment, const Block& part, Lanes* lanes,
                              const Bits* random) const {
    const std::uint32_t odd = noise_multiplier(moment);
    const auto encode = [&](int i, const auto& at, const auto& code) LOWPREC_INLINE {
      at.store_words(values + moment * stride,
                     code.encode(lane::to_bits(lanes[i]), random[i] * odd));
    };
    if constexpr (is_share<Block>) {
      using isa = typename Block::isa;
      lanes[0] = part.size > 0 ? only_first<isa>(part.size, lanes[0]) : Lanes(0.0F);
      lanes[0] = clamp_result(lanes[0], block8_code<Bits>::highest_top);
      const std::uint32_t own = fold_lanes<isa>(sign_last(lane::to_bits(lanes[0])), join_ranges{});
      const auto header = static_cast<stored_type>(block8_code<std::uint32_t>::header_for(
          isa::template join_neighbours<block / isa::width>(own, join_ranges{})));
      const auto in_block = static_cast<int>(part.first & (block - 1));
      if (part.size + in_block <= 0) return;  // the whole block is past the end
      if (in_block == 0) *headers_of(moment, part) = header;
      use_share(part, header, encode);
    } else if constexpr (narrows_bytes<typename Block::isa> && Block::registers % 4 == 0) {
      using isa = typename Block::isa;
      const stored_type* const header = headers_of(moment, part);
      stored_type* const target = values + moment * stride + part.first;
      const auto size = static_cast<int>(round_up(part.size, block));
      for (int first = 0; first < size; first += 4 * isa::width) {
        const stored_type* const own = header + first / block;
        const int n = first / isa::width;
        Bits codes[4];
        unroll<4>([&](int i) LOWPREC_INLINE {
          const block8_code<Bits> code(std::uint32_t{own[i * isa::width / block]});
          codes[i] = code.encode(lane::to_bits(lanes[n + i]), random[n + i] * odd);
        });
        isa::template store<std::uint32_t>(target + first, isa::narrow(codes),
                                           lane::min((size - first) / 4, isa::width));
      }
    } else {
      each_register(moment, part, encode);
    }
  }

 private:
  template <class Isa>
  static constexpr bool narrows_bytes = requires(const typename Isa::u32 (&bytes)[4]) {
    Isa::narrow(bytes);
  };

  // Whether a part is one GPU thread's share of a block.
  template <class Block>
  static constexpr bool is_share = Block::registers* Block::isa::width < block;

  template <class Block, class F>
  LOWPREC_LANEWISE static void use_share(const Block& part, stored_type header, const F& f) {
    using isa = typename Block::isa;
    f(0, part.at(0, isa::width), block8_code<typename isa::u32>(std::uint32_t{header}));
  }

  template <class Block>
  LOWPREC_LANEWISE stored_type* headers_of(int moment, const Block& part) const {
    return headers + moment * stride + part.first / block;
  }

  // f(register's number, cursor, its block's code)
  template <class Block, class F>
  LOWPREC_LANEWISE void each_register(int moment, const Block& part, const F& f) const {
    using isa = typename Block::isa;
    constexpr int registers = block / isa::width;
    const stored_type* const first = headers_of(moment, part);
    for (int b = 0; b < Block::registers / registers; ++b) {
      if (b * block >= part.size) return;
      const block8_code<typename isa::u32> code(std::uint32_t{first[b]});
      unroll<registers>([&](int i) LOWPREC_INLINE {
        f(b * registers + i, part.at(b * registers + i, isa::width), code);
      });
    }
  }

  // It also brings the lanes within the code's range, and clears those past the end.
  template <class Block, class Lanes>
  LOWPREC_LANEWISE void write_headers(int moment, const Block& part, Lanes* lanes) const {
    using isa = typename Block::isa;
    using bits = typename isa::u32;
    constexpr int registers = block / isa::width;
    constexpr int blocks = Block::registers / registers;
    constexpr int together = blocks < isa::width ? blocks : isa::width;
    if (part.size < blocks * block) {
      for (int i = 0; i < Block::registers; ++i)
        lanes[i] = i * isa::width < part.size
                       ? only_first<isa>(part.size - i * isa::width, lanes[i])
                       : Lanes(0.0F);
    }
    for (int first = 0; first < blocks && first * block < part.size; first += together) {
      bits ranges[together];
      unroll<together * registers>([&](int n) LOWPREC_INLINE {
        Lanes& value = lanes[first * registers + n];
        value = clamp_result(value, block8_code<bits>::highest_top);
        const bits own = sign_last(lane::to_bits(value));
        ranges[n / registers] =
            n % registers == 0 ? own : join_ranges{}(ranges[n / registers], own);
      });
      const auto count = static_cast<int>(smaller(ceil_div(part.size, block) - first, together));
      cursor<isa>{first, count}.store_words(
          headers_of(moment, part),
          block8_code<bits>::header_for(fold_each<isa>(ranges, join_ranges{})));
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
          typename Team::bits random[Block::registers]{};
          moments.load(0, part, lanes);
          part.each([&](int i, const typename Team::cursor& at) LOWPREC_INLINE {
            if (target != nullptr) return at.store(target, lanes[i], exact{});
            lanes[i] = at.load(source);
            random[i] = noise({}).at<typename Team::bits>(at.index);
          });
          if (target != nullptr) return;
          moments.prepare(0, part, lanes);
          moments.store(0, part, lanes, random);
        });
  }
};

}  // namespace detail
}  // namespace lowprec
