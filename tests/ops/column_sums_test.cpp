// The column sums, against sums in double.
#include <cmath>
#include <cstddef>
#include <vector>

#include "support/exact.hpp"

namespace {

template <class T, class Sum>
void check_column_sums(lp::index_t rows, lp::index_t columns) {
  INFO(rows, " x ", columns);
  const auto exec = test::exec();
  lp::buffer<std::byte, test::executor> workspace(0, exec);
  const auto matrix = test::random(3).values<T>(rows * columns);
  auto sums = test::filled<Sum>(columns, test::nan);
  const auto add_exactly = [&](std::vector<double> totals) {
    for (std::size_t i = 0; i < matrix.size(); ++i)
      totals[i % sums.size()] += double{float{matrix[i]}};
    return totals;
  };
  const auto size = static_cast<double>(rows) / 8 + 4;

  lp::column_sums(exec, lp::view(matrix, rows, columns), lp::view(sums), workspace);
  CHECK(test::rounds_from(sums.data(), add_exactly(std::vector<double>(sums.size())), size));
  const auto twice = add_exactly(test::in_double(sums));
  lp::column_sums(exec, lp::view(matrix, rows, columns), lp::accumulate_into(lp::view(sums)),
                  workspace);
  CHECK(test::rounds_from(sums.data(), twice, size));
}

}  // namespace

TEST_CASE("column sums overwrite or add, in any type") {
  // A GPU takes more than 1,024 rows in two launches.
  for (const lp::index_t rows : {0, 1, 37, 2100}) {
    check_column_sums<lp::bfloat16, float>(rows, 19);
    check_column_sums<lp::bfloat16, lp::bfloat16>(rows, 8);
  }
  check_column_sums<lp::bfloat16, float>(3, 0);
}

TEST_CASE("a condition may choose between accumulating and overwriting") {
  lp::buffer<std::byte, test::executor> workspace(0, test::exec());
  const auto ones = test::filled<float>(2, 1);
  auto total = test::filled<float>(1, 7);
  const auto sums = lp::view(total);
  for (const bool adds : {false, true, true})
    lp::column_sums(test::exec(), lp::view(ones, 2, 1), adds ? lp::accumulate_into(sums) : sums,
                    workspace);
  CHECK(total[0] == 6);
}

TEST_CASE("column sums refuse arrays that do not fit") {
  const auto exec = test::exec();
  lp::buffer<std::byte, test::executor> workspace(0, exec);
  auto memory = test::filled<lp::bfloat16>(12, 1);
  const auto matrix = lp::view(memory.data(), 2, 3);
  const auto sums = [&](int first, int size) { return lp::view(memory.data() + first, size); };
  CHECK_REFUSED("column_sums: the array of sums has shape [2] but must have [3]",
                lp::column_sums(exec, matrix, sums(6, 2), workspace));
  CHECK_REFUSED("overlaps the matrix", lp::column_sums(exec, matrix, sums(5, 3), workspace));
  CHECK_REFUSED("the matrix must be contiguous",
                lp::column_sums(exec, lp::transposed(matrix), sums(6, 2), workspace));
  CHECK_NOTHROW(lp::column_sums(exec, matrix, {}, workspace));
}
