// The guard, which keeps a product out of integers while they would spoil it.
#include <array>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/gradients.hpp"

namespace {

using guarded_products = std::array<bool, 3>;
constexpr lp::index_t guarded_size = 256;

// Of the unit that this CPU takes for such a product, or 0 if that multiplies floats.
int integer_bits() {
  std::vector<lp::bfloat16> memory(2 * guarded_size * guarded_size);
  const auto square = lp::view(memory.data(), guarded_size, guarded_size);
  const lp::detail::backend<lp::parallel>::dry_run planner;
  lp::gemm<lp::block_int8>(planner, square, lp::transposed(square),
                           lp::view(memory.data() + square.size(), guarded_size, guarded_size));
  return planner.integer_bits;
}

// A product in int16 leaves these tests' outliers to floats by itself, so its guard finds nothing.
bool takes_int8() { return integer_bits() == 8; }

// The same bits, or in int16 the same up to the last place of the largest result.
void check_as_stored(const std::vector<float>& found, const std::vector<float>& exact,
                     int bits = integer_bits()) {
  const double largest = test::largest_difference(exact, std::vector<float>(exact.size()));
  CHECK(test::largest_difference(found, exact) <= (bits == 16 ? largest / 128 : 0));
}

guarded_products guarded_in(const auto& layer) {
  return {layer.is_guarded(nn::product::forward), layer.is_guarded(nn::product::input_gradient),
          layer.is_guarded(nn::product::weight_gradient)};
}

// A linear layer, and data that spoils one of its products.
template <class P>
struct spoilt_layer {
  static constexpr lp::index_t size = guarded_size;
  static constexpr float huge = 0x1p24F;

  test::random draw{71};
  std::vector<lp::bfloat16> x = draw.values<lp::bfloat16>(size * size);
  std::vector<lp::bfloat16> dy = draw.values<lp::bfloat16>(size * size);
  nn::linear<P> layer;

  explicit spoilt_layer(int threads = 3)
      : layer("fc", size, size, {.bias = false}, {.threads = threads}) {}

  // One operand gets huge values where the other has zeros, so the exact result does not change.
  void spoil(nn::product which) {
    const auto weights = layer.weight().values();
    const auto inputs = lp::view(x, size, size);
    const auto gradient = lp::view(dy, size, size);
    for (lp::index_t i = 0; i < size; ++i) {
      const lp::bfloat16 large(huge * draw.real());
      if (which == nn::product::forward) inputs(i, 5) = large, weights(i, 5) = {};
      if (which == nn::product::input_gradient) gradient(i, 5) = large, weights(5, i) = {};
      if (which == nn::product::weight_gradient) inputs(5, i) = large, gradient(5, i) = {};
    }
  }

  // The output, the input's gradient and the weights'.
  std::array<std::vector<float>, 3> pass() {
    auto y = test::values_of(layer.forward(lp::view(x, size, size)));
    auto dx = test::values_of(layer.backward(lp::view(dy, size, size)));
    return {y, dx, test::values_of(layer.weight().gradient())};
  }
};

// The same weights under `lp::linear`, as in a user's own loop. A batch is the first `rows` of the
// data of a `spoilt_layer`.
struct own_loop {
  using data = spoilt_layer<lp::mixed_int8>;
  static constexpr lp::index_t size = guarded_size;

  lp::array_view<const lp::bfloat16, 2> weights;
  lp::product_guard guard = {};
  lp::buffer<std::byte> workspace{0};
  lp::guard_choice choice = {};  // of the latest forward

  std::vector<float> forward(const data& batch, lp::index_t rows = size,
                             const lp::guard_options& options = {}) {
    std::vector<lp::bfloat16> y(static_cast<std::size_t>(rows * size));
    choice = lp::linear<lp::block_int8>(test::exec(), lp::view(batch.x.data(), rows, size), weights,
                                        {}, lp::view(y, rows, size), guard, options);
    return test::values_of(lp::view(y));
  }

