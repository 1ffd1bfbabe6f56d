#include "support/attention.hpp"

#include <cmath>
#include <cstdint>
#include <vector>

TEST_CASE("attention and its gradients are the textbook's, under any masks, groups and tiles") {
  test::random draw(16);
  std::vector<test::attention_case> cases = {
      {1, 2, 2100, 1, 1, 3, 2, true, 2098, true, 0.25F},  // two tiles on a GPU too
      {1, 70, 270, 1, 2, 4, 3, true, 200, true, 0.25F},
      {1, 3, 2, 1, 1, 2, 2, true, 5, false, 0, 2},  // a window that has left the keys behind
      {2, 0, 3, 1, 1, 2, 2}};
  if constexpr (lp::detail::backend<test::executor>::is_host_memory) {
    cases.push_back({2, 300, 300, 3, 2, 17, 5, true});
    cases.push_back({2, 600, 600, 1, 2, 6, 5, true, 0, false, 0, 400, {0, 500, 501, 650}, true});
    cases.push_back({1, 600, 600, 1, 1, 3, 2, false, 0, true, 0, 40, {290}});
  }
  while (cases.size() < 20) cases.push_back(test::attention_case::drawn(draw, 14, 19));
  for (const auto& each : cases) test::check_attention<float>(draw, each);
}

// A GPU has a fused kernel for each of the widths 64, 128 and 256, and tiles of up to 128 rows.
TEST_CASE_TEMPLATE("so are they in 16 bits, at any width and alignment", T, lp::bfloat16,
                   lp::half) {
  test::random draw(17);
  std::vector<test::attention_case> cases = {
      {1, 150, 150, 1, 2, 64, 64, true, 0, false, 0, 0, {}, true, 8, 0.125F},
      {2, 70, 140, 1, 1, 32, 8, false, 60, true, 0.25F, 50, {0, 90, 150, 150, 280}, true, 0},
      {1, 66, 70, 1, 1, 96, 128, true, 4, true, 0.25F, 0, {}, true, 0, 0.1F},
      {1, 20, 40, 1, 1, 256, 250, true, 20, false, 0, 0, {3}, true, 0, 0.06F},
      {1, 70, 9, 1, 1, 8, 8},  // more queries than keys
      {1, 2, 3, 1, 1, 257, 2},
      {1, 3, 4, 1, 1, 8, 8, false, 0, false, 0, 0, {}, false, 0, -0.5F},
      {1, 3, 2, 1, 1, 2, 2, true, 5, false, 0, 2},
      {2, 0, 3, 1, 1, 2, 2}};
  while (cases.size() < 30) cases.push_back(test::attention_case::drawn(draw, 30, 24));
  for (const auto& each : cases) test::check_attention<T>(draw, each);
}

TEST_CASE("scores far beyond an exponential's range choose one value") {
  constexpr lp::index_t length = 3;
  const test::vector<lp::bfloat16> x = {lp::bfloat16(3e5F), lp::bfloat16(-7e5F),
                                        lp::bfloat16(9e5F)};
  auto found = test::filled<lp::bfloat16>(4 * length, 0);
  auto statistics = test::filled<float>(2 * length, 0);
  const auto heads = [](auto* data) { return lp::view(data, 1, length, 1, 1); };
  const auto result = [&](lp::index_t i) { return heads(found.data() + i * length); };
  const auto of_rows = lp::view(statistics, 1, length, 1, 2);
  const lp::qkv<const lp::bfloat16> all{heads(x.data()), heads(x.data()), heads(x.data())};
  lp::buffer<std::byte, test::executor> workspace(0, test::exec());
  lp::attention(test::exec(), all, result(0), of_rows, workspace, {.scale = 0.3F});
  lp::attention_backward(test::exec(), all, result(0), of_rows, all.q,
                         lp::qkv<lp::bfloat16>{result(1), result(2), result(3)}, workspace,
                         {.scale = 0.3F});
  CHECK(std::vector<float>(found.begin(), found.end()) ==
        std::vector<float>{x[2], x[1], x[2], 0, 0, 0, 0, 0, 0, 0, x[1], lp::bfloat16(x[0] + x[2])});
}

