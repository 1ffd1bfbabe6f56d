// Uses every part of the library, for compilers to warn of. It needs no exceptions and no RTTI.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <lowprec/checkpoint.hpp>
#include <lowprec/lowprec.hpp>
#include <sstream>
#include <vector>

#if defined(__CUDACC__)
#include <lowprec/cuda.cuh>
#else
#include <lowprec/eigen.hpp>
#endif

namespace lp = lowprec;
namespace nn = lp::nn;

namespace {

void expect(bool holds, const char* what) {
  if (holds) return;
  (void)std::fprintf(stderr, "wrong: %s\n", what);
  std::abort();
}

template <class T, class Exec>
lp::buffer<T, Exec> filled(const Exec& exec, lp::index_t size, float value) {
  lp::buffer<T, Exec> made(size, exec);
  lp::fill(exec, lp::view(made), value);
  return made;
}

template <class Exec>
float first_of(const lp::buffer<float, Exec>& values) {
  float first = 0;
  values.copy_to(&first, 1);
  return first;
}

void use_scalars() {
  using namespace lp::literals;
  expect(lp::cast<lp::float8_e4m3fn>(1000, lp::toward_zero{}, lp::saturate{}) == 448.0F, "cast");
  expect(sqrt(2.25_h) == 1.5_bf16 && isfinite(6.0_e2m1fn), "mathematics");
  lp::rounded<lp::half, lp::stochastic> sum = 1;
  std::stringstream text;
  text << sum + 0.5;
  text >> sum;
  expect(sum == 1.5, "text");
#if !defined(__CUDACC__)
  Eigen::Matrix<lp::half, 2, 3> matrix;
  expect(lp::view(matrix).extent(1) == 3, "Eigen");
#endif
}

template <class Exec>
void use_arrays(const Exec& exec) {
  const auto ones = filled<lp::bfloat16>(exec, 32 * 32, 1);
  auto result = filled<float>(exec, 32 * 32, 0);
  const auto a = lp::view(ones.data(), 32, 32);
  const auto c = lp::view(result.data(), 32, 32);
  lp::gemm<lp::block_int16>(exec, a, lp::transposed(a), c);
  expect(lp::lane::abs(first_of(result) - 32) < 0.01F, "block_int16");
  lp::gemm<lp::block_int8>(exec, a, lp::transposed(a), c);
  expect(lp::lane::abs(first_of(result) - 32) < 0.5F, "block_int8");
  lp::gemm(exec, a, lp::prepack<lp::bfloat16>(exec, a), c);
  expect(first_of(result) == 32, "prepack");

  lp::buffer<std::uint8_t, Exec> bytes(lp::packed_bytes<lp::float4_e2m1fn>(a.size()), exec);
  const auto values = lp::packed<lp::float4_e2m1fn>(lp::view(bytes), 32, 32);
  lp::buffer<lp::float8_e8m0fnu, Exec> scales(lp::block_count(values), exec);
  const auto blocks = lp::block_scaled(values, lp::view(scales));
  lp::quantize(exec, a, blocks);
  lp::dequantize(exec, blocks, c);
  expect(first_of(result) == 1, "blocks");
  lp::convert(exec, a, c, lp::stochastic{.seed = 1});
}

struct lean : lp::mixed_bf16 {
  using update = lp::kahan;
  using state = lp::block8;
  using scaler = lp::logmax_scaler;
};

template <class Exec>
void use_layers(const Exec& exec, const char* file) {
  using P = lp::mixed_bf16;
  nn::conv2d<P, Exec> conv("conv", 2, 4, {3, 3}, {}, exec);
  nn::batch_norm<P, Exec> batch_norm("batch_norm", 4, {}, exec);
  nn::relu<P, Exec> relu("relu", exec);
  nn::max_pool2d<P, Exec> largest("largest", {2, 2}, {}, exec);
  nn::avg_pool2d<P, Exec> mean("mean", {2, 2}, {}, exec);
  nn::embedding<P, Exec> words("words", 2, 12, {}, exec);
  nn::layer_norm<P, Exec> norm("norm", 12, {}, exec);
  nn::causal_attention<P, Exec> attention("attention", 2, exec);
  nn::gelu<P, Exec> gelu("gelu", exec);
  nn::residual<P, Exec> join("join", exec);
  nn::dropout<P, Exec> drop("drop", 0.1F, {}, exec);
  nn::linear<lp::mixed_fp8, Exec> head("head", 4, 2, {}, exec);
  nn::cross_entropy<P, Exec> loss(exec);

  lp::optimizer<lean, lp::adamw, Exec> body({.lr = 0.02F}, {}, exec);
  lp::optimizer<lean, lp::adafactor, Exec> table({}, {}, exec);
  conv.add_to(body), batch_norm.add_to(body), norm.add_to(body), head.add_to(body);
  words.add_to(table);
  lp::diagnostics watcher;
  watcher.watch(body);

  lp::buffer<lp::bfloat16, Exec> images(2 * 6 * 6 * 2, exec);
  lp::fill_normal(exec, lp::view(images), 1, {.seed = 1});
  lp::buffer<int, Exec> labels(2, exec);
  labels.copy_from(std::vector{0, 1}.data(), 2);
  for (int step = 0; step < 60; ++step) {
    const auto maps = batch_norm.forward(conv.forward(lp::view(images.data(), 2, 6, 6, 2)));
    const auto seen = lp::reshaped(mean.forward(largest.forward(relu.forward(maps))), 2, 4);
    const auto read = attention.forward(norm.forward(words.forward(lp::view(labels))), 2);
    loss.forward(head.forward(drop.forward(join.forward(seen, gelu.forward(read)))),
                 lp::view(labels));

    const auto dy = drop.backward(head.backward(loss.backward(body.loss_scale_ptr())));
    words.backward(norm.backward(attention.backward(gelu.backward(dy))));
    const auto d_maps =
        relu.backward(largest.backward(mean.backward(lp::reshaped(dy, 2, 1, 1, 4))));
    conv.backward(batch_norm.backward(d_maps));
    lp::step({.clip_norm = 1}, body, table);
  }
  expect(loss.correct() == 2 && body.steps() > 50, "training");
  expect(!lp::html_report(watcher).empty(), "the report");
  lp::save(file, body, head);
  expect(lp::load(file, body, head).is_exact(), "the checkpoint");
}

}  // namespace

// The argument names a file to write.
int main(int /*argc*/, char** argv) {
#if defined(__CUDACC__)
  const lp::gpu exec;
#else
  const lp::parallel exec;
#endif
  use_scalars();
  use_arrays(exec);
  use_layers(exec, argv[1]);
}
