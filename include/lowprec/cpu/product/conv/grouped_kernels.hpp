// Kernels for convolutions whose groups have so few channels that a register holds whole groups.
// diagonals.hpp has the idea, and the layout of the filters.
#pragma once

#include <concepts>
#include <type_traits>

#include "lowprec/core/unroll.hpp"
#include "lowprec/cpu/product/conv/diagonals.hpp"
#include "lowprec/cpu/product/conv/direct_job.hpp"
#include "lowprec/cpu/product/pack/floats.hpp"

namespace lowprec::detail::cpu {

// The forward pass and the input's gradient. A tile is a few positions, which may run on into the
// next rows, by one round of diagonals.
template <class Unit, class T>
class grouped_tile {
  using lanes = typename Unit::f32;
  using bits = typename Unit::u32;
  static constexpr int width = Unit::width;
  static constexpr int kr = Unit::spec.kr;
  static constexpr int pixels = width == 16 ? 6 : 3;  // as the registers allow

 public:
  static void run(const direct_job& shared_job) {
    Unit::run([&]() LOWPREC_INLINE {
      const direct_job copy = shared_job;  // which no store can change
      for (grouped_tile tile{copy}; tile.take_positions();) tile.convolve();
    });
  }

  const direct_job& job;
  index_t row = 0;
  index_t column = 0;
  range listed_rows{};  // that the first taps of the tile read
  const std::byte* const* corners[pixels]{};
  std::byte* outputs[pixels]{};

 private:
  template <class F>
  LOWPREC_INLINE static void each_sum(const F& f) {
    unroll<pixels * round_diagonals>(
        [&](int n) LOWPREC_INLINE { f(n / round_diagonals, n % round_diagonals); });
  }

  LOWPREC_INLINE static lanes rotated(const lanes& values, const bits& order) {
    return lane::from_bits(Unit::permute(lane::to_bits(values), order));
  }

  LOWPREC_INLINE static bits load_input(const T* source, int count) {
    if constexpr (kr == 2) {
      return Unit::load_pairs(source, count);
    } else if constexpr (std::same_as<T, bfloat16> && width < 16) {
      // No register is left for the order of a shuffle.
      return Unit::template load<std::uint16_t>(source, count) << 16;
    } else {
      return lane::to_bits(load_lanes<Unit>(source, count));
    }
  }

  LOWPREC_INLINE static bits load_diagonal(const float* source) {
    if constexpr (requires { &Unit::load_once; }) {
      return Unit::load_once(source);
    } else {
      return Unit::template load<dword>(source, width);
    }
  }

  LOWPREC_INLINE void convolve() const {
    const group_lanes& groups = *job.groups;
    const bits next = Unit::template load<dword>(groups.rotations[1], width);
    const float* filters = job.filters;
    for (index_t channel = 0; channel < job.channels; channel += groups.channels) {
      const auto count = static_cast<int>(smaller(job.channels - channel, groups.channels));
      if (job.prefetches) prefetch(channel);
      // Horner's scheme: each step rotates by one lane, and adds the next nearer diagonal.
      lanes sums[pixels][round_diagonals];
      each_sum([&](int i, int j) LOWPREC_INLINE { sums[i][j] = 0.0F; });
      for (index_t round = groups.rounds - 1;; --round) {
        add_taps(sums, filters + round * groups.round_dwords, channel, count);
        each_sum([&](int i, int j) LOWPREC_INLINE {
          const int nearer = round_diagonals - 1 - kr - j;
          if (nearer >= 0) sums[i][nearer] = sums[i][nearer] + rotated(sums[i][nearer + kr], next);
        });
        if (round == 0) break;
        each_sum([&](int i, int j) LOWPREC_INLINE {
          sums[i][round_diagonals - 1 - j] = j < kr ? rotated(sums[i][kr - 1 - j], next) : 0.0F;
        });
      }
      store(sums, channel, count);
      filters += groups.register_dwords();
    }
  }

  // The last tile repeats its last position. Returns false if none is left.
  LOWPREC_INLINE bool take_positions() {
    if (row == job.down.positions) return false;
    listed_rows.begin = row * job.down.stride;
    for (int i = 0; i < pixels; ++i) {
      if (row == job.down.positions) {
        corners[i] = corners[i - 1], outputs[i] = outputs[i - 1];
        continue;
      }
      listed_rows.end = row * job.down.stride + 1;
      corners[i] = job.listed + row * job.down.stride * job.pitch + column * job.across.stride;
      outputs[i] = job.pixels + row * job.pixel_strides[0] + column * job.pixel_strides[1];
      if (++column == job.across.positions) column = 0, ++row;
    }
    return true;
  }