TEST_CASE("attention refuses heads that do not fit, and outputs that overlap") {
  auto memory = test::filled<float>(400, 1);
  const auto heads = [&](int first, int count, int width) {
    return lp::view(memory.data() + first, 1, 4, count, width);
  };
  lp::buffer<std::byte, test::executor> workspace(0, test::exec());
  const auto attend = [&](const lp::qkv<const float>& x, int y,
                          const lp::attention_options& options = {}) {
    lp::attention(test::exec(), x, heads(y, 3, 2), heads(300, 3, 2), workspace, options);
  };
  const lp::qkv<const float> x{heads(0, 3, 2), heads(0, 1, 2), heads(0, 1, 2)};
  CHECK_REFUSED("3 query heads cannot be divided equally among 2 key heads",
                attend({x.q, heads(0, 2, 2), heads(0, 2, 2)}, 200));
  CHECK_REFUSED("k has shape [1, 4, 1, 3]", attend({x.q, heads(0, 1, 3), x.v}, 200));
  CHECK_REFUSED("overlap", attend(x, 20));
  CHECK_REFUSED("noise needs a step", attend(x, 200, {.dropout = 0.5F, .noise = {.seed = 5}}));
  CHECK_REFUSED("first_query", attend(x, 200, {.first_query = -1}));
  CHECK_REFUSED("the window must be at least 0", attend(x, 200, {.window = -1}));
  CHECK_REFUSED("a row for each of 4 positions",
                attend(x, 200, {.rotary = lp::view(memory.data(), 3, 2)}));
  CHECK_REFUSED("4 queries from position 1 go past the 4 keys",
                attend(x, 200, {.first_query = 1, .rotary = lp::view(memory.data(), 5, 2)}));
  for (const test::vector<std::int32_t>& offsets :
       {test::vector<std::int32_t>{0, 3, 2}, {-1, 2}, {0, 5}}) {
    if constexpr (lp::detail::backend<test::executor>::is_host_memory) {
      CHECK_REFUSED("the offsets must ascend", attend(x, 200, {.offsets = lp::view(offsets)}));
    } else {
      attend(x, 200, {.offsets = lp::view(offsets)});
      CHECK(std::ranges::count_if(memory, [](float each) { return std::isnan(each); }) == 24);
    }
  }
  const test::vector<std::uint8_t> mask(3);
  CHECK_REFUSED("the key mask has shape [1, 3]",
                attend(x, 200, {.key_mask = lp::view(mask, 1, 3)}));

  std::ranges::fill(memory, 0.0F);
  const void* const in_y = memory.data() + 200;
  const lp::attention_options masked{.key_mask =
                                         lp::view(static_cast<const std::uint8_t*>(in_y), 1, 4)};
  CHECK_REFUSED("overlaps the key mask", attend(x, 200, masked));
  CHECK_REFUSED("overlaps the offsets",
                attend(x, 200, {.offsets = lp::view(static_cast<const std::int32_t*>(in_y), 1)}));
  CHECK_REFUSED("the statistics [1, 4, 3, 2] overlaps the rotary angles",
                attend(x, 200, {.rotary = lp::view(memory.data() + 300, 4, 2)}));
  const lp::qkv<float> dx{heads(100, 3, 2), heads(130, 1, 2), heads(200, 1, 2)};
  CHECK_REFUSED("dv [1, 4, 1, 2] overlaps the key mask",
                lp::attention_backward(test::exec(), x, x.q, x.q, x.q, dx, workspace, masked));
}

TEST_CASE("attention's backward accumulates if it is asked to") {
  constexpr lp::index_t size = 5 * 2 * 8;
  const auto inputs = test::random(4).values<float>(4 * size);
  const auto heads = [](auto& array, lp::index_t i) {
    return lp::view(array.data() + i * size, 1, 5, 2, 8);
  };
  const lp::qkv<const float> x{heads(inputs, 0), heads(inputs, 1), heads(inputs, 2)};
  auto y = test::filled<float>(size, 0);
  auto statistics = test::filled<float>(5 * 2 * 2, 0);
  const auto of_rows = lp::view(statistics, 1, 5, 2, 2);
  lp::buffer<std::byte, test::executor> workspace(0, test::exec());
  lp::attention(test::exec(), x, heads(y, 0), of_rows, workspace);
  const auto gradients_over_ones = [&](bool adds) {
    auto found = test::filled<float>(3 * size, 1);
    const lp::qkv<float> dx{heads(found, 0), heads(found, 1), heads(found, 2)};
    lp::attention_backward(test::exec(), x, heads(y, 0), of_rows, heads(inputs, 3),
                           adds ? lp::accumulate_into(dx) : dx, workspace);
    return std::vector<float>(found.begin(), found.end());
  };
  auto expected = gradients_over_ones(false);
  for (float& each : expected) each += 1;
  CHECK(test::largest_difference(gradients_over_ones(true), expected) < 1e-6);
}

TEST_CASE("a query sees a key exactly if that key is seen by the query") {
  test::random draw(18);
  const std::vector<float> memory(1);
  for (int round = 0; round < 500; ++round) {
    const auto c = test::attention_case::drawn(draw, 12, 1);
    const auto of_length = [&](lp::index_t length) {
      return lp::array_view<const float, 4>(memory.data(), {c.sequences, length, 1, 1}, {});
    };
    const lp::detail::attention_mask mask(lp::detail::attention_inputs<float>{
        {of_length(c.queries), of_length(c.keys), of_length(c.keys)},
        {.causal = c.causal,
         .first_query = c.first_query,
         .window = c.window,
         .offsets = lp::view(c.offsets)}});
    const auto holds = [](lp::detail::position_range range, lp::index_t i) {
      return range.begin <= i && i < range.end;
    };
    int wrong = 0;
    for (lp::index_t i = 0; i < c.queries * c.keys; ++i) {
      const lp::index_t last = c.sequences - 1;
      wrong += holds(mask.keys_seen_by(last, i / c.keys), i % c.keys) ==
                       holds(mask.queries_that_see(last, i % c.keys), i / c.keys)
                   ? 0
                   : 1;
    }
    CHECK_MESSAGE(wrong == 0, c.description());
  }
}
