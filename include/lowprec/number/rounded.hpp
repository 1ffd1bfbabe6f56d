// An arithmetic type whose every operation rounds in one chosen way.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "lowprec/number/basic_float.hpp"
#include "lowprec/number/exact.hpp"
#include "lowprec/number/rounded_arithmetic.hpp"

namespace lowprec {
namespace detail {

// A thread's noise. Its state only ever grows by a constant, so a compiler treats it as one more
// counter of the loop, and can vectorise that.
class noise_stream {
 public:
  noise_stream(counter seed, counter stream) : state_(mix(mix(seed) ^ stream)) {}

  template <class Word>
  LOWPREC_DETAIL_SCALAR stream_noise<Word> next() {
    state_ += 0x9e3779b97f4a7c15U;
    const std::uint32_t bits = static_cast<std::uint32_t>(state_ ^ state_ >> 32U) * 0x21f0aaadU;
    return {Word{bits} << (8 * sizeof(Word) - 32)};
  }

 private:
  std::uint64_t state_;
};

// Like the function behind `errno`, it is declared constant, so a loop calls it only once.
[[gnu::const, gnu::noinline]] inline noise_stream& noise_of_this_thread() noexcept {
  static std::uint64_t threads = 0;
  thread_local noise_stream own(0, __atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED));
  return own;
}

#if defined(__CUDA_ARCH__)
// Never defined, so that a kernel which needs it fails to build and names the fault.
extern "C" __device__ void lowprec_stochastic_rounded_is_for_the_host_use_cast_in_kernels();
#endif

template <class T, class Rounding, class Overflow, class Wide>
LOWPREC_DETAIL_SCALAR constexpr T round_as(Wide x) {
  if constexpr (std::same_as<Rounding, stochastic>) {
    // Where there is no stream, only what needs no noise can be rounded.
    if (__builtin_is_constant_evaluated() && holds<T>(x))
      return round_one<T, Overflow>(x, nearest_even{});
#if defined(__CUDA_ARCH__)
    lowprec_stochastic_rounded_is_for_the_host_use_cast_in_kernels();
    return {};
#else
    // Among its subnormals, a float leaves some formats under 16 bits of fraction.
    using wide = std::conditional_t<(format_of<T>::mantissa_bits > 7), double, Wide>;
    return round_one<T, Overflow>(wide{x}, noise_of_this_thread().next<word_of<wide>>());
#endif
  } else {
    return round_one<T, Overflow>(x, Rounding{});
  }
}

}  // namespace detail

/// Restarts the calling thread's noise for `rounded<T, stochastic>`. A thread that never calls this
/// has seed 0 and a stream of its own. It also restarts the fresh noise of `stochastic{seed,
/// stream}`.
inline void seed_rounding(counter seed, counter stream = 0) {
  detail::noise_of_this_thread() = {seed, stream};
  detail::calls_without_position.restart({.seed = seed, .stream = stream});
}

/// A `T` that stands in for `float` or `double` in templated code. Each operation, also with a
/// built-in number, rounds its exact result once.
template <class T, class Rounding = nearest_even, class Overflow = no_saturate>
class rounded {
  static_assert(element<T>, "lowprec: rounded<T> needs float or a lowprec number type");
  static_assert((detail::check_policies<Rounding, Overflow>(), true));

  template <class Other>
  static constexpr bool is_operand =
      detail::builtin_number<Other> || std::same_as<native_type_t<Other>, T> ||
      std::same_as<Other, rounded>;

  template <class A, class B>
  static constexpr bool are_operands = (std::same_as<A, rounded> && is_operand<B>) ||
                                       (is_operand<A> && std::same_as<B, rounded>);

 public:
  using rounded_type = T;
  using rounding = Rounding;

  rounded() = default;

  /// Implicit from a built-in number or a `T`.
  template <detail::number From>
  LOWPREC_DETAIL_SCALAR constexpr explicit(!is_operand<From>) rounded(From x) : value_(held(x)) {}

  LOWPREC_DETAIL_SCALAR constexpr T value() const { return value_; }
  LOWPREC_DETAIL_SCALAR constexpr operator float() const { return value_; }

  LOWPREC_DETAIL_SCALAR constexpr rounded operator+() const { return *this; }
  LOWPREC_DETAIL_SCALAR constexpr rounded operator-() const { return -value_; }

