// The processes that share a run: a transport for lp::distribute. The members are in ranks_mpi.cpp,
// or in ranks_alone.cpp in a build without MPI.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace examples {

class ranks {
 public:
  // Throws unless so many were started.
  explicit ranks(int count);
  // A rank that ends without this makes mpirun end the others, which would else wait for it.
  void finish() const;

  int rank() const { return rank_; }
  int size() const { return size_; }
  static void all_to_all(const void* sent, void* received, std::size_t bytes);
  static void all_gather(void* all, std::size_t bytes);
  static void broadcast(void* data, std::size_t bytes);

  // Ranks are averaged, so one with a larger part of the batch must count for more.
  float weight_of(std::int64_t part, std::int64_t whole) const {
    return static_cast<float>(part * size_) / static_cast<float>(whole);
  }

  float mean(float own) const {
    if (size_ == 1) return own;
    std::vector<float> all(static_cast<std::size_t>(size_), own);
    all_gather(all.data(), sizeof own);
    return std::accumulate(all.begin(), all.end(), 0.0F) / static_cast<float>(size_);
  }

 private:
  int rank_ = 0;
  int size_;
};

}  // namespace examples
