// Kernels for convolutions with a filter for each channel. A register holds neighbouring channels.
// A block of their taps stays in registers while the rows of the image stream past, as in the
// transposed form of an FIR filter: each pixel is loaded once, and meets all taps of its row.
#pragma once

#include <concepts>
#include <type_traits>
#include <vector>

#include "lowprec/core/unroll.hpp"
#include "lowprec/cpu/product/conv/direct_job.hpp"
#include "lowprec/cpu/scratch.hpp"

namespace lowprec::detail::cpu {

// Neighbouring taps in a few rows of the filter.
struct tap_block {
  void (*kernel)(const direct_job&, const tap_block&, index_t channel);
  range rows;
  index_t column;
  bool is_first = false;
  bool is_last = false;  // before that, the sums wait in `direct_job::sums`
};

template <int Rows, int Taps, int Stride>
struct block_shape {};

// Such an instruction set also has room for larger blocks.
template <class Isa>
inline constexpr bool has_masks = Isa::width == masked_lanes;

// One block of taps over all positions, for one register of channels. A `Stride` of 0 stands for
// any. With a `Gradient`, the type of dy, it sums the filters' gradient.
template <class Isa, class T, class Gradient, int Rows, int Taps, int Stride, bool IsWhole>
class sliding_taps {
  using lanes = typename Isa::f32;
  static constexpr int width = Isa::width;
  static constexpr int fresh = larger(Stride, 1);          // the columns that a step loads
  static constexpr int open = (Taps + fresh - 1) / fresh;  // the positions that those meet
  static constexpr bool is_wgrad = !std::is_void_v<Gradient>;
  // Whether each step tests for rows of padding. In a small block that costs more than it saves.
  static constexpr bool skips_rows = Rows * Taps > 10 ||
                                     (Taps == 1 && (has_masks<Isa> || !IsWhole));

 public:
  static void run(const direct_job& job, const tap_block& block, index_t channel) {
    Isa::run([&, channel]() LOWPREC_INLINE {
      const auto each_tap = [&](const auto& f) LOWPREC_INLINE {
        unroll<Rows * Taps>([&](int n) LOWPREC_INLINE {
          const index_t r = block.rows.begin + n / Taps;
          if (r >= block.rows.end) return;
          f(n / Taps, n % Taps,
            job.filters + r * job.filter_strides[0] +
                (block.column + n % Taps) * job.filter_strides[1] + channel);
        });
      };
      lanes taps[Rows][Taps];  // the weights, or the sums of their gradient
      unroll<Rows * Taps>([&](int n) LOWPREC_INLINE { taps[n / Taps][n % Taps] = 0.0F; });
      if constexpr (!is_wgrad)
        each_tap([&](int r, int s, float* w) LOWPREC_INLINE { taps[r][s] = load_lanes<Isa>(w); });
      for (index_t row = 0; row < job.down.positions; ++row) slide(job, block, row, channel, taps);
      if constexpr (is_wgrad) {
        // The last register may repeat channels of the one before.
        const auto is_new = Isa::u32::iota() >= static_cast<dword>(-channel & (width - 1));
        each_tap([&](int r, int s, float* sums) LOWPREC_INLINE {
          store_lanes<Isa>(sums, load_lanes<Isa>(sums) + lane::select(is_new, taps[r][s], 0.0F));
        });
      }
    });
  }

