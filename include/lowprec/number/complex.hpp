// Products and quotients of std::complex over our types. The generic ones compute in the element
// type, where |z|^2 overflows half from 256 on. These round each part of a double result once.
#pragma once

#include <complex>

#include "lowprec/number/rounded.hpp"

namespace lowprec {
namespace detail {

template <class T>
std::complex<double> widened_parts(const std::complex<T>& z) {
  return {double{float{z.real()}}, double{float{z.imag()}}};
}

template <class T>
std::complex<T>& assign_rounded(std::complex<T>& z, const std::complex<double>& value) {
  const T real(value.real());  // first, for the order of stochastic rounding
  return z = {real, T(value.imag())};
}

}  // namespace detail

// Each form is spelled out, so that it is more specialised than the standard library's. libstdc++
// writes its binary operators in terms of these.

template <class T, class R, class O>
std::complex<rounded<T, R, O>>& operator*=(std::complex<rounded<T, R, O>>& a,
                                           const std::complex<rounded<T, R, O>>& b) {
  return detail::assign_rounded(a, detail::widened_parts(a) * detail::widened_parts(b));
}

template <class T, class R, class O>
std::complex<rounded<T, R, O>>& operator/=(std::complex<rounded<T, R, O>>& a,
                                           const std::complex<rounded<T, R, O>>& b) {
  return detail::assign_rounded(a, detail::widened_parts(a) / detail::widened_parts(b));
}

template <class F>
std::complex<basic_float<F>>& operator*=(std::complex<basic_float<F>>& a,
                                         const std::complex<basic_float<F>>& b) {
  return detail::assign_rounded(a, detail::widened_parts(a) * detail::widened_parts(b));
}

template <class F>
std::complex<basic_float<F>>& operator/=(std::complex<basic_float<F>>& a,
                                         const std::complex<basic_float<F>>& b) {
  return detail::assign_rounded(a, detail::widened_parts(a) / detail::widened_parts(b));
}

}  // namespace lowprec
