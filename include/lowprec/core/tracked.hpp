// Counts the writes to memory that layers own. A view carries no history, so a backward pass looks
// its input up by address, to learn whether that was overwritten.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/parameter_record.hpp"

namespace lowprec::detail {

struct memory_record {
  std::uint64_t version = 0;  // counts the library's writes
  bool is_freed = false;
  bool is_temporary = false;  // a stack may reuse it once its block has returned
  // Users may give a parameter to an optimizer or a checkpoint as a bare view. This leads back.
  std::shared_ptr<parameter_record> parameter;

  void note_write() {
    ++version;
    if (parameter) ++parameter->updates;
  }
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

// Null for memory that is no parameter of a layer.
inline std::shared_ptr<parameter_record> parameter_at(const void* address) {
  const shared_record record = record_of(address);
  return record ? record->parameter : nullptr;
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
    record_->note_write();
    return {memory_.data(), shape};
  }

  // The first write to memory that optimizers may take. It must not grow afterwards.
  template <std::size_t Rank>
  array_view<T, Rank> for_parameter(const index_t (&shape)[Rank]) {
    const auto values = for_writing(shape);
    record_->parameter = std::make_shared<parameter_record>();
    return values;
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
