// The three passes of a convolution on the CPU. Each is one product, with patches as an operand.
#pragma once

#include "lowprec/cpu/patches.hpp"
#include "lowprec/cpu/prepack.hpp"
#include "lowprec/cpu/product/choice.hpp"
#include "lowprec/cpu/product/depthwise.hpp"
#include "lowprec/cpu/product/driver.hpp"
#include "lowprec/cpu/product/scatter.hpp"

namespace lowprec::detail::cpu {

class convolution {
 public:
  // y = patches of x * filters
  void plan_forward(const conv_geometry& geometry, const tensor_shape& x, const tensor_shape& w,
                    const tensor_shape& y) {
    start(pass::forward, geometry.vertical, geometry.horizontal, geometry.groups, x, w);
    is_depthwise_ ? describe_taps(w, false, layouts_.b) : describe_filters(w, groups_, layouts_.b);
    bands_.describe_pixels(y, groups_, layouts_.c);
  }

  // dx = patches of dy, under the transposed window * reversed filters
  void plan_backward_data(const conv_geometry& geometry, const tensor_shape& dy,
                          const tensor_shape& w, const tensor_shape& dx) {
    canvases_ = {geometry, dx.extents.image, w.extents.channel};
    if (canvases_.suits(w.extents.image / geometry.groups))
      return plan_scatter(geometry.groups, dy, w, dx);
    start(pass::backward_data, geometry.vertical.transposed(), geometry.horizontal.transposed(),
          geometry.groups, dy, w);
    is_depthwise_ ? describe_taps(w, true, layouts_.b)
                  : describe_reversed_filters(w, groups_, layouts_.b);
    bands_.describe_pixels(dx, groups_, layouts_.c);
  }

  // transposed dw = transposed patches of x * dy
  void plan_backward_weights(const conv_geometry& geometry, const tensor_shape& x,
                             const tensor_shape& dy, const tensor_shape& dw) {
    start(pass::backward_weights, geometry.vertical, geometry.horizontal, geometry.groups, x, dw);
    bands_.describe_pixels(dy, groups_, layouts_.b);
    describe_filters(dw, groups_, layouts_.c);
  }

  // Takes the tensors in the order of the plan.
  template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
  void run(const thread_pool& pool, const A& a, const B& b, C* c, const Stage& stage) const {
    using a_type = typename A::value_type;
    const product_shape shape = this->shape();
    with_kernels<Dispatch, Matmul, a_type, typename B::value_type>(
        shape, is_in_panels<B> || suits_pairs(),
        [&]<class Isa, class Packed>(Isa, Packed, const kernel_set& kernels) {
          const bool sums_over_pixels = pass_ == pass::backward_weights;
          product work{shape, operand::of<Isa, Packed>(a.data(), layouts_.a, !sums_over_pixels),
                       operand::of<Isa, Packed>(b.data(), layouts_.b,
                                                pass_ == pass::forward && !is_depthwise_),
                       output::of<Isa>(c, layouts_.c, stage, sums_over_pixels && is_depthwise_),
                       &kernels};
          if constexpr (is_view<A> && std::same_as<Packed, float>) {
            if (is_depthwise_) {
              return compute(
                  pool, depthwise_product{work, sums_over_pixels, shares_source_,
                                          shares_source_ ? multiply_depthwise<Isa, float, true>
                                                         : multiply_depthwise<Isa, a_type, false>});
            }
          }
          if (pass_ == pass::scatter)
            return compute(pool,
                           scattered_product{work, &canvases_, &on_canvas_, add_to_canvas<Isa>});
          if (sums_over_pixels)
            std::swap(work.a, work.b);  // dy goes first, because it is the one with zeros
          compute(pool, work, is_in_panels<B>);
        });
  }

 private:
  enum class pass { forward, backward_data, scatter, backward_weights };

  // patches of dx += dy * filters
  void plan_scatter(index_t groups, const tensor_shape& dy, const tensor_shape& w,
                    const tensor_shape& dx) {
    pass_ = pass::scatter;
    is_depthwise_ = false;
    groups_ = groups;
    describe_all_pixels(dy, layouts_.a);
    describe_filters(w, groups, layouts_.b);
    describe_all_pixels(dx, layouts_.c);
    canvases_.describe_patches(on_canvas_);
  }

  void describe_all_pixels(const tensor_shape& tensor, layout& matrix) {
    const auto each = [](index_t size) { return window_axis{size, size, 1, 1, 0, 1}; };
    bands_.cut(each(tensor.extents.row), each(tensor.extents.pixel));
    bands_.describe_pixels(tensor, groups_, matrix);
  }

  void start(pass which, const window_axis& vertical, const window_axis& horizontal, index_t groups,
             const tensor_shape& source, const tensor_shape& w) {
    pass_ = which;
    shares_source_ = which == pass::backward_weights && groups == 1 && suits_shared_source(w);
    is_depthwise_ = source.is_plain && w.is_plain &&
                    (shares_source_ || (source.strides.channel == 1 && is_depthwise(w, groups)));
    groups_ = is_depthwise_ ? 1 : groups;
    channels_ = source.extents.channel / groups;
    bands_.cut(vertical, horizontal);
    bands_.describe_patches(source, groups, layouts_.a);
  }

  // With more weights than these, the micro-kernel repays the copying of their short patches.
  static bool suits_shared_source(const tensor_shape& w) {
    const index_t taps = w.extents.row * w.extents.pixel;
    return w.extents.channel == 1 && taps <= most_depthwise_taps && taps * w.extents.image <= 2048;
  }

  product_shape shape() const {
    const index_t pixels = layouts_.a.rows();
    const index_t terms = layouts_.a.columns();
    if (pass_ == pass::scatter) return {groups_, pixels, on_canvas_.columns(), terms};
    if (pass_ != pass::backward_weights) return {groups_, pixels, layouts_.c.columns(), terms};
    const index_t filters = layouts_.b.columns();
    return is_depthwise_ ? product_shape{1, terms, filters, pixels}
                         : product_shape{groups_, filters, terms, pixels};
  }

  // Patches of an odd number of channels would have to be copied, a few elements at a time.
  bool suits_pairs() const {
    return !is_depthwise_ && (channels_ % 2 == 0 || channels_ > 2 || pass_ == pass::scatter ||
                              pass_ == pass::backward_weights);
  }

  window_bands bands_;
  product_layouts layouts_;  // `a` is the patches
  canvas_plan canvases_;
  layout on_canvas_;
  pass pass_ = pass::forward;
  bool is_depthwise_ = false;
  bool shares_source_ = false;
  index_t groups_ = 1;
  index_t channels_ = 0;
};

}  // namespace lowprec::detail::cpu
