// The model's memory. That of cudaMalloc can be touched only while the device works, so a read by
// the host crashes here as it would on hardware.
#pragma once

#include <cuda_runtime.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <map>

namespace model {

class memory {
 public:
  // Null if there is no room. Like hardware, it does not clear the memory.
  void* allocate_on_device(std::size_t bytes) {
    std::byte* place = arena_;
    for (const auto& [first, size] : on_device_) {
      if (static_cast<std::size_t>(first - place) >= with_gap(bytes)) break;
      place = first + with_gap(size);
    }
    const auto offset = static_cast<std::size_t>(place - arena_);
    if (bytes > arena_bytes - offset) return nullptr;
    on_device_[place] = bytes;
    if (machine().only_counts) return place;
    // Each page that has been touched makes every launch slower.
    while_open([&] { std::memset(place, 0xff, std::min(bytes, std::size_t{1} << 18U)); });
    return place;
  }

  // Pinned and mapped. It comes from the heap, whose bounds AddressSanitizer knows.
  void* allocate_pinned(std::size_t bytes) {
    void* place = nullptr;
    if (posix_memalign(&place, alignment, bytes) != 0) return nullptr;
    pinned_[static_cast<std::byte*>(place)] = bytes;
    return place;
  }

  void release(void* place) {
    if (pinned_.erase(static_cast<std::byte*>(place)) != 0) return std::free(place);
    if (on_device_.erase(static_cast<std::byte*>(place)) == 0) fault("cudaFree of a wrong pointer");
  }

  cudaMemoryType type_of(const void* pointer) const {
    if (holds(on_device_, pointer)) return cudaMemoryTypeDevice;
    return holds(pinned_, pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  }

  // The start of the device's allocation that holds it, or null.
  const void* allocation_of(const void* pointer) const {
    if (!holds(on_device_, pointer)) return nullptr;
    return std::prev(on_device_.upper_bound(static_cast<const std::byte*>(pointer)))->first;
  }

  template <class F>
  void while_open(const F& f) {
    const std::byte* const end =
        on_device_.empty() ? arena_ : on_device_.rbegin()->first + on_device_.rbegin()->second;
    const auto used_bytes = static_cast<std::size_t>(end - arena_);
    mprotect(arena_, used_bytes, PROT_READ | PROT_WRITE);
    f();
    mprotect(arena_, used_bytes, PROT_NONE);
  }

 private:
  using blocks = std::map<std::byte*, std::size_t, std::less<>>;
  static constexpr std::size_t arena_bytes = std::size_t{1} << 36U;
  static constexpr std::size_t alignment = 256;

  // A gap that belongs to nobody follows each block.
  static std::size_t with_gap(std::size_t bytes) { return (bytes / alignment + 2) * alignment; }

  static bool holds(const blocks& known, const void* pointer) {
    const auto* byte = static_cast<const std::byte*>(pointer);
    const auto next = known.upper_bound(byte);
    return next != known.begin() && byte < std::prev(next)->first + std::prev(next)->second;
  }

  std::byte* arena_ = static_cast<std::byte*>(
      mmap(nullptr, arena_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  blocks on_device_;
  blocks pinned_;
};

}  // namespace model
