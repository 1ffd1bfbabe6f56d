// col2im: the input's gradient (dgrad) of a convolution from few channels to many.
//
// As patches of dy times the filters, it would be a narrow product that reads each pixel of dy once
// for every tap. Instead each pixel is multiplied once, into a whole patch of dx, and the patches
// are added up in a buffer of floats that holds a slice of one image: some rows, with their
// padding.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/gemm/packed.hpp"
#include "lowprec/ops/conv.hpp"

namespace lowprec::detail::cpu {

struct alignas(line_bytes) col2im_buffer {
  float values[max_slice_floats];
};

// Cuts the images of dx into slices of `rows`.
class image_slices {
 public:
  image_slices(const conv_geometry& geometry, index_t images, index_t channels, index_t rows)
      : down_(geometry.vertical),
        across_(geometry.horizontal),
        images_(images),
        channels_(channels),
        row_size_((across_.source + 2 * across_.padding) * channels),
        rows_(rows) {}

  // A row for each pixel of dy, at its place in a buffer that would hold all rows of its image.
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

  struct slice {
    index_t image;
    range rows;      // of dx
    range pixels;    // of dy, through the batch, whose patches meet them
    index_t origin;  // where it starts in `describe_patches`
    index_t size;
  };

  index_t count() const { return images_ * per_image(); }

  slice operator[](index_t number) const {
    const index_t image = number / per_image();
    const range rows = range{0, down_.source}.piece(number % per_image() * rows_, rows_);
    const index_t top = rows.begin + down_.padding - down_.margin();
    const auto first_pixel_from = [&](index_t padded_row) {
      const index_t row = smaller(ceil_div(larger(padded_row, 0), down_.stride), down_.positions);
      return (image * down_.positions + row) * across_.positions;
    };
    return {image,
            rows,
            {first_pixel_from(top), first_pixel_from(rows.end + down_.padding)},
            top * row_size_,
            (rows.size() + 2 * down_.margin()) * row_size_};
  }

  void store(const slice& done, const float* values, index_t group, const output& dx) const {
    values += down_.margin() * row_size_ + across_.padding * channels_;
    for (index_t row = done.rows.begin; row < done.rows.end; ++row, values += row_size_) {
      const index_t first = (done.image * down_.source + row) * across_.source;
      dx.store(group, {first, first + across_.source}, {0, channels_}, values, channels_);
    }
  }

 private:
  index_t per_image() const { return ceil_div(down_.source, rows_); }

  window_axis down_;
  window_axis across_;
  index_t images_;
  index_t channels_;
  index_t row_size_;
  index_t rows_;
};

// Takes the place of an output's store. Its "stage" is the slice's origin.
template <class Isa>
void col2im_add(void* values, const void* origin, const store_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    const store_job job = shared_job;
    const index_t shift = job.part.offset - *static_cast<const index_t*>(origin);
    // Neighbouring patches overlap, and a load waits long for a store that it overlaps in part.
    constexpr index_t apart = 6;
    for (index_t first = 0; first < apart; ++first) {
      for (index_t row = first; row < job.rows; row += apart) {
        float* const target = static_cast<float*>(values) + (job.offsets[row] + shift);
        const float* const sums = job.sums + row * job.sums_stride;
        for_each_register<Isa>(0, job.part.length, [&](index_t i, int count) LOWPREC_INLINE {
          store_lanes<Isa>(target + i,
                           load_lanes<Isa>(target + i, count) + load_lanes<Isa>(sums + i, count),
                           count);
        });
      }
    }
  });
}

template <class Dispatch>
store_function col2im_kernel() {
  store_function found = nullptr;
  Dispatch::visit([&]<class Isa>(Isa) { found = col2im_add<Isa>; });
  return found;
}

// A is the pixels of dy, B the filters, and C the pixels of dx. `patches` is from
// `describe_patches`.
inline void run_col2im(const thread_pool& pool, const product& work, const image_slices& slices,
                       const layout& patches, store_function add) {
  const product_plan& plan = work.plan;
  pool.share(plan.groups * slices.count(), plan.threads, [&](task_queue& queue) {
    const thread_scratch<col2im_buffer> memory;
    image_slices::slice slice{};
    product into_buffer = work;
    into_buffer.c = {&patches, false, memory->values, 0, &slice.origin, add};
    packed_gemm_worker worker(into_buffer, nullptr, nullptr);
    for (index_t number = 0; queue.take(number);) {
      const index_t group = number / slices.count();
      slice = slices[number % slices.count()];
      std::fill_n(memory->values, slice.size, 0.0F);
      worker.perform({group, 0, slice.pixels, {0, plan.n}, {0, plan.k}});
      slices.store(slice, memory->values, group, work.c);
    }
  });
}

}  // namespace lowprec::detail::cpu
