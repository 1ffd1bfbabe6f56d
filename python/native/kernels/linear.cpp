// The linear layer. Under autocast it reads float weights in place, and writes float gradients.
#include "kernels/binding.hpp"

namespace lowprec::python {
namespace {

// f(Matmul{}, T{}, W{}), for the types of the activations and of the weights.
void with_linear_types(matmul arithmetic, const array& rows, const array& weight, const auto& f) {
  with_matmul(arithmetic, [&](auto chosen) {
    if (holds<float>(rows)) return f(chosen, float{}, float{});
    with_type_of(weight, [&](auto of_weights) { f(chosen, bfloat16{}, of_weights); });
  });
}

bool linear_takes_integers(matmul arithmetic, bool is_bfloat16, index_t rows, index_t inputs,
                           index_t outputs) {
  bool takes = false;
  with_matmul(arithmetic, [&]<class Matmul>(Matmul) {
    const auto plan_for = [&]<class T>(T) {
      return gemm_plan<Matmul>(serial{}, of_shape<const T>({rows, inputs}),
                               transposed(of_shape<const T>({outputs, inputs})),
                               of_shape<T>({rows, outputs}));
    };
    takes = takes_integers(is_bfloat16 ? plan_for(bfloat16{}) : plan_for(float{}));
  });
  return takes;
}

void linear_forward_pass(matmul arithmetic, shared_guard& shared, pass_kind kind, const array& x,
                         const array& weight, const array& bias, const array& y) {
  with_linear_types(arithmetic, x, weight, [&]<class Matmul, class T, class W>(Matmul, T, W) {
    shared.forward(kind, [&](product_guard& guard, const guard_options& options) {
      return linear<Matmul>(torch_threads{}, rows_of<const T>(x), view_of<const W, 2>(weight),
                            elements_of<const T>(bias), rows_of<T>(y), guard, options);
    });
  });
}

void linear_backward_pass(matmul arithmetic, shared_guard& shared, const array& x,
                          const array& weight, const array& dy, const array& dx, const array& dw,
                          const array& db) {
  with_linear_types(arithmetic, dy, weight, [&]<class Matmul, class T, class W>(Matmul, T, W) {
    const linear_gradients<T, W> gradients{rows_of<T>(dx), view_of<W, 2>(dw), elements_of<W>(db)};
    shared.backward([&](product_guard& guard) {
      linear_backward<Matmul>(torch_threads{}, rows_of<const T>(x), view_of<const W, 2>(weight),
                              rows_of<const T>(dy), gradients, workspace(), guard);
    });
  });
}

}  // namespace

void bind_linear(nb::module_& module) {
  module.def("linear_takes_integers", linear_takes_integers);
  def_kernel(module, "linear", linear_forward_pass);
  def_kernel(module, "linear_backward", linear_backward_pass);
}

}  // namespace lowprec::python
