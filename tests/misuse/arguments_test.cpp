// Sound calls with one argument spoiled at random: each must throw, and write nothing.
#include <functional>
#include <limits>

#include "support/training.hpp"

namespace {

using number = lp::bfloat16;

// The operands of one call, side by side in memory that is watched.
template <std::size_t Rank>
class spoiled_operands {
 public:
  using shape = std::array<lp::index_t, Rank>;

  // No extent is 1, which would make some faults harmless.
  spoiled_operands(test::random& draw, const std::vector<shape>& shapes)
      : draw_(draw), memory_(draw.values<number>(4 * room)), before_(memory_) {
    for (const shape& extents : shapes) {
      operand& added = operands_.emplace_back();
      added.data = &memory_[(operands_.size() - 1) * room];
      lp::index_t stride = 1;
      for (std::size_t axis = Rank; axis-- > 0; stride *= extents[axis]) {
        added.extents[axis] = extents[axis];
        added.strides[axis] = stride;
      }
    }
  }

  // The last operand is the output.
  void spoil() {
    operand& any = operands_[pick(operands_.size())];
    operand& output = operands_.back();
    const std::size_t axis = pick(Rank);
    switch (draw_.between(0, 7)) {
      case 0: any.extents[axis] += draw_.one_of({-1, 1}); break;
      case 1: any.extents[axis] = -draw_.between(1, 9); break;
      case 2:
        any.extents[axis] = std::numeric_limits<lp::index_t>::max() >> draw_.between(0, 2);
        break;
      case 3:
        any.strides[axis] = draw_.one_of({-1, 1}) * (lp::index_t{1} << draw_.between(60, 62));
        break;
      case 4: any.data = nullptr; break;
      case 5: output.strides[axis] = 0; break;
      case 6: output.strides[axis] = output.strides[(axis + 1) % Rank]; break;
      default: output.data = operands_[pick(operands_.size() - 1)].data + 1;
    }
  }

  lp::array_view<number, Rank> operator[](std::size_t i) const {
    return {operands_[i].data, operands_[i].extents, operands_[i].strides};
  }

  bool is_untouched() const { return test::same_numbers(memory_, before_); }

 private:
  struct operand {
    number* data;
    lp::index_t extents[Rank];
    lp::index_t strides[Rank];
  };
  static constexpr lp::index_t room = 700;

  std::size_t pick(std::size_t count) {
    return static_cast<std::size_t>(draw_.between(0, static_cast<lp::index_t>(count) - 1));
  }

  test::random& draw_;
  std::vector<number> memory_;
  std::vector<number> before_;
  std::vector<operand> operands_;
};

template <std::size_t Rank, class Call>
void check_spoiled(test::random& draw, const std::vector<std::array<lp::index_t, Rank>>& shapes,
                   const Call& call) {
  const spoiled_operands<Rank> sound(draw, shapes);
  call(sound);
  CHECK(!sound.is_untouched());
  spoiled_operands<Rank> operands(draw, shapes);
  operands.spoil();
  CHECK_THROWS_AS(call(operands), lp::error);
  CHECK(operands.is_untouched());
}

float bad_setting(test::random& draw) {
  const float choices[] = {-1 - draw.real() / 2, -0x1p-100F, test::nan, test::infinity,
                           -test::infinity};
  return choices[draw.between(0, 4)];
}

}  // namespace

TEST_CASE("a bad shape, stride or overlap throws before anything is written") {
  const auto cpu = test::exec();
  test::random draw(9);
  for (int trial = 0; trial < 200; ++trial) {
    CAPTURE(trial);
    const lp::index_t m = draw.between(2, 4);
    const lp::index_t n = draw.between(2, 4);
    const lp::index_t k = draw.between(2, 4);
    check_spoiled<2>(draw, {{m, k}, {k, n}, {m, n}},
                     [&](auto& v) { lp::gemm(cpu, v[0], v[1], v[2]); });
    check_spoiled<3>(draw, {{3, m, k}, {3, k, n}, {3, m, n}},
                     [&](auto& v) { lp::gemm(cpu, v[0], v[1], v[2]); });
    check_spoiled<2>(draw, {{m, n}, {m, n}}, [&](auto& v) { lp::convert(cpu, v[0], v[1]); });
    const std::array<lp::index_t, 4> x{m, 5, 6, k};
    const std::array<lp::index_t, 4> w{n, 2, 3, k};
    const std::array<lp::index_t, 4> y{m, 4, 4, n};
    check_spoiled<4>(draw, {x, w, y}, [&](auto& v) { lp::conv2d(cpu, v[0], v[1], v[2]); });
    check_spoiled<4>(draw, {y, w, x},
                     [&](auto& v) { lp::conv2d_backward_data(cpu, v[0], v[1], v[2]); });
    check_spoiled<4>(draw, {x, y, w},
                     [&](auto& v) { lp::conv2d_backward_weights(cpu, v[0], v[1], v[2]); });
  }
}

