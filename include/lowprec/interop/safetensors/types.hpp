// The number types of safetensors files, and conversions between them.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <string_view>

#include "lowprec/core/state.hpp"
#include "lowprec/number/basic_float.hpp"
#include "lowprec/number/limits.hpp"

namespace lowprec::detail::safetensors {

static_assert(std::endian::native == std::endian::little,
              "lowprec: checkpoints need a little-endian CPU");

// Holds any value of any of the types exactly.
struct any_number {
  double real;
  std::uint64_t integer;  // in two's complement
  bool is_negative;
};

struct dtype {
  std::string_view name;
  number_kind kind;
  void (*widen)(const std::byte* source, std::span<any_number> values);
  // False if a value is out of range. Floats round to nearest.
  bool (*narrow)(std::span<const any_number> values, std::byte* target);

  bool is_floating() const { return kind.family == 'f'; }
  // In memory, where an fp4 or fp6 takes a whole byte.
  std::size_t bytes_of(index_t count) const { return static_cast<std::size_t>(count * kind.bytes); }
};

template <class T>
void widen(const std::byte* source, std::span<any_number> values) {
  for (any_number& each : values) {
    std::conditional_t<std::same_as<T, bool>, std::uint8_t, T> x;
    std::memcpy(&x, source, sizeof x);
    source += sizeof x;
    if constexpr (std::integral<T>) {
      each = {0, static_cast<std::uint64_t>(x),
              std::cmp_less(x, 0)};  // NOLINT(bugprone-signed-char-misuse)
    } else {
      each.real = static_cast<double>(x);
    }
  }
}

// 0 for a finite value, 1 for infinity and 2 for NaN. It tests the bits, because of -ffast-math.
inline int class_of(double x) {
  constexpr std::uint64_t infinity = std::uint64_t{0x7ff} << 53U;
  const std::uint64_t magnitude = std::bit_cast<std::uint64_t>(x) << 1U;
  return (magnitude >= infinity ? 1 : 0) + (magnitude > infinity ? 1 : 0);
}

template <class T>
bool narrow(std::span<const any_number> values, std::byte* target) {
  bool fit = true;
  for (const any_number& each : values) {
    T x;
    if constexpr (std::integral<T>) {
      x = static_cast<T>(each.integer);
      fit = fit && static_cast<std::uint64_t>(x) == each.integer &&
            std::cmp_less(+x, 0) == each.is_negative;
    } else if constexpr (std::same_as<T, double>) {
      x = each.real;
    } else {
      x = cast<T>(each.real);
      fit = fit && class_of(each.real) == class_of(double{float{x}});
      // A type with neither NaN nor infinity would clamp an overflow silently.
      if constexpr (!std::numeric_limits<T>::has_quiet_NaN)
        fit = fit && std::abs(each.real) <= double{float{std::numeric_limits<T>::max()}};
    }
    std::memcpy(target, &x, sizeof x);
    target += sizeof x;
  }
  return fit;
}

template <class T>
constexpr dtype describe(std::string_view name) {
  return {name, kind_of<T>(), widen<T>, narrow<T>};
}

inline constexpr dtype dtypes[] = {describe<double>("F64"),
                                   describe<float>("F32"),
                                   describe<half>("F16"),
                                   describe<bfloat16>("BF16"),
                                   describe<float8_e4m3fn>("F8_E4M3"),
                                   describe<float8_e5m2>("F8_E5M2"),
                                   describe<float8_e4m3fnuz>("F8_E4M3FNUZ"),
                                   describe<float8_e5m2fnuz>("F8_E5M2FNUZ"),
                                   describe<float8_e8m0fnu>("F8_E8M0"),
                                   describe<float6_e2m3fn>("F6_E2M3"),
                                   describe<float6_e3m2fn>("F6_E3M2"),
                                   describe<float4_e2m1fn>("F4"),
                                   describe<std::int64_t>("I64"),
                                   describe<std::uint64_t>("U64"),
                                   describe<std::int32_t>("I32"),
                                   describe<std::uint32_t>("U32"),
                                   describe<std::int16_t>("I16"),
                                   describe<std::uint16_t>("U16"),
                                   describe<std::int8_t>("I8"),
                                   describe<std::uint8_t>("U8"),
                                   describe<bool>("BOOL")};

// By its `name` or its `kind`. Null if there is none.
template <class Key, class Member>
const dtype* find_dtype(const Key& key, Member member) {
  const dtype* found = std::ranges::find(dtypes, key, member);
  return found == std::end(dtypes) ? nullptr : found;
}

inline const dtype& dtype_of(const std::string& where, const state_entry& entry) {
  const dtype* type = find_dtype(entry.kind, &dtype::kind);
  if (type == nullptr)
    fail(where, "safetensors cannot store the element type of '", entry.name,
         "'; convert it first");
  return *type;
}

}  // namespace lowprec::detail::safetensors
