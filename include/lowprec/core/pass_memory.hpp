// Memory for what a pass computes. A layer has its own, unless an nn::stack is running it. Then it
// borrows the stack's, as the same layer of every other block does.
#pragma once

#include <cstddef>
#include <deque>
#include <utility>

#include "lowprec/core/tracked.hpp"

namespace lowprec::detail {

// Lends its n-th buffer to the n-th borrower, so blocks of one shape fit it exactly.
template <class Exec>
class arena {
 public:
  explicit arena(const Exec& exec) : exec_(exec) {}

  void start_over() { lent_ = 0; }
  tracked_buffer<std::byte, Exec>& lend() {
    if (lent_ == buffers_.size()) buffers_.emplace_back(exec_);
    return buffers_[lent_++];
  }

 private:
  Exec exec_;
  std::deque<tracked_buffer<std::byte, Exec>> buffers_;
  std::size_t lent_ = 0;
};

// Set by a stack while it runs a block. Blocks are the user's code, so no argument could carry
// these to every layer.
template <class Exec>
inline thread_local arena<Exec>* shared_arena = nullptr;
template <class Exec>
inline thread_local buffer<std::byte, Exec>* shared_workspace = nullptr;
// A forward is being run again for its backward. It must give the same bits, and count nothing.
inline thread_local bool is_recomputing = false;

template <class T>
class scoped_value {
 public:
  scoped_value(T& variable, T value)
      : variable_(variable), before_(std::exchange(variable, value)) {}
  scoped_value(const scoped_value&) = delete;
  scoped_value& operator=(const scoped_value&) = delete;
  ~scoped_value() { variable_ = before_; }

 private:
  T& variable_;
  T before_;
};

// For an operation's scratch, which it needs only while it runs.
template <class Exec>
buffer<std::byte, Exec>& workspace_or(buffer<std::byte, Exec>& own) {
  return shared_workspace<Exec> != nullptr ? *shared_workspace<Exec> : own;
}

template <class Exec>
class pass_memory {
 public:
  explicit pass_memory(const Exec& exec) : own_(exec) {}

  [[gnu::noinline]] void* take(index_t bytes) {
    auto& lender = shared_arena<Exec> != nullptr ? shared_arena<Exec>->lend() : own_;
    latest_ = {};
    latest_ = lender.for_writing({bytes});
    stamp_ = version_stamp(lender.record());
    return latest_.data();
  }

  const Exec& executor() const { return own_.memory().executor(); }
  array_view<const std::byte, 1> own() const { return view(own_.memory()); }

 protected:
  array_view<std::byte, 1> latest_bytes() const {
    return stamp_.is_stale() ? array_view<std::byte, 1>{} : latest_;
  }

 private:
  tracked_buffer<std::byte, Exec> own_;
  array_view<std::byte, 1> latest_;
  version_stamp stamp_;
};

template <class T, class Exec>
class pass_buffer : public pass_memory<Exec> {
 public:
  using pass_memory<Exec>::pass_memory;

  template <std::size_t Rank>
  array_view<T, Rank> shaped(const index_t (&shape)[Rank]) {
    return {static_cast<T*>(this->take(size_of<T>(shape) * index_t{sizeof(T)})), shape};
  }

  // What `shaped` returned last, or nothing if somebody else has borrowed it since.
  array_view<T, 1> latest() const {
    const auto bytes = this->latest_bytes();
    return {static_cast<T*>(static_cast<void*>(bytes.data())), {bytes.size() / index_t{sizeof(T)}}};
  }
};

}  // namespace lowprec::detail
