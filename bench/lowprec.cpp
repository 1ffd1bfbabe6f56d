#include "lowprec/lowprec.hpp"

#include <memory>

#include "charlm/learner.hpp"
#include "mnist/net.hpp"
#include "suite.hpp"

namespace bench {
namespace {

namespace lp = lowprec;

template <class In, class Out = In>
void enter_lowprec_gemm(const gemm_shape& s) {
  enter(s.name(), "lowprec " + type_name<In>(), s.flops(), [s] {
    return [s, a = gaussian<In>(s.m * s.k), b = gaussian<In>(s.k * s.n),
            c = gaussian<Out>(s.m * s.n)]() mutable {
      lp::gemm(lp::parallel{}, lp::view(a, s.m, s.k),
               s.b_is_transposed ? lp::transposed(lp::view(b, s.n, s.k)) : lp::view(b, s.k, s.n),
               lp::view(c, s.m, s.n));
    };
  });
}

// A layer's weights in MXFP4, under activations in bf16.
void enter_mxfp4_gemm(const gemm_shape& s) {
  enter(s.name(), "lowprec mxfp4 weights", s.flops(), [s] {
    const auto as_blocks = [s](auto& bytes, auto& scales) {
      return lp::block_scaled(lp::packed<lp::float4_e2m1fn>(lp::view(bytes), s.n, s.k),
                              lp::view(scales));
    };
    std::vector<std::uint8_t> bytes(lp::packed_bytes<lp::float4_e2m1fn>(s.n * s.k));
    std::vector<lp::float8_e8m0fnu> scales(bytes.size() / 16);
    const auto weights = gaussian<float>(s.n * s.k);
    lp::quantize(lp::parallel{}, lp::view(weights, s.n, s.k), as_blocks(bytes, scales));
    return [=, a = gaussian<lp::bfloat16>(s.m * s.k),
            c = gaussian<lp::bfloat16>(s.m * s.n)]() mutable {
      lp::gemm(lp::parallel{}, lp::view(a, s.m, s.k), lp::transposed(as_blocks(bytes, scales)),
               lp::view(c, s.m, s.n));
    };
  });
}

template <class T>
void enter_lowprec_conv(const conv_shape& s, conv_pass pass) {
  enter(conv_shape::name(pass), "lowprec " + type_name<T>(), s.flops(), [=] {
    return [=, xs = gaussian<T>(s.x_size()), ws = gaussian<T>(s.w_size()),
            ys = gaussian<T>(s.y_size())]() mutable {
      const auto x = lp::view(xs, s.images, s.side, s.side, s.channels);
      const auto w = lp::view(ws, s.filters, s.taps, s.taps, s.channels);
      const auto y = lp::view(ys, s.images, s.output_side(), s.output_side(), s.filters);
      switch (pass) {
        case conv_pass::forward: return lp::conv2d(lp::parallel{}, x, w, y);
        case conv_pass::backward_data: return lp::conv2d_backward_data(lp::parallel{}, y, w, x);
        case conv_pass::backward_weights:
          return lp::conv2d_backward_weights(lp::parallel{}, x, y, w);
      }
    };
  });
}

template <class From, class To, class Rounding = lp::nearest_even>
void enter_conversion(const std::string& how = "", Rounding rounding = {}) {
  enter("convert " + type_name<From>() + " to " + type_name<To>() + how, "lowprec convert", 0, [=] {
    return [=, source = gaussian<From>(1 << 16), target = gaussian<To>(1 << 16)]() mutable {
      lp::convert(lp::parallel{}, lp::view(source), lp::view(target), rounding);
    };
  });
}

template <class P>
void enter_mnist_step(const std::string& preset) {
  enter("mnist step", "lowprec " + preset, 0, [] {
    constexpr int64_t batch = 64;
    std::vector<std::uint8_t> labels(batch);
    for (std::size_t i = 0; i < labels.size(); ++i) labels[i] = static_cast<std::uint8_t>(i % 10);
    // Too low a rate to learn the one batch by heart, after which its gradients would vanish.
    auto learner = std::make_shared<examples::digit_learner<P, lp::parallel>>(
        examples::settings{.lr = 1e-6F}, 0, lp::parallel{});
    return [=, images = gaussian<typename P::activation>(batch * 28 * 28)] {
      learner->find_gradients(lp::view(images, batch, 28, 28, 1), lp::view(labels));
      learner->optimizer.step();
    };
  });
}

template <class P>
void enter_transformer_step(const std::string& preset) {
  enter("transformer step", "lowprec " + preset, 0, [] {
    constexpr std::size_t batch = 12;
    constexpr std::size_t length = examples::transformer_shape::context + 1;
    constexpr int alphabet = 65;
    const auto letters = std::make_shared<std::vector<std::int32_t>>(batch * length);
    for (std::size_t i = 0; i < letters->size(); ++i)
      (*letters)[i] = static_cast<int>(i * i / 7 % alphabet);
    examples::passages passages;
    for (std::size_t i = 0; i < batch; ++i) passages.emplace_back(&(*letters)[i * length], length);
    const auto learner = std::make_shared<examples::language_learner<P, lp::adamw, lp::parallel>>(
        alphabet, examples::settings{.lr = 1e-6F}, lp::parallel{});
    return [letters, passages, learner] {
      learner->predict(passages, lp::phase::training);
      learner->find_gradients(1);
      learner->update(0);
    };
  });
}

const entries lowprec_entries([] {
  for (const gemm_shape& shape : gemm_shapes) {
    enter_lowprec_gemm<lp::bfloat16>(shape);
    enter_lowprec_gemm<lp::half>(shape);
    enter_lowprec_gemm<lp::float8_e4m3fn, lp::bfloat16>(shape);
    if (shape.b_is_transposed) enter_mxfp4_gemm(shape);
  }
  for (const conv_pass pass : conv_passes) enter_lowprec_conv<lp::bfloat16>(mnist_conv, pass);
  enter_mnist_step<lp::mixed_bf16>("mixed_bf16");
  enter_mnist_step<lp::mixed_fp8>("mixed_fp8");
  enter_transformer_step<lp::mixed_bf16>("mixed_bf16");
  enter_conversion<float, lp::bfloat16>();
  enter_conversion<float, lp::float8_e4m3fn>();
  enter_conversion<lp::float8_e4m3fn, float>();
  enter_conversion<float, lp::bfloat16>(", stochastic", lp::stochastic{});
});

}  // namespace
}  // namespace bench