  // The input's gradient and the weights'.
  std::array<std::vector<float>, 2> backward(const data& batch) {
    std::vector<lp::bfloat16> dx(size * size);
    std::vector<lp::bfloat16> dw(size * size);
    lp::linear_backward<lp::block_int8>(
        test::exec(), lp::view(batch.x, size, size), weights, lp::view(batch.dy, size, size),
        {.dx = lp::view(dx, size, size), .weight = lp::view(dw, size, size)}, workspace, guard);
    return {test::values_of(lp::view(dx)), test::values_of(lp::view(dw))};
  }
};

// Four classes that a linear map decides, behind features that a user has not standardised.
template <class P>
double perceptron_accuracy(float first_scale, float mean) {
  constexpr lp::index_t size = guarded_size;
  constexpr lp::index_t classes = 4;
  nn::linear<P> hidden("hidden", size, size);
  nn::batch_norm<P> norm("norm", size);
  nn::relu<P> relu("relu");
  nn::linear<P> head("head", size, classes);
  nn::cross_entropy<P> loss;
  lp::optimizer<P, lp::adamw> optimizer({.lr = 5e-3F});
  hidden.add_to(optimizer), norm.add_to(optimizer), head.add_to(optimizer);

  test::random draw(72);
  const auto truth = draw.values<float>(classes * size);
  std::vector<lp::bfloat16> x(size * size);
  std::vector<int> labels(size);
  const auto largest = [](const auto* scores) {
    return static_cast<int>(std::max_element(scores, scores + classes) - scores);
  };
  constexpr int steps = 48;
  constexpr int scored_steps = 8;
  int right = 0;
  for (int step = 0; step < steps; ++step) {
    for (std::size_t row = 0; row < size; ++row) {
      std::array<float, classes> scores{};
      for (std::size_t i = 0; i < size; ++i) {
        const float feature = 2 * draw.real();
        x[row * size + i] = lp::bfloat16(mean + feature * (i == 0 ? first_scale : 1));
        for (std::size_t k = 0; i < 16 && k < classes; ++k)
          scores[k] += feature * truth[k * size + i];
      }
      labels[row] = largest(scores.data());
    }
    const auto logits =
        head.forward(relu.forward(norm.forward(hidden.forward(lp::view(x, size, size)))));
    for (std::size_t row = 0; step >= steps - scored_steps && row < size; ++row)
      right += largest(logits.data() + row * classes) == labels[row] ? 1 : 0;
    loss.forward(logits, lp::view(labels));
    hidden.backward(
        norm.backward(relu.backward(head.backward(loss.backward(optimizer.loss_scale_ptr())))));
    optimizer.step();
  }
  return right / double{scored_steps * size};
}

}  // namespace

TEST_CASE("the guard leaves ordinary data to the integers") {
  spoilt_layer<lp::mixed_int8> run;
  const auto found = run.pass();
  CHECK(guarded_in(run.layer) == guarded_products{});
  const auto exact = spoilt_layer<lp::mixed_bf16>().pass();
  for (std::size_t i = 0; i < 3; ++i) CHECK((found[i] != exact[i]) == (integer_bits() > 0));
}

TEST_CASE("a spoilt product has the bits of mixed_bf16 from its first call, on any threads") {
  for (std::size_t i = 0; i < 3; ++i) {
    const auto which = static_cast<nn::product>(i);
    spoilt_layer<lp::mixed_bf16> exact;
    spoilt_layer<lp::mixed_int8> alone(1);
    spoilt_layer<lp::mixed_int8> team(3);
    exact.spoil(which), alone.spoil(which), team.spoil(which);
    const auto found = alone.pass();
    check_as_stored(found[i], exact.pass()[i]);
    CHECK(found == team.pass());
    CHECK(alone.layer.is_guarded(which) == takes_int8());
  }
}

TEST_CASE("lp::linear makes the choices of the layer, and its guard goes into a checkpoint") {
  for (const auto which : {nn::product::forward, nn::product::weight_gradient}) {
    own_loop::data run;
    run.spoil(which);
    own_loop loop{run.layer.weight().values()};
    const auto y = loop.forward(run);
    const auto [dx, dw] = loop.backward(run);
    CHECK(run.pass() == std::array{y, dx, dw});
    CHECK(loop.guard.is_guarded(which) == takes_int8());

    const test::temporary_file file;
    lp::save(file.path(), lp::named("fc", loop.guard));
    lp::product_guard loaded;
    CHECK(lp::load(file.path(), lp::named("fc", loaded)).is_exact());
    CHECK(guarded_in(loaded) == guarded_in(run.layer));
  }
}

TEST_CASE("a recomputation has its forward's bits, whatever the guard has seen since") {
  const own_loop::data good;
  own_loop::data bad;
  bad.spoil(nn::product::forward);
  own_loop loop{bad.layer.weight().values()};
  const auto of_good = loop.forward(good);
  const lp::guard_choice for_good = loop.choice;
  loop.forward(bad, guarded_size, {.is_evaluation = true});
  CHECK((loop.choice == lp::guard_choice::as_stored) == takes_int8());
  CHECK(guarded_in(loop.guard) == guarded_products{});

  // A batch of one row takes no integers.
  loop.forward(good, 1);
  const auto of_bad = loop.forward(bad, guarded_size - 7);
  const lp::guard_choice for_bad = loop.choice;
  CHECK((for_bad == lp::guard_choice::as_stored) == takes_int8());
  loop.forward(good, 1);
  CHECK(loop.forward(good, guarded_size, {.recomputation_of = for_good}) == of_good);
  CHECK(loop.forward(bad, guarded_size - 7, {.recomputation_of = for_bad}) == of_bad);
}

