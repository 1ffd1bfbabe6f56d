#include <string>
#include <tuple>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/gradients.hpp"
#include "support/training.hpp"

namespace {

auto conv_net(lp::counter seed) {
  using P = lp::fp32;
  using E = test::executor;
  const E exec = test::exec();
  return nn::sequential{
      nn::sequential{nn::conv2d<P, E>("conv", 2, 3, {2, 2}, {.bias = false, .seed = seed}, exec),
                     nn::gelu<P, E>("gelu", exec)},
      nn::flatten(), nn::dropout<P, E>("drop", 0.5F, {}, exec),
      nn::linear<P, E>("fc", 12, 2, {.seed = seed}, exec)};
}

}  // namespace

TEST_CASE("a sequential agrees with finite differences, through a flatten and a nested one") {
  auto net = conv_net(1);
  test::random draw(9);
  auto x = draw.values<float>(2 * 3 * 3 * 2);
  const auto dy = draw.values<float>(4);
  const auto forward = [&] { return net.forward(lp::view(x, 2, 3, 3, 2), nn::phase::evaluation); };
  forward();
  const auto dx = test::values_of(net.backward(lp::view(dy, 2, 2)));
  test::check_differences(lp::view(x), dx, dy, forward);
  auto& filters = std::get<0>(std::get<0>(net.parts()).parts()).weight();
  const auto gradient = test::values_of(filters.gradient());
  test::check_differences(filters.values(), gradient, dy, forward);

  forward();
  CHECK(net.backward(lp::view(dy, 2, 2), {.input = nn::write::skip, .weight = nn::write::add})
            .size() == 0);
  CHECK(test::values_of(filters.gradient())[5] == doctest::Approx(2 * gradient[5]));
}

TEST_CASE("a module lists its parts once, for optimizers, checkpoints and loops") {
  auto net = conv_net(1);
  std::string names;
  net.for_each_layer([&](const auto& layer) { names += layer.name() + " "; });
  CHECK(names == "conv gelu flatten drop fc ");
  test::optimizer<lp::fp32, lp::sgd> opt({}, {}, test::exec());
  net.add_to(opt);
  CHECK(opt.parameters() == 24 + 24 + 2);

  const test::temporary_file file;
  const auto elsewhere = [](const std::string& name) { return "old_" + name; };
  lp::save(file.path(), lp::named("net", lp::renamed(elsewhere, net)));
  const auto stored = lp::list_tensors(file.path());
  CHECK((stored.contains("net.old_fc.bias") && stored.contains("net.old_drop@passes") &&
         !stored.contains("net.old_conv.bias")));
  auto other = conv_net(2);
  CHECK(lp::load(file.path(), lp::named("net", lp::renamed(elsewhere, other))).is_exact());
  CHECK(test::values_of(std::get<3>(other.parts()).weight().values()) ==
        opt.get_weights("fc.weight"));
}
