// GEMM and the three passes of a convolution. Each describes its arrays as matrices, for one
// kernel.
#pragma once

#include "lowprec/core/view.hpp"
#include "lowprec/cuda/product/driver.cuh"
#include "lowprec/ops/conv.hpp"
#include "lowprec/ops/gemm.hpp"

namespace lowprec::detail::cuda {

template <class View>
plain_axis axis_of(const View& tensor, std::size_t axis) {
  return {tensor.extent(axis), tensor.stride(axis)};
}

template <class View>
matrix<data_of<View>, plain_axis> as_matrix(const View& array, plain_axis batch) {
  return {array.data(), axis_of(array, 0), axis_of(array, 1), batch};
}

template <class A, class B, class C, class Stage>
void gemm(context& on, const A& a, const B& b, const array_view<C, 2>& c, const Stage& stage,
          const batch_strides& batch = {}) {
  const bool a_by_line = runs_along_rows(a);
  const bool b_by_line = runs_along_rows(lowprec::transposed(b));
  compute(on, as_matrix(a_by_line ? a : lowprec::transposed(a), {batch.count, batch.a}), a_by_line,
          as_matrix(b_by_line ? lowprec::transposed(b) : b, {batch.count, batch.b}), b_by_line,
          output<matrix<C*, plain_axis>, Stage>{as_matrix(c, {batch.count, batch.c}), stage,
                                                c.extent(0)});
}

// An axis of channels or filters, as the groups and what is within each.
struct grouped_axis {
  plain_axis within;
  plain_axis groups;

  grouped_axis(plain_axis all, index_t count)
      : within{all.count / count, all.stride}, groups{count, within.count * all.stride} {}
};

// A row for each position, and a column for each tap and channel of a group.
template <class View>
patches<data_of<View>> patches_of(const View& x, const window_axis& down, const window_axis& across,
                                  index_t groups) {
  const grouped_axis channels(axis_of(x, 3), groups);
  return {{x.data(), folded_axis(axis_of(x, 0), {down.positions, 0}, {across.positions, 0}),
           folded_axis({down.taps, 0}, {across.taps, 0}, channels.within), channels.groups},
          {down, x.stride(1)},
          {across, x.stride(2)}};
}

// A row for each pixel, and a column for each channel of a group.
template <class View>
matrix<data_of<View>, folded_axis> pixels_of(const View& y, index_t groups) {
  const grouped_axis channels(axis_of(y, 3), groups);
  return {y.data(), folded_axis(axis_of(y, 0), axis_of(y, 1), axis_of(y, 2)),
          folded_axis(channels.within), channels.groups};
}

// A row for each filter of a group, and a column for each tap and channel.
template <class View>
matrix<data_of<View>, folded_axis> filters_of(const View& w, index_t groups) {
  const grouped_axis filters(axis_of(w, 0), groups);
  return {w.data(), folded_axis(filters.within),
          folded_axis(axis_of(w, 1), axis_of(w, 2), axis_of(w, 3)).merged(), filters.groups};
}

// A row for each tap, last first, and filter of a group; a column for each channel.
template <class View>
matrix<data_of<View>, folded_axis> reversed_filters_of(const View& w, index_t groups) {
  const grouped_axis filters(axis_of(w, 0), groups);
  const index_t last_tap = (w.extent(1) - 1) * w.stride(1) + (w.extent(2) - 1) * w.stride(2);
  return {w.data() + (w.size() == 0 ? 0 : last_tap),
          folded_axis({w.extent(1), -w.stride(1)}, {w.extent(2), -w.stride(2)}, filters.within),
          folded_axis(axis_of(w, 3)), filters.groups};
}

template <class T, class Stage>
auto into_pixels(const array_view<T, 4>& y, index_t groups, const Stage& stage) {
  return output<matrix<T*, folded_axis>, Stage>{pixels_of(y, groups), stage, 0,
                                                y.extent(3) / groups};
}

template <class X, class W, class Y, class Stage>
void conv2d(context& on, const conv_geometry& geometry, const X& x, const W& w, const Y& y,
            const Stage& stage) {
  const auto& [down, across, groups] = geometry;
  compute(on, patches_of(x, down, across, groups), always<true>{}, filters_of(w, groups),
          always<true>{}, into_pixels(y, groups, stage));
}

template <class Y, class W, class X, class Stage>
void conv2d_backward_data(context& on, const conv_geometry& geometry, const Y& dy, const W& w,
                          const X& dx, const Stage& stage) {
  const auto& [down, across, groups] = geometry;
  compute(on, patches_of(dy, down.transposed(), across.transposed(), groups), always<true>{},
          reversed_filters_of(w, groups), always<false>{}, into_pixels(dx, groups, stage));
}

template <class X, class Y, class W, class Stage>
void conv2d_backward_weights(context& on, const conv_geometry& geometry, const X& x, const Y& dy,
                             const array_view<W, 4>& dw, const Stage& stage) {
  const auto& [down, across, groups] = geometry;
  compute(on, pixels_of(dy, groups), always<false>{}, patches_of(x, down, across, groups),
          always<false>{},
          output<matrix<W*, folded_axis>, Stage>{filters_of(dw, groups), stage,
                                                 dw.extent(0) / groups, 0});
}

}  // namespace lowprec::detail::cuda
