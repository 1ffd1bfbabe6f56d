// Convolutions with a filter for each channel. Each group's product has a single column, so a
// register holds neighbouring groups instead. The weights' gradient for an input of one channel is
// the same sum, with that channel read by every filter.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

static_assert(max_depthwise_taps < 2 * a_panel_rows, "or threads would share a filter's taps");

// For each `outer`, the sum over every `inner` of the source at both offsets times a row of B.
// Forwards those are pixels and taps, and for the weights' gradient taps and pixels.
struct depthwise_job {
  struct terms {
    index_t count;
    index_t offsets[max_depthwise_taps];
    index_t rows[max_depthwise_taps];  // of the sums or of B
  };
  static_assert(a_panel_rows <= max_depthwise_taps);
  static constexpr int together = 5;  // outer terms in a tile, so that nine taps take two

  const void* source;
  const terms* outer;
  const terms* inner;
  const float* b;           // with the stride of the sums
  accumulator_target sums;  // its lines are the channels
};

// Some outer terms from `first` on, for `count` channels. With `IsShared` all of them read the same
// channel of the source.
template <class Isa, class T, bool IsShared, int Registers>
LOWPREC_INLINE inline void multiply_channels(const depthwise_job& job, index_t first,
                                             index_t channel, int count) {
  using lanes = typename Isa::f32;
  constexpr int together = depthwise_job::together;
  const T* sources[together];
  lanes sums[together][1][Registers];
  unroll<together>([&](int i) LOWPREC_INLINE {
    sources[i] = static_cast<const T*>(job.source) + (IsShared ? 0 : channel) +
                 job.outer->offsets[smaller(first + i, job.outer->count - 1)];
    unroll<Registers>([&](int j) LOWPREC_INLINE { sums[i][0][j] = 0.0F; });
  });
  for (index_t n = 0; n < job.inner->count; ++n) {
    const float* const b = job.b + job.inner->rows[n] * job.sums.stride + channel;
    const index_t offset = job.inner->offsets[n];
    unroll<Registers>([&](int j) LOWPREC_INLINE {
      const lanes of_b = load_lanes<Isa>(b + j * Isa::width);
      unroll<together>([&](int i) LOWPREC_INLINE {
        const T* const source = sources[i] + offset;
        if constexpr (IsShared) {
          sums[i][0][j] = lane::mul_add(of_b, *source, sums[i][0][j]);
        } else {
          sums[i][0][j] = lane::mul_add(load_lanes<Isa>(source + j * Isa::width, count / Registers),
                                        of_b, sums[i][0][j]);
        }
      });
    });
  }
  const accumulator_target target = job.sums.part(channel, count);
  unroll<together>([&](int i) LOWPREC_INLINE {
    if (first + i < job.outer->count)
      target.store_tile<Isa>(sums[i], job.outer->rows[first + i], 1);
  });
}

template <class Isa, class T, bool IsShared>
void multiply_depthwise(const depthwise_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    constexpr int width = Isa::width;
    const depthwise_job job = shared_job;
    const index_t channels = job.sums.lines.size();
    for (index_t first = 0; first < job.outer->count; first += depthwise_job::together) {
      index_t c = 0;
      for (; c + 2 * width <= channels; c += 2 * width)
        multiply_channels<Isa, T, IsShared, 2>(job, first, c, 2 * width);
      for (; c < channels; c += width) {
        multiply_channels<Isa, T, IsShared, 1>(job, first, c,
                                               static_cast<int>(smaller(channels - c, width)));
      }
    }
  });
}

using depthwise_function = void (*)(const depthwise_job&);

// With `shares_source`, the one channel of the source has been converted to floats.
template <class Dispatch, class T>
depthwise_function depthwise_kernel(bool shares_source) {
  depthwise_function found = nullptr;
  Dispatch::visit([&]<class Isa>(Isa) {
    found =
        shares_source ? multiply_depthwise<Isa, float, true> : multiply_depthwise<Isa, T, false>;
  });
  return found;
}

// A is the patches of one channel, and B has a row of channels for each step of the sum.
class depthwise_worker {
 public:
  depthwise_worker(const product& work, float* partials, depthwise_function kernel)
      : work_(work), partials_(partials), kernel_(kernel) {
    for (index_t i = 0; i < a_panel_rows; ++i) pixels_.rows[i] = i;
  }

