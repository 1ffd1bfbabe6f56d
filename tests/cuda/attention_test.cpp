// The fused attention: that it is what runs, and that it repeats. ops/ has its other cases.
#include <cstddef>
#include <cstring>

#include "cuda/captured.hpp"
#include "support/attention.hpp"

namespace {

#if defined(__CUDACC__)
constexpr bool is_on_hardware = true;
#else
constexpr bool is_on_hardware = false;
#endif

}  // namespace

TEST_CASE("attention is one launch forward and two backward, with no scores in memory") {
  const lp::gpu exec(test::stream());
  constexpr lp::index_t length = 2048;
  constexpr lp::index_t heads = 2;
  for (const lp::index_t width : {8, 64, 80, 128}) {
    CAPTURE(width);
    lp::buffer<lp::bfloat16, lp::gpu> memory(8 * length * heads * width, exec);
    lp::buffer<float, lp::gpu> statistics(length * heads * 2, exec);
    const auto array = [&](lp::index_t i) {
      return lp::view(memory.data() + i * length * heads * width, 1, length, heads, width);
    };
    const auto of_rows = lp::view(statistics.data(), 1, length, heads, 2);
    const lp::qkv<const lp::bfloat16> x{array(0), array(1), array(2)};
    // Four floats for each query. It could not grow during a capture.
    lp::buffer<std::byte, lp::gpu> workspace(length * heads * 16, exec);
    const lp::attention_options options{.causal = true, .dropout = 0.1F, .noise = {.step = 0}};
    CHECK(test::captured([&] {
            lp::attention(exec, x, array(3), of_rows, workspace, options);
          }).launches() == 1);
    CHECK(test::captured([&] {
            lp::attention_backward(exec, x, array(3), of_rows, array(4),
                                   lp::qkv<lp::bfloat16>{array(5), array(6), array(7)}, workspace,
                                   options);
          }).launches() == 2);
  }
}

// The model runs its blocks and warps in the other order each time.
TEST_CASE("attention gives the same bits in every run, whether or not a group's heads are split") {
  test::random draw(30);
  for (const lp::index_t length : {70, is_on_hardware ? 1000 : 200}) {
    const test::attention_check<lp::bfloat16> check(
        draw, {1, length, length, 1, 3, 16, 16, true, 0, false, 0.1F, 0, {}, true, 0});
    const auto first = check.ours();
    for (int run = 0; run < (is_on_hardware ? 10 : 1); ++run) {
      const auto again = check.ours();
      for (std::size_t i = 0; i < first.size(); ++i)
        CHECK(std::memcmp(first[i].data(), again[i].data(), 2 * first[i].size()) == 0);
    }
    CHECK(check.largest_error() < test::attention_tolerance<lp::bfloat16>);
  }
}

TEST_CASE("attention is right over more heads than one band of blocks has") {
  test::random draw(31);
  test::check_attention<lp::bfloat16>(draw, {13, is_on_hardware ? 130 : 1, 3, 5, 2, 8, 8});
}

TEST_CASE_TEMPLATE("attention is right for long sequences under any options" *
                       doctest::skip(!is_on_hardware),
                   T, lp::bfloat16, lp::half) {
  test::random draw(32);
  for (int i = 0; i < 12; ++i) {
    auto shape = test::attention_case::drawn(draw, 300, 256);
    if (i % 2 == 0) {
      shape.width = shape.value_width = draw.one_of({32, 64, 80, 96, 128, 256});
      shape.gap = 8;
    }
    shape.scale = 1 / std::sqrt(static_cast<float>(shape.width));
    test::check_attention<T>(draw, shape);
  }
}