  // The output, and the pixels of the source that no earlier position reads.
  LOWPREC_INLINE void prefetch(index_t channel) const {
    const index_t output = job.pixels_ahead + channel * job.pixel_element_bytes;
    unroll<pixels>([&](int i) LOWPREC_INLINE { prefetch_far(outputs[i], output); });
    const index_t input = job.source_ahead + channel * index_t{sizeof(T)};
    for (index_t r = larger(job.down.taps - job.down.stride, 0); r < job.down.taps; ++r) {
      for (index_t s = larger(job.across.taps - job.across.stride, 0); s < job.across.taps; ++s) {
        const index_t at = r * job.down.dilation * job.pitch + s * job.across.dilation;
        unroll<pixels>([&](int i) LOWPREC_INLINE { prefetch_far(corners[i][at], input); });
      }
    }
  }

  LOWPREC_INLINE void add_taps(lanes (&sums)[pixels][round_diagonals], const float* filters,
                               index_t channel, int count) const {
    const range& image = job.rows_of_image;
    for (index_t r = 0; r < job.down.taps; ++r, filters += job.filter_strides[0]) {
      const index_t down = r * job.down.dilation;
      if (listed_rows.end + down <= image.begin || listed_rows.begin + down >= image.end) continue;
      const float* filter = filters;
      index_t at = down * job.pitch;
      for (index_t s = 0; s < job.across.taps; ++s) {
        bits x[pixels];
        unroll<pixels>([&](int i) LOWPREC_INLINE {
          const T* const source = reinterpret_cast<const T*>(corners[i][at]) + channel;
          x[i] = load_input(source, count);
        });
        unroll<round_diagonals>([&](int j) LOWPREC_INLINE {
          const bits diagonal = load_diagonal(filter + j * width);
          unroll<pixels>(
              [&](int i) LOWPREC_INLINE { sums[i][j] = Unit::dot(x[i], diagonal, sums[i][j]); });
        });
        at += job.across.dilation, filter += job.filter_strides[1];
      }
    }
  }

  LOWPREC_INLINE void store(const lanes (&sums)[pixels][round_diagonals], index_t channel,
                            int count) const {
    lanes totals[pixels][kr];
    unroll<pixels>([&](int i) LOWPREC_INLINE {
      bits parts[2] = {lane::to_bits(sums[i][0]), lane::to_bits(sums[i][1])};
      if constexpr (kr == 2) Unit::zip(parts[0], parts[1], parts[0], parts[1]);
      unroll<kr>([&](int j) LOWPREC_INLINE { totals[i][j] = lane::from_bits(parts[j]); });
    });
    const int counts[] = {std::min(count, width), std::max(count - width, 0)};
    if (job.bias != nullptr) {
      unroll<kr>([&](int j) LOWPREC_INLINE {
        const lanes bias = load_lanes<Unit>(job.bias + channel + j * width, counts[j]);
        unroll<pixels>([&](int i) LOWPREC_INLINE {
          totals[i][j] = lane::mul_add(totals[i][j], job.alpha, bias);
        });
      });
    }
    visit_stored<Unit>(job.type, [&]<class Out>(Out /*type*/) LOWPREC_INLINE {
      unroll<pixels>([&](int i) LOWPREC_INLINE {
        Out* const target = reinterpret_cast<Out*>(outputs[i]) + channel;
        if constexpr (std::same_as<Out, bfloat16>) {
          store_registers<Unit>(target, totals[i], count);
        } else {
          unroll<kr>([&](int j) LOWPREC_INLINE {
            store_lanes<Unit>(target + j * width, totals[i][j], counts[j]);
          });
        }
      });
    });
  }
};

// The weights' gradient. A tile is `Taps` taps by one round of diagonals, and sums over all
// positions. A unit that multiplies pairs takes two neighbouring positions in each lane.
template <class Unit, class T, class Gradient, int Taps>
class grouped_gradient_tile {
  using lanes = typename Unit::f32;
  using bits = typename Unit::u32;
  static constexpr int width = Unit::width;
  static constexpr int kr = Unit::spec.kr;

