// Working memory that each thread keeps between calls, so that a warm call allocates nothing.
#pragma once

#include <memory>
#include <utility>

namespace lowprec::detail::cpu {

// Borrows one of this thread's `T`s, with whatever its last user left in it. A nested call (from an
// epilogue, or from a pool that steals work while it waits) borrows another.
template <class T>
class thread_scratch {
 public:
  thread_scratch() {
    if (has_ended || !idle().first) {
      node_.reset(new node);  // NOLINT(modernize-make-unique): untouched pages cost nothing
    } else {
      node_ = std::move(idle().first);
      idle().first = std::move(node_->next);
    }
  }

  ~thread_scratch() {
    if (has_ended) return;
    node_->next = std::move(idle().first);
    idle().first = std::move(node_);
  }

  thread_scratch(const thread_scratch&) = delete;
  thread_scratch& operator=(const thread_scratch&) = delete;

  T& operator*() const { return node_->value; }
  T* operator->() const { return &node_->value; }

 private:
  struct node {
    T value;
    std::unique_ptr<node> next;
  };

  // A thread's list ends before the destructors of statics run, and they may still compute.
  static inline thread_local bool has_ended = false;
  struct list {
    std::unique_ptr<node> first;
    ~list() { has_ended = true; }
  };

  static list& idle() {
    thread_local list own;
    return own;
  }

  std::unique_ptr<node> node_;
};

}  // namespace lowprec::detail::cpu
