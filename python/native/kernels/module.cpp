// lowprec.torch._kernels: the forward and backward functions behind `accelerate`.
#include <nanobind/stl/array.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/binding.hpp"

namespace lowprec::python {
namespace {

using guard_words = std::array<std::uint32_t, product_guard::word_count>;

void bind_guard(nb::module_& module) {
  const auto read = [](shared_guard& own) {
    guard_words words;
    const std::lock_guard lock(own.mutex);
    std::copy_n(own.guard.words(), words.size(), words.begin());
    return words;
  };
  const auto write = [](shared_guard& own, const guard_words& words) {
    const std::lock_guard lock(own.mutex);
    own.guard = {};
    std::ranges::copy(words, own.guard.words());
  };
  nb::class_<shared_guard>(module, "Guard")
      .def(nb::init<>())
      .def_prop_rw("words", read, write)
      .def("is_guarded", [](shared_guard& own, int which) {
        if (which < 0 || which >= 3) throw nb::index_error("a guard has three products");
        const std::lock_guard lock(own.mutex);
        return own.guard.is_guarded(product{which});
      });
}

bool multiplies_bfloat16() {
  const auto square = of_shape<bfloat16>({256, 256});
  return gemm_plan(serial{}, square, square, square).unit->element ==
         detail::cpu::packed_type::bf16;
}

}  // namespace
}  // namespace lowprec::python

NB_MODULE(_kernels, module) {
  using namespace lowprec::python;
  // An autograd graph that is alive at the exit still holds some of our objects.
  nb::set_leak_warnings(false);
  torch_threads::bind(module);
  nb::enum_<matmul>(module, "Matmul")
      .value("as_stored", matmul::as_stored)
      .value("block_int16", matmul::block_int16)
      .value("block_int8", matmul::block_int8);
  nb::enum_<pass_kind>(module, "Pass")
      .value("training", pass_kind::training)
      .value("evaluation", pass_kind::evaluation)
      .value("recomputation", pass_kind::recomputation);
  module.def("multiplies_bfloat16", multiplies_bfloat16);
  bind_guard(module);
  bind_linear(module);
  bind_convolution(module);
  bind_attention(module);
  bind_loss(module);
  bind_pointwise(module);
}
