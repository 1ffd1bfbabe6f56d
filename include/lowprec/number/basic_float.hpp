// The narrow number types, and `cast`.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "lowprec/core/foreign_types.hpp"
#include "lowprec/number/complex.hpp"
#include "lowprec/number/exact.hpp"
#include "lowprec/number/format.hpp"
#include "lowprec/number/fresh_noise.hpp"
#include "lowprec/number/rounding.hpp"
#include "lowprec/number/scalar_codec.hpp"

namespace lowprec {

template <class Format>
class basic_float;

using half = basic_float<formats::half>;
using bfloat16 = basic_float<formats::bfloat16>;
using tfloat32 = basic_float<formats::tfloat32>;
using float8_e4m3fn = basic_float<formats::float8_e4m3fn>;
using float8_e5m2 = basic_float<formats::float8_e5m2>;
using float8_e4m3fnuz = basic_float<formats::float8_e4m3fnuz>;
using float8_e5m2fnuz = basic_float<formats::float8_e5m2fnuz>;
using float6_e2m3fn = basic_float<formats::float6_e2m3fn>;
using float6_e3m2fn = basic_float<formats::float6_e3m2fn>;
using float4_e2m1fn = basic_float<formats::float4_e2m1fn>;
using float8_e8m0fnu = basic_float<formats::float8_e8m0fnu>;

namespace detail {

template <class T>
struct format_traits {};
template <>
struct format_traits<float> {
  using type = binary32;
};
template <class Format>
struct format_traits<basic_float<Format>> {
  using type = Format;
};

template <class T>
using format_of = typename format_traits<std::remove_cv_t<T>>::type;

}  // namespace detail

/// `float` or a `basic_float`: what the arrays of an operation hold.
template <class T>
concept element = requires {
  typename detail::format_of<T>;
};

// The compiler's own 16-bit types, which are also std::float16_t and std::bfloat16_t.
// Before GCC 13, only x86 has this type in C++, although others have its macros.
#if defined(__FLT16_MAX__) && !defined(__CUDACC__) && \
    (defined(__clang__) || __GNUC__ >= 13 || defined(__x86_64__) || defined(__i386__))
namespace detail {
__extension__ using builtin_half = _Float16;
}  // namespace detail
template <>
struct native_type<detail::builtin_half> : std::type_identity<half> {};
#endif
#if defined(__BFLT16_MAX__) && !defined(__CUDACC__)
template <>
struct native_type<__bf16> : std::type_identity<bfloat16> {};
#endif

namespace detail {

template <class T>
concept builtin_number = std::is_floating_point_v<T> ||(std::integral<T> && sizeof(T) <= 8);

// A class that holds one of our types and differs only in its arithmetic.
template <class T>
concept wrapped_number = requires(T x) {
  { x.value() } -> std::same_as<typename T::rounded_type>;
};

template <class T>
concept number = element<native_type_t<T>> || builtin_number<T> || wrapped_number<T>;

// A number as a float, or else as a sticky double.
template <number T>
LOWPREC_DETAIL_SCALAR constexpr auto widened(T x) {
  if constexpr (element<native_type_t<T>>) {
    return static_cast<float>(native_type_t<T>(x));
  } else if constexpr (wrapped_number<T>) {
    return static_cast<float>(x);
  } else {
    return sticky::of(x);
  }
}

// The type to compute in. Rounding to it first is harmless if it has 2p + 2 bits, among the
// subnormals too.
template <class Format>
using wide_enough = std::conditional_t<(Format::mantissa_bits <= (Format::bias == 127 ? 7 : 10)) &&
                                           !codes<Format>::is_scale,
                                       float, double>;

// `cast` with a prepared rounding, for the element at `offset`.
template <class To, class Overflow, class Wide, class Prepared>
LOWPREC_DETAIL_SCALAR constexpr To round_one(Wide x, const Prepared& rounding, index_t offset = 0) {
  using to = format_of<To>;
  const auto bits = encode_one<to, Overflow>(x, draw<word_of<Wide>>(rounding, offset));
  return __builtin_bit_cast(To, static_cast<typename codes<to>::storage>(bits));
}

template <class To, class Wide>
LOWPREC_DETAIL_SCALAR constexpr bool holds(Wide x) {
  return Wide{float{round_one<To, saturate_keep_inf>(x, nearest_even{})}} == x;
}

// A code is a value's bits without their padding.

template <element T>
LOWPREC_HOST_DEVICE constexpr std::uint32_t code_of(T x) {
  using format = codes<format_of<T>>;
  const std::uint32_t bits{__builtin_bit_cast(typename format::storage, x)};
  return (bits >> format::padding_bits) & (format::sign | format::magnitude);
}

template <element T>
LOWPREC_HOST_DEVICE constexpr T from_code(std::uint32_t code) {
  using format = codes<format_of<T>>;
  return __builtin_bit_cast(T, static_cast<typename format::storage>(code << format::padding_bits));
}

// A format with one zero has one NaN, and neither has a sign.
template <element T>
LOWPREC_HOST_DEVICE constexpr T with_sign_bit(T x, bool negative) {
  using format = codes<format_of<T>>;
  const std::uint32_t magnitude = code_of(x) & format::magnitude;
  if (format::is_scale && negative) return from_code<T>(format::nan);
  if (format::has_one_zero && magnitude == 0) return x;
  return from_code<T>(magnitude | (negative ? format::sign : 0));
}

template <element T>
LOWPREC_HOST_DEVICE constexpr bool sign_bit(T x) {
  return (code_of(x) & codes<format_of<T>>::sign) != 0;
}

}  // namespace detail

/// Converts any number to `To`, rounding once from the exact value.
template <class To, class From, class Rounding = nearest_even, class Overflow = no_saturate>
LOWPREC_DETAIL_SCALAR constexpr To cast(From value, const Rounding& rounding = {},
                                        Overflow /*overflow*/ = {}) {
  static_assert(element<To>, "lowprec: cast converts to float or to a lowprec number type");
  static_assert(detail::number<From>,
                "lowprec: cast converts from a built-in number or a lowprec number type");
  detail::check_policies<Rounding, Overflow>();
  const auto wide = detail::widened(value);
  if constexpr (std::same_as<Rounding, stochastic>) {
    // A constant expression has no fresh noise, but a value that `To` holds needs none.
    if (__builtin_is_constant_evaluated() && detail::wants_fresh_noise(rounding) &&
        detail::holds<To>(wide))
      return detail::round_one<To, Overflow>(wide, nearest_even{});
  }
  return detail::round_one<To, Overflow>(wide,
                                         detail::prepare(detail::for_one_call("cast", rounding)));
}

/// A number in a narrow format. `T op T` is correctly rounded and gives `T`. Any other mix, and
/// every comparison, goes through the implicit and exact conversion to `float`.
template <class Format>
class basic_float {
  static_assert(detail::check_format<Format>());
  using wide = detail::wide_enough<Format>;

