// The tokenised data, as data.py writes it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "finetune/learner.hpp"
#include "lowprec/checkpoint.hpp"

namespace finetune {

class samples {
 public:
  explicit samples(const std::string& path) {
    const auto stored = lp::list_tensors(path);
    tokens_.resize(static_cast<std::size_t>(stored.at("tokens").shape.at(0)));
    counts_.resize(tokens_.size());
    starts_.resize(static_cast<std::size_t>(stored.at("starts").shape.at(0)));
    lp::load(path, lp::named("tokens", tokens_), lp::named("counts", counts_),
             lp::named("starts", starts_));
  }

  std::size_t size() const { return starts_.size() - 1; }

  // The last token of a sample predicts nothing, so it is no input.
  std::size_t inputs_of(std::size_t sample) const {
    return starts_[sample + 1] - starts_[sample] - 1;
  }

  std::int64_t counted_labels(std::span<const std::size_t> chosen) const {
    std::int64_t sum = 0;
    for (const std::size_t sample : chosen) {
      const std::uint8_t* const first = &counts_[starts_[sample] + 1];
      sum = std::accumulate(first, first + inputs_of(sample), sum);
    }
    return sum;
  }

  // Padding follows a sample, where its causal mask hides it.
  batch padded(std::span<const std::size_t> chosen, std::size_t length) const {
    batch made{{}, {}, static_cast<lp::index_t>(length)};
    for (const std::size_t sample : chosen) {
      for (std::size_t i = 0; i < length; ++i) {
        const bool is_input = i < inputs_of(sample);
        const std::size_t place = starts_[sample] + (is_input ? i : 0);
        made.tokens.push_back(tokens_[place]);
        made.labels.push_back(is_input && counts_[place + 1] != 0 ? tokens_[place + 1]
                                                                  : ignored_label);
      }
    }
    return made;
  }

  std::size_t longest_input(std::span<const std::size_t> chosen) const {
    std::size_t longest = 1;
    for (const std::size_t sample : chosen) longest = std::max(longest, inputs_of(sample));
    return longest;
  }

 private:
  std::vector<std::int32_t> tokens_;
  std::vector<std::uint8_t> counts_;  // whether each is a label
  std::vector<std::size_t> starts_;   // of each sample, and the end
};

}  // namespace finetune
