// What the attention layer does beyond the operation: rotary angles, packing and the window.
#include <cstdint>
#include <span>
#include <vector>

#include "support/gradients.hpp"

namespace {

template <class P>
using causal_layer = nn::causal_attention<P, test::executor>;

auto rotary_table_of(lp::index_t width) {
  return nn::rotary_table(nn::rotary_frequencies(width, 100), test::exec());
}

}  // namespace

TEST_CASE_TEMPLATE("attention with a rotary table is a rotary layer and then attention", P,
                   lp::fp32, lp::mixed_bf16) {
  using T = typename P::activation;
  constexpr lp::index_t rows = 10;
  test::random draw(40);
  const auto x = draw.values<T>(rows * 64);
  const auto dy = draw.values<T>(rows * 32);
  const nn::attention_settings settings{.heads = 2, .key_heads = 1};
  const auto table = rotary_table_of(16);
  nn::rotary_embedding<P, test::executor> rope("rope", 3, table);
  causal_layer<P> plain("plain", settings, test::exec());
  causal_layer<P> fused("fused", settings, table);

  CHECK(test::values_of(fused.forward(lp::view(x, rows, 64), 5)) ==
        test::values_of(plain.forward(rope.forward(lp::view(x, rows, 64), 5), 5)));
  CHECK(table.angles(100).extent(0) == 100);  // which moves the table before the backward
  const auto dx = test::values_of(rope.backward(plain.backward(lp::view(dy, rows, 32))));
  // The fused layer does not round between the two.
  constexpr double tolerance = sizeof(T) == 2 ? 0x1p-6 : 1e-6;
  CHECK(test::largest_difference(test::values_of(fused.backward(lp::view(dy, rows, 32))), dx) <
        tolerance);
  std::vector<float> twice = dx;
  for (float& each : twice) each *= 2;
  CHECK(test::largest_difference(
            test::values_of(fused.backward(lp::view(dy, rows, 32), {.input = nn::write::add})),
            twice) < 3 * tolerance);
  CHECK_REFUSED("the heads' width of 8", fused.forward(lp::view(x.data(), rows, 32), 5));
}

TEST_CASE("packed sequences get what each would get alone, and so does one behind a cache") {
  constexpr lp::index_t rows = 12;
  test::random draw(41);
  const auto x = draw.values<float>(rows * 12);
  const auto dy = draw.values<float>(rows * 4);
  causal_layer<lp::fp32> layer("attention", {.window = 4}, rotary_table_of(4));
  test::vector<std::int32_t> offsets = {0, 7, 8, rows};

  std::vector<float> y;
  std::vector<float> dx;
  const auto append = [](std::vector<float>& all, const auto& view) {
    for (const float each : test::values_of(view)) all.push_back(each);
  };
  for (std::size_t i = 0; i + 1 < offsets.size(); ++i) {
    const lp::index_t first = offsets[i];
    const lp::index_t length = offsets[i + 1] - first;
    append(y, layer.forward(lp::view(x.data() + 12 * first, length, 12), length));
    append(dx, layer.backward(lp::view(dy.data() + 4 * first, length, 4)));
  }
  CHECK(test::largest_difference(
            test::values_of(layer.forward(lp::view(x, rows, 12), lp::view(offsets))), y) < 1e-6);
  offsets[1] = 2;  // which the backward does not read
  CHECK(test::largest_difference(test::values_of(layer.backward(lp::view(dy, rows, 4))), dx) <
        1e-6);

  nn::kv_cache<lp::fp32, test::executor> cache(7, test::exec());
  std::vector<float> generated;
  for (const int length : {5, 1, 1})
    append(generated,
           layer.forward(lp::view(x.data() + 12 * cache.length(), length, 12), length, cache));
  CHECK(test::largest_difference(generated, std::span(y).first(generated.size())) < 1e-6);
}
