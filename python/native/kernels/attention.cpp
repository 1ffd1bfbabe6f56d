// Attention over PyTorch's tensors, which are {sequences, heads, positions, width}.
#include <nanobind/stl/optional.h>

#include <cstdint>
#include <optional>

#include "kernels/binding.hpp"
#include "kernels/mask_pattern.hpp"

namespace lowprec::python {
namespace {

template <class T>
array_view<T, 4> heads_of(const array& given) {
  const auto all = view_of<T, 4>(given);
  return {all.data(),
          {all.extent(0), all.extent(2), all.extent(1), all.extent(3)},
          {all.stride(0), all.stride(2), all.stride(1), all.stride(3)}};
}

std::optional<mask_pattern> recognise_mask(const array& mask) {
  const auto bytes = view_of<const std::uint8_t, 3>(mask);
  if (bytes.size() == 0 || (bytes.extent(2) > 1 && bytes.stride(2) != 1)) return std::nullopt;
  return mask_reader(bytes).recognise();
}

// What both passes are told.
struct attention_settings {
  mask_pattern mask;
  float scale;
  float dropout;
  std::uint64_t seed;
  bool may_take_bfloat16;  // for the products, even if the tensors are floats

  template <class T>
  detail::attention_inputs<T> inputs(const array& q, const array& k, const array& v) const {
    const qkv<const T> x{heads_of<const T>(q), heads_of<const T>(k), heads_of<const T>(v)};
    attention_options options = mask.options(x.k.extent(0), x.k.extent(1));
    options.scale = scale, options.dropout = dropout, options.noise = noise_of(seed);
    detail::check_attention("attention", torch_threads{}, x, options);
    return {x, options};
  }

  // The kernel rounds as it packs, which spares a pass over each tensor.
  template <template <class> class Pass, class T>
  void run(const Pass<T>& pass) const {
    using detail::cpu::native_dispatch, detail::cpu::attention::run;
    may_take_bfloat16 ? run<native_dispatch, bfloat16>(torch_threads{}, pass, workspace())
                      : run<native_dispatch, T>(torch_threads{}, pass, workspace());
  }
};

void attention_forward_pass(const attention_settings& settings, const array& q, const array& k,
                            const array& v, const array& y, const array& statistics) {
  with_type_of(q, [&]<class T>(T) {
    settings.run(detail::attention_forward_pass<T>{settings.inputs<T>(q, k, v), heads_of<T>(y),
                                                   view_of<float, 4>(statistics)});
  });
}

void attention_backward_pass(const attention_settings& settings, const array& q, const array& k,
                             const array& v, const array& statistics, const array& dy,
                             const array& dq, const array& dk, const array& dv) {
  with_type_of(q, [&]<class T>(T) {
    // A CPU does not read the forward's output, so that need not be saved.
    settings.run(
        detail::attention_backward_pass<T>{settings.inputs<T>(q, k, v),
                                           {},
                                           view_of<const float, 4>(statistics),
                                           heads_of<const T>(dy),
                                           {heads_of<T>(dq), heads_of<T>(dk), heads_of<T>(dv)},
                                           false});
  });
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<mask_pattern>(module, "MaskPattern")
      .def(nb::init<bool>())
      .def_ro("has_blind_query", &mask_pattern::has_blind_query);
  nb::class_<attention_settings>(module, "AttentionSettings")
      .def(nb::init<mask_pattern, float, float, std::uint64_t, bool>())
      .def_ro("scale", &attention_settings::scale)
      .def("without_dropout",
           [](attention_settings settings) { return settings.dropout = 0, settings; });
  module.def("recognise_mask", recognise_mask, nb::call_guard<released_gil>());
  def_kernel(module, "attention", attention_forward_pass);
  def_kernel(module, "attention_backward", attention_backward_pass);
}

}  // namespace lowprec::python
