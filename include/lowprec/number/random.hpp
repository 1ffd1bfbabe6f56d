// The counter-based generator behind stochastic rounding and dropout.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "lowprec/core/config.hpp"
#include "lowprec/core/integer.hpp"
#include "lowprec/number/lane.hpp"

namespace lowprec {

/// A step number, or a pointer to one in the executor's memory that is read when the kernel runs.
class step_counter {
 public:
  constexpr step_counter() = default;
  template <std::convertible_to<counter> Integer>
  LOWPREC_HOST_DEVICE constexpr step_counter(Integer step)
      : value_(counter{step}), is_given_(true) {}
  LOWPREC_HOST_DEVICE constexpr step_counter(const std::int64_t* step)
      : signed_source_(step), is_given_(true) {}
  LOWPREC_HOST_DEVICE constexpr step_counter(const std::uint64_t* step)
      : unsigned_source_(step), is_given_(true) {}

  LOWPREC_HOST_DEVICE constexpr std::uint64_t value() const {
    if (signed_source_ != nullptr) return static_cast<std::uint64_t>(*signed_source_);
    return unsigned_source_ != nullptr ? *unsigned_source_ : value_;
  }

  LOWPREC_HOST_DEVICE constexpr bool is_given() const { return is_given_; }

  /// The pointer, or null.
  constexpr const void* source() const {
    return signed_source_ != nullptr ? static_cast<const void*>(signed_source_) : unsigned_source_;
  }

 private:
  std::uint64_t value_ = 0;
  const std::int64_t* signed_source_ = nullptr;
  const std::uint64_t* unsigned_source_ = nullptr;
  bool is_given_ = false;
};

namespace detail {

// A counter that can tell a 0 that was given from one that was left out.
class optional_counter : public counter {
 public:
  constexpr optional_counter() = default;
  template <std::convertible_to<counter> Integer>
  LOWPREC_HOST_DEVICE constexpr optional_counter(Integer value) : counter(value), is_given_(true) {}

  LOWPREC_HOST_DEVICE constexpr bool is_given() const { return is_given_ || *this != 0U; }

 private:
  bool is_given_ = false;
};

}  // namespace detail

/// Rounds to either neighbour, the nearer the likelier, so that the expected result is exact.
/// The noise is a pure function of these four counters. Element `i` of an array uses `index + i`.
/// Given neither `step` nor `index`, the calls with one seed and stream take the steps 0, 1, 2, ...
struct stochastic {
  counter seed = 0;
  counter stream = 0;
  step_counter step = {};
  detail::optional_counter index = {};
};

namespace detail {

// SplitMix64's output function: a bijection in which every input bit moves every output bit.
LOWPREC_HOST_DEVICE constexpr std::uint64_t mix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15U;
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

// The sequence of one (seed, stream, step). Those are hashed into a key once per kernel, which
// leaves two 32-bit multiplications per lane: a fifth of the work of Philox.
class noise {
 public:
  LOWPREC_HOST_DEVICE constexpr explicit noise(const stochastic& source)
      : key_(mix(mix(mix(source.seed) ^ source.stream) ^ source.step.value())),
        first_(source.index) {}

  // 32 random bits for the element at `offset` and, in further lanes, for those after it.
  template <class Bits>
  LOWPREC_LANEWISE constexpr Bits at(index_t offset) const {
    constexpr std::uint32_t golden = 0x9e3779b9U;
    const std::uint64_t index = first_ + static_cast<std::uint64_t>(offset);
    const std::uint32_t block_key = upper(key_) + upper(index) * golden;

    constexpr std::uint32_t spread = 0x2c9277b5U;
    Bits x = (lower(index) + lower(key_)) * spread;
    Bits key = block_key;
    if constexpr (!std::is_arithmetic_v<Bits>) {
      x = x + Bits::iota() * spread;
      if (lower(index) > ~std::uint32_t{0} - 64) [[unlikely]] {
        const auto carries = Bits::iota() + lower(index) < lower(index);
        key = lane::select(carries, Bits(block_key + golden), key);
      }
    }
    x = x ^ key;
    // Multipliers from Christopher Wellons's search for two-round hashes of least bias.
    x = (x ^ (x >> 16)) * 0x21f0aaadU;
    return (x ^ (x >> 15)) * 0x735a2d97U;
  }

 private:
  LOWPREC_HOST_DEVICE static constexpr std::uint32_t lower(std::uint64_t x) {
    return static_cast<std::uint32_t>(x);
  }
  LOWPREC_HOST_DEVICE static constexpr std::uint32_t upper(std::uint64_t x) {
    return lower(x >> 32U);
  }

  std::uint64_t key_;
  std::uint64_t first_;
};

}  // namespace detail

}  // namespace lowprec
