// The scratch memory of a device's products, which its streams borrow. CUDA does not tell us when a
// stream is destroyed, so no stream owns a block: an event says when its last use has ended.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <type_traits>

#include "lowprec/cuda/memory.cuh"

namespace lowprec::detail::cuda {

// A new thread may get the `std::thread::id` of one that has ended, but not its number.
inline std::uint64_t this_thread_number() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t own = ++threads;
  return own;
}

struct borrower {
  cudaStream_t stream = nullptr;
  std::uint64_t thread = 0;  // because cudaStreamPerThread is another stream in each
  std::uint64_t graph = 0;   // that the stream is capturing, or 0
  // A new stream may have the address of a destroyed one, but it has another executor.
  std::uint64_t executor = 0;

  bool has_stream_of(const borrower& other) const {
    return stream == other.stream && thread == other.thread && graph == other.graph;
  }
};

class scratch_pool {
  struct block {
    std::unique_ptr<void, cudaError_t (*)(void*)> memory{nullptr, cudaFree};
    std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, cudaError_t (*)(cudaEvent_t)> last_use{
        nullptr, cudaEventDestroy};
    std::size_t bytes = 0;
    borrower user;
    bool is_lent = false;
  };
  using blocks = std::list<block>;

 public:
  // NVIDIA's advice for cuBLASLt on Hopper, and more than split sums need.
  static constexpr std::size_t usual_bytes = std::size_t{32} << 20U;
  // When more streams than this are busy at once, their products wait for each other.
  static constexpr std::ptrdiff_t max_busy_streams = 8;

  // f(memory), which may use `bytes` of it in the work that it puts on the borrower's stream.
  template <class F>
  auto lend(const borrower& user, std::size_t bytes, const F& f) {
    const auto take_back = [&](block* lent) {
      if (user.graph == 0) (void)cudaEventRecord(lent->last_use.get(), user.stream);
      const std::lock_guard lock(mutex_);
      lent->is_lent = false;
    };
    const std::unique_ptr<block, decltype(take_back)> loan(&reserve(user, bytes), take_back);
    return f(loan->memory.get());
  }

  // Frees the idle blocks, except the one that a stream used last. It may wait for the device.
  void trim() noexcept {
    blocks unused;
    const std::lock_guard lock(mutex_);
    const auto latest = std::ranges::find_if(blocks_, is_for_streams);
    for (auto each = blocks_.begin(); each != blocks_.end();) {
      const auto here = each++;
      if (here != latest && !here->is_lent && is_idle(*here))
        unused.splice(unused.end(), blocks_, here);
    }
  }

 private:
  static bool is_for_streams(const block& each) { return each.user.graph == 0; }

  // A graph may be replayed at any time and on any stream, so it shares its blocks with nobody.
  static bool is_idle(const block& each) {
    if (!is_for_streams(each)) return !device_memory::instance().is_alive(each.user.graph);
    const outside_capture permitted;
    return cudaEventQuery(each.last_use.get()) == cudaSuccess;
  }

  block& reserve(const borrower& user, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto chosen = choose(user, bytes);
    const bool follows = chosen->user.has_stream_of(user) && chosen->user.executor == user.executor;
    if (user.graph == 0 && !follows)
      check("cudaStreamWaitEvent", cudaStreamWaitEvent(user.stream, chosen->last_use.get(), 0));
    blocks_.splice(blocks_.begin(), blocks_, chosen);
    chosen->user = user;
    chosen->is_lent = true;
    return *chosen;
  }

  // The stream's own block, or an idle one, or a new one, or the one that has been busy longest.
  blocks::iterator choose(const borrower& user, std::size_t bytes) {
    const auto suits = [&](const block& each) {
      return !each.is_lent && each.bytes >= bytes && is_for_streams(each) == (user.graph == 0);
    };
    auto found = std::ranges::find_if(
        blocks_, [&](const block& each) { return suits(each) && each.user.has_stream_of(user); });
    if (found != blocks_.end()) return found;
    found = std::ranges::find_if(blocks_,
                                 [&](const block& each) { return suits(each) && is_idle(each); });
    if (found != blocks_.end()) return found;
    if (user.graph == 0 && std::ranges::count_if(blocks_, suits) >= max_busy_streams)
      return std::prev(std::find_if(blocks_.rbegin(), blocks_.rend(), suits).base());
    return blocks_.insert(blocks_.end(), allocate(user, bytes));
  }

  // A program may have many graphs, so theirs are only about as large as they need.
  static block allocate(const borrower& user, std::size_t bytes) {
    const outside_capture permitted;
    block made;
    made.user = user;
    made.bytes = std::max(std::bit_ceil(bytes), user.graph == 0 ? usual_bytes : usual_bytes / 32);
    void* memory = nullptr;
    check("cudaMalloc", cudaMalloc(&memory, made.bytes));
    made.memory.reset(memory);
    cudaEvent_t event = nullptr;
    check("cudaEventCreateWithFlags", cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    made.last_use.reset(event);
    return made;
  }

  std::mutex mutex_;
  blocks blocks_;  // the latest first
};

}  // namespace lowprec::detail::cuda