 private:
  // Step `i` loads the columns from `i * stride` on, opens position `i`, and completes the oldest
  // that is open.
  // NOLINTNEXTLINE(readability-function-cognitive-complexity): it is one loop nest
  LOWPREC_INLINE static void slide(const direct_job& job, const tap_block& block, index_t row,
                                   index_t channel, lanes (&taps)[Rows][Taps]) {
    const auto count = static_cast<int>(IsWhole ? width : smaller(job.channels - channel, width));
    const index_t top = row * job.down.stride + block.rows.begin * job.down.dilation;
    const index_t left = block.column * job.across.dilation;
    const std::byte* const* listed = job.listed + top * job.pitch + left;
    index_t downs[Rows];
    unsigned rows_in_image = 0;
    unroll<Rows>([&](int r) LOWPREC_INLINE {
      // A row that the filter lacks repeats the first, with weights of zero.
      const index_t down = r > 0 && r < block.rows.size() ? r * job.down.dilation : 0;
      downs[r] = down * job.pitch;
      if (r < block.rows.size() && job.rows_of_image.contains(top + down)) rows_in_image |= 1U << r;
    });
    if (rows_in_image == 0 && (is_wgrad || (!block.is_first && !block.is_last))) return;
    const index_t positions = job.across.positions;
    // The other steps would load only padding.
    const range& columns = job.columns_of_image;
    const range loading =
        Stride == 0 ? range{0, positions}
                    : range{(columns.begin - left) / fresh, ceil_div(columns.end - left, fresh)};
    const index_t stride = Stride == 0 ? job.across.stride : Stride;

    float* const waiting = job.sums + row * positions * width;
    const bool is_final = is_wgrad || block.is_last;
    std::byte* pixel =
        is_final ? job.pixels + row * job.pixel_strides[0] + channel * job.pixel_element_bytes
                 : reinterpret_cast<std::byte*>(waiting);
    const index_t pixel_bytes = is_final ? job.pixel_strides[1] : width * dword_bytes;
    const stored_type type = is_final ? job.type : stored_type::f32;
    const float* const bias = is_final && job.bias != nullptr ? job.bias + channel : nullptr;
    const float* const earlier = block.is_first ? nullptr : waiting;
    const bool prefetches = job.prefetches && block.is_first;

    lanes held[open];  // the sums or dy of the open positions, newest first
    unroll<open>([&](int j) LOWPREC_INLINE { held[j] = 0.0F; });
    const auto take = [&](index_t step, bool is_inner) LOWPREC_INLINE {
      unroll<open - 1>([&](int j) LOWPREC_INLINE { held[open - 1 - j] = held[open - 2 - j]; });
      held[0] = 0.0F;
      if constexpr (is_wgrad) {
        if (is_inner || step < positions)
          held[0] = load_lanes<Isa>(reinterpret_cast<const Gradient*>(pixel), count);
        advance(pixel, pixel_bytes);
      } else if (earlier != nullptr && (is_inner || step < positions)) {
        held[0] = load_lanes<Isa>(earlier + step * width, count);
      }
      if (prefetches) {
        prefetch_far(pixel, job.pixels_ahead);
        unroll<fresh * fresh>([&](int n) LOWPREC_INLINE {
          const std::byte* const source =
              listed[downs[larger(Rows - 1 - n / fresh, 0)] + n % fresh];
          prefetch_far(reinterpret_cast<const T*>(source) + channel, job.source_ahead);
        });
      }
      if (is_inner || loading.contains(step)) {
        unroll<Rows>([&](int r) LOWPREC_INLINE {
          if (skips_rows && (rows_in_image >> r & 1U) == 0) [[unlikely]]
            return;
          meet(listed + downs[r], channel, count, taps[r], held);
        });
      }
      advance(listed, stride);
      if (is_wgrad || (!is_inner && step < open - 1)) return;
      lanes sum = held[open - 1];
      if (bias != nullptr) sum = lane::mul_add(sum, job.alpha, load_lanes<Isa>(bias));
      visit_stored<Isa>(type, [&]<class Out>(Out /*type*/) LOWPREC_INLINE {
        store_lanes<Isa>(reinterpret_cast<Out*>(pixel), sum, count, nearest_or_flushed{});
      });
      advance(pixel, pixel_bytes);
    };
    // The inner steps need no test of their own, which on a fast core would take as long as they.
    const range inner{larger(loading.begin, open - 1), smaller(loading.end, positions)};
    for (index_t step = 0; step < positions + open - 1; ++step) {
      if (!skips_rows && step == inner.begin) {
        for (; step < inner.end - (open == 1 ? 1 : 0); ++step) take(step, true);
      }
      take(step, false);
    }
  }

