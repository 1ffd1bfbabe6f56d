// Products of plain matrices, in the types that lowprec::kernels has compiled.
#include "arrays/binding.hpp"
#include "own_threads.hpp"

namespace lowprec::python::arrays {
namespace {

void multiply_batches(nb::handle a_array, std::string_view a_type, nb::handle b_array,
                      std::string_view b_type, nb::handle c_array, std::string_view arithmetic) {
  const auto a = memory::to_read(a_array);
  const auto b = memory::to_read(b_array);
  const auto c = memory::to_write(c_array);
  compute(a.size() + b.size() + c.size(), [&] {
    choose("arithmetic", arithmetic, arithmetics, [&]<class Matmul>(choice<Matmul>) {
      choose("a's type", a_type, operands, [&]<class A>(choice<A>) {
        choose("b's type", b_type, operands, [&]<class B>(choice<B>) {
          gemm<Matmul>(own_threads{}, a.as<const A, 3>(), b.as<const B, 3>(), c.as<float, 3>());
        });
      });
    });
  });
}

void multiply_in_double(nb::handle a_array, std::string_view a_type, nb::handle b_array,
                        std::string_view b_type, nb::handle c_array, std::string_view arithmetic) {
  const auto a = memory::to_read(a_array);
  const auto b = memory::to_read(b_array);
  const auto c = memory::to_write(c_array);
  compute(a.size() + b.size() + c.size(), [&] {
    choose("arithmetic", arithmetic, arithmetics, [](auto /*all are exact here*/) {});
    choose("a's type", a_type, real_operands, [&]<class A>(choice<A>) {
      choose("b's type", b_type, real_operands, [&]<class B>(choice<B>) {
        gemm(own_threads{}, a.as<const A, 3>(), b.as<const B, 3>(), c.as<double, 3>());
      });
    });
  });
}

}  // namespace

void bind_matmul(nb::module_& module) {
  module.def("gemm", multiply_batches);
  module.def("gemm_in_double", multiply_in_double);
}

}  // namespace lowprec::python::arrays
