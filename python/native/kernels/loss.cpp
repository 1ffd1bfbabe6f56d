// The output layer, fused with its loss.
#include <cstdint>
#include <tuple>

#include "kernels/binding.hpp"

namespace lowprec::python {
namespace {

struct saved_loss {
  std::tuple<saved_linear_cross_entropy<float, torch_threads>,
             saved_linear_cross_entropy<bfloat16, torch_threads>>
      by_type;
  matmul arithmetic = matmul::as_stored;
  float mean = 0;
  bool is_sparse = false;

  template <class T>
  auto& of() {
    return std::get<saved_linear_cross_entropy<T, torch_threads>>(by_type);
  }

  // f(Matmul{}, T{})
  void visit(const array& x, const auto& f) const {
    with_matmul(arithmetic,
                [&](auto chosen) { with_type_of(x, [&](auto type) { f(chosen, type); }); });
  }
};

void loss_forward_pass(matmul arithmetic, shared_guard& shared, saved_loss& saved, const array& x,
                       const array& weight, const array& bias, const array& labels,
                       index_t ignore_index, float smoothing, std::uint64_t seed) {
  saved.arithmetic = arithmetic;
  saved.visit(x, [&]<class Matmul, class T>(Matmul, T) {
    shared.forward(pass_kind::training, [&](product_guard& guard, const guard_options& options) {
      return linear_cross_entropy<Matmul>(torch_threads{}, rows_of<const T>(x),
                                          rows_of<const T>(weight), elements_of<const T>(bias),
                                          elements_of<const std::int64_t>(labels), saved.of<T>(),
                                          workspace(), guard,
                                          {.ignore_index = ignore_index,
                                           .label_smoothing = smoothing,
                                           .guard = options,
                                           .noise = noise_of(seed),
                                           .recompute_logits = false});
    });
    saved.mean = saved.of<T>().value();
    saved.is_sparse = saved.of<T>().is_sparse();
  });
}

void loss_backward_pass(shared_guard& shared, saved_loss& saved, float scale, const array& x,
                        const array& weight, const array& dx, const array& dw, const array& db) {
  saved.visit(x, [&]<class Matmul, class T>(Matmul, T) {
    const linear_gradients<T> gradients{rows_of<T>(dx), rows_of<T>(dw), elements_of<T>(db)};
    shared.backward([&](product_guard& guard) {
      linear_cross_entropy_backward<Matmul>(torch_threads{}, rows_of<const T>(x),
                                            rows_of<const T>(weight), saved.of<T>(), scale,
                                            gradients, workspace(), guard);
    });
  });
}

}  // namespace

void bind_loss(nb::module_& module) {
  nb::class_<saved_loss>(module, "SavedLoss")
      .def(nb::init<>())
      .def_ro("mean", &saved_loss::mean)
      .def_ro("is_sparse", &saved_loss::is_sparse);
  def_kernel(module, "linear_cross_entropy", loss_forward_pass);
  def_kernel(module, "linear_cross_entropy_backward", loss_backward_pass);
}

}  // namespace lowprec::python
