// Works that memory bounds, each beside a copy: conversions and the optimizer.
#include "gpu/device_work.cuh"

namespace gpu_bench {

template <class T, class Rounding>
void conversion(device_work& w) {
  const index_t count = w.shrunk(1 << 14) * w.shrunk(1 << 13);
  const auto source = w.uniform<float>(count);
  const auto target = w.uniform<T>(count);
  w.contenders["lowprec convert"] = [=, &w] { lp::convert(w.gpu, source, target, Rounding{}); };
  w.enter_copy(count * index_t{sizeof(float) + sizeof(T)});
}

// `traffic` is the bytes that must be read and written for each weight.
template <class P>
std::function<void()> adamw_beside_copy(device_work& w, index_t traffic) {
  using optimizer = lp::optimizer<P, lp::adamw, lp::gpu>;
  const index_t count = w.shrunk(1 << 13) * w.shrunk(1 << 13);
  const auto weights = w.uniform<typename P::weight>(count);
  const auto gradients = w.uniform<typename P::gradient>(count);
  auto& opt = w.keep<optimizer>(lp::adamw{}, lp::scaler_settings{}, w.gpu);
  opt.add("w", weights, gradients);
  require_applied_steps(w, opt);
  w.enter_copy(count * traffic);
  return [&opt] { opt.step(); };
}

template <class P>
void adamw_step(device_work& w, index_t traffic) {
  w.contenders["lowprec step"] = adamw_beside_copy<P>(w, traffic);
}

// The update reads the gradient, reads and writes the moments and the master or else the weight,
// and writes a weight that has a master. A whole step first reads the gradient for its norm.
const entry bandwidth_works[] = {
    {"convert fp32 to bf16", conversion<lp::bfloat16, lp::nearest_even>},
    {"convert fp32 to bf16, stochastic", conversion<lp::bfloat16, lp::stochastic>},
    {"convert fp32 to e4m3", conversion<lp::float8_e4m3fn, lp::nearest_even>},
    {"adamw step, mixed_bf16", adamw_step<lp::mixed_bf16>, 28 + 2},
    {"adamw step, pure_bf16", adamw_step<lp::pure_bf16>, 14 + 2}};

#if defined(__CUDACC__)  // The host model cannot edit a graph.

// The update is the last kernel of a step over one tensor. It is replayed without those before it,
// on the decision that the latest whole step left.
template <class P>
void adamw_update(device_work& w, index_t traffic) {
  auto& step = w.keep<captured>(adamw_beside_copy<P>(w, traffic));
  while (step.nodes() > 1) {
    cudaGraphNode_t first = nullptr;
    std::size_t count = 1;
    check(cudaGraphGetRootNodes(step.graph(), &first, &count));
    check(cudaGraphDestroyNode(first));
  }
  w.contenders["lowprec update"] = [&step] { step.replay(); };
}

const entry update_works[] = {{"adamw update, mixed_bf16", adamw_update<lp::mixed_bf16>, 28},
                              {"adamw update, pure_bf16", adamw_update<lp::pure_bf16>, 14}};

#endif

}  // namespace gpu_bench
