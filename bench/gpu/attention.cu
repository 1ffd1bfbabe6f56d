// Causal attention in bfloat16. It is replayed as a graph, as PyTorch's is in gpu_peers.py.
#include "gpu/device_work.cuh"

namespace gpu_bench {

struct attention_shape {
  index_t sequences;
  index_t length;
  index_t heads;
  index_t width;
  index_t key_heads;
};

void attention_passes(device_work& w, const attention_shape& shape, bool has_backward) {
  using T = lp::bfloat16;
  const index_t sequences = w.shrunk(shape.sequences);
  const index_t length = w.shrunk(shape.length);
  const auto heads_of = [&](index_t count) {
    return w.uniform<T>(sequences, length, count, shape.width);
  };
  const lp::qkv<const T> x{heads_of(shape.heads), heads_of(shape.key_heads),
                           heads_of(shape.key_heads)};
  const lp::qkv<T> dx{heads_of(shape.heads), heads_of(shape.key_heads), heads_of(shape.key_heads)};
  const auto y = heads_of(shape.heads);
  const auto dy = heads_of(shape.heads);
  const auto statistics = w.uniform<float>(sequences, length, shape.heads, 2);
  auto& workspace = w.keep<lp::buffer<std::byte, lp::gpu>>(0, w.gpu);
  w.facts["launches"] = w.enter_replayed("lowprec replayed", [&] {
    lp::attention(w.gpu, x, y, statistics, workspace, {.causal = true});
    if (has_backward)
      lp::attention_backward(w.gpu, x, y, statistics, dy, dx, workspace, {.causal = true});
  });
}

constexpr attention_shape grouped_heads{8, 1024, 9, 64, 3};
constexpr attention_shape plain_heads{8, 1024, 9, 64, 9};
constexpr attention_shape wide_heads{2, 4096, 16, 128, 4};

// The peer reads the shape from the name.
const entry attention_works[] = {
    {"attention 8x1024, 9 heads of 64 over 3, forward", attention_passes, grouped_heads, false},
    {"attention 8x1024, 9 heads of 64 over 3, forward and backward", attention_passes,
     grouped_heads, true},
    {"attention 8x1024, 9 heads of 64 over 9, forward", attention_passes, plain_heads, false},
    {"attention 8x1024, 9 heads of 64 over 9, forward and backward", attention_passes, plain_heads,
     true},
    {"attention 2x4096, 16 heads of 128 over 4, forward", attention_passes, wide_heads, false},
    {"attention 2x4096, 16 heads of 128 over 4, forward and backward", attention_passes, wide_heads,
     true}};

}  // namespace gpu_bench
