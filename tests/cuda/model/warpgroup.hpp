// wgmma.m64n128k16, with both operands in shared memory. warp.cpp has its model.
#pragma once

#include <cstdint>

namespace model {

struct described_matrix {
  std::uint64_t descriptor;
  bool is_transposed;
};

struct warpgroup_product {
  float* sums;  // this thread's 64
  described_matrix a;
  described_matrix b;
  bool is_half;
};

// The sums change only in the wait, and the operands must stay as they are until then.
void start_product(const warpgroup_product& product);
void wait_for_products();

// How many have been started, by all threads.
std::int64_t& started_products();

}  // namespace model