TEST_CASE("a grown input has its own backward checked, though another backward comes first") {
  const own_loop::data good;
  own_loop::data bad;
  bad.spoil(nn::product::weight_gradient);
  for (lp::bfloat16& each : bad.x) each = lp::bfloat16(16 * float{each});
  own_loop loop{bad.layer.weight().values()};
  loop.forward(good), loop.forward(bad);
  loop.backward(good);
  CHECK(guarded_in(loop.guard) == guarded_products{});
  loop.backward(bad);
  CHECK(loop.guard.is_guarded(nn::product::weight_gradient) == takes_int8());
}

TEST_CASE("the guard notices larger inputs at once, and takes the weights' gradient along") {
  spoilt_layer<lp::mixed_int8> run;
  run.pass(), run.pass();
  run.spoil(nn::product::forward);
  run.pass();
  const bool has_integers = takes_int8();
  CHECK(guarded_in(run.layer) == guarded_products{has_integers, false, has_integers});
}

TEST_CASE("a product gets its integers back after three good checks in a row") {
  spoilt_layer<lp::mixed_int8> good;
  spoilt_layer<lp::mixed_int8> bad;
  bad.spoil(nn::product::forward);
  lp::detail::product_check guard;
  lp::detail::guard_state state{};
  const auto rejects = [&](auto& run) {
    const auto product = lp::detail::product_of<nn::product::forward>(
        lp::view(std::as_const(run.x), guarded_size, guarded_size),
        std::as_const(run.layer).weight().values());
    state.calls_to_wait = 0;
    return guard.rejects<lp::block_int8>(state, lp::parallel{}, product,
                                         lp::view(run.dy, guarded_size, guarded_size), {});
  };
  for (auto* run : {&bad, &good, &good, &bad, &good, &good}) CHECK(rejects(*run) == takes_int8());
  CHECK(!rejects(good));
}

TEST_CASE("a checkpoint has the guard's choices and their timing, which evaluation leaves alone") {
  spoilt_layer<lp::mixed_int8> first;
  const auto ordinary = first.x;
  first.spoil(nn::product::forward);
  first.pass();
  first.x = ordinary;
  first.pass();
  const test::temporary_file file;
  lp::save(file.path(), first.layer);

  spoilt_layer<lp::mixed_int8> resumed;
  CHECK(lp::load(file.path(), resumed.layer).is_exact());
  CHECK(resumed.layer.is_guarded(nn::product::forward) == takes_int8());
  for (int step = 0; step < 2; ++step) {
    first.layer.forward(lp::view(first.x, guarded_size, guarded_size), nn::phase::evaluation);
    CHECK(first.pass() == resumed.pass());
  }
  const auto saved = [&](const auto& run) { return lp::save(file.path(), run.layer), file.read(); };
  CHECK(saved(first) == saved(resumed));

  // Files pass between policies. One without the guard's choices has the products checked anew.
  spoilt_layer<lp::mixed_bf16> other;
  lp::load(file.path(), other.layer);
  lp::save(file.path(), other.layer);
  lp::load(file.path(), resumed.layer);
  CHECK(guarded_in(resumed.layer) == guarded_products{});
}

TEST_CASE("the optimizer's checkpoint has the guard's choices too") {
  spoilt_layer<lp::mixed_int8> runs[] = {spoilt_layer<lp::mixed_int8>(1),
                                         spoilt_layer<lp::mixed_int8>(3)};
  using optimizer = lp::optimizer<lp::mixed_int8, lp::sgd>;
  optimizer optimizers[] = {optimizer(), optimizer()};
  for (int i = 0; i < 2; ++i) runs[i].layer.add_to(optimizers[i]);
  runs[0].spoil(nn::product::input_gradient);
  runs[0].pass();
  const test::temporary_file file;
  lp::save(file.path(), optimizers[0]);
  CHECK(lp::load(file.path(), optimizers[1]).is_exact());
  CHECK(runs[1].layer.is_guarded(nn::product::input_gradient) == takes_int8());
}

