// Our types as Eigen's scalars, and Eigen's matrices as our views.
#pragma once

#include <Eigen/Core>
#include <limits>
#include <type_traits>

#include "lowprec/core/view.hpp"
#include "lowprec/number/classify.hpp"
#include "lowprec/number/limits.hpp"
#include "lowprec/number/math.hpp"
#include "lowprec/number/rounded.hpp"
#include "lowprec/number/streams.hpp"

namespace lowprec {

template <>
struct native_type<Eigen::half> : std::type_identity<half> {};
template <>
struct native_type<Eigen::bfloat16> : std::type_identity<bfloat16> {};

namespace detail {

template <class T>
struct eigen_traits : Eigen::GenericNumTraits<T> {
  enum { RequireInitialization = 0, ReadCost = 1, AddCost = 4, MulCost = 4 };

  // What isApprox forgives: three quarters of the bits must agree.
  static T dummy_precision() { return ldexp(T(1), -3 * (std::numeric_limits<T>::digits - 1) / 4); }
};

}  // namespace detail

/// A matrix, array, map or block, in either order and with any strides. What is a vector when
/// compiling has rank 1, and all else rank 2.
template <class Dense>
auto view(Dense&& dense) requires(!detail::viewable_range<Dense> &&
                                  requires { dense.derived().eval(); }) {
  using plain = std::remove_cvref_t<Dense>;
  static_assert((plain::Flags & Eigen::DirectAccessBit) != 0,
                "lowprec: this Eigen expression is not in memory; assign it to a matrix first");
  static_assert(
      std::is_lvalue_reference_v<Dense> || !std::is_base_of_v<Eigen::PlainObjectBase<plain>, plain>,
      "lowprec: the view would outlive this temporary matrix; assign it to a variable first");
  if constexpr (plain::IsVectorAtCompileTime) {
    return strided(dense.data(), {dense.size()}, {dense.innerStride()});
  } else {
    return strided(dense.data(), {dense.rows(), dense.cols()},
                   {dense.rowStride(), dense.colStride()});
  }
}

}  // namespace lowprec

template <class Format>
struct Eigen::NumTraits<lowprec::basic_float<Format>>
    : lowprec::detail::eigen_traits<lowprec::basic_float<Format>> {};

template <class T, class Rounding, class Overflow>
struct Eigen::NumTraits<lowprec::rounded<T, Rounding, Overflow>>
    : lowprec::detail::eigen_traits<lowprec::rounded<T, Rounding, Overflow>> {};

// Eigen's own generator divides by RAND_MAX, which few of our types can hold.
template <lowprec::detail::own_number T>
struct Eigen::internal::random_impl<T> {
  static T run(const T& least, const T& most) { return T(internal::random<float>(least, most)); }
  static T run() {
    return T(internal::random<float>(std::numeric_limits<T>::is_signed ? -1 : 0, 1));
  }
};
