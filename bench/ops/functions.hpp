// How a function of ops/ enters the suite: one setup serves its forward and its backward, in every
// type and size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "lowprec/ops.hpp"
#include "suite.hpp"

namespace bench {

inline constexpr lp::parallel cpu{};

using sizes = std::vector<int64_t>;

// The small one shows the cost of a call, and the large one is far beyond a core's own caches.
inline std::vector<sizes> matrices() { return {{32, 256}, {4096, 2048}}; }

// Owns a case's memory, and hands out views of it.
class arrays {
 public:
  template <class T, class... Extents>
  auto zeros(Extents... extents) {
    return lp::view(static_cast<T*>(allocate((extents * ...) * int64_t{sizeof(T)})), extents...);
  }

  // The shared normal deviates, as the first operand and as the second.
  template <class T, class... Extents>
  auto first(Extents... extents) {
    return lp::view(filled<T>((extents * ...), operand::first), extents...);
  }
  template <class T, class... Extents>
  auto second(Extents... extents) {
    return lp::view(filled<T>((extents * ...), operand::second), extents...);
  }

  // Tokens or labels, scattered from 0 to `classes - 1`.
  lp::array_view<const std::int32_t, 1> indices(int64_t count, int64_t classes);

  template <class T, class... Arguments>
  T* own(const Arguments&... arguments) {
    const auto object = std::make_shared<T>(arguments...);
    memory_.push_back(object);
    return object.get();
  }

  lp::buffer<std::byte, lp::parallel> workspace;

 private:
  void* allocate(int64_t bytes);

  template <class T>
  [[gnu::noinline]] T* filled(int64_t count, operand which) {
    return (*own<array<T>>() = gaussian<T>(count, which)).data();
  }

  std::vector<std::shared_ptr<void>> memory_;
};

// The cost of a call that reads or writes each of these once. It counts the elements of the first.
template <class First, class... Others>
cost touching(const First& first, const Others&... others) {
  const auto bytes = [](const auto& each) { return each.size() * int64_t{sizeof(*each.data())}; };
  return {.bytes = (bytes(first) + ... + bytes(others)), .elements = first.size()};
}

inline cost with_flops(double flops, const cost& traffic) {
  return {.bytes = traffic.bytes, .flops = flops};
}

// The forward comes first. It has run once before any other pass is timed.
using passes = std::vector<trial>;
using setup_function = passes (*)(arrays&, const sizes&);

// A name is that of a pass's function. A variant may follow it after a space, as in "activate
// gelu".
void enter_passes(const std::vector<std::string>& names, const std::vector<sizes>& shapes,
                  const std::string& type, setup_function setup);

template <class T, class Setup>
passes set_up_as(arrays& make, const sizes& shape) {
  return Setup{}.template operator()<T>(make, shape);
}

// `Setup` is a lambda without captures: `[]<class T>(arrays&, const sizes&) -> passes`.
template <class Setup>
void enter_functions(const std::vector<std::string>& names, const std::vector<sizes>& shapes,
                     Setup /*setup*/) {
  enter_passes(names, shapes, "fp32", set_up_as<float, Setup>);
  enter_passes(names, shapes, "fp16", set_up_as<lp::half, Setup>);
  enter_passes(names, shapes, "bf16", set_up_as<lp::bfloat16, Setup>);
}

}  // namespace bench
