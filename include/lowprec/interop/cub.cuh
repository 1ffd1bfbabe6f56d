// What CUB and libcu++ ask of a number type: its limits, and its order as a key of a radix sort.
#pragma once

#include <cstdint>
#include <cub/util_type.cuh>
#include <cub/version.cuh>
#include <cuda/std/limits>
#include <limits>

#include "lowprec/number/limits.hpp"

namespace lowprec::detail {

template <class T>
struct cuda_limits : std::numeric_limits<T> {
  static constexpr auto round_style =
      static_cast<::cuda::std::float_round_style>(std::numeric_limits<T>::round_style);
};

}  // namespace lowprec::detail

template <class Format>
class cuda::std::numeric_limits<lowprec::basic_float<Format>>
    : public lowprec::detail::cuda_limits<lowprec::basic_float<Format>> {};

template <class T, class Rounding, class Overflow>
class cuda::std::numeric_limits<lowprec::rounded<T, Rounding, Overflow>>
    : public lowprec::detail::cuda_limits<lowprec::rounded<T, Rounding, Overflow>> {};

#if CUB_VERSION >= 300000  // from CUDA 13 on
#include <cuda/type_traits>

namespace lowprec::detail {

// CUB's order for floats needs the sign in the top bit, and takes that bit alone for a zero.
template <class Format>
inline constexpr bool sorts_as_float = !codes<Format>::is_scale && !codes<Format>::has_one_zero &&
                                       codes<Format>::total_bits + codes<Format>::padding_bits ==
                                           8 * sizeof(typename codes<Format>::storage);

template <class T>
using float_key = cub::BaseTraits<cub::FLOATING_POINT, true, typename T::bits_type, T>;

// For the other formats, a key is the code's rank among all codes. A NaN without a sign is last.
template <class T>
struct ranked_key : cub::BaseTraits<cub::UNSIGNED_INTEGER, true, typename T::bits_type, T> {
  using format = codes<typename T::format>;
  using bits = typename T::bits_type;

  // Ranks below this are of negative values. Where NaN has the code of -0, it leaves no gap.
  static constexpr std::uint32_t zero_rank = format::sign - (format::has_one_zero ? 1 : 0);
  static constexpr std::uint32_t last_rank = format::sign | format::magnitude;

  // NOLINTBEGIN(readability-identifier-naming): the names are CUB's
  LOWPREC_HOST_DEVICE static constexpr bits TwiddleIn(bits key) {
    const std::uint32_t code = code_of(T::from_bits(key));
    if (format::has_one_zero && code == format::sign) return static_cast<bits>(last_rank);
    return static_cast<bits>((code & format::sign) != 0 ? last_rank - code : zero_rank + code);
  }

  LOWPREC_HOST_DEVICE static constexpr bits TwiddleOut(bits key) {
    const std::uint32_t rank{key};
    if (format::has_one_zero && rank == last_rank) return from_code<T>(format::sign).bits();
    const bool is_negative = rank + 1 <= zero_rank;
    return from_code<T>(is_negative ? last_rank - rank : rank - zero_rank).bits();
  }

  static constexpr bits LOWEST_KEY = TwiddleOut(0);
  static constexpr bits MAX_KEY = TwiddleOut(static_cast<bits>(last_rank));
  // NOLINTEND(readability-identifier-naming)
};

}  // namespace lowprec::detail

// With this, CUB's sorts treat the two zeros as equal.
template <class Format>
inline constexpr bool cuda::is_floating_point_v<lowprec::basic_float<Format>> =
    lowprec::detail::sorts_as_float<Format>;

template <class Format>
struct cub::NumericTraits<lowprec::basic_float<Format>>
    : ::std::conditional_t<lowprec::detail::sorts_as_float<Format>,
                           lowprec::detail::float_key<lowprec::basic_float<Format>>,
                           lowprec::detail::ranked_key<lowprec::basic_float<Format>>> {};

#endif
