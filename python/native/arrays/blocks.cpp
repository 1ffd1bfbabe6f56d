// Matrices in block formats: quantising, decoding and products.
#include <nanobind/stl/tuple.h>

#include "arrays/binding.hpp"
#include "own_threads.hpp"

namespace lowprec::python::arrays {
namespace {

constexpr std::tuple block_formats{choice<mx_blocks<float8_e4m3fn>>{"mxfp8"},
                                   choice<mx_blocks<float8_e5m2>>{"mxfp8_e5m2"},
                                   choice<mx_blocks<float6_e2m3fn>>{"mxfp6_e2m3"},
                                   choice<mx_blocks<float6_e3m2fn>>{"mxfp6_e3m2"},
                                   choice<mx_blocks<float4_e2m1fn>>{"mxfp4"},
                                   choice<nvfp4_blocks>{"nvfp4"},
                                   choice<int8_blocks>{"int8_blocks"},
                                   choice<fp8_blocks>{"fp8_blocks"}};
constexpr std::tuple block_roundings{choice<nearest_even>{"nearest_even"},
                                     choice<stochastic>{"stochastic"}};
// What blocks may multiply. They are decoded to one of these types too.
constexpr std::tuple block_inputs{choice<float>{"float32"}, choice<bfloat16>{"bfloat16"}};

// The format, the direction, the rows, the columns, the values and the scales.
using block_parts = std::tuple<std::string_view, blocks, index_t, index_t, nb::handle, nb::handle>;

// Calls `f` with the library's view of those parts, as `compute` does. `T` is const float if they
// are only read, and otherwise float. `plain` is the other array that `f` works on.
template <class T, class F>
void compute_with(const block_parts& parts, T* tensor_scale, const memory& plain, const F& f) {
  const auto lend = std::is_const_v<T> ? memory::to_read : memory::to_write;
  const memory values = lend(std::get<4>(parts));
  const memory scales = lend(std::get<5>(parts));
  const blocks direction = std::get<1>(parts);
  const index_t rows = std::get<2>(parts);
  const index_t columns = std::get<3>(parts);
  compute(values.size() + plain.size(), [&] {
    choose("format", std::get<0>(parts), block_formats, [&]<class Format>(choice<Format>) {
      const auto elements = []<class Element>(const memory& array, choice<Element>) {
        return array.elements<std::conditional_t<std::is_const_v<T>, const Element, Element>>();
      };
      const auto use = [&](const auto& matrix) {
        f(detail::blocks_over<Format>(matrix, elements(scales, choice<typename Format::scale>{}),
                                      tensor_scale, direction));
      };
      using value = typename Format::element_type;
      if constexpr (detail::block_element<value>::bits < 8) {
        use(packed<value>(elements(values, choice<std::uint8_t>{}), rows, columns));
      } else {
        use(reshaped(elements(values, choice<value>{}), rows, columns));
      }
    });
  });
}

// The contiguous floats beside a matrix of blocks. The library's checked functions would compile a
// second kernel, for other strides.
template <class T>
T* floats_for(const auto& matrix, const memory& plain) {
  if (plain.size() != detail::values_of(matrix).values.size())
    detail::fail("lowprec", "an array has another size than its blocks");
  return plain.elements<T>().data();
}

// Returns the tensor's scale.
float quantize_array(nb::handle source_array, const block_parts& target, block_scaling scaling,
                     std::string_view rounding, std::uint64_t seed) {
  const auto source = memory::to_read(source_array);
  float tensor_scale = 1;
  compute_with<float>(target, &tensor_scale, source, [&](const auto& matrix) {
    choose("rounding", rounding, block_roundings, [&]<class Rounding>(choice<Rounding>) {
      detail::quantize_to_blocks(own_threads{}, floats_for<const float>(matrix, source), matrix,
                                 {.scales = scaling}, rounding_with<Rounding>(seed));
    });
  });
  return tensor_scale;
}

void dequantize_array(const block_parts& source, float tensor_scale, nb::handle target_array) {
  const auto target = memory::to_write(target_array);
  compute_with<const float>(source, &tensor_scale, target, [&](const auto& matrix) {
    detail::dequantize_blocks(own_threads{}, matrix, floats_for<float>(matrix, target),
                              nearest_even{}, no_saturate{});
  });
}

void multiply_by_blocks(nb::handle a_array, std::string_view a_type, const block_parts& b,
                        float tensor_scale, bool transposes_b, nb::handle c_array,
                        std::string_view arithmetic) {
  const auto a = memory::to_read(a_array);
  const auto c = memory::to_write(c_array);
  compute_with<const float>(b, &tensor_scale, a, [&](const auto& matrix) {
    const auto stored = detail::readable(detail::values_of(matrix));
    choose("arithmetic", arithmetic, arithmetics, [&]<class Matmul>(choice<Matmul>) {
      choose("a's type", a_type, block_inputs, [&]<class A>(choice<A>) {
        gemm<Matmul>(own_threads{}, a.as<const A, 2>(), transposes_b ? transposed(stored) : stored,
                     c.as<float, 2>(), axpby{.alpha = tensor_scale});
      });
    });
  });
}

}  // namespace

void bind_blocks(nb::module_& module) {
  nb::enum_<blocks>(module, "Direction")
      .value("along_rows", blocks::along_rows)
      .value("down_columns", blocks::down_columns)
      .value("squares", blocks::squares);
  nb::enum_<block_scaling>(module, "Scaling")
      .value("ocp", block_scaling::ocp)
      .value("fitted", block_scaling::fitted);
  module.def("quantize", quantize_array);
  module.def("dequantize", dequantize_array);
  module.def("gemm_by_blocks", multiply_by_blocks);
}

}  // namespace lowprec::python::arrays
