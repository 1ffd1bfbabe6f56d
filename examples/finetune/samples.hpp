// The tokenised data, as samples.py writes it. The tokens stay on the disk until a batch needs
// them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "finetune/learner.hpp"

namespace finetune {

class samples {
 public:
  // A token that is no label is stored with its bits inverted.
  samples(const std::string& tokens, const std::string& index)
      : tokens_(tokens, std::ios::binary),
        entries_(std::filesystem::file_size(index) / sizeof(entry)) {
    std::ifstream listing(index, std::ios::binary);
    read(listing, 0, entries_);
    for (const entry& each : entries_) lengths_.push_back(each.inputs);
    have_one_length_ = std::ranges::adjacent_find(lengths_, std::not_equal_to{}) == lengths_.end();
  }

  std::size_t size() const { return lengths_.size(); }

  bool have_one_length() const { return have_one_length_; }

  // Of each sample's input. That ends before its last label, as no later token affects the loss.
  const std::vector<lp::index_t>& lengths() const { return lengths_; }

  std::int64_t counted_labels(std::span<const std::size_t> chosen) const {
    std::int64_t sum = 0;
    for (const std::size_t sample : chosen) sum += entries_[sample].labels;
    return sum;
  }

  batch packed(std::span<const std::size_t> chosen) const {
    batch made{{}, {}, lengths_.front()};
    for (const std::size_t sample : chosen) {
      if (!have_one_length_) made.offsets.push_back(static_cast<std::int32_t>(made.tokens.size()));
      std::vector<std::int32_t> stored(static_cast<std::size_t>(lengths_[sample]) + 1);
      read(tokens_, entries_[sample].start, stored);
      for (std::size_t i = 0; i + 1 < stored.size(); ++i) {
        made.tokens.push_back(stored[i] < 0 ? ~stored[i] : stored[i]);
        made.labels.push_back(stored[i + 1] < 0 ? ignored_label : stored[i + 1]);
      }
    }
    return made;
  }

 private:
  struct entry {
    std::int64_t start;
    std::int64_t inputs;
    std::int64_t labels;
  };

  template <class T>
  static void read(std::ifstream& file, std::int64_t first, std::vector<T>& values) {
    constexpr auto size = static_cast<std::int64_t>(sizeof(T));
    file.seekg(first * size)
        .read(reinterpret_cast<char*>(values.data()), std::ssize(values) * size);
    if (!file) throw std::runtime_error("the tokens in the temporary folder cannot be read");
  }

  mutable std::ifstream tokens_;
  std::vector<entry> entries_;
  std::vector<lp::index_t> lengths_;
  bool have_one_length_;
};

}  // namespace finetune
