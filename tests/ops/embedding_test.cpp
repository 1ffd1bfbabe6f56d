// The embedding as a function, against its definition in double.
#include <cstddef>
#include <cstdint>
#include <vector>

#include "support/exact.hpp"

namespace {

// The table is in float, the activations in bfloat16 and the gradient in `Gradient`.
template <class Gradient>
void check_embedding(lp::index_t rows, lp::index_t width, const lp::embedding_options& options) {
  INFO(rows, " x ", width);
  constexpr lp::index_t entries = 7;
  const auto exec = test::exec();
  lp::buffer<std::byte, test::executor> workspace(0, exec);
  test::random draw(5);
  const auto table = draw.values<float>(entries * width);
  auto d_table = test::filled<Gradient>(entries * width, test::nan);
  const auto columns = static_cast<std::size_t>(width);

  // Both forwards come before the backwards. Nothing uses the last entry.
  test::vector<std::int32_t> batches[2];
  for (auto& indices : batches) {
    for (lp::index_t i = 0; i < rows; ++i)
      indices.push_back(static_cast<std::int32_t>(draw.between(0, entries - 2)));
    auto y = test::filled<lp::bfloat16>(rows * width, test::nan);
    auto expected = y;
    for (std::size_t i = 0; i < y.size(); ++i)
      expected[i] = lp::bfloat16(
          table[static_cast<std::size_t>(indices[i / columns]) * columns + i % columns]);
    lp::embedding(exec, lp::view(table, entries, width), lp::view(indices),
                  lp::view(y, rows, width));
    CHECK(test::same_numbers(y, expected));
  }

  for (const bool adds : {false, true}) {
    const auto& indices = batches[adds ? 1 : 0];
    const auto dy = draw.values<lp::bfloat16>(rows * width);
    auto exact = adds ? test::in_double(d_table) : std::vector<double>(table.size());
    for (std::size_t i = 0; i < dy.size(); ++i) {
      if (const lp::index_t entry = indices[i / columns]; entry != options.padding_idx)
        exact[static_cast<std::size_t>(entry) * columns + i % columns] += double{float{dy[i]}};
    }
    const lp::gradient_view target(lp::view(d_table, entries, width), adds);
    lp::embedding_backward(exec, lp::view(indices), lp::view(dy, rows, width), target, workspace,
                           options);
    CHECK(test::rounds_from(d_table.data(), exact, 20));
  }
}

}  // namespace

TEST_CASE("an embedding and its gradient agree with their definitions, in mixed types") {
  check_embedding<float>(150, 19, {});
  check_embedding<float>(9, 24, {.padding_idx = 0});
  check_embedding<lp::half>(150, 8, {.padding_idx = 2});
  check_embedding<float>(0, 3, {});
  check_embedding<float>(4, 0, {});
}

TEST_CASE("an embedding refuses arrays that do not fit, and gives no number for a wrong index") {
  const auto exec = test::exec();
  lp::buffer<std::byte, test::executor> workspace(0, exec);
  auto floats = test::filled<float>(6, 1);
  auto halves = test::filled<lp::bfloat16>(6, 1);
  test::vector<std::int32_t> numbers = {2, 0};
  const auto table = lp::view(floats, 3, 2);
  const auto y = lp::view(halves.data(), 2, 2);
  const auto indices = lp::view(numbers);
  CHECK_REFUSED("embedding: y has shape [3, 2] but must have [2, 2]",
                lp::embedding(exec, table, indices, lp::view(halves, 3, 2)));
  CHECK_REFUSED("dy has shape [2, 3] but must have [2, 2]",
                lp::embedding_backward(exec, indices, lp::view(halves, 2, 3), table, workspace));
  CHECK_REFUSED("padding_idx is 3, but there are 3 entries",
                lp::embedding_backward(exec, indices, y, table, workspace, {.padding_idx = 3}));
  CHECK_NOTHROW(lp::embedding_backward(exec, indices, y, {}, workspace));

  numbers[0] = 3;
  const auto forward = [&] { lp::embedding(exec, table, indices, y); };
  const auto backward = [&] { lp::embedding_backward(exec, indices, y, table, workspace); };
  if (lp::detail::backend<test::executor>::is_host_memory) {
    CHECK_REFUSED("row 0 has index 3, but there are 3 entries", forward());
    CHECK_REFUSED("row 0 has index 3, but there are 3 entries", backward());
  } else {
    forward(), backward();
    CHECK(test::same_number(float{halves[0]}, test::nan));
    CHECK(test::in_double(floats) == std::vector<double>{1, 1, 0, 0, 0, 0});
  }
}