 public:
  static void run(const direct_job& shared_job, index_t channel, index_t round, index_t first_tap,
                  float* totals) {
    Unit::run([&, channel, round, first_tap, totals]() LOWPREC_INLINE {
      const direct_job job = shared_job;
      const auto count = static_cast<int>(smaller(job.channels - channel, job.groups->channels));
      index_t offsets[Taps];  // in the list
      index_t downs[Taps];
      index_t r = first_tap / job.across.taps;
      index_t s = first_tap % job.across.taps;
      unroll<Taps>([&](int t) LOWPREC_INLINE {
        downs[t] = r * job.down.dilation;
        offsets[t] = downs[t] * job.pitch + s * job.across.dilation;
        if (++s == job.across.taps) s = 0, ++r;
      });
      bits orders[round_diagonals];
      lanes sums[Taps][round_diagonals];
      unroll<round_diagonals>([&](int j) LOWPREC_INLINE {
        orders[j] =
            Unit::template load<dword>(job.groups->rotations[round * round_diagonals + j], width);
        unroll<Taps>([&](int t) LOWPREC_INLINE { sums[t][j] = 0.0F; });
      });

      const index_t dy_ahead = job.pixels_ahead + channel * index_t{sizeof(Gradient)};
      const index_t x_ahead = job.source_ahead + channel * index_t{sizeof(T)};
      for (index_t row = 0; row < job.down.positions; ++row) {
        const index_t top = row * job.down.stride;
        if (top + downs[Taps - 1] < job.rows_of_image.begin ||
            top + downs[0] >= job.rows_of_image.end)
          continue;
        const std::byte* const* listed = job.listed + top * job.pitch;
        const std::byte* dy = job.pixels + row * job.pixel_strides[0];
        const auto step = [&](bool has_pair) LOWPREC_INLINE {
          const bits gradient = load<Gradient>(dy, has_pair ? dy + job.pixel_strides[1] : dy,
                                               channel, count, has_pair);
          prefetch_far(dy, dy_ahead), prefetch_far(listed[offsets[Taps / 2]], x_ahead);
          bits x[Taps];
          unroll<Taps>([&](int t) LOWPREC_INLINE {
            x[t] =
                load<T>(listed[offsets[t]], listed[offsets[t] + (has_pair ? job.across.stride : 0)],
                        channel, count, has_pair);
          });
          unroll<round_diagonals>([&](int j) LOWPREC_INLINE {
            const bits turned = Unit::permute(gradient, orders[j]);
            unroll<Taps>([&](int t)
                             LOWPREC_INLINE { sums[t][j] = Unit::dot(x[t], turned, sums[t][j]); });
          });
        };
        index_t left = job.across.positions;
        for (; left >= kr; left -= kr) {
          step(kr == 2);
          listed += kr * job.across.stride, dy += kr * job.pixel_strides[1];
        }
        if (kr == 2 && left > 0) step(false);
      }
      unroll<Taps * round_diagonals>([&](int n) LOWPREC_INLINE {
        float* const total = totals + n * width;
        store_lanes<Unit>(total,
                          load_lanes<Unit>(total) + sums[n / round_diagonals][n % round_diagonals]);
      });
    });
  }

 private:
  template <class Element>
  LOWPREC_INLINE static bits load(const std::byte* pixel, [[maybe_unused]] const std::byte* second,
                                  index_t channel, int count, [[maybe_unused]] bool has_pair) {
    const auto* const source = reinterpret_cast<const Element*>(pixel) + channel;
    if constexpr (kr == 1) {
      return lane::to_bits(load_lanes<Unit>(source, count));
    } else {
      if (!has_pair) return Unit::template load<std::uint16_t>(source, count);
      return load_zipped<Unit>(source, reinterpret_cast<const Element*>(second) + channel, count);
    }
  }
};

template <class Unit, class T, class Gradient>
void sum_grouped_gradient(const direct_job& job) {
  constexpr int together = Unit::width == 16 ? 3 : 2;  // as the registers allow
  const group_lanes& groups = *job.groups;
  const index_t taps = job.down.taps * job.across.taps;
  float* totals = job.filters;
  for (index_t channel = 0; channel < job.channels; channel += groups.channels) {
    for (index_t round = 0; round < groups.rounds; ++round) {
      index_t tap = 0;
      for (; tap + together <= taps; tap += together, totals += together * groups.tap_dwords)
        grouped_gradient_tile<Unit, T, Gradient, together>::run(job, channel, round, tap, totals);
      for (; tap < taps; ++tap, totals += groups.tap_dwords)
        grouped_gradient_tile<Unit, T, Gradient, 1>::run(job, channel, round, tap, totals);
    }
  }
}

// `Gradient` is the type of dy in the weights' gradient, and otherwise void.
template <class Dispatch, class T, class Gradient>
direct_function grouped_kernel(const unit& chosen) {
  direct_function found = nullptr;
  const auto take = [&]<class Unit>(Unit /*unit*/) {
    if constexpr (Unit::spec.is_matrix()) {
      return;
    } else if constexpr (std::is_void_v<Gradient>) {
      found = grouped_tile<Unit, T>::run;
    } else {
      found = sum_grouped_gradient<Unit, T, Gradient>;
    }
  };
  visit_unit<Dispatch, packed_type::f32>(chosen, take);
  if constexpr (std::same_as<T, bfloat16> &&
                (std::is_void_v<Gradient> || std::same_as<Gradient, T>))
    visit_unit<Dispatch, packed_type::bf16>(chosen, take);
  return found;
}

}  // namespace lowprec::detail::cpu