  template <class Foreign>
  static constexpr bool is_twin =
      std::same_as<native_type_t<Foreign>, basic_float> && !std::same_as<Foreign, basic_float>;

 public:
  using format = Format;
  using bits_type = typename detail::codes<Format>::storage;

  /// Uninitialised like a `float`; `basic_float{}` has all bits clear.
  basic_float() = default;

  template <detail::number From, std::enable_if_t<!is_twin<From>, int> = 0>
  LOWPREC_DETAIL_SCALAR constexpr explicit basic_float(From value)
      : basic_float(cast<basic_float>(value)) {}

  /// From another type for the same format, such as CUDA's `__half` or `_Float16`.
  template <class Foreign, class = std::enable_if_t<is_twin<Foreign>>>
  LOWPREC_HOST_DEVICE constexpr basic_float(const Foreign& value) : bits_() {
    if constexpr (std::is_class_v<Foreign>) {  // which need not be trivially copyable
      __builtin_memcpy(&bits_, &value, sizeof bits_);
    } else {
      bits_ = __builtin_bit_cast(bits_type, value);
    }
  }

  LOWPREC_HOST_DEVICE static constexpr basic_float from_bits(bits_type bits) {
    return __builtin_bit_cast(basic_float, bits);
  }
  LOWPREC_HOST_DEVICE constexpr bits_type bits() const { return bits_; }

