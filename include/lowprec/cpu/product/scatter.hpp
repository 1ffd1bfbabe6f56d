// The input's gradient of a convolution from few channels to many.
//
// As patches of dy times the filters, it would be a narrow product that reads each pixel of dy once
// for every tap. Instead each pixel is multiplied once, into a whole patch of dx, and the patches
// are added up on a canvas: some rows of one image, with their padding, in floats.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/driver.hpp"
#include "lowprec/ops/conv.hpp"

namespace lowprec::detail::cpu {

struct alignas(line_bytes) canvas_memory {
  static constexpr index_t size = index_t{1} << 17;
  float values[size];
};

// How images are cut into canvases. It decides the order of sums, so it follows from shapes alone.
class canvas_plan {
 public:
  canvas_plan() = default;
  canvas_plan(const conv_geometry& geometry, index_t images, index_t channels)
      : down_(geometry.vertical),
        across_(geometry.horizontal),
        images_(images),
        channels_(channels),
        margin_((down_.taps - 1) * down_.dilation),
        row_size_((across_.source + 2 * across_.padding) * channels) {
    // Each cut repeats the work on a margin, so small batches are cut only so far.
    constexpr index_t enough_tasks = 16;
    const index_t shared =
        larger(ceil_div(down_.source, ceil_div(enough_tasks, images)), 8 * margin_);
    rows_ = smaller(canvas_memory::size / row_size_ - 2 * margin_, smaller(shared, down_.source));
  }

  // Whether patches are short enough to be one block, and adding them up costs little.
  bool suits(index_t filters) const {
    const index_t taps = down_.taps * across_.taps;
    return channels_ <= 32 && filters >= 2 * channels_ && filters <= 128 && taps > 1 &&
           taps <= most_words / channels_ && rows_ >= smaller(4 * margin_ + 1, down_.source);
  }

  // A row for each pixel of dy, at its place on a canvas that would hold all rows of its image.
  void describe_patches(layout& matrix) const {
    matrix.reset(down_.taps * across_.taps * channels_, 1, {});
    matrix.add_band({{images_, down_.positions, across_.positions},
                     {0, {0, down_.stride * row_size_, across_.stride * channels_}},
                     {}});
    for (index_t tap = 0; tap < down_.taps * across_.taps; ++tap) {
      matrix.add_run({tap * channels_, channels_,
                      tap / across_.taps * down_.dilation * row_size_ +
                          tap % across_.taps * across_.dilation * channels_});
    }
  }

  struct canvas {
    index_t image;
    range rows;      // of dx
    range pixels;    // of dy, through the batch, whose patches meet them
    index_t origin;  // where it starts in `describe_patches`
    index_t size;
  };

  index_t canvases() const { return images_ * per_image(); }

  canvas operator[](index_t number) const {
    const index_t image = number / per_image();
    const range rows = range{0, down_.source}.piece(number % per_image() * rows_, rows_);
    const index_t top = rows.begin + down_.padding - margin_;
    const auto first_pixel_from = [&](index_t padded_row) {
      const index_t row = smaller(ceil_div(larger(padded_row, 0), down_.stride), down_.positions);
      return (image * down_.positions + row) * across_.positions;
    };
    return {image,
            rows,
            {first_pixel_from(top), first_pixel_from(rows.end + down_.padding)},
            top * row_size_,
            (rows.size() + 2 * margin_) * row_size_};
  }

  void store(const canvas& done, const float* values, index_t group, const output& dx) const {
    values += margin_ * row_size_ + across_.padding * channels_;
    for (index_t row = done.rows.begin; row < done.rows.end; ++row, values += row_size_) {
      const index_t first = (done.image * down_.source + row) * across_.source;
      dx.store(group, {first, first + across_.source}, {0, channels_}, values, channels_);
    }
  }

 private:
  index_t per_image() const { return ceil_div(down_.source, rows_); }

  window_axis down_{};
  window_axis across_{};
  index_t images_ = 0;
  index_t channels_ = 0;
  index_t margin_ = 0;  // rows that a patch reaches past its first
  index_t row_size_ = 0;
  index_t rows_ = 0;
};

// Takes the place of an output's store. Its "stage" is the canvas's origin.
template <class Isa>
void add_to_canvas(void* values, const void* origin, const store_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    const store_job job = shared_job;
    const index_t shift = job.part.offset - *static_cast<const index_t*>(origin);
    for (index_t row = 0; row < job.rows; ++row) {
      float* const target = static_cast<float*>(values) + (job.offsets[row] + shift);
      const float* const sums = job.sums + row * job.sums_stride;
      for_each_register<Isa>(0, job.part.length, [&](index_t i, int count) LOWPREC_INLINE {
        store_lanes<Isa>(target + i,
                         load_lanes<Isa>(target + i, count) + load_lanes<Isa>(sums + i, count),
                         count);
      });
    }
  });
}

// `a` is the pixels of dy, `b` the filters, and `c` the pixels of dx.
struct scattered_product : product {
  const canvas_plan* plan;
  const layout* patches;
  void (*add)(void*, const void*, const store_job&);
};

inline void compute(const thread_pool& pool, const scattered_product& work) {
  const canvas_plan& plan = *work.plan;
  tiling tiles(work.shape, *work.kernels, false, 0, pool.size());
  tiles.widen_slabs();
  pool.share(work.shape.groups * plan.canvases(), tiles.workers(), [&](task_queue& queue) {
    const lease<canvas_memory> memory;
    canvas_plan::canvas canvas{};
    packed_product onto_canvas{work, nullptr};
    onto_canvas.c = {work.patches, false, memory->values, 0, &canvas.origin, work.add};
    product_worker worker(onto_canvas, tiles, nullptr);
    for (index_t number = 0; queue.take(number);) {
      const index_t group = number / plan.canvases();
      canvas = plan[number % plan.canvases()];
      std::fill_n(memory->values, canvas.size, 0.0F);
      worker.perform({group, 0, canvas.pixels, {0, work.shape.columns}, {0, work.shape.depth}});
      plan.store(canvas, memory->values, group, work.c);
    }
  });
}

}  // namespace lowprec::detail::cpu
