// Dropout, the activations and the norms.
#include <cstdint>

#include "kernels/binding.hpp"

namespace lowprec::python {
namespace {

// A backward is the same as its forward.
void dropout_pass(const array& x, const array& y, float rate, std::uint64_t seed) {
  with_type_of(x, [&]<class T>(T) {
    dropout(torch_threads{}, elements_of<const T>(x), elements_of<T>(y), rate, noise_of(seed));
  });
}

template <class F>
void activation_forward_pass(const array& x, const array& y) {
  with_type_of(x, [&]<class T>(T) {
    activate(torch_threads{}, F{}, elements_of<const T>(x), elements_of<T>(y));
  });
}

template <class F>
void activation_backward_pass(const array& x, const array& dy, const array& dx) {
  with_type_of(x, [&]<class T>(T) {
    activate_backward(torch_threads{}, F{}, elements_of<const T>(x), elements_of<const T>(dy),
                      elements_of<T>(dx));
  });
}

template <class F>
void bind_activation(nb::module_& module) {
  def_kernel(module, F::name, activation_forward_pass<F>);
  def_kernel(module, detail::text_of(F::name, "_backward").c_str(), activation_backward_pass<F>);
}

constexpr index_t statistics_floats = sizeof(row_statistics) / sizeof(float);

array_view<row_statistics, 1> statistics_in(const array& floats) {
  const auto all = elements_of<float>(floats);
  return view(reinterpret_cast<row_statistics*>(all.data()), all.size() / statistics_floats);
}

// Without a bias it is an RMS norm.
void norm_forward_pass(const array& x, const array& weight, const array& bias, float eps,
                       const array& y, const array& statistics) {
  with_type_of(x, [&]<class T>(T) {
    const auto gain = elements_of<const float>(weight);
    if (bias.is_valid()) {
      layer_norm(torch_threads{}, rows_of<const T>(x), gain, elements_of<const float>(bias), eps,
                 rows_of<T>(y), statistics_in(statistics));
    } else {
      rms_norm(torch_threads{}, rows_of<const T>(x), gain, eps, rows_of<T>(y),
               statistics_in(statistics));
    }
  });
}

void norm_backward_pass(bool is_centred, const array& x, const array& weight,
                        const array& statistics, const array& dy, const array& dx, const array& dw,
                        const array& db) {
  with_type_of(x, [&]<class T>(T) {
    const auto backward = is_centred ? layer_norm_backward<torch_threads, const T>
                                     : rms_norm_backward<torch_threads, const T>;
    backward(torch_threads{}, rows_of<const T>(x), elements_of<const float>(weight),
             statistics_in(statistics), rows_of<const T>(dy),
             {rows_of<T>(dx), elements_of<float>(dw), elements_of<float>(db)}, workspace(), {});
  });
}

}  // namespace

void bind_pointwise(nb::module_& module) {
  def_kernel(module, "dropout", dropout_pass);
  bind_activation<gelu>(module);
  bind_activation<gelu_tanh>(module);
  bind_activation<silu>(module);
  module.attr("STATISTICS_FLOATS") = statistics_floats;
  def_kernel(module, "norm", norm_forward_pass);
  def_kernel(module, "norm_backward", norm_backward_pass);
}

}  // namespace lowprec::python
