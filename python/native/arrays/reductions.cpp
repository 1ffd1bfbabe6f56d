// Reductions of contiguous arrays, without the kernels for strided ones.
#include "lowprec/ops/reductions.hpp"

#include "arrays/binding.hpp"
#include "own_threads.hpp"

namespace lowprec::python::arrays {
namespace {

// f(accumulator, pointer to the elements), for their own type.
template <class F>
double reduced(const memory& array, std::string_view type, bool in_double, const F& f) {
  double result = 0;
  compute(array.size(), [&] {
    choose("the array's type", type, real_operands, [&]<class T>(choice<T>) {
      const T* const elements = array.elements<const T>().data();
      result = in_double ? f(double{}, elements) : f(detail::accumulator_for<float, T>{}, elements);
    });
  });
  return result;
}

double sum_array(nb::handle x_array, std::string_view type, bool in_double) {
  const auto x = memory::to_read(x_array);
  return reduced(x, type, in_double, [&]<class Sum, class T>(Sum, const T* elements) {
    return detail::reduce<Sum>(own_threads{}, x.size(), detail::plain_terms<const T*>{elements});
  });
}

double dot_arrays(nb::handle x_array, nb::handle y_array, std::string_view type, bool in_double) {
  const auto x = memory::to_read(x_array);
  const auto y = memory::to_read(y_array);
  return reduced(x, type, in_double, [&]<class Sum, class T>(Sum, const T* elements) {
    if (x.size() != y.size()) detail::fail("dot", "the arrays' sizes differ");
    const detail::product_terms<const T*, const T*> terms{elements, y.elements<const T>().data()};
    return detail::reduce<Sum>(own_threads{}, x.size(), terms);
  });
}

double norm_of_array(nb::handle x_array, std::string_view type, bool in_double) {
  const auto x = memory::to_read(x_array);
  return reduced(x, type, in_double, [&]<class Sum>(Sum, const auto* elements) {
    return detail::norm_of<Sum>(own_threads{}, x.size(), elements);
  });
}

}  // namespace

void bind_reductions(nb::module_& module) {
  module.def("sum", sum_array);
  module.def("dot", dot_arrays);
  module.def("norm", norm_of_array);
}

}  // namespace lowprec::python::arrays
