// lowprec._arrays: conversions, block formats and products for NumPy.
#include <nanobind/stl/string.h>

#include "arrays/binding.hpp"
#include "lowprec/core/version.hpp"
#include "own_threads.hpp"

NB_MODULE(_arrays, module) {
  using namespace lowprec::python::arrays;
  using lowprec::python::own_threads;
  module.attr("version") = lowprec::detail::text_of(
      LOWPREC_VERSION_MAJOR, ".", LOWPREC_VERSION_MINOR, ".", LOWPREC_VERSION_PATCH);
  module.def("instruction_set", lowprec::instruction_set);
  module.def("get_num_threads", [] { return own_threads{}.threads; });
  module.def("set_num_threads", [](int threads) { own_threads::setting = threads; });
  bind_cast(module);
  bind_blocks(module);
  bind_matmul(module);
  bind_reductions(module);
  bind_round_to(module);
}