  void perform(const task& t) {
    for (index_t first = t.columns.begin; first < t.columns.end; first += block) {
      const range channels = t.columns.piece(first, block);
      work_.plan.a_is_k_major ? over_taps(t, channels) : over_pixels(t, channels);
    }
  }

 private:
  static constexpr index_t block = 256;  // channels, for whose taps B stays in L1
  static constexpr index_t stride = padded_row_bytes(block * dword_bytes) / dword_bytes;
  static_assert(max_depthwise_taps * stride * dword_bytes <= index_t{sizeof(staging_area)});

  void over_taps(const task& t, range channels) {
    const bool is_direct = work_.c.direct.applies;
    direct_rows output;
    if (is_direct) work_.c.widen_bias(0, channels, work_.lanes(), scratch_->bias);
    load_b(t.depth, channels);
    work_.a.shape->for_each_piece(t.rows, a_panel_rows, [&](const band& owner, range pixels) {
      if (is_direct) work_.c.list_rows(0, pixels, channels.begin, scratch_->bias, output);
      multiply(
          list_terms(owner, pixels, channels), pixels_, taps_,
          {scratch_->sums, stride, false, {0, channels.size()}, is_direct ? &output : nullptr});
      if (!is_direct) work_.c.store(0, pixels, channels, scratch_->sums, stride);
    });
  }

  void over_pixels(const task& t, range channels) {
    std::fill_n(scratch_->sums, t.rows.size() * stride, 0.0F);
    work_.a.shape->for_each_piece(t.depth, a_panel_rows, [&](const band& owner, range pixels) {
      load_b(pixels, channels);
      multiply(work_.plan.algorithm == product_plan::method::one_channel
                   ? list_widened_terms(pixels)
                   : list_terms(owner, pixels, channels),
               taps_, pixels_, {scratch_->sums, stride, true, {0, channels.size()}});
    });
    store_sums(work_, partials_, t, channels, scratch_->sums, stride);
  }

  void load_b(range steps, range channels) {
    work_.b.copy_block(0, steps, channels, false, scratch_->staging.bytes, stride * dword_bytes);
  }

  // Returns the source that their offsets count from.
  const void* list_terms(const band& owner, range pixels, range channels) {
    const layout& patches = *work_.a.shape;
    pixels_.count = pixels.size();
    owner.list_offsets(pixels, pixels_.offsets);
    taps_.count = 0;
    patches.for_each_run(owner, {0, patches.columns()},
                         [&](const run& part) { list_taps(part, patches.step()); });
    return work_.a.data + channels.begin * work_.a.stored_size;
  }

  const void* list_widened_terms(range pixels) {
    fetched_rows patches;
    work_.a.fetch(0, pixels, {0, work_.a.shape->columns()}, {1, 1, true}, scratch_->a_panel,
                  patches);
    pixels_.count = pixels.size();
    for (index_t i = 0; i < pixels.size(); ++i)
      pixels_.offsets[i] = (patches.rows[i] - patches.rows[0]) / dword_bytes;
    taps_.count = 0;
    for (index_t s = 0; s < patches.segment_count; ++s) {
      const segment& part = patches.segments[s];
      list_taps({part.column, part.length, part.byte_offset / dword_bytes}, 1);
    }
    return patches.rows[0];
  }

  void list_taps(const run& part, index_t step) {
    for (index_t i = 0; i < part.length; ++i, ++taps_.count) {
      taps_.offsets[taps_.count] = part.offset + i * step;
      taps_.rows[taps_.count] = part.column + i;
    }
  }

  void multiply(const void* source, const depthwise_job::terms& outer,
                const depthwise_job::terms& inner, const accumulator_target& sums) {
    const flushed_subnormals mode(true);
    kernel_(
        {source, &outer, &inner, reinterpret_cast<const float*>(scratch_->staging.bytes), sums});
  }

  const product& work_;
  float* partials_;
  depthwise_function kernel_;
  thread_scratch<worker_scratch> scratch_;
  depthwise_job::terms pixels_;
  depthwise_job::terms taps_;
};

}  // namespace lowprec::detail::cpu
