// lowprec.torch._optimizers, which _optimizers.pyi describes.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "batch.hpp"
#include "released_gil.hpp"

namespace lowprec::python {
namespace {

// Null for settings that the library refuses. PyTorch may take them, and words its own errors.
template <class Rule>
std::unique_ptr<batch> checked_batch(const batch_options& options, const Rule& rule) {
  try {
    Rule unsigned_rate = rule;  // rounding can take a schedule just below zero
    unsigned_rate.lr = std::abs(rule.lr);
    unsigned_rate.check();
  } catch (const error&) {
    return nullptr;
  }
  return make_batch(options, rule);
}

void bind_rules(nb::module_& module) {
  using options = const batch_options&;
  module.def("sgd", [](options given, float lr, float momentum, float decay, bool nesterov) {
    return checked_batch(given, sgd{lr, momentum, decay, nesterov && momentum != 0});
  });
  module.def("adam", [](options given, float lr, float beta1, float beta2, float eps, float decay,
                        bool is_decoupled) {
    return checked_batch(given, any_adam{{lr, beta1, beta2, eps, is_decoupled ? decay : 0},
                                         is_decoupled ? 0 : decay});
  });
  module.def(
      "adafactor",
      [](options given, float lr, float beta2_decay, std::optional<float> eps1, float eps2, float d,
         float decay) {
        return checked_batch(
            given, adafactor{lr, beta2_decay, eps1.value_or(adafactor{}.eps1), eps2, d, decay});
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  nb::enum_<muon_lr>(module, "MuonLr")
      .value("original", muon_lr::original)
      .value("match_rms_adamw", muon_lr::match_rms_adamw)
      .value("spectral_unclamped", muon_lr::spectral_unclamped);
  module.def("muon", [](options given, float lr, float decay, float momentum, bool nesterov,
                        std::array<float, 3> abc, float eps, int steps, muon_lr adjustment) {
    return checked_batch(
        given,
        muon{lr, decay, momentum, nesterov, {abc[0], abc[1], abc[2]}, eps, steps, adjustment});
  });
}

using block8_moment = detail::moment_storage<block8>;

template <bool Encodes>
void transfer_block8(const array& codes, const array& values) {
  const auto bytes = elements_of<std::uint8_t>(codes);
  const auto moment = elements_of<bfloat16>(values);
  if (bytes.size() != block8_moment::stride_for(moment.size()))
    detail::fail("lowprec.torch", "a block8 moment does not match its parameter");
  launch_ranges(torch_threads{}, moment.size(),
                detail::moment_transfer_body<block8_moment>{
                    block8_moment::in(bytes.data(), moment.size()),
                    Encodes ? moment.data() : nullptr, Encodes ? nullptr : moment.data()});
}

}  // namespace
}  // namespace lowprec::python

NB_MODULE(_optimizers, module) {
  using namespace lowprec::python;
  using without_gil = nb::call_guard<released_gil>;
  torch_threads::bind(module);
  nb::class_<batch_options>(module, "Options")
      .def(nb::init<std::string, std::string, std::string, std::uint64_t, float, bool>());
  nb::class_<batch>(module, "Batch")
      .def("add", &batch::add)
      .def("find_non_finite", &batch::find_non_finite, without_gil())
      .def("update", &batch::update, without_gil());
  bind_rules(module);
  module.def("block8_bytes", block8_moment::stride_for);
  module.def("encode_block8", transfer_block8<true>, without_gil());
  module.def("decode_block8", transfer_block8<false>, without_gil());
}
