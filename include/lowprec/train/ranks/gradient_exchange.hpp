// Averages gradients of one type over the ranks.
//
// A library's all-reduce rounds after every addition, in an order of its choice. Here each rank is
// sent its share of everyone's gradients, sums them in float in the order of the ranks, rounds
// once, and hands the result to all. That moves as many bytes as a ring does.
#pragma once

#include <cstddef>
#include <vector>

#include "lowprec/train/optimizer/accumulation.hpp"
#include "lowprec/train/ranks/transport.hpp"

namespace lowprec::detail {

template <class Gradient>
struct mean_of_ranks_body {
  const Gradient* shares;  // one after another
  index_t length;
  index_t ranks;
  Gradient* mean;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      typename Team::lanes sum = at.load(shares);
      for (index_t rank = 1; rank < ranks; ++rank) sum = sum + at.load(shares + rank * length);
      at.store(mean, sum / static_cast<float>(ranks));
    });
  }
};

// What data parallelism launches over tensors of one type.
template <class Exec>
struct exchange_kernels {
  index_t gradient_bytes;
  void (*copy)(const Exec&, gradient_table from, gradient_table to, work_span,
               const float* loss_scale, accumulate_mode);
  void (*reduce)(const Exec&, const void* shares, index_t length, index_t ranks, void* result);

  template <class Gradient>
  static exchange_kernels of() {
    return {
        sizeof(Gradient),
        [](const Exec& exec, gradient_table from, gradient_table to, work_span work,
           const float* loss_scale, accumulate_mode mode) {
          launch(exec, work.count, work.mean_size,
                 accumulate_kernel<Gradient, Gradient>{from, to, work.items, 1, loss_scale, mode});
        },
        [](const Exec& exec, const void* shares, index_t length, index_t ranks, void* result) {
          launch_ranges(exec, length,
                        mean_of_ranks_body<Gradient>{static_cast<const Gradient*>(shares), length,
                                                     ranks, static_cast<Gradient*>(result)});
        }};
  }
};

template <class Exec>
class gradient_exchange {
 public:
  // For arrays of these sizes, which `place(i)` then locates.
  gradient_exchange(const Exec& exec, const exchange_kernels<Exec>& kernels,
                    const std::vector<index_t>& sizes, index_t ranks)
      : kernels_(kernels), wire_(0, exec), received_(0, exec) {
    for (const index_t size : sizes) {
      offsets_.push_back(length_);
      length_ += padded(size);
    }
    wire_ = buffer<std::byte, Exec>(round_up(length_, ranks * alignment) * kernels.gradient_bytes,
                                    exec);
    received_ =
        buffer<std::byte, Exec>(ranks * share_of(length_, ranks) * kernels.gradient_bytes, exec);
  }

  // Where an array is put before `reduce`, and is found after it.
  void* place(std::size_t array) {
    return wire_.data() + offsets_[array] * kernels_.gradient_bytes;
  }

  void reduce(rank_link<Exec>& link) {
    const index_t ranks = link.size();
    for (index_t done = 0; done < length_; done += ranks * share_of(length_ - done, ranks)) {
      const index_t share = share_of(length_ - done, ranks);
      const index_t share_bytes = share * kernels_.gradient_bytes;
      std::byte* const bucket = wire_.data() + done * kernels_.gradient_bytes;
      link.all_to_all(bucket, received_.data(), share_bytes);
      kernels_.reduce(wire_.executor(), received_.data(), share, ranks,
                      bucket + link.rank() * share_bytes);
      link.all_gather(bucket, share_bytes);
    }
  }

  std::size_t bytes() const { return wire_.bytes() + received_.bytes(); }

 private:
  static constexpr index_t alignment = 32;  // elements: whole cache lines of any type
  // Long enough to hide a network's latency. It bounds the scratch memory.
  static constexpr index_t bucket_length = index_t{1} << 22;

  static index_t padded(index_t size) { return round_up(size, alignment); }
  static index_t share_of(index_t left, index_t ranks) {
    return padded(ceil_div(smaller(left, bucket_length), ranks));
  }

  exchange_kernels<Exec> kernels_;
  index_t length_ = 0;
  std::vector<index_t> offsets_;
  buffer<std::byte, Exec> wire_;
  buffer<std::byte, Exec> received_;
};

}  // namespace lowprec::detail
