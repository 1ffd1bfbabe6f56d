// lowprec's GEMM and convolutions.
#include <array>
#include <memory>

#include "ops/functions.hpp"
#include "shapes.hpp"

namespace bench {
namespace {

template <class T>
auto as_matrix(const array<T>& values, int64_t rows, int64_t columns, bool is_transposed) {
  return is_transposed ? lp::transposed(lp::view(values, columns, rows))
                       : lp::view(values, rows, columns);
}

// `bytes_of_b` is that of one element, with its share of a block's scale.
template <class A, class C>
cost cost_of(const gemm_shape& s, double bytes_of_b) {
  const auto of_b = static_cast<int64_t>(static_cast<double>(s.k * s.n) * bytes_of_b);
  return {.bytes = s.m * (s.k * int64_t{sizeof(A)} + s.n * int64_t{sizeof(C)}) + of_b,
          .flops = s.flops()};
}

// `prepare(b)` returns what the product takes for B.
template <class A, class B, class C, class Matmul = lp::as_stored, class Prepare>
void enter_gemm(const gemm_shape& s, const std::string& contender, Prepare prepare,
                double bytes_of_b = sizeof(B)) {
  enter({"gemm", s.input(), contender}, {s.name, contender}, [=] {
    const auto a = std::make_shared<array<A>>(gaussian<A>(s.m * s.k));
    const auto b = std::make_shared<array<B>>(gaussian<B>(s.k * s.n, operand::second));
    const auto c = std::make_shared<array<C>>(s.m * s.n);
    const auto weights = prepare(as_matrix(*b, s.k, s.n, s.b_is_transposed));
    const auto left = as_matrix(*a, s.m, s.k, s.a_is_transposed);
    const auto call = [a, b, c, left, weights, product = lp::view(*c, s.m, s.n)] {
      if constexpr (std::is_same_v<Matmul, lp::as_stored>) {
        lp::gemm(cpu, left, weights(), product);
      } else {
        lp::gemm<Matmul>(cpu, left, weights(), product);
      }
    };
    return trial{call, cost_of<A, C>(s, bytes_of_b),
                 [s, c] { return relative_error(*c, [&](int64_t i) { return s.exact(i); }); }};
  });
}

template <class A, class C, class Matmul = lp::as_stored>
void enter_plain_gemm(const gemm_shape& s, const std::string& contender) {
  enter_gemm<A, A, C, Matmul>(s, contender, [](auto b) { return [b] { return b; }; });
  enter_plan({s.name, contender}, [=] {
    const array<A> a(static_cast<std::size_t>(s.m * s.k));
    const array<A> b(static_cast<std::size_t>(s.k * s.n));
    array<C> c(static_cast<std::size_t>(s.m * s.n));
    return to_string(lp::gemm_plan<Matmul>(cpu, as_matrix(a, s.m, s.k, s.a_is_transposed),
                                           as_matrix(b, s.k, s.n, s.b_is_transposed),
                                           lp::view(c, s.m, s.n)));
  });
}

void enter_prepared_gemm(const gemm_shape& s) {
  using lp::bfloat16;
  enter({"gemm", s.input(), "bf16-prepared"}, {s.name, "bf16-prepared"}, [=] {
    const auto a = std::make_shared<array<bfloat16>>(gaussian<bfloat16>(s.m * s.k));
    const auto b =
        std::make_shared<array<bfloat16>>(gaussian<bfloat16>(s.k * s.n, operand::second));
    const auto c = std::make_shared<array<bfloat16>>(s.m * s.n);
    const auto product =
        lp::prepare_gemm(cpu, as_matrix(*a, s.m, s.k, s.a_is_transposed),
                         as_matrix(*b, s.k, s.n, s.b_is_transposed), lp::view(*c, s.m, s.n));
    return trial{[a, b, c, product] { product(a->data(), b->data(), c->data()); },
                 cost_of<bfloat16, bfloat16>(s, sizeof(bfloat16)),
                 [s, c] { return relative_error(*c, [&](int64_t i) { return s.exact(i); }); }};
  });
}

// Both operands are quantised before the timing starts.
void enter_quantized_gemm(const gemm_shape& s) {
  using lp::bfloat16;
  const std::string contender = "bf16-int8-quantized";
  enter({"gemm", s.input(), contender}, {s.name, contender}, [=] {
    const auto a = std::make_shared<lp::int8_operand<bfloat16>>(lp::gemm_side::a);
    const auto b = std::make_shared<lp::int8_operand<bfloat16>>(lp::gemm_side::b);
    const auto c = std::make_shared<array<bfloat16>>(s.m * s.n);
    lp::quantize(cpu, as_matrix(gaussian<bfloat16>(s.m * s.k), s.m, s.k, s.a_is_transposed), *a);
    lp::quantize(
        cpu, as_matrix(gaussian<bfloat16>(s.k * s.n, operand::second), s.k, s.n, s.b_is_transposed),
        *b);
    return trial{
        [a, b, product = lp::view(*c, s.m, s.n)] {
          lp::gemm<lp::block_int8>(cpu, *a, *b, product);
        },
        {.bytes = static_cast<int64_t>(a->bytes() + b->bytes()) + bytes_of(*c), .flops = s.flops()},
        [s, c] { return relative_error(*c, [&](int64_t i) { return s.exact(i); }); }};
  });
}

template <class Input>
auto prepacked(int64_t rows) {
  return [rows](auto b) {
    auto packed = lp::prepack<Input>(cpu, b, {.rows = rows});
    return [held = std::make_shared<decltype(packed)>(std::move(packed))]() -> auto& {
      return *held;
    };
  };
}

// A layer's weights.
template <class Format>
auto in_blocks(lp::array_view<const float, 2> b) {
  const auto matrix = std::make_shared<lp::block_matrix<Format>>(b.extent(1), b.extent(0));
  lp::quantize(cpu, lp::transposed(b), matrix->view());
  return [matrix] { return lp::transposed(matrix->view()); };
}

template <class Format, class Matmul = lp::as_stored>
void enter_block_gemm(const gemm_shape& s, const std::string& contender) {
  constexpr int64_t side = Format::length;
  const auto bytes = static_cast<double>(lp::block_matrix<Format>(side, side).bytes());
  enter_gemm<lp::bfloat16, float, lp::bfloat16, Matmul>(s, contender, in_blocks<Format>,
                                                        bytes / (side * side));
}

const entries gemms([](const gemm_shape& s) {
  using lp::bfloat16, lp::half, lp::float8_e4m3fn;
  enter_plain_gemm<float, float>(s, "fp32");
  enter_plain_gemm<bfloat16, bfloat16>(s, "bf16");
  enter_plain_gemm<half, half>(s, "fp16");
  enter_plain_gemm<float8_e4m3fn, bfloat16>(s, "e4m3");
  enter_plain_gemm<bfloat16, bfloat16, lp::block_int16>(s, "bf16-int16");
  enter_plain_gemm<half, half, lp::block_int16>(s, "fp16-int16");
  enter_plain_gemm<bfloat16, bfloat16, lp::block_int8>(s, "bf16-int8");
  enter_quantized_gemm(s);
  enter_gemm<bfloat16, bfloat16, bfloat16>(s, "bf16-prepacked", prepacked<bfloat16>(s.m));
  enter_prepared_gemm(s);
  if (!s.has_block_weights()) return;
  using mxfp4 = lp::mx_blocks<lp::float4_e2m1fn>;
  enter_block_gemm<lp::int8_blocks>(s, "int8-blocks");
  enter_block_gemm<lp::int8_blocks, lp::block_int8>(s, "int8-blocks-int8");
  enter_block_gemm<mxfp4>(s, "mxfp4");
  enter_block_gemm<mxfp4, lp::block_int8>(s, "mxfp4-int8");
  enter_block_gemm<lp::nvfp4_blocks>(s, "nvfp4");
  enter_block_gemm<lp::nvfp4_blocks, lp::block_int8>(s, "nvfp4-int8");
});

template <class T, class Matmul = lp::as_stored>
void enter_conv(const conv_shape& s, const std::string& contender, bool prepacks = false) {
  const lp::conv2d_options options{{s.stride, s.stride}, {s.padding, s.padding}, {1, 1}, s.groups};
  const auto shaped = [s](T* x, T* w, T* y) {
    return std::array{
        lp::view(x, s.images, s.height, s.width, s.channels),
        lp::view(w, s.filters, s.taps, s.taps, s.channels / s.groups),
        lp::view(y, s.images, s.positions(s.height), s.positions(s.width), s.filters)};
  };
  if (!prepacks) {
    enter_plan({s.name, contender}, [=] {
      T unread{};
      const auto [x, w, y] = shaped(&unread, &unread, &unread);
      if (s.pass == conv_shape::forward)
        return to_string(lp::conv2d_plan<Matmul>(cpu, x, w, y, options));
      return to_string(s.pass == conv_shape::backward_data
                           ? lp::conv2d_backward_data_plan<Matmul>(cpu, y, w, x, options)
                           : lp::conv2d_backward_weights_plan<Matmul>(cpu, x, y, w, options));
    });
  }
  enter({s.function(), s.input(), contender}, {s.name, contender}, [=] {
    const auto xs =
        std::make_shared<array<T>>(gaussian<T>(s.images * s.height * s.width * s.channels));
    const auto ws =
        std::make_shared<array<T>>(gaussian<T>(s.filters * s.filter_size(), operand::second));
    const auto ys = std::make_shared<array<T>>(gaussian<T>(s.pixels() * s.filters, s.role_of_y()));
    const auto views = shaped(xs->data(), ws->data(), ys->data());
    const auto x = views[0];
    const auto w = views[1];
    const auto y = views[2];
    const auto packed = std::make_shared<decltype(lp::prepack<T>(cpu, w))>(
        cpu, w, lp::prepack_options{.groups = s.groups});
    const auto call = [=] {
      if (prepacks) return lp::conv2d(cpu, x, *packed, y, options);
      if (s.pass == conv_shape::forward) return lp::conv2d<Matmul>(cpu, x, w, y, options);
      if (s.pass == conv_shape::backward_data)
        return lp::conv2d_backward_data<Matmul>(cpu, y, w, x, options);
      lp::conv2d_backward_weights<Matmul>(cpu, x, y, w, options);
    };
    // It also keeps the tensors alive.
    const auto error = [s, results = std::array{ys, xs, ws}] {
      return relative_error(*results[s.pass], [&](int64_t i) { return s.exact(i); });
    };
    const cost of_call{.bytes = bytes_of(*xs) + bytes_of(*ws) + bytes_of(*ys), .flops = s.flops()};
    return trial{call, of_call, error};
  });
}

const entries convolutions([](const conv_shape& s) {
  enter_conv<float>(s, "fp32");
  enter_conv<lp::bfloat16>(s, "bf16");
  enter_conv<lp::half>(s, "fp16");
  enter_conv<lp::bfloat16, lp::block_int16>(s, "bf16-int16");
  enter_conv<lp::half, lp::block_int16>(s, "fp16-int16");
  enter_conv<lp::bfloat16, lp::block_int8>(s, "bf16-int8");
  if (s.pass == conv_shape::forward) enter_conv<lp::bfloat16>(s, "bf16-prepacked", true);
});

// What a program does once, ahead of its products.
const entries preparations([] {
  const std::vector<sizes> weights = {{64, 64}, {1536, 576}};
  enter_functions({"prepack"}, weights, []<class T>(arrays& make, const sizes& s) {
    const auto w = make.first<T>(s[0], s[1]);
    return passes{{[=] { lp::prepack<T>(cpu, lp::transposed(w)); }, touching(w, w)}};
  });
  const std::vector<sizes> squares = {{16, 16}, {256, 256}};
  enter_functions({"prepare_gemm", "gemm_takes_int8"}, squares,
                  []<class T>(arrays& make, const sizes& s) {
                    const auto a = make.first<T>(s[0], s[1]);
                    const auto c = make.zeros<T>(s[0], s[1]);
                    return passes{{[=] {
                                     const auto product = lp::prepare_gemm(cpu, a, a, c);
                                     keep(&product);
                                   },
                                   {.elements = 1}},
                                  {[=] { keep(lp::gemm_takes_int8(cpu, a, a)); }, {.elements = 1}}};
                  });
});

}  // namespace
}  // namespace bench