TEST_CASE("diagnostics list the guarded products, also after a load") {
  spoilt_layer<lp::mixed_int8> run;
  lp::optimizer<lp::mixed_int8, lp::sgd> optimizer({.lr = 0});
  run.layer.add_to(optimizer);
  lp::diagnostics watcher;
  watcher.watch(optimizer);
  run.spoil(nn::product::weight_gradient);
  run.pass();
  watcher.observe_layers(run.layer);
  optimizer.step();
  const test::temporary_file file;
  lp::save(file.path(), watcher);
  lp::diagnostics loaded;
  lp::load(file.path(), loaded);
  const bool is_listed = !loaded.layers().empty() && loaded.layers()[0].guarded[2];
  CHECK(is_listed == takes_int8());
  CHECK((lp::html_report(loaded).find("The guard keeps") != std::string::npos) == is_listed);
}

TEST_CASE("one spoilt column is enough, though the result as a whole is good") {
  spoilt_layer<lp::mixed_int8> run;
  const auto inputs = lp::view(run.x, guarded_size, guarded_size);
  const auto weights = run.layer.weight().values();
  for (lp::index_t i = 0; i < guarded_size; ++i) {
    inputs(i, 1) = inputs(i, 0);
    weights(7, i) = lp::bfloat16(1e-3F * run.draw.real());
  }
  // These two cancel in the exact result. What is left drowns in int8's error, but not in int16's.
  weights(7, 0) = lp::bfloat16(0.5F), weights(7, 1) = lp::bfloat16(-0.5F);
  run.layer.forward(inputs);
  CHECK(run.layer.is_guarded(nn::product::forward) == takes_int8());
}

TEST_CASE("the guard watches a convolution") {
  constexpr lp::index_t channels = 128;
  const auto output = [&]<class P>(P /*policy*/) {
    test::random draw(73);
    auto x = draw.values<lp::bfloat16>(4 * 12 * 12 * channels);
    nn::conv2d<P> layer("conv", channels, channels, {3, 3});
    const auto weights = layer.weight().values();
    for (lp::index_t i = 0; i < weights.size(); i += channels) weights.data()[i] = {};
    for (std::size_t i = 0; i < x.size(); i += channels) x[i] = lp::bfloat16(0x1p24F * draw.real());
    return test::values_of(layer.forward(lp::view(x, 4, 12, 12, channels)));
  };
  // A CPU may take int8 for a GEMM, and int16 for this convolution.
  std::vector<lp::bfloat16> memory(channels * 3 * 3 * channels);
  std::vector<lp::bfloat16> y(4 * 10 * 10 * channels);
  const lp::detail::backend<lp::parallel>::dry_run planner;
  lp::conv2d<lp::block_int8>(planner, lp::view(memory.data(), 4, 12, 12, channels),
                             lp::view(memory, channels, 3, 3, channels),
                             lp::view(y, 4, 10, 10, channels));
  check_as_stored(output(lp::mixed_int8{}), output(lp::mixed_bf16{}), planner.integer_bits);
}

// As in GPT-2. The mean cancels in the exact gradient, whose other columns hide its error.
TEST_CASE("one column of an output layer with a large mean keeps its gradient") {
  constexpr lp::index_t size = guarded_size;
  constexpr lp::index_t classes = 4000;  // two chunks, and too few to be sampled
  const auto column_of_dx = [&]<class P>(P /*policy*/) {
    test::random draw(74);
    nn::linear_cross_entropy<P> head("head", size, classes);
    const auto weights = head.weight().values();
    for (lp::index_t row = 0; row < classes; ++row)
      weights(row, 7) = lp::bfloat16(0.25F + 0.002F * draw.real());
    const auto x = draw.values<lp::bfloat16>(size * size, 4);
    std::vector<int> labels(size);
    for (int& each : labels) each = static_cast<int>(draw.between(0, classes - 1));
    head.forward(lp::view(x, size, size), lp::view(labels));
    const float scale = size;
    const auto dx = head.backward(&scale);
    std::vector<float> column;
    for (lp::index_t row = 0; row < size; ++row) column.push_back(dx(row, 7));
    return column;
  };
  CHECK(test::largest_difference(column_of_dx(lp::mixed_int8{}), column_of_dx(lp::mixed_bf16{})) <
        1e-4);
}

TEST_CASE("mixed_int8 learns from unscaled features as well as mixed_bf16" *
          doctest::test_suite("long")) {
  for (const auto& [scale, mean] : {std::pair(1e3F, 0.0F), {1.0F, 100.0F}}) {
    const double expected = perceptron_accuracy<lp::mixed_bf16>(scale, mean);
    CHECK(expected > 0.6);
    CHECK(perceptron_accuracy<lp::mixed_int8>(scale, mean) > expected - 0.03);
  }
}
