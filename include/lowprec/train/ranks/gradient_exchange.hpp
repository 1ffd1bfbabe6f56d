// Averages gradients of one type over the ranks.
//
// A library's all-reduce rounds after every addition, in an order of its choice. Here each rank is
// sent its share of everyone's gradients, sums them in float in the order of the ranks, rounds
// once, and hands the result to all. That moves as many bytes as a ring does.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "lowprec/train/optimizer/gradients.hpp"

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

template <class Gradient, class Exec>
class gradient_exchange {
 public:
  // Writes to `slots` where the gradient of each of `tensors` is put before `average`, and is found
  // after it.
  gradient_exchange(const Exec& exec, const std::vector<const tensor_record*>& tensors,
                    index_t ranks, std::vector<gradient_slot>& slots)
      : wire_(0, exec), received_(0, exec) {
    for (const tensor_record* each : tensors) length_ += padded(each->size);
    wire_ = buffer<Gradient, Exec>(round_up(length_, ranks * alignment), exec);
    received_ = buffer<Gradient, Exec>(ranks * share_of(length_, ranks), exec);
    Gradient* next = wire_.data();
    for (const tensor_record* each : tensors) {
      slots[each->number] = {next, each->size};
      next += padded(each->size);
    }
  }

  template <class Link>
  void average(Link& link) {
    const index_t ranks = link.size();
    for (index_t done = 0; done < length_; done += ranks * share_of(length_ - done, ranks)) {
      const index_t share = share_of(length_ - done, ranks);
      Gradient* const bucket = wire_.data() + done;
      link.all_to_all(bucket, received_.data(), share);
      launch_ranges(wire_.executor(), share,
                    mean_of_ranks_body<Gradient>{received_.data(), share, ranks,
                                                 bucket + link.rank() * share});
      link.all_gather(bucket, share);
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

  index_t length_ = 0;
  buffer<Gradient, Exec> wire_;
  buffer<Gradient, Exec> received_;
};

}  // namespace lowprec::detail
