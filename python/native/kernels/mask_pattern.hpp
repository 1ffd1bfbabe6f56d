// Recognises a dense attention mask as causal, padding, a window, packed documents, or several of
// these. It guesses from what each query sees, and then holds each guess to the whole mask.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/binding.hpp"
#include "lowprec/ops/attention/positions.hpp"

namespace lowprec::python {

struct mask_pattern {
  bool causal = false;
  index_t first_query = 0;
  index_t window = 0;
  std::vector<std::uint8_t> key_mask{};  // empty without padding
  std::vector<std::int32_t> offsets{};
  bool has_blind_query = false;  // which sees no key

  attention_options options(index_t sequences, index_t keys) const {
    attention_options made{.causal = causal, .first_query = first_query, .window = window};
    if (!key_mask.empty()) made.key_mask = view(key_mask, sequences, keys);
    if (!offsets.empty()) made.offsets = view(offsets);
    return made;
  }
};

class mask_reader {
 public:
  // The mask is {sequences, queries, keys}, with 1 for a key that is seen. Its last axis is
  // contiguous.
  explicit mask_reader(const array_view<const std::uint8_t, 3>& mask)
      : sequences_(mask.extent(0)), queries_(mask.extent(1)), keys_(mask.extent(2)) {
    is_seen_.resize(static_cast<std::size_t>(sequences_ * keys_));
    for (index_t sequence = 0; sequence < sequences_; ++sequence) {
      for (index_t query = 0; query < queries_; ++query) {
        const bool repeats = query > 0 && mask.stride(1) == 0;
        rows_.push_back(repeats ? rows_.back() : read(sequence, query, &mask(sequence, query, 0)));
        rows_.back().query = query;
      }
    }
    seen_before_.push_back(0);
    for (const std::uint8_t each : is_seen_) seen_before_.push_back(seen_before_.back() + each);
  }

  std::optional<mask_pattern> recognise() const {
    for (const bool is_packed : {false, true}) {
      for (const bool has_window : {false, true}) {
        for (const bool causal : {false, true}) {
          if (mask_pattern found = guess(causal, has_window, is_packed); fits(found)) return found;
        }
      }
    }
    return std::nullopt;
  }

 private:
  struct row {
    index_t sequence;
    index_t query;
    index_t first;  // of the keys that it sees
    index_t last;
    index_t count;
  };

  row read(index_t sequence, index_t query, const std::uint8_t* keys) {
    row found{sequence, query, std::find(keys, keys + keys_, 1) - keys, keys_ - 1, 0};
    while (found.last >= found.first && keys[found.last] == 0) --found.last;
    std::uint8_t* const is_seen = is_seen_.data() + sequence * keys_;
    for (index_t key = found.first; key <= found.last; ++key)
      is_seen[key] |= keys[key], found.count += keys[key];
    return found;
  }

  mask_pattern guess(bool causal, bool has_window, bool is_packed) const {
    mask_pattern made{.causal = causal};
    if (seen_before_.back() < sequences_ * keys_) made.key_mask = is_seen_;
    for (const row& each : rows_) {
      made.has_blind_query = made.has_blind_query || each.count == 0;
      if (causal && each.count > 0)
        made.first_query = std::max(made.first_query, each.last - each.query);
    }
    for (const row& each : rows_) {
      const index_t position = made.first_query + each.query;
      if (has_window && each.count > 0)
        made.window = std::max({made.window, position - each.first + 1, each.last - position + 1});
      if (is_packed && queries_ == keys_ && made.first_query == 0 && each.first == position)
        made.offsets.push_back(static_cast<std::int32_t>(each.sequence * keys_ + position));
    }
    return made;
  }

  // Attention's own rule says what each query would see.
  bool fits(const mask_pattern& pattern) const {
    const auto heads = [&](index_t positions) {
      return of_shape<const float>({sequences_, positions, 1, 1});
    };
    const detail::attention_mask rule(detail::attention_inputs<float>{
        {heads(queries_), heads(keys_), heads(keys_)}, pattern.options(sequences_, keys_)});
    return std::ranges::all_of(rows_, [&](const row& each) {
      const auto [begin, end] = rule.keys_seen_by(each.sequence, each.query);
      const index_t* const before = seen_before_.data() + each.sequence * keys_;
      return each.count == (begin < end ? before[end] - before[begin] : 0) &&
             (each.count == 0 || (each.first >= begin && each.last < end));
    });
  }

  index_t sequences_;
  index_t queries_;
  index_t keys_;
  std::vector<row> rows_;
  std::vector<std::uint8_t> is_seen_;  // by any query of the key's sequence
  std::vector<index_t> seen_before_;   // how many keys of the batch before this one
};

}  // namespace lowprec::python
