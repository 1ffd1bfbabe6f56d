#include <cstring>
#include <stdexcept>

#include "common/ranks.hpp"

namespace examples {

ranks::ranks(int count) : size_(count) {
  if (count != 1)
    throw std::runtime_error("--ranks needs a build with MPI, which scripts/demo makes");
}

void ranks::finish() const {}

void ranks::all_to_all(const void* sent, void* received, std::size_t bytes) {
  std::memcpy(received, sent, bytes);
}

void ranks::all_gather(void* /*all*/, std::size_t /*bytes*/) {}

void ranks::broadcast(void* /*data*/, std::size_t /*bytes*/) {}

}  // namespace examples
