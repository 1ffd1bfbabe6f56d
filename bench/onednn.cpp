// oneDNN at its best: primitives are made once, and convolutions choose their own layouts, with no
// reordering timed.
#include <cstring>
#include <oneapi/dnnl/dnnl.hpp>
#include <unordered_map>

#include "shapes.hpp"

namespace bench {
namespace {

using dnnl::memory;
using tag = memory::format_tag;

template <class T>
constexpr memory::data_type onednn_type =
    std::is_same_v<T, float> ? memory::data_type::f32 : memory::data_type::bf16;

const dnnl::engine& cpu_engine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

// Nothing, if oneDNN has no kernel for this type on this CPU.
template <class T, class Describe>
trial prepared_primitive(const Describe& describe, std::initializer_list<int> roles) try {
  const auto description = describe();
  std::unordered_map<int, memory> arguments;
  for (const int role : roles) {
    const memory::desc layout = description.query_md(dnnl::query::exec_arg_md, role);
    const auto values = gaussian<T>(static_cast<int64_t>(layout.get_size() / sizeof(T)),
                                    role == roles.begin()[1] ? operand::second : operand::first);
    arguments[role] = memory(layout, cpu_engine());
    std::memcpy(arguments[role].get_data_handle(), values.data(), layout.get_size());
  }
  return {[arguments, primitive = dnnl::primitive(description),
           stream = dnnl::stream(cpu_engine())]() mutable {
    primitive.execute(stream, arguments);
    stream.wait();
  }};
} catch (const dnnl::error& failure) {
  if (failure.status != dnnl_unimplemented) throw;
  return {};
}

template <class T>
void enter_onednn_gemm(const gemm_shape& s, bool prepacks) {
  enter_peer({s.name, "oneDNN " + type_name<T>() + (prepacks ? "-prepacked" : "")}, [=] {
    const auto order = [](bool is_transposed) { return is_transposed ? tag::ba : tag::ab; };
    const auto describe = [&] {
      return dnnl::matmul::primitive_desc(
          cpu_engine(), {{s.m, s.k}, onednn_type<T>, order(s.a_is_transposed)},
          {{s.k, s.n}, onednn_type<T>, prepacks ? tag::any : order(s.b_is_transposed)},
          {{s.m, s.n}, onednn_type<T>, tag::ab});
    };
    return prepared_primitive<T>(describe, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST});
  });
}

template <class T>
trial prepared_conv(const conv_shape& s) {
  const memory::desc x({s.images, s.channels, s.height, s.width}, onednn_type<T>, tag::any);
  const memory::desc y({s.images, s.filters, s.positions(s.height), s.positions(s.width)},
                       onednn_type<T>, tag::any);
  memory::dims filters = {s.filters / s.groups, s.channels / s.groups, s.taps, s.taps};
  if (s.groups > 1) filters.insert(filters.begin(), s.groups);
  const memory::desc w(filters, onednn_type<T>, tag::any);
  const memory::dims stride = {s.stride, s.stride};
  const memory::dims padding = {s.padding, s.padding};
  constexpr auto direct = dnnl::algorithm::convolution_direct;

  const auto forward = [&] {
    return dnnl::convolution_forward::primitive_desc(
        cpu_engine(), dnnl::prop_kind::forward_training, direct, x, w, y, stride, padding, padding);
  };
  const auto backward_data = [&] {
    return dnnl::convolution_backward_data::primitive_desc(cpu_engine(), direct, x, w, y, stride,
                                                           padding, padding, forward());
  };
  const auto backward_weights = [&] {
    return dnnl::convolution_backward_weights::primitive_desc(cpu_engine(), direct, x, w, y, stride,
                                                              padding, padding, forward());
  };
  if (s.pass == conv_shape::forward)
    return prepared_primitive<T>(forward, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST});
  if (s.pass == conv_shape::backward_data) {
    return prepared_primitive<T>(backward_data,
                                 {DNNL_ARG_DIFF_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_SRC});
  }
  return prepared_primitive<T>(backward_weights,
                               {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS});
}

const entries gemms([](const gemm_shape& s) {
  for (const bool prepacks : {false, true}) {
    enter_onednn_gemm<float>(s, prepacks);
    enter_onednn_gemm<lowprec::bfloat16>(s, prepacks);
  }
});

const entries convolutions([](const conv_shape& s) {
  enter_peer({s.name, "oneDNN fp32"}, [s] { return prepared_conv<float>(s); });
  enter_peer({s.name, "oneDNN bf16"}, [s] { return prepared_conv<lowprec::bfloat16>(s); });
});

}  // namespace
}  // namespace bench