TEST_CASE("a bad option of a convolution throws before anything is written") {
  test::random draw(10);
  for (int trial = 0; trial < 100; ++trial) {
    const spoiled_operands<4> v(draw, {{2, 5, 5, 2}, {2, 3, 3, 2}, {2, 3, 3, 2}});
    lp::conv2d_options options;
    lp::extent* const all[] = {&options.stride.height,   &options.stride.width,
                               &options.padding.height,  &options.padding.width,
                               &options.dilation.height, &options.dilation.width,
                               &options.groups};
    *all[draw.between(0, 6)] = draw.one_of({-1, 1}) * (lp::index_t{2} << draw.between(0, 61));
    CHECK_THROWS_AS(lp::conv2d(test::exec(), v[0], v[1], v[2], options), lp::error);
    CHECK(v.is_untouched());
  }
}

TEST_CASE("a negative or non-finite setting throws, and leaves the run as it was") {
  test::random draw(11);
  test::one_tensor<lp::mixed_fp16, lp::adamw> run(8, 1, {});
  lp::adamw& rule = run.opt.rule();
  lp::group_settings& group = run.opt.group({});
  using P = lp::mixed_bf16;
  const std::function<void(float)> uses[] = {
      [&](float x) { rule.lr = x, run.step(1); },
      [&](float x) { rule.beta1 = x, run.step(1); },
      [&](float x) { rule.beta2 = x, run.step(1); },
      [&](float x) { rule.eps = x, run.step(1); },
      [&](float x) { rule.weight_decay = x, run.step(1); },
      [&](float x) { group.lr = x, run.step(1); },
      [&](float x) { group.lr_factor = x, run.step(1); },
      [&](float x) { group.weight_decay = x, run.step(1); },
      [&](float x) { run.step(1, {.clip_norm = x > 0 ? -x : x}); },  // infinity clips nothing
      [&](float x) { run.opt.accumulate(x); },
      [&](float x) {
        const auto one = lp::view(run.w.data(), 1, 1);
        lp::gemm(test::exec(), one, one, lp::view(&run.w[1], 1, 1),
                 lp::axpby{.beta = x * test::infinity});
      },
      [](float x) {
        lp::nn::conv2d<P>("conv", 1, 1, {1, 1}, {.padding = {0, x < 0 ? -1 : -2}});
      },
      [](float x) { lp::sgd{.momentum = x}.check(); },
      [](float x) { lp::adafactor{.eps2 = x}.check(); },
      [](float x) { lp::scaler<>({.initial = x}); },
      [](float x) { lp::scaler<>({.growth = x}); },
      [](float x) { lp::scaler<>({.backoff = x}); },
      [](float x) { lp::scaler<>({.min = x}); },
      [](float x) { lp::scaler<>({.max = x}); },
      [](float x) { lp::nn::dropout<P>("drop", x); },
      [](float x) { lp::nn::layer_norm<P>("norm", 4, {.eps = x}); },
      [](float x) { lp::nn::batch_norm<P>("norm", 4, {.momentum = x}); },
      [](float x) { lp::nn::embedding<P>("words", 4, 4, {.deviation = x}); },
      [&](float x) { lp::fill_uniform(test::exec(), lp::view(run.w), x, {}); }};
  for (const auto& use : uses) {
    CAPTURE(&use - uses);
    for (int trial = 0; trial < 20; ++trial) {
      CHECK_THROWS_AS(use(bad_setting(draw)), lp::error);
      rule = {}, group = {};
    }
  }
  CHECK(run.opt.steps() + run.opt.skipped_steps() == 0);
  CHECK(run.mean_weight() == 1);
}

TEST_CASE("memory that a layer or an optimizer still needs is refused as a target") {
  auto x = test::filled<float>(9, 1);
  const auto dy = test::filled<float>(8, 1);
  lp::nn::linear<lp::fp32> fc("fc", 2, 1);
  fc.forward(lp::view(x.data(), 1, 2));
  const auto small = fc.backward(lp::view(dy.data(), 1, 1));
  fc.forward(lp::view(x.data(), 2, 2));
  CHECK_REFUSED("overlaps dy", fc.backward(lp::reshaped(small, 2, 1)));

  test::one_tensor<lp::fp32, lp::adamw> run(9, 1, {});
  CHECK_REFUSED("overlaps", run.opt.add_statistics("mean", lp::view(x), lp::view(run.g)));
}
