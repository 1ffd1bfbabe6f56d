// A GPU on the CPU, for running the library's real kernels where there is none.
//
// The folder include/ goes first on the include path. It replaces CUDA's runtime, cuBLASLt and
// lowprec/cuda/device.cuh. The model is stricter than hardware: whatever is undefined there ends
// the program here, or yields NaN. It cannot check asm strings, hardware's rounding, or speed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace model {

inline constexpr int warp_size = 32;
// So few that small products take the paths that large ones do on hardware.
inline constexpr int multiprocessors = 2;
inline constexpr int devices = 2;

[[noreturn]] void fault(std::string_view what);

// What tests may set and read.
struct controls {
  int device_count_status = 0;  // what cudaGetDevice and cudaGetDeviceCount return
  std::string failing_call;     // fails once, the next time that it is called
  std::string declining_call;   // likewise, and answers that it does not support its arguments
  int resets = 0;               // which only change the contexts' numbers
  std::int64_t allocator_calls = 0;
  std::int64_t live_allocations = 0;  // on a device
  std::vector<std::int64_t> grids;    // the blocks of each launch
  std::int64_t library_products = 0;
  const void* library_workspace = nullptr;       // of the latest of those
  std::size_t wanted_workspace_bytes = 1 << 12;  // by each new plan, if it may have so many
  std::size_t memory_bytes[devices] = {1U << 30U, 1U << 30U};  // free, to cudaMemGetInfo

  std::map<std::string_view, std::int64_t> calls;     // of the runtime and cuBLASLt, by name
  std::map<std::string_view, std::int64_t> launches;  // of kernels, memsets and copies, by kind
  // Work is then dropped, and a copy to the host gives zeros, so a real model's step is quick.
  bool only_counts = false;

  std::int64_t matrix_loads = 0;
  std::int64_t bank_conflicts = 0;  // of those

  // Mutations: each makes a sound kernel act as one with that mistake.
  std::set<int> barrier_lines;   // of the source, for every barrier that was reached
  int skipped_barrier_line = 0;  // one of them, or 0
  int extra_pending_groups = 0;  // which a wait leaves in flight
  bool swaps_fragments = false;  // the second and the third that ldmatrix returns
};
controls& machine();
bool is_to_fail(std::string_view call);
inline void count_call(const char* name = __builtin_FUNCTION()) { ++machine().calls[name]; }

// Runs `kernel` once for each thread of a grid.
void run_grid(int blocks, int threads, std::size_t shared_bytes,
              const std::function<void()>& kernel);

// For the thread that is running.
int thread();
int threads();
int block();
std::byte* shared_memory();
void check_shared(const void* pointer, std::size_t bytes);  // its bounds and its alignment
void barrier(int line);

// Each lane posts its operands, and when all have, `operation` computes for the whole warp.
using warp_operation = void (*)(void* const* operands_by_lane);
void meet_warp(warp_operation operation, void* operands);

void copy_async(void* target, const void* source, std::size_t bytes, bool reads);
void commit_copies();
void wait_for_copies(int pending_groups);

std::uint32_t shuffle(std::uint32_t value, int from_lane);
void load_matrices(std::uint32_t* fragments, const void* row, bool transposed);
void mma(float* c, const std::uint32_t* a, const std::uint32_t* b, bool is_half);

}  // namespace model
