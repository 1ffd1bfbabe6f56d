// Averages one set's gradients over the ranks.
//
// A library's all-reduce rounds after every addition, in an order of its choice. Here each rank is
// sent its share of everyone's gradients, sums them in float in the order of the ranks, rounds
// once, and hands the result to all. That moves as many bytes as a ring does.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "lowprec/train/gradients.hpp"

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
  // `travels(record)` says which of the set's tensors do.
  template <class Travels>
  gradient_exchange(const Exec& exec, launch_order tensors, index_t ranks, const Travels& travels)
      : wire_(0, exec), received_(0, exec), slots_(0, exec) {
    for (const tensor_record* each : tensors) length_ += travels(*each) ? padded(each->size) : 0;
    wire_ = buffer<Gradient, Exec>(round_up(length_, ranks * alignment), exec);
    received_ = buffer<Gradient, Exec>(ranks * share_of(length_, ranks), exec);

    std::vector<gradient_slot> slots(tensors.size());
    Gradient* next = wire_.data();
    for (const tensor_record* each : tensors) {
      slots[each->place] = {next, each->size, each->number};
      next += travels(*each) ? padded(each->size) : 0;
    }
    slots_ = copied(exec, slots.data(), std::ssize(slots));
  }

  // Where each tensor's gradient is put before `average`, and found after it.
  const gradient_slot* slots() const { return slots_.data(); }

  template <class Link>
  void average(Link& link) {
    const index_t ranks = link.size();
    for (index_t done = 0; done < length_; done += ranks * share_of(length_ - done, ranks)) {
      const index_t share = share_of(length_ - done, ranks);
      Gradient* const bucket = wire_.data() + done;
      link.all_to_all(bucket, received_.data(), share);
      map(wire_.executor(), share,
          mean_of_ranks_body<Gradient>{received_.data(), share, ranks,
                                       bucket + link.rank() * share});
      link.all_gather(bucket, share);
    }
  }

  std::size_t bytes() const { return wire_.bytes() + received_.bytes() + slots_.bytes(); }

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
  buffer<gradient_slot, Exec> slots_;
};

}  // namespace lowprec::detail