  LOWPREC_DETAIL_SCALAR constexpr operator float() const {
    return detail::decode_one<Format>(std::uint32_t{bits_});
  }

  /// To the compiler's own type for the same format.
  template <class Builtin, std::enable_if_t<is_twin<Builtin> && !std::is_class_v<Builtin>, int> = 0>
  constexpr explicit operator Builtin() const {
    return __builtin_bit_cast(Builtin, bits_);
  }

  LOWPREC_HOST_DEVICE constexpr basic_float operator+() const { return *this; }
  LOWPREC_HOST_DEVICE constexpr basic_float operator-() const {
    return detail::with_sign_bit(*this, !detail::sign_bit(*this));
  }

  LOWPREC_DETAIL_SCALAR friend constexpr basic_float operator+(basic_float a, basic_float b) {
    return basic_float(a.to_wide() + b.to_wide());
  }
  LOWPREC_DETAIL_SCALAR friend constexpr basic_float operator-(basic_float a, basic_float b) {
    return basic_float(a.to_wide() - b.to_wide());
  }
  LOWPREC_DETAIL_SCALAR friend constexpr basic_float operator*(basic_float a, basic_float b) {
    return basic_float(a.to_wide() * b.to_wide());
  }
  LOWPREC_DETAIL_SCALAR friend constexpr basic_float operator/(basic_float a, basic_float b) {
    return basic_float(detail::sticky::divided(a.to_wide(), b.to_wide()));
  }

  template <detail::number Other>
  LOWPREC_DETAIL_SCALAR constexpr basic_float& operator+=(Other other) {
    return *this = basic_float(*this + operand(other));
  }
  template <detail::number Other>
  LOWPREC_DETAIL_SCALAR constexpr basic_float& operator-=(Other other) {
    return *this = basic_float(*this - operand(other));
  }
  template <detail::number Other>
  LOWPREC_DETAIL_SCALAR constexpr basic_float& operator*=(Other other) {
    return *this = basic_float(*this * operand(other));
  }
  template <detail::number Other>
  LOWPREC_DETAIL_SCALAR constexpr basic_float& operator/=(Other other) {
    return *this = basic_float(*this / operand(other));
  }

  LOWPREC_DETAIL_SCALAR constexpr basic_float& operator++() { return *this += basic_float(1); }
  LOWPREC_DETAIL_SCALAR constexpr basic_float& operator--() { return *this -= basic_float(1); }
  LOWPREC_DETAIL_SCALAR constexpr basic_float operator++(int) {
    const basic_float old = *this;
    ++*this;
    return old;
  }
  LOWPREC_DETAIL_SCALAR constexpr basic_float operator--(int) {
    const basic_float old = *this;
    --*this;
    return old;
  }

  friend std::complex<basic_float>& operator*=(std::complex<basic_float>& a,
                                               const std::complex<basic_float>& b) {
    return detail::update_complex(a, b, false);
  }
  friend std::complex<basic_float>& operator/=(std::complex<basic_float>& a,
                                               const std::complex<basic_float>& b) {
    return detail::update_complex(a, b, true);
  }

 private:
  LOWPREC_DETAIL_SCALAR constexpr wide to_wide() const { return wide{float{*this}}; }

  // Makes the usual conversion of an integer explicit, which spares users a warning from here.
  template <class Other>
  LOWPREC_DETAIL_SCALAR static constexpr auto operand(Other other) {
    return static_cast<std::conditional_t<std::integral<Other>, float, native_type_t<Other>>>(
        other);
  }

  bits_type bits_;
};

}  // namespace lowprec
