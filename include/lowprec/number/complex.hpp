// Products and quotients of std::complex over our types. The generic ones compute in the element
// type, where |z|^2 overflows half from 256 on. These round each part of a double result once.
//
// Our types declare `*=` and `/=` as friends, which are no templates, and so are preferred to the
// standard library's. math.hpp has `*` and `/`.
#pragma once

#include <complex>

namespace lowprec::detail {

template <class T>
std::complex<T>& update_complex(std::complex<T>& a, const std::complex<T>& b, bool divides) {
  const auto widened = [](const std::complex<T>& z) {
    return std::complex<double>{double{float{z.real()}}, double{float{z.imag()}}};
  };
  const std::complex<double> result = divides ? widened(a) / widened(b) : widened(a) * widened(b);
  const T real(result.real());  // first, for the order of stochastic rounding
  return a = {real, T(result.imag())};
}

}  // namespace lowprec::detail
