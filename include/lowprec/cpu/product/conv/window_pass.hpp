// For the convolutions that go through their positions in rectangles, and not as rows of a matrix.
#pragma once

#include "lowprec/cpu/product/conv/im2col.hpp"

namespace lowprec::detail::cpu {

struct pixel_block {
  index_t image;
  range rows;
  range columns;

  index_t size() const { return rows.size() * columns.size(); }
};

struct window_pass {
  window_axis down;
  window_axis across;
  per_axis source_strides;
  per_axis pixel_strides;  // of the tensor with a pixel for each position: the output, or dy
  bool is_wgrad;
  bool is_dgrad;

  static window_pass of(const conv_problem& problem) {
    return {problem.down(),
            problem.across(),
            per_axis::of(problem.source().strides),
            per_axis::of(problem.at_positions().strides),
            problem.is_wgrad(),
            problem.pass == conv_pass::backward_data};
  }

  static window_pass over_elements(const conv_problem& problem) {
    window_pass pass = of(problem);
    pass.across = problem.across_elements();
    if (problem.x.extent(3) > 1) pass.source_strides.pixel = pass.source_strides.channel;
    return pass;
  }

  // Takes a block from the front of some positions, which are numbered through the batch. It is
  // whole rows of one image, or part of a row. Its padded window has at most `most` pixels, and if
  // possible few enough for L1.
  pixel_block first_block(range pixels, index_t most) const {
    constexpr index_t wanted = 2048;
    const index_t column = pixels.begin % across.positions;
    const index_t row = pixels.begin / across.positions % down.positions;
    const index_t least_height = padded_height(down, 1);
    const index_t spare = most / least_height - padded_width(across, 1);
    const index_t widest = (spare / across.stride / tile_pixels + 1) * tile_pixels;
    const range columns = range{0, across.positions}.piece(column, smaller(widest, pixels.size()));
    index_t height = 1;
    if (columns.size() == across.positions) {
      const index_t pitch = padded_width(across, across.positions);
      const index_t rows = smaller(larger(wanted / pitch, 3 * least_height), most / pitch);
      height = smaller((rows - least_height) / down.stride + 1, pixels.size() / across.positions);
    }
    return {pixels.begin / across.positions / down.positions,
            range{0, down.positions}.piece(row, height), columns};
  }

  index_t pixel_offset(index_t image, index_t row, index_t column) const {
    return image * pixel_strides.image + row * pixel_strides.row + column * pixel_strides.pixel;
  }
};

// Of `count` coordinates from `origin` on, those that lie within the source.
inline range part_within(index_t origin, index_t count, index_t source) {
  const index_t end = larger(smaller(source - origin, count), 0);
  return {smaller(larger(-origin, 0), end), end};
}

}  // namespace lowprec::detail::cpu
