// Which samples a batch has, and which micro-batch takes each. The seed tells all that beforehand.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "common/shuffle.hpp"

namespace finetune {

using sample_list = std::vector<std::size_t>;
using sample_lengths = std::span<const lowprec::index_t>;

// Each epoch has its own order, and a batch may span two.
class batch_order {
 public:
  std::uint64_t drawn = 0;  // samples

  explicit batch_order(std::size_t samples) : order_(samples) {}

  sample_list draw(std::size_t batch_size, std::uint64_t seed) {
    sample_list chosen;
    for (; chosen.size() < batch_size; ++drawn) {
      const std::size_t epoch = drawn / order_.size();
      if (std::exchange(shuffled_for_, epoch) != epoch) examples::shuffle(order_, seed, epoch);
      chosen.push_back(order_[drawn % order_.size()]);
    }
    return chosen;
  }

 private:
  sample_list order_;
  std::size_t shuffled_for_ = SIZE_MAX;
};

// The batch of validation samples that starts at `first`.
inline sample_list batch_from(std::size_t first, std::size_t batch_size, std::size_t samples) {
  sample_list chosen(std::min(batch_size, samples - first));
  std::iota(chosen.begin(), chosen.end(), first);
  return chosen;
}

struct share {
  sample_list samples;
  lowprec::index_t tokens = 0;
};

// The largest share sets the memory of a step, and on several ranks its time. So the samples go,
// longest first, to the share that has the fewest tokens. A share may get none.
inline std::vector<share> shares_of(sample_list chosen, sample_lengths lengths, int count) {
  std::ranges::stable_sort(chosen, std::greater{}, [&](std::size_t i) { return lengths[i]; });
  std::vector<share> shares(static_cast<std::size_t>(count));
  for (const std::size_t sample : chosen) {
    share& smallest = *std::ranges::min_element(shares, {}, &share::tokens);
    smallest.samples.push_back(sample);
    smallest.tokens += lengths[sample];
  }
  return shares;
}

// What decides the sizes of a run's batches.
struct batching {
  std::vector<lowprec::index_t> training;  // the length of each sample
  std::vector<lowprec::index_t> validation;
  std::size_t batch_size;
  int ranks;
  int micro_batches;  // on each rank
  std::uint64_t seed;
  std::int64_t steps;

  // The tokens of the largest share in each step. The first few thousand stand for a longer run.
  std::vector<lowprec::index_t> step_tokens(std::int64_t count) const {
    batch_order order(training.size());
    std::vector<lowprec::index_t> tokens;
    while (std::ssize(tokens) < count && tokens.size() < 4096 && order.drawn < 1U << 22U)
      tokens.push_back(largest_share(order.draw(batch_size, seed), training));
    return tokens;
  }

  // A few batches of records are much larger than the rest, and would set the peak memory. So a
  // step recomputes its activations if it has more tokens than this. At most a tenth of all tokens
  // lie in such steps, which makes the run about 3% slower.
  lowprec::index_t most_kept_tokens() const {
    std::vector<lowprec::index_t> tokens = step_tokens(1000);
    std::ranges::sort(tokens);
    std::vector<lowprec::index_t> sums(tokens.size());
    std::partial_sum(tokens.begin(), tokens.end(), sums.begin());
    const auto usual =
        std::ranges::lower_bound(sums, sums.back() - sums.back() / 10) - sums.begin();
    // Batches that are all near the mean leave nothing to save.
    return std::max(*(tokens.begin() + usual), sums.back() / std::ssize(sums) * 5 / 4);
  }

  lowprec::index_t most_validation_tokens() const {
    lowprec::index_t most = 0;
    for (std::size_t first = 0; first < validation.size(); first += batch_size) {
      const sample_list chosen = batch_from(first, batch_size, validation.size());
      most = std::max(most, largest_share(chosen, validation));
    }
    return most;
  }

 private:
  lowprec::index_t largest_share(const sample_list& chosen, sample_lengths lengths) const {
    return std::ranges::max(shares_of(chosen, lengths, ranks * micro_batches), {}, &share::tokens)
        .tokens;
  }
};

}  // namespace finetune
