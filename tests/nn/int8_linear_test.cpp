// The work that a linear layer shares under block_int8: between its two gradients, between the
// micro-batches of a step, and with SwiGLU.
#include <algorithm>
#include <string_view>
#include <tuple>
#include <vector>

#include "lowprec/profile.hpp"
#include "support/gradients.hpp"

namespace {

lp::profile_row profile_of(std::string_view part, const auto& work) {
  lp::profiler profiler;
  profiler.record(work);
  const std::vector<lp::profile_row> parts = profiler.result().parts;
  const auto found = std::ranges::find(parts, part, &lp::profile_row::name);
  return found == parts.end() ? lp::profile_row{} : *found;
}

template <class P>
struct int8_layer {
  static constexpr lp::index_t rows = 600;
  static constexpr lp::index_t inputs = 320;
  static constexpr lp::index_t outputs = 400;
  using values = std::vector<lp::bfloat16>;

  lp::parallel exec{.threads = 3};
  test::random draw{31};
  values x = draw.values<lp::bfloat16>(rows * inputs);
  values dy = draw.values<lp::bfloat16>(rows * outputs);
  nn::linear<P> layer{"fc", inputs, outputs, {.bias = false}, exec};
  lp::optimizer<P, lp::sgd> optimizer{{.lr = 0.01F}};

  int8_layer() { layer.add_to(optimizer); }

  bool takes_int8() const {
    return lp::gemm_takes_int8(exec, lp::view(x, rows, inputs),
                               lp::view(dy.data(), inputs, outputs));
  }

  auto forward() { return layer.forward(lp::view(x, rows, inputs)); }
  auto backward() { return layer.backward(lp::view(dy, rows, outputs)); }

  // Holds each result to the bits of a plain `gemm` over the weights as they are now.
  void check_pass() {
    values w(outputs * inputs);
    lp::convert(exec, std::as_const(layer.weight()).values(), lp::view(w, outputs, inputs));
    const auto check = [&]<class T>(const lp::array_view<T, 2>& found, const auto& a,
                                    const auto& b) {
      std::vector<std::remove_const_t<T>> expected(static_cast<std::size_t>(found.size()));
      lp::gemm<lp::block_int8>(lp::serial{}, a, b,
                               lp::view(expected, found.extent(0), found.extent(1)));
      CHECK(std::equal(expected.begin(), expected.end(), found.data()));
    };
    const auto gradient = lp::view(dy, rows, outputs);
    check(forward(), lp::view(x, rows, inputs), lp::transposed(lp::view(w, outputs, inputs)));
    check(backward(), gradient, lp::view(w, outputs, inputs));
    check(layer.weight().gradient(), lp::transposed(gradient), lp::view(x, rows, inputs));
  }

  bool quantises_weights() {
    const bool does = profile_of("quantising", [&] { forward(); }).bytes > 0;
    backward();
    return does;
  }
};

struct int8_over_float_weights : lp::mixed_int8 {
  using weight = float;
  using gradient = float;
  using update = lp::direct_update;
};

}  // namespace

TEST_CASE("a linear layer's two int8 gradients share their regions, and have gemm's bits") {
  int8_layer<lp::mixed_int8> own;
  own.check_pass();
  own.optimizer.step();
  own.forward();
  CHECK(profile_of("quantising", [&] { own.backward(); }).regions == (own.takes_int8() ? 1 : 0));
}

TEST_CASE_TEMPLATE("micro-batches quantise the weights once in a step, and see every write", P,
                   lp::mixed_int8, int8_over_float_weights) {
  int8_layer<P> own;
  const auto weights = own.layer.weight().values();
  for (int step = 0; step < 2; ++step) {
    for (int part = 0; part < 2; ++part) own.check_pass(), own.optimizer.accumulate();
    CHECK(!own.quantises_weights());
    weights(7, 5) = typename P::weight(step == 0 ? 0.25F : -0.25F);
    own.check_pass();
    own.optimizer.accumulate();
    own.optimizer.step();
  }
  CHECK(own.quantises_weights() == own.takes_int8());
  CHECK(!own.quantises_weights());
}