  template <class A, class B, std::enable_if_t<are_operands<A, B>, int> = 0>
  LOWPREC_DETAIL_SCALAR friend constexpr rounded operator+(A a, B b) {
    return apply<detail::arithmetic_operator::plus>(a, b);
  }
  template <class A, class B, std::enable_if_t<are_operands<A, B>, int> = 0>
  LOWPREC_DETAIL_SCALAR friend constexpr rounded operator-(A a, B b) {
    return apply<detail::arithmetic_operator::minus>(a, b);
  }
  template <class A, class B, std::enable_if_t<are_operands<A, B>, int> = 0>
  LOWPREC_DETAIL_SCALAR friend constexpr rounded operator*(A a, B b) {
    return apply<detail::arithmetic_operator::times>(a, b);
  }
  template <class A, class B, std::enable_if_t<are_operands<A, B>, int> = 0>
  LOWPREC_DETAIL_SCALAR friend constexpr rounded operator/(A a, B b) {
    return apply<detail::arithmetic_operator::divided_by>(a, b);
  }

  template <detail::number Other>
  LOWPREC_DETAIL_SCALAR constexpr rounded& operator+=(Other other) {
    return *this = apply<detail::arithmetic_operator::plus>(*this, other);
  }
  template <detail::number Other>
  LOWPREC_DETAIL_SCALAR constexpr rounded& operator-=(Other other) {
    return *this = apply<detail::arithmetic_operator::minus>(*this, other);
  }
  template <detail::number Other>
  LOWPREC_DETAIL_SCALAR constexpr rounded& operator*=(Other other) {
    return *this = apply<detail::arithmetic_operator::times>(*this, other);
  }
  template <detail::number Other>
  LOWPREC_DETAIL_SCALAR constexpr rounded& operator/=(Other other) {
    return *this = apply<detail::arithmetic_operator::divided_by>(*this, other);
  }

  LOWPREC_DETAIL_SCALAR constexpr rounded& operator++() { return *this += 1; }
  LOWPREC_DETAIL_SCALAR constexpr rounded& operator--() { return *this -= 1; }
  LOWPREC_DETAIL_SCALAR constexpr rounded operator++(int) {
    const rounded old = *this;
    ++*this;
    return old;
  }
  LOWPREC_DETAIL_SCALAR constexpr rounded operator--(int) {
    const rounded old = *this;
    --*this;
    return old;
  }

  friend std::complex<rounded>& operator*=(std::complex<rounded>& a,
                                           const std::complex<rounded>& b) {
    return detail::update_complex(a, b, false);
  }
  friend std::complex<rounded>& operator/=(std::complex<rounded>& a,
                                           const std::complex<rounded>& b) {
    return detail::update_complex(a, b, true);
  }

 private:
  template <class From>
  LOWPREC_DETAIL_SCALAR static constexpr T held(From x) {
    if constexpr (std::same_as<From, T>) {
      return x;
    } else {
      return detail::round_as<T, Rounding, Overflow>(detail::widened(x));
    }
  }

  // As a `T`, a float or a double, whichever is the first to hold every value of its type.
  template <class Other>
  LOWPREC_DETAIL_SCALAR static constexpr auto operand(Other x) {
    if constexpr (std::same_as<Other, rounded>) {
      return x.value_;
    } else if constexpr (std::same_as<native_type_t<Other>, T>) {
      return T(x);
    } else if constexpr (std::is_floating_point_v<Other> && sizeof(Other) > sizeof(float)) {
      return detail::sticky::tamed(detail::widened(x));
    } else {
      return detail::widened(x);
    }
  }

  template <detail::arithmetic_operator Op, class A, class B>
  LOWPREC_DETAIL_SCALAR static constexpr rounded apply(A left, B right) {
    const auto a = operand(left);
    const auto b = operand(right);
    // Both ways give the same bits, which they would not quite under noise.
    if constexpr (std::same_as<Rounding, nearest_even> && !std::same_as<decltype(a), decltype(b)>) {
      if (detail::is_known_to_hold<T>(a) && detail::is_known_to_hold<T>(b))
        return apply<Op>(detail::as_own<T>(a), detail::as_own<T>(b));
    }
    return detail::round_as<T, Rounding, Overflow>(
        detail::unrounded<Op, T, Rounding, Overflow>(a, b));
  }

  T value_;
};

namespace detail {

// The types that the functions of math.hpp and text.hpp take.
template <class T>
concept own_number = (element<T> && std::is_class_v<T>) || wrapped_number<T>;

// The `basic_float` or `float` inside.
template <own_number T>
LOWPREC_HOST_DEVICE constexpr auto stored(T x) {
  if constexpr (wrapped_number<T>) {
    return x.value();
  } else {
    return x;
  }
}

template <own_number T>
using stored_type = decltype(stored(T{}));

template <own_number T>
using codes_of = codes<format_of<stored_type<T>>>;

}  // namespace detail
}  // namespace lowprec
