// Where a lane's elements lie in its warp's matrices, for mma.m16n8k16.
//
// A lane's sums are numbered (i, j), down and across. Each row is spread over a quad: four
// neighbouring lanes.
#pragma once

#include "lowprec/core/config.hpp"

namespace lowprec::detail::cuda {

LOWPREC_HOST_DEVICE constexpr int row_of(int lane, int i) { return 8 * i + lane / 4; }
LOWPREC_HOST_DEVICE constexpr int column_of(int lane, int j) {
  return j / 2 * 8 + lane % 4 * 2 + j % 2;
}

// Which of the four registers of its 16 x 8 block holds a sum.
LOWPREC_HOST_DEVICE constexpr int register_of(int i, int j) { return i % 2 * 2 + j % 2; }

// A square of 16 x 16 elements is four quarters of 8 x 8, and a lane has two neighbours of each in
// one register. A left operand's quarters go down and then across. Those of two right operands side
// by side do too, so in memory that holds their transpose they go across and then down.
struct quarter {
  int down;
  int across;
};

LOWPREC_HOST_DEVICE constexpr quarter quarter_of(int number, bool is_transpose = false) {
  return is_transpose ? quarter{number / 2, number % 2} : quarter{number % 2, number / 2};
}

}  // namespace lowprec::detail::cuda
