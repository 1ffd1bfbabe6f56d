// Which element each lane holds, as the PTX manual says. cute_test.cpp compares it with CuTe.
#pragma once

namespace model {

struct position {
  int row;
  int column;
};

// mma.m16n8k16: element `i` of a lane's fragment, with two 16-bit elements to a register.
constexpr position in_a(int lane, int i) {
  return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8};
}
constexpr position in_b(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }
constexpr position in_c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

// wgmma.m64nNk16: sum `i` of one of 128 threads.
constexpr position in_warpgroup_sums(int thread, int i) {
  const position own = in_c(thread % 32, i % 4);
  return {thread / 32 * 16 + own.row, i / 4 * 8 + own.column};
}

// The fields of a wgmma descriptor with the 128-byte swizzle, in bytes.
struct described_layout {
  int start;
  int leading_offset;
  int stride_offset;
  bool is_transposed;

  // Of a 16-bit element in shared memory.
  constexpr int address(int line, int k) const {
    const int plain = start + (is_transposed ? line / 64 * leading_offset + line % 64 * 2 +
                                                   k / 8 * stride_offset + k % 8 * 128
                                             : line / 8 * stride_offset + line % 8 * 128 + k * 2);
    return plain ^ (plain / 128 % 8 * 16);
  }
};

// ldmatrix.x4: `row` is the lane that named the row which element `i` comes from.
constexpr position in_loaded_rows(int lane, int i, bool transposed) {
  const int major = lane / 4;
  const int minor = lane % 4 * 2 + i % 2;
  return {i / 2 * 8 + (transposed ? minor : major), transposed ? major : minor};
}

}  // namespace model
