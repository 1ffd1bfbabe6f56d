// The memory that layers own, found by its address. A view carries no history, so this is how a
// backward pass learns that its input was overwritten, and an optimizer or a checkpoint what an
// array is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/core/buffer.hpp"

namespace lowprec::detail {

// A batch norm's running statistic, which joins any optimizer that takes one of its parameters.
struct attached_statistic {
  const char* suffix;
  array_view<float, 1> committed;
  array_view<float, 1> proposed;
};

// An optimizer's more exact copy of some weights, which an export takes in their place.
struct master_source {
  const void* weights;
  index_t size;
  std::function<void(index_t first, index_t count, void* floats)> read;  // to the host's memory
};

// What a layer's setting decides, and so what a load does if the file has another value.
enum class setting_role {
  encoding,  // what the stored numbers mean: an error, and an export has it too
  function,  // what the layer computes from them: an error
  training   // only how it trains: the load is not exact
};

struct layer_setting {
  std::string value;
  setting_role role = setting_role::function;
};

template <class... Parts>
layer_setting training_setting(const Parts&... parts) {
  return {text_of(parts...), setting_role::training};
}

struct memory_record {
  // Of the layer that owns these weights, so that an optimizer's checkpoint has them too.
  std::map<std::string, layer_setting> settings;
  std::vector<std::weak_ptr<master_source>> masters;  // the latest optimizer's first
  std::uint64_t version = 0;                          // counts the library's writes
  bool is_freed = false;
  bool is_temporary = false;   // an arena may lend it on once its block has returned
  bool holds_filters = false;  // a convolution's weights: K, R, S, C
  int optimizers = 0;          // that hold running statistics in it
  std::vector<attached_statistic> statistics;
  int gradient_readers = 0;           // optimizers that know where these weights' gradient is
  std::uint64_t gradients_taken = 0;  // by those, in a step or an `accumulate`
  std::string gradient_fault;         // why the gradient of tied weights must not be used now
};

// Null for memory that no layer owns.
using shared_record = std::shared_ptr<memory_record>;

class memory_registry {
 public:
  // Never destroyed, because a layer with static storage may outlive any other object.
  static memory_registry& instance() {
    static auto* const only = new memory_registry;
    return *only;
  }

  shared_record find(const void* address) {
    const std::lock_guard lock(mutex_);
    const auto next = by_end_.upper_bound(address);
    const bool is_within =
        next != by_end_.end() && !by_end_.key_comp()(address, next->second.begin);
    return is_within ? next->second.record : nullptr;
  }

  void insert(const void* begin, const void* end, const shared_record& record) {
    const std::lock_guard lock(mutex_);
    by_end_[end] = {begin, record};
  }

  void erase(const void* end) {
    const std::lock_guard lock(mutex_);
    by_end_.erase(end);
  }

 private:
  struct allocation {
    const void* begin;
    shared_record record;
  };

  std::mutex mutex_;
  std::map<const void*, allocation> by_end_;
};

[[gnu::noinline]] inline shared_record record_of(const void* address) {
  return memory_registry::instance().find(address);
}

// Tells whether memory has been written or freed since the stamp was taken.
class version_stamp {
 public:
  version_stamp() = default;
  explicit version_stamp(shared_record record)
      : record_(std::move(record)), version_(record_ ? record_->version : 0) {}

  bool is_stale() const { return record_ && record_->version != version_; }

 private:
  shared_record record_;
  std::uint64_t version_ = 0;
};

// A buffer that the registry knows.
template <class T, class Exec>
class tracked_buffer {
 public:
  explicit tracked_buffer(const Exec& exec) : memory_(0, exec) {}

  tracked_buffer(tracked_buffer&&) noexcept = default;
  tracked_buffer& operator=(tracked_buffer&& other) noexcept {
    release();
    memory_ = std::move(other.memory_);
    record_ = std::move(other.record_);
    return *this;
  }
  ~tracked_buffer() { release(); }

  // As `buffer::shaped`, for a caller that is about to write it.
  template <std::size_t Rank>
  array_view<T, Rank> for_writing(const index_t (&shape)[Rank]) {
    const index_t size = size_of<T>(shape);
    if (size > memory_.size() || !record_) grow(size);
    ++record_->version;
    return {memory_.data(), shape};
  }

  const buffer<T, Exec>& memory() const { return memory_; }
  const shared_record& record() const { return record_; }  // null before the first write

 private:
  [[gnu::noinline]] void grow(index_t size) {
    buffer<T, Exec> larger(size, memory_.executor());
    auto record = std::make_shared<memory_record>();
    if (size > 0) memory_registry::instance().insert(larger.data(), larger.data() + size, record);
    release();
    memory_ = std::move(larger);
    record_ = std::move(record);
  }

  [[gnu::noinline]] void release() {
    if (!record_) return;
    ++record_->version;
    record_->is_freed = true;
    if (memory_.size() > 0) memory_registry::instance().erase(memory_.data() + memory_.size());
  }

  buffer<T, Exec> memory_;
  shared_record record_;
};

}  // namespace lowprec::detail