  // A step's pixels in one row meet the taps of that row.
  LOWPREC_INLINE static void meet(const std::byte* const* listed, index_t channel, int count,
                                  lanes (&taps)[Taps], lanes (&held)[open]) {
    unroll<fresh>([&](int column) LOWPREC_INLINE {
      const lanes x = load_lanes<Isa>(reinterpret_cast<const T*>(listed[column]) + channel, count);
      unroll<open>([&](int i) LOWPREC_INLINE {
        const int age = open - 1 - i;
        const int s = age * fresh + column;
        if (s >= Taps) return;
        lanes& sum = is_wgrad ? taps[s] : held[age];
        sum = lane::mul_add(x, is_wgrad ? held[age] : taps[s], sum);
      });
    });
  }
};

// With one tap or none there is nothing to slide, so this goes through memory in order.
template <class Isa, class T>
void scale_pixels(const direct_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    const direct_job job = shared_job;
    const bool has_tap = job.down.taps * job.across.taps == 1;
    visit_stored<Isa>(job.type, [&]<class Out>(Out /*type*/) LOWPREC_INLINE {
      for (index_t row = 0; row < job.down.positions; ++row) {
        for (index_t column = 0; column < job.across.positions; ++column) {
          const auto* const x = reinterpret_cast<const T*>(
              job.listed[row * job.down.stride * job.pitch + column * job.across.stride]);
          auto* const y = reinterpret_cast<Out*>(job.pixels + row * job.pixel_strides[0] +
                                                 column * job.pixel_strides[1]);
          for_each_register<Isa>(0, job.channels, [&](index_t c, int count) LOWPREC_INLINE {
            typename Isa::f32 sum = 0.0F;
            if (has_tap)
              sum = lane::mul_add(load_lanes<Isa>(x + c, count), load_lanes<Isa>(job.filters + c),
                                  sum);
            if (job.bias != nullptr)
              sum = lane::mul_add(sum, job.alpha, load_lanes<Isa>(job.bias + c));
            store_lanes<Isa>(y + c, sum, count, nearest_or_flushed{});
          });
        }
      }
    });
  });
}

// The loops: each register of channels, and then each block of taps. With `IsWhole`, the last
// register moves back until it is full.
template <class Isa, class T, class Gradient, bool IsWhole>
void slide_blocks(const direct_job& job) {
  const thread_scratch<std::vector<tap_block>> blocks;
  blocks->clear();
  index_t column = 0;
  const auto cut = [&]<int Rows, int Taps, int Stride>(block_shape<Rows, Taps, Stride> /*shape*/) {
    if (Stride != 0 && (job.across.stride != Stride || job.across.dilation != 1)) return;
    for (; column + Taps <= job.across.taps; column += Taps) {
      for (index_t row = 0; row < job.down.taps; row += Rows)
        blocks->push_back({sliding_taps<Isa, T, Gradient, Rows, Taps, Stride, IsWhole>::run,
                           range{0, job.down.taps}.piece(row, Rows), column});
    }
  };
  // The widest blocks that fit the registers go first.
  constexpr int rows_of_seven = has_masks<Isa> ? 3 : 1;
  constexpr int rows_of_five = has_masks<Isa> ? 5 : 2;
  if constexpr (has_masks<Isa> || IsWhole) {
    cut(block_shape<rows_of_seven, 7, 1>{});
    cut(block_shape<rows_of_five, 5, 1>{}), cut(block_shape<rows_of_five, 5, 2>{});
    cut(block_shape<3, 3, 1>{}), cut(block_shape<3, 3, 2>{}), cut(block_shape<2, 2, 1>{});
  }
  cut(block_shape<3, 1, 0>{});
  blocks->front().is_first = blocks->back().is_last = true;
  for (index_t first = 0; first < job.channels; first += Isa::width) {
    const index_t channel = IsWhole ? smaller(first, job.channels - Isa::width) : first;
    for (const tap_block& block : *blocks) block.kernel(job, block, channel);
  }
}

template <class Isa, class T, class Gradient>
void convolve_depthwise(const direct_job& job) {
  if constexpr (std::is_void_v<Gradient>) {
    if (job.down.taps * job.across.taps <= 1) return scale_pixels<Isa, T>(job);
  }
  if constexpr (!has_masks<Isa>) {
    if (job.channels >= Isa::width) return slide_blocks<Isa, T, Gradient, true>(job);
  }
  slide_blocks<Isa, T, Gradient, false>(job);
}

// `Gradient` is the type of dy in the weights' gradient, and otherwise void.
template <class Dispatch, class T, class Gradient>
direct_function depthwise_kernel([[maybe_unused]] const cpu_table& table) {
  direct_function found = nullptr;
  const auto take = [&]<class Isa>(Isa /*isa*/) { found = convolve_depthwise<Isa, T, Gradient>; };
  if constexpr (std::same_as<T, bfloat16> && std::is_void_v<Gradient>) {
    // A CPU with a bf16 unit rounds in hardware.
    for (const unit* each : table.units) {
      if (each == nullptr) break;
      visit_unit<Dispatch, packed_type::bf16>(*each, [&]<class Unit>(Unit) {
        if constexpr (stores_directly<Unit, bfloat16>) take(typename Unit::pair_isa{});
      });
    }
  }
  if (found == nullptr) Dispatch::visit(take);
  return found;
}

}  // namespace lowprec::detail::cpu
