// The threads of a block, as fibers. Each warp runs as far as it can before the next one starts,
// forwards in one block and backwards in the next, so that a missing barrier shows.
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "cuda/model/model.hpp"

namespace model {
namespace {

constexpr int max_threads = 1024;
constexpr std::size_t stack_bytes = std::size_t{256} << 10U;
constexpr int poison = 0xff;  // NaN in every type that a tile holds

enum class state { at_warp_operation, at_barrier, finished };

struct pending_copy {
  void* target;
  const void* source;  // or null, for zeros
  std::size_t bytes;
  int group;
};

// Otherwise GCC's callers keep values in the registers that these functions seem to leave alone,
// and Clang's tail calls give up the frame that a jump will come back to.
#if defined(__clang__)
#define SWITCHES_STACKS [[gnu::noinline, clang::disable_tail_calls, gnu::no_sanitize_address]]
#else
#define SWITCHES_STACKS [[gnu::noipa, gnu::no_sanitize_address]]
#endif

// swapcontext makes two system calls, and a product switches millions of times.
using jump_buffer = std::array<void*, 5>;

SWITCHES_STACKS void jump(jump_buffer& to) { __builtin_longjmp(to.data(), 1); }

SWITCHES_STACKS void switch_to(jump_buffer& from, jump_buffer& to) {
  if (__builtin_setjmp(from.data()) == 0) jump(to);
}

struct fiber {
  std::unique_ptr<char[]> stack;
  jump_buffer resumes_at{};
  state now = state::finished;
  warp_operation operation = nullptr;
  void* operands = nullptr;
  std::deque<pending_copy> copies;
  int open_group = 0;
};

struct running_grid {
  const std::function<void()>* kernel = nullptr;
  int block = 0;
  int threads = 0;
  int thread = 0;
  bool backwards = false;
  std::size_t shared_bytes = 0;
  jump_buffer scheduler{};
};

running_grid grid;
std::array<fiber, max_threads> fibers;
alignas(128) std::array<std::byte, std::size_t{256} << 10U> shared;

fiber& fiber_of(int thread) { return fibers.at(static_cast<std::size_t>(thread)); }
fiber& self() { return fiber_of(grid.thread); }

void stop(state reason) {
  self().now = reason;
  switch_to(self().resumes_at, grid.scheduler);
}

[[noreturn]] void serve_kernels() {
  for (;;) {
    (*grid.kernel)();
    if (!self().copies.empty()) fault("a thread ended before its copies had arrived");
    stop(state::finished);
  }
}

SWITCHES_STACKS void start(fiber& thread) {
  thread.stack = std::make_unique_for_overwrite<char[]>(stack_bytes);
  ucontext_t first{};
  getcontext(&first);
  first.uc_stack = {.ss_sp = thread.stack.get(), .ss_flags = 0, .ss_size = stack_bytes};
  makecontext(&first, serve_kernels, 0);
  setcontext(&first);
}

SWITCHES_STACKS void resume(int thread) {
  grid.thread = thread;
  if (self().stack) return switch_to(grid.scheduler, self().resumes_at);
  if (__builtin_setjmp(grid.scheduler.data()) == 0) start(self());
}

int in_turn(int i, int count) { return grid.backwards ? count - 1 - i : i; }

// Until its lanes reach a barrier or the end, which it returns.
state run_warp(int first) {
  for (;;) {
    for (int i = 0; i < warp_size; ++i) resume(first + in_turn(i, warp_size));
    const fiber& leader = fiber_of(first);
    void* operands[warp_size];
    for (int lane = 0; lane < warp_size; ++lane) {
      const fiber& each = fiber_of(first + lane);
      if (each.now != leader.now || each.operation != leader.operation) {
        fault("the lanes of a warp stopped at different instructions");
      }
      operands[lane] = each.operands;
    }
    if (leader.now != state::at_warp_operation) return leader.now;
    leader.operation(operands);
  }
}

void run_block() {
  std::memset(shared.data(), poison, grid.shared_bytes);
  const int warps = grid.threads / warp_size;
  for (int finished = 0; finished == 0;) {
    for (int i = 0; i < warps; ++i) {
      finished += run_warp(in_turn(i, warps) * warp_size) == state::finished ? 1 : 0;
    }
    if (finished != 0 && finished != warps) fault("only some warps reached a barrier");
  }
}

}  // namespace

void fault(std::string_view what) {
  (void)std::fprintf(stderr, "GPU model: %s\n", std::string(what).c_str());
  std::_Exit(EXIT_FAILURE);
}

void run_grid(int blocks, int threads, std::size_t shared_bytes,
              const std::function<void()>& kernel) {
  if (threads % warp_size != 0) fault("a block must be whole warps");
  grid = {&kernel, 0, threads, 0, grid.backwards, shared_bytes};
  const bool last_first = grid.backwards;
  for (int i = 0; i < blocks; ++i) {
    grid.block = last_first ? blocks - 1 - i : i;
    grid.backwards = !grid.backwards;
    run_block();
  }
}

int thread() { return grid.thread; }
int threads() { return grid.threads; }
int block() { return grid.block; }
std::byte* shared_memory() { return shared.data(); }

void check_shared(const void* pointer, std::size_t bytes) {
  const auto offset =
      reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(shared.data());
  if (offset > grid.shared_bytes - bytes) fault("an address lies outside shared memory");
  if (offset % bytes != 0) fault("an address in shared memory is misaligned");
}

void barrier(int line) {
  if (grid.thread == 0) machine().barrier_lines.insert(line);
  if (line != machine().skipped_barrier_line) stop(state::at_barrier);
}

void meet_warp(warp_operation operation, void* operands) {
  self().operation = operation;
  self().operands = operands;
  stop(state::at_warp_operation);
  self().operation = nullptr;
}

void copy_async(void* target, const void* source, std::size_t bytes, bool reads) {
  check_shared(target, bytes);
  if (reinterpret_cast<std::uintptr_t>(source) % bytes != 0) fault("a copy's source is misaligned");
  std::memset(target, poison, bytes);
  self().copies.push_back({target, reads ? source : nullptr, bytes, self().open_group});
}

void commit_copies() { ++self().open_group; }

void wait_for_copies(int pending_groups) {
  pending_groups += machine().extra_pending_groups;
  auto& copies = self().copies;
  for (; !copies.empty() && copies.front().group < self().open_group - pending_groups;
       copies.pop_front()) {
    const pending_copy& copy = copies.front();
    if (copy.source != nullptr) {
      std::memcpy(copy.target, copy.source, copy.bytes);
    } else {
      std::memset(copy.target, 0, copy.bytes);
    }
  }
}

}  // namespace model
