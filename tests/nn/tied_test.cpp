// The gradient of tied weights has the share of each layer once, whatever came before.
#include "support/gradients.hpp"

namespace {

// Each layer's share is the square of its input.
struct tied_pair {
  using layer = nn::linear<lp::fp32, test::executor>;
  layer first{"first", 1, 1, {.bias = false}, test::exec()};
  layer second{"second", first.weight(), {.bias = false}};

  static void forward(layer& one, float value) {
    const auto x = test::filled<float>(1, value);
    one.forward(lp::view(x, 1, 1));
  }
  static void backward(layer& one, float value) {
    const auto dy = test::filled<float>(1, value);
    one.backward(lp::view(dy, 1, 1));
  }
  static void pass(layer& one, float value) { forward(one, value), backward(one, value); }

  // As in a net, where the second layer follows the first.
  void pass_both(float a, float b) {
    forward(first, a), forward(second, b);
    backward(second, b), backward(first, a);
  }

  float gradient() { return test::values_of(first.weight().gradient())[0]; }
  float weight() { return test::values_of(first.weight().values())[0]; }
};

struct optimized_pair : tied_pair {
  lp::optimizer<lp::fp32, lp::sgd, test::executor> optimizer{{.lr = 1}, {}, test::exec()};

  optimized_pair() {
    second.add_to(optimizer), first.add_to(optimizer);
    first.weight().fill(0);
  }
};

}  // namespace

TEST_CASE("tied layers add their gradients until the optimizer takes them") {
  optimized_pair net;
  CHECK((net.optimizer.parameters() == 1 && net.optimizer.contains("first.weight")));
  tied_pair::pass(net.first, 1), tied_pair::pass(net.second, 2);
  net.optimizer.accumulate();
  tied_pair::pass(net.first, 3);
  net.optimizer.accumulate();
  net.optimizer.step();
  tied_pair::pass(net.second, 4);
  net.optimizer.step();
  CHECK(net.weight() == -(1 + 4 + 9 + 16));
}

TEST_CASE_TEMPLATE("a dropped pass of one tied layer leaves no trace", Pair, tied_pair,
                   optimized_pair) {
  for (const bool is_first : {true, false}) {
    Pair net;
    tied_pair::pass(is_first ? net.first : net.second, 7);
    for (const float a : {1.0F, 3.0F}) {
      net.pass_both(a, 2);
      CHECK(net.gradient() == a * a + 4);
    }
  }
}

TEST_CASE("repeating one backward of tied layers is refused until the others follow") {
  optimized_pair net;
  net.pass_both(1, 2);
  tied_pair::backward(net.second, 2);
  CHECK_REFUSED("lacks the share of 'first.weight'", net.gradient());
  CHECK_REFUSED("lacks the share of 'first.weight'", net.optimizer.step());
  CHECK_REFUSED("lacks the share of 'first.weight'", net.optimizer.accumulate());
  tied_pair::backward(net.first, 1);
  net.optimizer.step();
  CHECK(net.weight() == -5);

  net.pass_both(1, 2);
  tied_pair::backward(net.first, 1);
  net.pass_both(3, 2);
  CHECK(net.gradient() == 13);
}

TEST_CASE("layers that each run a whole pass in turn never lose a share unseen") {
  tied_pair net;
  tied_pair::pass(net.first, 7);
  tied_pair::pass(net.second, 2), tied_pair::pass(net.first, 1);
  CHECK_REFUSED("lacks the share of 'second.weight'", net.gradient());

  net.first.weight().zero_grad();
  const auto gradient = net.first.weight().gradient();
  for (const float a : {1.0F, 3.0F}) {
    tied_pair::pass(net.first, a), tied_pair::pass(net.second, 2);
    CHECK(test::values_of(gradient)[0] == a * a + 4);
  }
}

TEST_CASE("under an optimizer of the user's own, tied layers may take turns") {
  tied_pair net;
  const auto weights = net.first.weight().values();
  tied_pair::pass(net.first, 1);
  CHECK(net.gradient() == 1);
  lp::fill(test::exec(), weights, 5);
  tied_pair::pass(net.second, 2);
  CHECK(net.gradient() == 4);

  // With no update between them, nothing tells whether the earlier share should stay.
  tied_pair::forward(net.first, 3);
  CHECK_REFUSED("call zero_grad()", tied_pair::backward(net.first, 3));
  net.first.weight().zero_grad();
  tied_pair::pass(net.first, 3);
  CHECK(net.gradient() == 9);
}
