// Kernels for convolutions with a filter for each channel. Each group's product has a single
// column, so a register holds neighbouring groups instead. A tile is some pixels of one row. It
// widens each pixel of their windows once for several taps, and slides the filter along them.
#pragma once

#include <concepts>
#include <type_traits>

#include "lowprec/core/unroll.hpp"
#include "lowprec/cpu/product/gemm/accumulators.hpp"

namespace lowprec::detail::cpu {

// Position `p` and tap `t` meet at `p * stride + t * dilation` of the listed pixels.
struct sliding_axis {
  index_t positions;
  index_t taps;
  index_t stride;
  index_t dilation;

  index_t reach(index_t count) const { return (count - 1) * stride + (taps - 1) * dilation + 1; }
};

struct depthwise_job {
  const std::byte* const* listed;  // the source's pixels, with their padding
  index_t pitch;
  range rows_of_image;  // the other listed rows are padding
  sliding_axis down;
  sliding_axis across;
  index_t channels;
  index_t source_row_bytes;

  float* filters = nullptr;  // or the sums of their gradient
  index_t filter_strides[2]{};
  std::byte* pixels = nullptr;  // the output, or dy
  index_t pixel_strides[2]{};

  // As in `direct_rows`.
  bool holds_floats = true;
  float alpha = 1;
  const float* bias = nullptr;
};

// Some pixels by `Registers` of channels. With a `Gradient`, the type of dy, it sums the filters'
// gradient.
template <class Isa, class T, class Gradient, int Registers, bool IsPartial>
class depthwise_tile {
  using lanes = typename Isa::f32;
  static constexpr int pixels = sliding_pixels;
  static constexpr int width = Isa::width;
  static constexpr bool is_wgrad = !std::is_void_v<Gradient>;

 public:
  // Without `IsPartial`, the channels are whole tiles.
  static void run(const depthwise_job& job, index_t row, range channels) {
    Isa::run([&, row, channels]() LOWPREC_INLINE {
      for (index_t first = 0; first < job.across.positions; first += pixels) {
        for (index_t c = channels.begin; c < channels.end; c += Registers * width) {
          const index_t count = IsPartial ? smaller(channels.end - c, width) : width;
          depthwise_tile(job, c, static_cast<int>(count)).convolve(row, first);
        }
      }
    });
  }

 private:
  LOWPREC_INLINE depthwise_tile(const depthwise_job& job, index_t channel, int count)
      : job_(job), channel_(channel), count_(count) {
    each_register([&](int i, int j) LOWPREC_INLINE { held_[i][j] = 0.0F; });
  }

  template <class F>
  LOWPREC_INLINE static void each_register(const F& f) {
    unroll<pixels * Registers>([&](int n) LOWPREC_INLINE { f(n / Registers, n % Registers); });
  }

  LOWPREC_INLINE void convolve(index_t row, index_t first) {
    if constexpr (is_wgrad) {
      each_pixel<const Gradient>(
          row, first, [&](lanes(&dy)[Registers], const Gradient* source) LOWPREC_INLINE {
            prefetch_far(source, job_.pixel_strides[0]);
            unroll<Registers>(
                [&](int j) LOWPREC_INLINE { dy[j] = load_lanes<Isa>(source + j * width, count_); });
          });
    }
    const sliding_axis& across = job_.across;
    for (index_t r = 0; r < job_.down.taps; ++r) {
      const index_t listed_row = row * job_.down.stride + r * job_.down.dilation;
      if (listed_row < job_.rows_of_image.begin || listed_row >= job_.rows_of_image.end) continue;
      source_ = job_.listed + listed_row * job_.pitch + first * across.stride;
      filter_ = job_.filters + r * job_.filter_strides[0] + channel_;
      // Tiles take a little of many pixels, which the hardware does not foresee.
      ahead_ =
          r + job_.down.stride >= job_.down.taps ? job_.down.stride * job_.source_row_bytes : 0;
      index_t left = across.taps;
      // Without masks, a partial register takes one tap at a time, which is less to compile.
      if constexpr (!IsPartial || width == 16) {
        for (; left >= 3 && across.dilation == 1 && across.stride == 1; left -= 3) slide<3, 1>();
        for (; left >= 3 && across.dilation == 1 && across.stride == 2; left -= 3) slide<3, 2>();
      }
      for (; left > 0; --left) slide<1, 0>();
    }
    if constexpr (!is_wgrad) store(row, first);
  }

