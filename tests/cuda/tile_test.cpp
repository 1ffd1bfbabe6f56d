// The paths of our own product kernel: its tiles, its two stores, and sums in many pieces.
#include <algorithm>

#include "cuda/aligned.hpp"

TEST_CASE("our large tile agrees with doubles over several stages, in every orientation") {
  constexpr lp::index_t side = test::busy_side;
  for (unsigned transposes = 0; transposes < 4; ++transposes) {
    // With operands of one type, only a result in another 16-bit type stays away from cuBLASLt.
    test::try_aligned_gemm<lp::bfloat16, lp::half>(test::exec(), side, side + 8, 264, transposes);
  }
  test::try_aligned_gemm<lp::half, lp::bfloat16>(test::exec(), side, side, 72, 1, 0.5F);
}

TEST_CASE("a stochastic output has the same bits whether or not its rows are aligned") {
  constexpr lp::index_t depth = 72;
  test::random draw(71);
  for (const lp::index_t side : {lp::index_t{24}, test::busy_side}) {
    const auto a = draw.values<lp::bfloat16>(side * depth);
    const auto x = lp::view(a, side, depth);
    const auto product_from = [&](lp::index_t offset) {
      auto c = test::filled<lp::bfloat16>(offset + side * side, test::nan);
      lp::gemm(test::exec(), x, lp::transposed(x), lp::view(c.data() + offset, side, side),
               lp::axpby{}, lp::stochastic{.step = 3});
      return std::vector<float>(c.begin() + offset, c.end());
    };
    CHECK(product_from(0) == product_from(1));
  }
}

TEST_CASE("a sum that is split into any number of pieces agrees with doubles") {
  auto workspace = test::filled<float>(1 << 16, test::nan);
  const test::executor exec(lp::gpu(test::stream(), lp::view(workspace)));
  lp::detail::backend<lp::gpu>::context_of(exec).assume_multiprocessors(100);
  for (const lp::index_t pieces : {3, 5, 37, 131}) {
    constexpr lp::index_t size = 3 * 16;  // of a piece, whose rows are padded
    std::ranges::fill(workspace, test::nan);
    test::try_aligned_gemm<lp::bfloat16, lp::half>(exec, 3, 11, 256 * pieces, 2);
    CHECK(std::ranges::count_if(workspace, [](float x) { return !std::isnan(x); }) ==
          pieces * size);
  }
  lp::detail::backend<lp::gpu>::context_of(exec).assume_multiprocessors(2);  // for later cases
}

TEST_CASE("convolutions agree with doubles at strides with odd and even factors") {
  test::random draw(72);
  for (const lp::index_t stride : {3, 4, 6}) {
    test::try_conv<lp::bfloat16, float>(
        test::exec(), draw,
        {{1, 13, 12, 8}, {8, 3, 2, 8}, {.stride = {stride, 5}, .padding = {4, 1}}}, true);
  }
}
