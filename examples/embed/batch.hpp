// Sentences as tokens, padded to the length of the longest.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "lowprec/ops.hpp"

namespace embed {

struct padded_batch {
  lowprec::index_t sentences = 0;
  lowprec::index_t length = 0;
  // Each of these has an element for every position of every sentence.
  std::vector<std::int32_t> tokens;
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> types;
  std::vector<std::uint8_t> is_real;

  explicit padded_batch(const std::vector<std::vector<std::int32_t>>& given)
      : sentences(std::ssize(given)) {
    for (const auto& sentence : given) length = std::max(length, std::ssize(sentence));
    for (const auto& sentence : given) {
      for (std::int32_t i = 0; i < length; ++i) {
        is_real.push_back(i < std::ssize(sentence) ? 1 : 0);
        tokens.push_back(is_real.back() != 0 ? sentence.begin()[i] : 0);
        positions.push_back(i);
      }
    }
    types.resize(tokens.size());
  }

  auto mask() const { return lowprec::view(is_real, sentences, length); }
};

}  // namespace embed
