// Blocks whose norms compute the residual sums, beside the same blocks with nn::residual.
#include <string>
#include <type_traits>
#include <vector>

#include "support/gradients.hpp"

namespace {

template <class P, bool Fuses>
struct pre_norm_block : nn::module<pre_norm_block<P, Fuses>> {
  using rows = lp::array_view<const typename P::activation, 2>;
  using carried = std::conditional_t<Fuses, nn::residual_stream<P>, rows>;

  nn::rms_norm<P, test::executor> norm1;
  nn::linear<P, test::executor> fc1;
  nn::layer_norm<P, test::executor> norm2;
  nn::linear<P, test::executor> fc2;
  nn::residual<P, test::executor> sum1{"sum1", test::exec()};
  nn::residual<P, test::executor> sum2{"sum2", test::exec()};

  explicit pre_norm_block(const std::string& name)
      : norm1(name + ".norm1", 8, {}, test::exec()),
        fc1(name + ".fc1", 8, 8, {}, test::exec()),
        norm2(name + ".norm2", 8, {}, test::exec()),
        fc2(name + ".fc2", 8, 8, {}, test::exec()) {}

  auto parts() { return std::tie(norm1, fc1, norm2, fc2); }

  carried forward(carried x) {
    if constexpr (Fuses) {
      x += fc1.forward(norm1.forward(x));
      return x + fc2.forward(norm2.forward(x));
    } else {
      x = sum1.forward(x, fc1.forward(norm1.forward(x)));
      return sum2.forward(x, fc2.forward(norm2.forward(x)));
    }
  }

  rows backward(rows dy) {
    if constexpr (Fuses) {
      dy = norm2.backward_and_add(fc2.backward(dy), dy);
      return norm1.backward_and_add(fc1.backward(dy), dy);
    } else {
      dy = sum2.backward(dy, norm2.backward(fc2.backward(dy)));
      return sum1.backward(dy, norm1.backward(fc1.backward(dy)));
    }
  }
};

struct pass_results {
  std::vector<float> y;
  std::vector<float> gradients;
  lp::index_t bytes;
};

template <class P, bool Fuses>
pass_results run_pre_norm_stack(const nn::stack_settings& settings, int blocks = 4,
                                lp::index_t rows = 6) {
  test::random draw(2);
  const auto data = draw.values<typename P::activation>(2 * rows * 8);
  const std::size_t before = lp::buffers_in_use().bytes;
  nn::stack<pre_norm_block<P, Fuses>, P, test::executor> net(settings, test::exec());
  for (int i = 0; i < blocks; ++i) net.emplace_back("block" + std::to_string(i));
  nn::residual<P, test::executor> sum("sum", test::exec());

  // The second pass finds memory that the first has used.
  net.forward(lp::view(data.data() + rows * 8, rows, 8));
  net.backward(lp::view(data.data(), rows, 8));
  const nn::residual_stream<P> y = net.forward(lp::view(data.data(), rows, 8));
  CHECK(y.has_branch() == (Fuses && !settings.recompute));
  pass_results found{};
  found.gradients = test::values_of(net.backward(lp::view(data.data() + rows * 8, rows, 8)));
  found.y = test::values_of(sum.forward(y));  // which the backward must have left alone
  net.for_each_layer([&](auto& layer) {
    for (const float each : test::values_of(layer.weight().gradient()))
      found.gradients.push_back(each);
  });
  found.bytes = static_cast<lp::index_t>(lp::buffers_in_use().bytes - before);
  return found;
}

}  // namespace

TEST_CASE("a residual stream gives the results of separate sums, however its stack shares") {
  const auto separate = run_pre_norm_stack<lp::fp32, false>({.shares = nn::sharing::nothing});
  const auto fused = run_pre_norm_stack<lp::fp32, true>({.shares = nn::sharing::nothing});
  CHECK(fused.y == separate.y);
  CHECK(test::largest_difference(fused.gradients, separate.gradients) < 2e-5);

  using P = lp::mixed_bf16;
  const auto first = run_pre_norm_stack<P, true>({.shares = nn::sharing::nothing});
  CHECK(first.y == run_pre_norm_stack<P, false>({}).y);
  for (const auto shares : {nn::sharing::nothing, nn::sharing::gradients, nn::sharing::all}) {
    for (const bool recompute : {false, true}) {
      const auto other = run_pre_norm_stack<P, true>({recompute, shares});
      CHECK((other.y == first.y && other.gradients == first.gradients));
    }
  }
}

TEST_CASE("a stack keeps no branch of a residual stream past the next block") {
  const auto bytes = [](int blocks, lp::index_t rows) {
    return run_pre_norm_stack<lp::mixed_bf16, true>({.shares = nn::sharing::all}, blocks, rows)
        .bytes;
  };
  // Each norm's sum, output and statistics.
  CHECK((bytes(5, 8) - bytes(4, 8) - bytes(5, 4) + bytes(4, 4)) / 4 ==
        2 * (2 * 8 * 2 + sizeof(lp::row_statistics)));
}

TEST_CASE("a residual stream and its norm refuse what would give a wrong sum") {
  const auto data = test::filled<float>(8, 1);
  const auto x = lp::view(data, 2, 4);
  nn::residual_stream<lp::fp32> stream = x;
  CHECK_REFUSED("the branch has shape [1, 4]", stream += lp::view(data.data(), 1, 4));
  stream += x;
  CHECK_REFUSED("already has a branch", stream += x);

  nn::rms_norm<lp::fp32, test::executor> norm("norm", 4, {}, test::exec());
  const auto y = norm.forward(stream);
  CHECK(test::values_of(stream.skip()) == std::vector<float>(8, 2));
  CHECK_REFUSED("the layer's own sum", norm.forward(stream + x));
  CHECK_REFUSED("the layer's own output", norm.forward(nn::residual_stream<lp::fp32>(x) + y));
  const auto dx = norm.backward_and_add(x, x);
  CHECK_REFUSED("overlaps d_skip", norm.backward_and_add(x, dx));
  CHECK_REFUSED("d_skip has shape", norm.backward_and_add(x, lp::view(data.data(), 1, 4)));
  CHECK_REFUSED("cannot add to dx", norm.backward_and_add(x, x, {.input = nn::write::add}));
}
