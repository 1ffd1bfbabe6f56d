// Memory that belongs to an executor.
#pragma once

#include <atomic>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "lowprec/core/executor.hpp"
#include "lowprec/core/view.hpp"

namespace lowprec {

/// The bytes of all buffers in this process, on any executor. That is all the memory of layers and
/// optimizers, and leaves out only the products' scratch, whose size is fixed.
struct buffer_usage {
  std::size_t bytes;
  std::size_t peak_bytes;  ///< Since the start, or `reset_peak_bytes()`.
};

namespace detail {

inline std::atomic<std::size_t> buffer_bytes;
inline std::atomic<std::size_t> peak_buffer_bytes;

// These two know no element type, and are not inlined, because layers have buffers by the dozen.
template <class Exec>
[[gnu::noinline]] void* allocate_counted(const Exec& exec, index_t size, index_t element_bytes) {
  if (size < 0 || size > largest_span / element_bytes)
    fail("buffer", "cannot hold ", size, " elements");
  const auto bytes = static_cast<std::size_t>(size * element_bytes);
  void* const memory = backend<Exec>::allocate(exec, bytes);
  const std::size_t now = buffer_bytes += bytes;
  std::size_t peak = peak_buffer_bytes;
  while (peak < now && !peak_buffer_bytes.compare_exchange_weak(peak, now)) {
  }
  return memory;
}

template <class Exec>
[[gnu::noinline]] void deallocate_counted(const Exec& exec, void* memory,
                                          std::size_t bytes) noexcept {
  if (memory != nullptr) backend<Exec>::deallocate(exec, memory);
  buffer_bytes -= bytes;
}

}  // namespace detail

inline buffer_usage buffers_in_use() { return {detail::buffer_bytes, detail::peak_buffer_bytes}; }
inline void reset_peak_bytes() { detail::peak_buffer_bytes = detail::buffer_bytes.load(); }

/// An owning, zero-filled array in the memory that `Exec` computes on. Movable, not copyable.
template <class T, class Exec = parallel>
class buffer {
  static_assert(std::is_trivially_copyable_v<T>, "lowprec: a buffer holds plain data");
  using backend = detail::backend<Exec>;

 public:
  explicit buffer(extent size = 0, const Exec& exec = {})
      : exec_(exec),
        data_(size == 0 ? nullptr
                        : static_cast<T*>(detail::allocate_counted(exec, size, sizeof(T)))),
        size_(size) {}

  buffer(buffer&& other) noexcept
      : exec_(other.exec_),  // NOLINT(performance-move-constructor-init): `other` stays usable
        data_(std::exchange(other.data_, nullptr)),
        size_(std::exchange(other.size_, 0)) {}

  buffer& operator=(buffer&& other) noexcept {
    buffer taken(std::move(other));
    std::swap(exec_, taken.exec_);
    std::swap(data_, taken.data_);
    std::swap(size_, taken.size_);
    return *this;
  }

  buffer(const buffer&) = delete;
  buffer& operator=(const buffer&) = delete;

  ~buffer() { detail::deallocate_counted(exec_, data_, bytes()); }

  T* data() { return data_; }
  const T* data() const { return data_; }
  index_t size() const { return size_; }
  std::size_t bytes() const { return bytes_of(size_); }
  const Exec& executor() const { return exec_; }

  /// A view of the given shape. The buffer grows if it must, and then loses its contents.
  template <std::size_t Rank>
  [[gnu::noinline]] array_view<T, Rank> shaped(const index_t (&shape)[Rank]) {
    const index_t needed = detail::size_of<T>(shape);
    if (needed > size_) *this = buffer(needed, exec_);
    return {data_, shape};
  }

  /// Overwrites the first `count` elements from the host's memory.
  void copy_from(const T* source, extent count) {
    backend::copy(exec_, data_, source, checked_bytes("buffer::copy_from", count));
  }

  /// Reads the first `count` elements into the host's memory.
  void copy_to(T* target, extent count) const {
    backend::copy(exec_, target, data_, checked_bytes("buffer::copy_to", count));
  }

 private:
  static std::size_t bytes_of(index_t count) { return static_cast<std::size_t>(count) * sizeof(T); }

  std::size_t checked_bytes(const char* operation, index_t count) const {
    if (count < 0 || count > size_)
      detail::fail(operation, "it cannot copy ", count, " elements, because the buffer has ",
                   size_);
    return bytes_of(count);
  }

  Exec exec_;
  T* data_ = nullptr;
  index_t size_ = 0;
};

template <class T, class Exec>
auto view(buffer<T, Exec>& memory) {
  return view(memory.data(), memory.size());
}

template <class T, class Exec>
auto view(const buffer<T, Exec>& memory) {
  return view(memory.data(), memory.size());
}

template <class T, class Exec>
void view(const buffer<T, Exec>&& memory) = delete;

namespace detail {

// One value in an executor's memory, as the host sees it once earlier work has finished.
template <class T, class Exec>
T fetch(const Exec& exec, const T* source) {
  T value;
  backend<Exec>::copy(exec, &value, source, sizeof(T));
  return value;
}

template <class T, class Exec>
buffer<T, Exec> copied(const Exec& exec, const T* values, index_t count) {
  buffer<T, Exec> memory(count, exec);
  memory.copy_from(values, count);
  return memory;
}

// A buffer that holds one value.
template <class T, class Exec>
buffer<T, Exec> cell(const Exec& exec, const T& value) {
  return copied(exec, &value, 1);
}

}  // namespace detail
}  // namespace lowprec
