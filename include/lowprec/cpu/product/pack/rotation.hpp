// The Hadamard transform of neighbouring steps of a sum. Done to both operands, it leaves their
// product as it is, and spreads an outlier over all those steps.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>

#include "lowprec/cpu/product/fold.hpp"
#include "lowprec/cpu/product/plan/limits.hpp"
#include "lowprec/cpu/product/prefetch.hpp"
#include "lowprec/number/hadamard.hpp"
#include "lowprec/number/lane_io.hpp"

namespace lowprec::detail::cpu {

// Factors for the inputs. Their size keeps a sum from overflowing.
inline constexpr auto rotation_factors = [] {
  std::array<float, rotation_size> factors{};
  for (unsigned i = 0; i < factors.size(); ++i) factors[i] = scrambling_sign(i) / rotation_size;
  return factors;
}();

// A product of two rotated lines is the true one divided by this.
constexpr float rotation_gain(int size) {
  return float{rotation_size} * rotation_size / static_cast<float>(size);
}

// Rows in memory, of floats or bfloat16. Along k they hold whole rotations.
struct source_rows {
  const std::byte* first;
  index_t stride;     // in bytes
  bool holds_floats;  // or else bfloat16

  template <class T>
  const T* at(index_t row, index_t column) const {
    return reinterpret_cast<const T*>(first + row * stride) + column;
  }
};

// Each function rotates up to a register's worth of lines into floats, and returns the bits of
// each line's largest magnitude.
template <class Isa, int Size>
class rotation {
  using lanes = typename Isa::f32;
  using bits = typename Isa::u32;
  static constexpr int width = Isa::width;

 public:
  // A row is a line, here and in `target`. Within a register, zips bring the partners together.
  template <class T>
  LOWPREC_INLINE static bits along_rows(const source_rows& source, index_t first_line, int lines,
                                        index_t depth, float* target, index_t stride) {
    constexpr int count = Size / width;
    // One line's registers would wait for each other.
    constexpr int together = std::clamp(8 / count, 1, width);
    // The next lines are too far apart for the hardware to foresee. Short ones are fetched earlier.
    const index_t ahead = (depth < 128 ? 4 : 1) * width * source.stride;
    bits largest[width];
    for (int first = 0; first < width; first += together) {
      bits most[together];
      unroll<together>([&](int n) LOWPREC_INLINE { most[n] = 0U; });
      const auto line = [&](int n) { return smaller(first + n, lines - 1); };
      for (index_t k = 0; first < lines && k < depth; k += Size) {
        lanes x[together][count];
        unroll<together>([&](int n) LOWPREC_INLINE {
          const T* const steps = source.at<T>(first_line + line(n), k);
          unroll<count>([&](int i) LOWPREC_INLINE {
            if (i * width * index_t{sizeof(T)} % line_bytes == 0)
              prefetch_far<1>(steps + i * width, ahead);
            x[n][i] = load_lanes<Isa>(steps + i * width) *
                      load_lanes<Isa>(rotation_factors.data() + i * width);
          });
          hadamard_transform(x[n]);
        });
        unroll<std::countr_zero(unsigned{width})>([&](int /*bit*/) LOWPREC_INLINE {
          unroll<together>([&](int n) LOWPREC_INLINE {
            unroll<count / 2>(
                [&](int i) LOWPREC_INLINE { zip_and_combine(x[n][2 * i], x[n][2 * i + 1]); });
          });
        });
        unroll<together>([&](int n) LOWPREC_INLINE {
          unroll<count>([&](int i) LOWPREC_INLINE {
            keep(x[n][i], target + line(n) * stride + k + i * width, most[n]);
          });
        });
      }
      unroll<together>([&](int n) LOWPREC_INLINE { largest[first + n] = most[n]; });
    }
    return fold_together<Isa, width>(largest, maximum{});
  }

  // The zips leave the even results of two registers in the first. This is the result that they
  // put at a position.
  static constexpr index_t result_at(index_t position) {
    return position / (2 * width) * (2 * width) + position % width * 2 + position / width % 2;
  }

  // A row is a step, here and in `target`, where it is one register. Results are in their own
  // order.
  template <class T>
  LOWPREC_INLINE static bits down_columns(const source_rows& source, index_t first_line, int lines,
                                          index_t depth, float* target) {
    constexpr int radix = 8;  // two passes, so that the registers suffice
    bits most = 0U;
    for (index_t k = 0; k < depth; k += Size, target += Size * width) {
      for (int first = 0; first < Size; first += radix) {
        const float* const factors = rotation_factors.data() + first;
        lanes x[radix];
        unroll<radix>([&](int i) LOWPREC_INLINE {
          const T* const step = source.at<T>(k + first + i, first_line);
          prefetch_far<1>(step, 3 * radix * source.stride);
          prefetch_far<2>(step, 2 * line_bytes);
          x[i] = load_lanes<Isa>(step, lines) * factors[i];
        });
        hadamard_transform(x);
        unroll<radix>([&](int i)
                          LOWPREC_INLINE { store_lanes<Isa>(target + (first + i) * width, x[i]); });
      }
      for (int first = 0; first < radix; ++first) {
        lanes x[Size / radix];
        unroll<Size / radix>([&](int i) LOWPREC_INLINE {
          x[i] = load_lanes<Isa>(target + (first + i * radix) * width);
        });
        hadamard_transform(x);
        unroll<Size / radix>(
            [&](int i) LOWPREC_INLINE { keep(x[i], target + (first + i * radix) * width, most); });
      }
    }
    return most;
  }

 private:
  LOWPREC_INLINE static void zip_and_combine(lanes& a, lanes& b) {
    bits low;
    bits high;
    Isa::zip(lane::to_bits(a), lane::to_bits(b), low, high);
    a = lane::from_bits(low), b = lane::from_bits(high);
    butterfly(a, b);
  }

  LOWPREC_INLINE static void keep(const lanes& x, float* target, bits& most) {
    store_lanes<Isa>(target, x);
    most = lane::max(most, lane::to_bits(x) & 0x7fffffffU);
  }
};

}  // namespace lowprec::detail::cpu