  // f(registers, elements) for those of the tile's pixels that exist.
  template <class Element, class F>
  LOWPREC_INLINE void each_pixel(index_t row, index_t first, const F& f) {
    const index_t step = job_.pixel_strides[1];
    const index_t count = job_.across.positions - first;
    std::byte* at = job_.pixels + row * job_.pixel_strides[0] + first * step +
                    channel_ * index_t{sizeof(Element)};
    unroll<pixels>([&](int i) LOWPREC_INLINE {
      if (i == 0 || i < count) [[likely]]
        f(held_[i], reinterpret_cast<Element*>(at));
      advance(at, step);
    });
  }

  // The next taps of a row. A `Stride` of 0 stands for any.
  template <int Taps, int Stride>
  LOWPREC_INLINE void slide() {
    const index_t tap_stride = job_.filter_strides[1];
    lanes taps[Taps][Registers];
    unroll<Taps * Registers>([&](int n) LOWPREC_INLINE {
      taps[n % Taps][n / Taps] =
          is_wgrad ? lanes(0.0F)
                   : load_lanes<Isa>(filter_ + n % Taps * tap_stride + n / Taps * width);
    });
    constexpr int step = larger(Stride, 1);
    const std::byte* const* listed = source_;
    unroll<(pixels - 1) * step + Taps>([&](int at) LOWPREC_INLINE {
      const T* const pixel =
          reinterpret_cast<const T*>(Stride == 0 ? *listed : listed[at]) + channel_;
      prefetch_far(pixel, ahead_);
      if constexpr (Stride == 0) advance(listed, job_.across.stride);
      unroll<Registers>([&](int j) LOWPREC_INLINE {
        const lanes x = load_lanes<Isa>(pixel + j * width, count_);
        unroll<Taps>([&](int t) LOWPREC_INLINE {
          const int i = (at - t) / step;
          if (at < t || (at - t) % step != 0 || i >= pixels) return;
          lanes& sum = is_wgrad ? taps[t][j] : held_[i][j];
          sum = lane::mul_add(x, is_wgrad ? held_[i][j] : taps[t][j], sum);
        });
      });
    });
    if constexpr (is_wgrad) {
      unroll<Taps * Registers>([&](int n) LOWPREC_INLINE {
        float* const sums = filter_ + n % Taps * tap_stride + n / Taps * width;
        store_lanes<Isa>(sums, load_lanes<Isa>(sums) + taps[n % Taps][n / Taps]);
      });
    }
    source_ += Taps * job_.across.dilation, filter_ += Taps * tap_stride;
  }

  LOWPREC_INLINE void store(index_t row, index_t first) {
    if (job_.bias != nullptr) {
      each_register([&](int i, int j) LOWPREC_INLINE {
        held_[i][j] = lane::mul_add(held_[i][j], job_.alpha,
                                    load_lanes<Isa>(job_.bias + channel_ + j * width));
      });
    }
    const auto store_pixel = [&](const lanes(&sums)[Registers], auto* y) LOWPREC_INLINE {
      store_registers<Isa>(y, sums, (Registers - 1) * width + count_);
    };
    if constexpr (stores_directly<Isa, bfloat16>) {
      if (!job_.holds_floats) return each_pixel<bfloat16>(row, first, store_pixel);
    }
    each_pixel<float>(row, first, store_pixel);
  }

  const depthwise_job& job_;
  index_t channel_;
  int count_;  // of channels in a register
  const std::byte* const* source_ = nullptr;
  float* filter_ = nullptr;
  index_t ahead_ = 0;
  lanes held_[pixels][Registers];  // the sums, or dy
};

template <class Isa, class T, class Gradient>
void convolve_depthwise(const depthwise_job& job) {
  constexpr int registers = Isa::width == 16 ? 2 : 1;  // only AVX-512 has room for two
  const index_t whole = job.channels / (registers * Isa::width) * (registers * Isa::width);
  for (index_t row = 0; row < job.down.positions; ++row) {
    if (whole > 0) depthwise_tile<Isa, T, Gradient, registers, false>::run(job, row, {0, whole});
    if (whole < job.channels)
      depthwise_tile<Isa, T, Gradient, 1, true>::run(job, row, {whole, job.channels});
  }
}

using depthwise_function = void (*)(const depthwise_job&);

// `Gradient` is the type of dy in the weights' gradient, and otherwise void.
template <class Dispatch, class T, class Gradient>
depthwise_function depthwise_kernel([[maybe_unused]] const cpu_table& table) {
  depthwise_function found = nullptr;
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
