// An optimizer's step alone, under any policy and rule.
#pragma once

#include <memory>
#include <string>

#include "lowprec/lowprec.hpp"
#include "suite.hpp"

namespace bench {

// One clipped step over some matrices.
template <class P, class Rule>
std::function<trial()> optimizer_step(int64_t tensors, int64_t rows, int64_t columns) {
  struct state {
    array<typename P::weight> w;
    array<typename P::gradient> g;
    lp::optimizer<P, Rule> optimizer{};
  };
  return [=] {
    const int64_t size = rows * columns;
    const std::size_t in_use = lp::buffers_in_use().bytes;
    const auto run = std::make_shared<state>(
        state{gaussian<typename P::weight>(tensors * size),
              gaussian<typename P::gradient>(tensors * size, operand::second)});
    for (int64_t i = 0; i < tensors; ++i) {
      run->optimizer.add(std::to_string(i), lp::view(run->w.data() + i * size, rows, columns),
                         lp::view(run->g.data() + i * size, rows, columns));
    }
    const auto step = [run] { run->optimizer.step({.clip_norm = 1}); };
    step();  // Now the optimizer has all of its memory.
    const auto of_state = static_cast<int64_t>(lp::buffers_in_use().bytes - in_use);
    return trial{step,
                 {.bytes = bytes_of(run->g) + 2 * (bytes_of(run->w) + of_state),
                  .elements = tensors * size}};
  };
}

// The step over a matrix, as the row `work` of the table, whose first word names the rule.
template <class P, class Rule = lp::adamw>
void enter_optimizer_step(const std::string& work, const std::string& policy, int64_t tensors = 1,
                          int64_t rows = 1 << 13, int64_t columns = 1 << 12) {
  enter(
      {"optimizer " + work.substr(0, work.find(' ')), shape_text({tensors, rows, columns}), policy},
      {work, policy}, optimizer_step<P, Rule>(tensors, rows, columns));
}

struct large_step {
  table_row row = {};  // If it is empty, the row is named after the rule and the shape.
  int64_t rows = 1 << 13;
  int64_t columns = 1 << 12;
};

// The steps over a small matrix and a large one.
template <class P, class Rule>
void enter_rule(const std::string& rule, const std::string& policy, const large_step& large = {}) {
  for (const auto& [row, rows, columns] : {large_step{{}, 64, 64}, large}) {
    const std::string input = shape_text({1, rows, columns});
    const table_row usual{std::string("train/").append(rule).append(" ").append(input), policy};
    enter({"optimizer " + rule, input, policy}, row.work.empty() ? usual : row,
          optimizer_step<P, Rule>(1, rows, columns));
  }
}

}  // namespace bench
