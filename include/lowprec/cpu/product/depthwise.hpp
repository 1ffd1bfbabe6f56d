// Convolutions with a filter for each channel. Each group's product has a single column, so a
// register holds neighbouring groups instead.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

inline constexpr index_t most_depthwise_taps = 81;
static_assert(most_depthwise_taps < 2 * strip_rows, "or threads would share a filter's taps");

// For each `outer`, the sum over every `inner` of the source at both offsets times a row of
// factors. Forwards those are pixels and taps, and for the weights' gradient taps and pixels.
struct depthwise_job {
  struct terms {
    index_t count;
    index_t offsets[most_depthwise_taps];
    index_t rows[most_depthwise_taps];  // of the sums or of the factors
  };
  static_assert(strip_rows <= most_depthwise_taps);

  const void* source;
  const terms* outer;
  const terms* inner;
  range channels;
  const float* factors;
  float* sums;
  index_t stride;  // of both
  bool adds;
};

template <class Isa, class T>
void multiply_depthwise(const depthwise_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    constexpr int together = 5;  // nine taps take two turns
    const depthwise_job job = shared_job;
    for (index_t first = 0; first < job.outer->count; first += together) {
      const T* sources[together];
      unroll<together>([&](int j) LOWPREC_INLINE {
        sources[j] = static_cast<const T*>(job.source) + job.channels.begin +
                     job.outer->offsets[smaller(first + j, job.outer->count - 1)];
      });
      for_each_register<Isa>(0, job.channels.size(), [&](index_t c, int count) LOWPREC_INLINE {
        typename Isa::f32 sums[together];
        unroll<together>([&](int j) LOWPREC_INLINE { sums[j] = 0.0F; });
        for (index_t n = 0; n < job.inner->count; ++n) {
          const auto factor = load_lanes<Isa>(job.factors + job.inner->rows[n] * job.stride + c);
          const index_t offset = job.inner->offsets[n] + c;
          unroll<together>([&](int j) LOWPREC_INLINE {
            sums[j] = lane::mul_add(load_lanes<Isa>(sources[j] + offset, count), factor, sums[j]);
          });
        }
        unroll<together>([&](int j) LOWPREC_INLINE {
          if (first + j >= job.outer->count) return;
          float* const target = job.sums + job.outer->rows[first + j] * job.stride + c;
          store_lanes<Isa>(target, job.adds ? sums[j] + load_lanes<Isa>(target) : sums[j]);
        });
      });
    }
  });
}

// `a` is the patches of one channel, and `b` has a row of channels for each step of the sum.
struct depthwise_product : product {
  bool sums_over_pixels;
  void (*multiply)(const depthwise_job&);
};

class depthwise_worker {
 public:
  depthwise_worker(const depthwise_product& work, const tiling& tiles, float* partials)
      : work_(work), tiles_(tiles), partials_(partials) {}

  void perform(const task& t) {
    for (index_t first = t.columns.begin; first < t.columns.end; first += block) {
      const range channels = t.columns.piece(first, block);
      work_.sums_over_pixels ? over_pixels(t, channels) : over_taps(t, channels);
    }
  }

 private:
  static constexpr index_t block = 256;  // channels, for whose taps the factors stay in L1
  static constexpr index_t stride = padded_row_bytes(block * word_bytes) / word_bytes;
  static_assert(most_depthwise_taps * stride * word_bytes <= index_t{sizeof(staging_area)});

  void over_taps(const task& t, range channels) {
    load_factors(t.depth, channels);
    work_.a.shape->for_each_piece(t.rows, strip_rows, [&](const band& owner, range pixels) {
      list_terms(owner, pixels);
      multiply(pixels_, taps_, channels, false);
      work_.c.store(0, pixels, channels, scratch_->sums, stride);
    });
  }

  void over_pixels(const task& t, range channels) {
    std::fill_n(scratch_->sums, t.rows.size() * stride, 0.0F);
    work_.a.shape->for_each_piece(t.depth, strip_rows, [&](const band& owner, range pixels) {
      load_factors(pixels, channels);
      list_terms(owner, pixels);
      multiply(taps_, pixels_, channels, true);
    });
    deliver(work_, tiles_, partials_, t, channels, scratch_->sums, stride);
  }

  void load_factors(range steps, range channels) {
    work_.b.copy_block(0, steps, channels, false, scratch_->staging.bytes, stride * word_bytes);
  }

  void list_terms(const band& owner, range pixels) {
    const layout& patches = *work_.a.shape;
    pixels_.count = pixels.size();
    owner.for_each_row(pixels, [&](index_t i, index_t offset, index_t /*number*/) {
      pixels_.offsets[i] = offset;
      pixels_.rows[i] = i;
    });
    taps_.count = 0;
    patches.for_each_run(owner, {0, patches.columns()}, [&](const run& part) {
      for (index_t i = 0; i < part.length; ++i, ++taps_.count) {
        taps_.offsets[taps_.count] = part.offset + i * patches.step();
        taps_.rows[taps_.count] = part.column + i;
      }
    });
  }

  void multiply(const depthwise_job::terms& outer, const depthwise_job::terms& inner,
                range channels, bool adds) {
    const flushed_subnormals mode(true);
    work_.multiply({work_.a.data, &outer, &inner, channels,
                    reinterpret_cast<const float*>(scratch_->staging.bytes), scratch_->sums, stride,
                    adds});
  }

  const depthwise_product& work_;
  const tiling& tiles_;
  float* partials_;
  lease<worker_scratch> scratch_;
  depthwise_job::terms pixels_;
  depthwise_job::terms taps_;
};

inline void compute(const thread_pool& pool, const depthwise_product& work) {
  perform_tasks<depthwise_worker>(pool, work,
                                  tiling(work.shape, work.kernels->width, true, pool.size()));
}

}  // namespace lowprec::detail::cpu
