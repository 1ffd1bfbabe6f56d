// ggml's products over its own block formats, as llama.cpp generates with them.
#include <ggml-cpu.h>
#include <ggml.h>
#include <omp.h>

#include <algorithm>
#include <memory>

#include "shapes.hpp"

namespace bench {
namespace {

trial multiply(const gemm_shape& s, ggml_type type) {
  constexpr std::size_t room_for_the_graph = std::size_t{16} << 20U;
  const auto bytes =
      ggml_row_size(type, s.n * s.k) + sizeof(float) * static_cast<std::size_t>(s.m * (s.k + s.n));
  const std::shared_ptr<ggml_context> context(
      ggml_init({bytes + room_for_the_graph, nullptr, false}), ggml_free);
  ggml_tensor* const weights = ggml_new_tensor_2d(context.get(), type, s.k, s.n);
  ggml_tensor* const x = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, s.k, s.m);
  ggml_quantize_chunk(type, gaussian<float>(s.k * s.n, operand::second).data(), weights->data, 0,
                      s.n, s.k, nullptr);
  std::ranges::copy(gaussian<float>(s.m * s.k), static_cast<float*>(x->data));
  ggml_tensor* const y = ggml_mul_mat(context.get(), weights, x);
  ggml_cgraph* const graph = ggml_new_graph(context.get());
  ggml_build_forward_expand(graph, y);

  ggml_cplan plan = ggml_graph_plan(graph, omp_get_max_threads(), nullptr);
  const auto work = std::make_shared<array<std::uint8_t>>(plan.work_size);
  plan.work_data = work->data();
  return {[context, work, graph, plan]() mutable { ggml_graph_compute(graph, &plan); },
          {},
          [s, context, y] {
            const auto* const first = static_cast<const float*>(y->data);
            return relative_error(array<float>(first, first + s.m * s.n),
                                  [&](int64_t i) { return s.exact(i); });
          }};
}

const entries ggml_entries([](const gemm_shape& s) {
  if (!s.has_block_weights() || s.a_is_transposed) return;
  enter_peer({s.name, "ggml q8_0"}, [s] { return multiply(s, GGML_TYPE_Q8_0); });
  enter_peer({s.name, "ggml q4_0"}, [s] { return multiply(s, GGML_TYPE_Q4_0); });
  enter_peer({s.name, "ggml mxfp4"}, [s] { return multiply(s, GGML_TYPE_MXFP4); });
  enter_peer({s.name, "ggml nvfp4"}, [s] { return multiply(s, GGML_TYPE_NVFP4); });
});

}  // namespace
}  // namespace bench
