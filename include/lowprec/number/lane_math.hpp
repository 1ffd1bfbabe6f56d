// Elementary functions over lanes, the same on every back end.
#pragma once

#include "lowprec/number/lane.hpp"

namespace lowprec::detail {

// The coefficients go from the highest power down.
template <class Lane, class... Rest>
LOWPREC_LANEWISE Lane polynomial(const Lane& x, float highest, Rest... rest) {
  Lane sum = highest;
  ((sum = lane::mul_add(sum, x, rest)), ...);
  return sum;
}

// e^x as e^r * 2^n, for |x| < 170. `n` wraps around where it is negative.
template <class Lane>
struct split_exponential {
  Lane mantissa;
  decltype(lane::to_bits(mantissa)) n;

  LOWPREC_LANEWISE static split_exponential of(const Lane& x) {
    constexpr float log2_e = 1.44269504F;
    constexpr float ln2_high = 0.693145752F;  // 15 bits, so its product with n is exact
    constexpr float ln2_low = 1.42860677e-6F;
    // Beside 2^23 a float has no fraction, so the sum's low bits are round(x / ln 2). Reading them
    // as bits leaves -ffast-math nothing to cancel.
    const auto n = lane::to_bits(lane::mul_add(x, log2_e, 0x1.8p23F)) - 0x4b400000U;
    const Lane r =
        lane::mul_add(lane::to_float(n), -ln2_low, lane::mul_add(lane::to_float(n), -ln2_high, x));
    // |r| <= ln(2) / 2, where the Taylor series' next term is a tenth of an ulp.
    return {
        polynomial(r, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F),
        n};
  }
};

// e^x for x <= 0, which is all that a softmax needs. Below e^-87 it gives zero.
template <class Lane>
LOWPREC_LANEWISE Lane exp_of_nonpositive(const Lane& x) {
  constexpr float lowest = -87.0F;
  const auto [mantissa, n] = split_exponential<Lane>::of(lane::max(x, lowest));
  const Lane result = lane::from_bits(lane::to_bits(mantissa) + (n << 23));
  return lane::select(lane::is_nan(x), x, lane::select(x < lowest, Lane(0.0F), result));
}

// The same in fewer instructions, for a softmax's weights. Its error is under 3 + 2 * |x| ulp, so
// only small weights lose any digits. Below e^-87 it may give zero.
template <class Lane>
LOWPREC_LANEWISE Lane fast_exp_of_nonpositive(const Lane& x) {
  constexpr float log2_e = 1.44269504F;
  // A minimax fit of 2^f for |f| <= 1/2. It passes a NaN on.
  const auto of_fraction = [](const Lane& f) LOWPREC_INLINE {
    return polynomial(f, 0.00132647272F, 0.00967151281F, 0.0555073374F, 0.240222421F, 0.693146978F,
                      1.0F);
  };
  if constexpr (requires { Lane::exp2(x, of_fraction); }) {
    return Lane::exp2(x * log2_e, of_fraction);
  } else {
    // As in `split_exponential`, but the low bits are the biased exponent of 2^n.
    const auto biased = lane::to_bits(lane::mul_add(x, log2_e, 0x1.8p23F + 127));
    const Lane minus_n = lane::to_float(decltype(biased)(0x4b400000U + 127) - biased);
    const Lane result =
        of_fraction(lane::mul_add(x, log2_e, minus_n)) * lane::from_bits(biased << 23);
    return lane::select(x < -87.0F, Lane(0.0F), result);
  }
}

// For a result that is rounded to `T`. Sixteen bits do not need the last digits.
template <class T, class Lane>
LOWPREC_LANEWISE Lane exp_of_nonpositive_for(const Lane& x) {
  return sizeof(T) < sizeof(float) ? fast_exp_of_nonpositive(x) : exp_of_nonpositive(x);
}

// erfc(z) * e^(z * z) for z >= 0. It is a minimax fit up to 9.4, with a relative error of 1.6e-7.
template <class Lane>
LOWPREC_LANEWISE Lane scaled_erfc(const Lane& z) {
  const Lane t = Lane(1.0F) / lane::mul_add(z, 0.4375F, 1.0F);
  return t * polynomial(t, 0.0718446023F, -0.285791323F, 0.317131278F, -0.0347055421F, 0.222410216F,
                        0.214635273F, 0.247676339F, 0.246799308F);
}

// The logarithm of the normal distribution's tail beyond z, for z from 0 to 12.03. It is a minimax
// fit for 16-bit results: its error is under 3e-6 up to 2, under 1e-5 up to 5, and then under 3e-4.
template <class Lane>
LOWPREC_LANEWISE Lane log_normal_tail(const Lane& z) {
  return polynomial(z, 7.89400559e-11F, -4.83202678e-09F, 1.24975486e-07F, -1.74167565e-06F,
                    1.31783909e-05F, -3.18936873e-05F, -0.000403475831F, 0.00541820657F,
                    -0.0368552506F, -0.318101406F, -0.797913373F, -0.693147181F);
}

// The natural logarithm of a positive normal float.
template <class Lane>
LOWPREC_LANEWISE Lane log_of_normal(const Lane& x) {
  // x = m * 2^n with m within a factor of sqrt(2) of 1, and ln(m) = 2 * atanh(s).
  const auto biased = (lane::to_bits(x) + (0x3f800000U - 0x3f3504f3U)) >> 23;
  const Lane m = lane::from_bits(lane::to_bits(x) - ((biased - 127U) << 23));
  const Lane s = (m - 1.0F) / (m + 1.0F);
  return lane::mul_add(lane::to_float(biased - 127U), 0.693147181F,
                       s * polynomial(s * s, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F));
}

}  // namespace lowprec::detail

namespace lowprec::lane {

/// e^x, within 2 ulp.
template <class Lane>
LOWPREC_LANEWISE Lane exp(const Lane& x) {
  const auto [mantissa, n] = detail::split_exponential<Lane>::of(lane::clamp_magnitude(x, 110.0F));
  // 2^n need not be a float, so half of it goes into the mantissa's exponent.
  const auto half = ((n + 256U) >> 1) - 128U;
  const Lane result = lane::from_bits(lane::to_bits(mantissa) + (half << 23)) *
                      lane::from_bits((n - half + 127U) << 23);
  return lane::select(lane::is_nan(x), x, result);
}

/// The error function, within 3 ulp.
template <class Lane>
LOWPREC_LANEWISE Lane erf(const Lane& x) {
  const Lane z = lane::min(lane::abs(x), 5.0F);
  const Lane near_zero =
      z * detail::polynomial(z * z, -0.000674938648F, 0.00511433021F, -0.0268346183F, 0.112833765F,
                             -0.376126188F, 1.12837917F);
  const Lane further = Lane(1.0F) - detail::scaled_erfc(z) * detail::exp_of_nonpositive(-(z * z));
  return lane::select(lane::is_nan(x), x,
                      lane::copy_sign(lane::select(z < 0.75F, near_zero, further), x));
}

}  // namespace lowprec::lane
