// An arithmetic type whose every operation rounds in one chosen way.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "lowprec/number/basic_float.hpp"
#include "lowprec/number/exact.hpp"

namespace lowprec {
namespace detail {

struct thread_noise {
  noise source;
  index_t drawn = 0;
};

inline thread_noise& noise_of_this_thread() {
  static std::uint64_t threads = 0;
  thread_local thread_noise own{
      noise({.stream = __atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED)})};
  return own;
}

#if defined(__CUDA_ARCH__)
// Never defined, so that a kernel which needs it fails to build and names the fault.
extern "C" __device__ void lowprec_stochastic_rounded_is_for_the_host_use_cast_in_kernels();
#endif

template <class T, class Rounding, class Overflow, class Wide>
LOWPREC_HOST_DEVICE constexpr T round_as(Wide x) {
  if constexpr (std::same_as<Rounding, stochastic>) {
    // Where there is no stream, only what needs no noise can be rounded.
    if (__builtin_is_constant_evaluated() && holds<T>(x))
      return round_to<T, Overflow>(x, nearest_even{});
#if defined(__CUDA_ARCH__)
    lowprec_stochastic_rounded_is_for_the_host_use_cast_in_kernels();
    return {};
#else
    thread_noise& own = noise_of_this_thread();
    return round_to<T, Overflow>(x, own.source, own.drawn++);
#endif
  } else {
    return round_to<T, Overflow>(x, Rounding{});
  }
}

// A sum that cancels exactly is -0 when rounding downward, and otherwise +0.
template <class Rounding>
LOWPREC_HOST_DEVICE constexpr double sum_for(double a, double b) {
  return std::same_as<Rounding, downward> ? -sticky::sum(-a, -b) : sticky::sum(a, b);
}

}  // namespace detail

/// Restarts the calling thread's noise for `rounded<T, stochastic>`. A thread that never calls this
/// has seed 0 and a stream of its own. It also restarts the fresh noise of `stochastic{seed,
/// stream}`.
inline void seed_rounding(counter seed, counter stream = 0) {
  detail::noise_of_this_thread() = {detail::noise({.seed = seed, .stream = stream})};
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
  LOWPREC_HOST_DEVICE constexpr explicit(!is_operand<From>) rounded(From x) : value_(held(x)) {}

  LOWPREC_HOST_DEVICE constexpr T value() const { return value_; }
  LOWPREC_HOST_DEVICE constexpr operator float() const { return value_; }

  LOWPREC_HOST_DEVICE constexpr rounded operator+() const { return *this; }
  LOWPREC_HOST_DEVICE constexpr rounded operator-() const { return -value_; }

  template <class A, class B, std::enable_if_t<are_operands<A, B>, int> = 0>
  LOWPREC_HOST_DEVICE friend constexpr rounded operator+(A a, B b) {
    return detail::sum_for<Rounding>(operand(a), operand(b));
  }
  template <class A, class B, std::enable_if_t<are_operands<A, B>, int> = 0>
  LOWPREC_HOST_DEVICE friend constexpr rounded operator-(A a, B b) {
    return detail::sum_for<Rounding>(operand(a), -operand(b));
  }
  template <class A, class B, std::enable_if_t<are_operands<A, B>, int> = 0>
  LOWPREC_HOST_DEVICE friend constexpr rounded operator*(A a, B b) {
    return detail::sticky::product(operand(a), operand(b));
  }
  template <class A, class B, std::enable_if_t<are_operands<A, B>, int> = 0>
  LOWPREC_HOST_DEVICE friend constexpr rounded operator/(A a, B b) {
    return detail::sticky::quotient(operand(a), operand(b));
  }

  template <detail::number Other>
  LOWPREC_HOST_DEVICE constexpr rounded& operator+=(Other other) {
    return *this = *this + operand(other);
  }
  template <detail::number Other>
  LOWPREC_HOST_DEVICE constexpr rounded& operator-=(Other other) {
    return *this = *this - operand(other);
  }
  template <detail::number Other>
  LOWPREC_HOST_DEVICE constexpr rounded& operator*=(Other other) {
    return *this = *this * operand(other);
  }
  template <detail::number Other>
  LOWPREC_HOST_DEVICE constexpr rounded& operator/=(Other other) {
    return *this = *this / operand(other);
  }

  LOWPREC_HOST_DEVICE constexpr rounded& operator++() { return *this += 1; }
  LOWPREC_HOST_DEVICE constexpr rounded& operator--() { return *this -= 1; }
  LOWPREC_HOST_DEVICE constexpr rounded operator++(int) {
    const rounded old = *this;
    ++*this;
    return old;
  }
  LOWPREC_HOST_DEVICE constexpr rounded operator--(int) {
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
  LOWPREC_HOST_DEVICE static constexpr T held(From x) {
    if constexpr (std::same_as<From, T>) {
      return x;
    } else {
      return detail::round_as<T, Rounding, Overflow>(detail::widened(x));
    }
  }

  template <class Other>
  LOWPREC_HOST_DEVICE static constexpr double operand(Other x) {
    if constexpr (std::is_floating_point_v<Other> && sizeof(Other) > sizeof(float)) {
      return detail::sticky::tamed(detail::widened(x));
    } else {
      return double{detail::widened(x)};
    }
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