TEST_CASE("a layer with one batch in each step holds no copy of its weights") {
  int8_layer<lp::mixed_int8> own;
  const auto step = [&] { own.check_pass(), own.optimizer.step(); };
  step();
  const std::size_t before = lp::buffers_in_use().bytes;
  for (int i = 0; i < 3; ++i) step();
  CHECK(lp::buffers_in_use().bytes == before);
}

namespace {

struct gated_mlp {
  lp::parallel exec;
  nn::linear<lp::mixed_int8> gate_up;
  nn::swiglu<lp::mixed_int8> swiglu{"swiglu", exec};
  nn::linear<lp::mixed_int8> down;

  gated_mlp(lp::index_t width, lp::index_t hidden, int threads)
      : exec{.threads = threads},
        gate_up("gate_up", width, 2 * hidden, {}, exec),
        down("down", hidden, width, {}, exec) {}
};

bool are_equal(const auto& a, const auto& b) {
  return std::equal(a.data(), a.data() + a.size(), b.data(), b.data() + b.size());
}

}  // namespace

TEST_CASE("SwiGLU inside its neighbours' products gives the bits of separate layers") {
  struct shape {
    lp::index_t rows, width, hidden;
    int threads;
    bool fuses_forward, fuses_backward;
  };
  // Whole panels; several blocks of the sum; halves that end within a panel; too small for int8.
  for (const shape each :
       {shape{250, 320, 768, 3, true, true}, shape{333, 2624, 384, 16, true, true},
        shape{250, 320, 403, 2, false, true}, shape{3, 20, 7, 1, false, false}}) {
    CAPTURE(each.hidden);
    test::random draw{5};
    const auto values = draw.values<lp::bfloat16>(2 * each.rows * each.width);
    const auto x = lp::view(values.data(), each.rows, each.width);
    const auto dy = lp::view(values.data() + x.size(), each.rows, each.width);
    gated_mlp apart(each.width, each.hidden, 1);
    gated_mlp fused(each.width, each.hidden, each.threads);

    const auto y = apart.down.forward(apart.swiglu.forward(apart.gate_up.forward(x)));
    const auto dx = apart.gate_up.backward(apart.swiglu.backward(apart.down.backward(dy)));
    const lp::profile_row in_forward = profile_of("activations", [&] {
      CHECK(are_equal(y, fused.down.forward(fused.swiglu.forward(fused.gate_up, x))));
    });
    const lp::profile_row in_backward = profile_of("activations", [&] {
      CHECK(are_equal(dx, fused.gate_up.backward(fused.swiglu.backward(fused.down, dy))));
    });
    CHECK(are_equal(apart.down.weight().gradient(), fused.down.weight().gradient()));
    CHECK(are_equal(apart.gate_up.weight().gradient(), fused.gate_up.weight().gradient()));

    const auto weights = std::as_const(fused.down.weight()).values();
    const bool takes_int8 = lp::gemm_takes_int8(fused.exec, dy, weights);
    CHECK((in_forward.bytes == 0) == (takes_int8 && each.fuses_forward));
    CHECK((in_backward.bytes == 0) == (takes_int8 && each.fuses_backward));
  }
}

TEST_CASE("a fused SwiGLU still runs where a layer is kept as stored, and checks its forward") {
  const auto values = test::random{6}.values<lp::bfloat16>(200 * 256);
  const auto x = lp::view(values, 200, 256);
  gated_mlp apart(256, 384, 2);
  gated_mlp fused(256, 384, 2);
  for (gated_mlp* each : {&apart, &fused})
    each->gate_up.keep_as_stored(), each->down.keep_as_stored();
  CHECK(are_equal(apart.down.forward(apart.swiglu.forward(apart.gate_up.forward(x))),
                  fused.down.forward(fused.swiglu.forward(fused.gate_up, x))));
  CHECK(are_equal(apart.swiglu.backward(apart.down.backward(x)),
                  fused.swiglu.backward(fused.down, x)));
  fused.gate_up.forward(x);
  CHECK_THROWS_WITH(fused.swiglu.backward(fused.down, x),
                    doctest::Contains("its input has changed"));
}
