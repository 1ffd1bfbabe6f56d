// The guarded convolution, over tensors whose channels come last.
#include <nanobind/stl/array.h>

#include <array>

#include "kernels/binding.hpp"

namespace lowprec::python {
namespace {

// The stride, the padding and the dilation, each as a height and a width.
using window_settings = std::array<index_t, 6>;

detail::convolution_products products_for(const window_settings& all) {
  return {{{all[0], all[1]}, {all[2], all[3]}, {all[4], all[5]}}};
}

// f(Matmul{}, T{}). A convolution that multiplies as stored stays with PyTorch.
void with_convolution_types(matmul arithmetic, const array& images, const auto& f) {
  with_type_of(images, [&](auto type) {
    arithmetic == matmul::block_int16 ? f(block_int16{}, type) : f(block_int8{}, type);
  });
}

// It reads only the shapes.
bool conv2d_takes_integers(matmul arithmetic, const window_settings& window, const array& x,
                           const array& weight) {
  bool takes = false;
  with_convolution_types(arithmetic, x, [&]<class Matmul, class T>(Matmul, T) {
    const auto images = of_shape<T>(view_of<T, 4>(x).shape());
    const auto filters = of_shape<T>(view_of<T, 4>(weight).shape());
    const auto products = products_for(window);
    index_t shape[4];
    products.output_shape("conv2d", images, filters, shape);
    takes = takes_integers(
        conv2d_plan<Matmul>(serial{}, images, filters, of_shape<T>(shape), products.options));
  });
  return takes;
}

void conv2d_forward_pass(matmul arithmetic, shared_guard& shared, pass_kind kind,
                         const window_settings& window, const array& x, const array& weight,
                         const array& bias, const array& y) {
  with_convolution_types(arithmetic, x, [&]<class Matmul, class T>(Matmul, T) {
    shared.forward(kind, [&](product_guard& guard, const guard_options& options) {
      detail::guarded_pass<Matmul> pass(guard);
      pass.options = options;
      pass.multiply(torch_threads{},
                    detail::product_of<product::forward>(
                        view_of<const T, 4>(x), view_of<const T, 4>(weight), products_for(window)),
                    view_of<T, 4>(y), detail::optional_bias<T>{elements_of<const T>(bias)});
      return pass.options.recomputation_of;
    });
  });
}

void conv2d_backward_pass(matmul arithmetic, shared_guard& shared, const window_settings& window,
                          const array& x, const array& weight, const array& dy, const array& dx,
                          const array& dw) {
  with_convolution_types(arithmetic, x, [&]<class Matmul, class T>(Matmul, T) {
    shared.backward([&](product_guard& guard) {
      detail::guarded_pass<Matmul> pass(guard);
      guard.begin_backward(view_of<const T, 4>(x), {});
      const auto find = [&]<product Which>(const array& other, const array& result) {
        if (!result.is_valid()) return;
        pass.multiply(torch_threads{},
                      detail::product_of<Which>(view_of<const T, 4>(dy), view_of<const T, 4>(other),
                                                products_for(window)),
                      view_of<T, 4>(result), axpby{});
      };
      find.template operator()<product::weight_gradient>(x, dw);
      find.template operator()<product::input_gradient>(weight, dx);
    });
  });
}

}  // namespace

void bind_convolution(nb::module_& module) {
  module.def("conv2d_takes_integers", conv2d_takes_integers);
  def_kernel(module, "conv2d", conv2d_forward_pass);
  def_kernel(module, "conv2d_backward", conv2d_backward_pass);
}

}  // namespace lowprec::python
