// What the model sees the host do.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "cuda/model/model.hpp"

namespace test {

struct tally {
  std::map<std::string_view, std::int64_t> counts;

  std::int64_t operator[](std::string_view name) const {
    return counts.contains(name) ? counts.at(name) : 0;
  }

  std::int64_t total() const {
    std::int64_t sum = 0;
    for (const auto& [name, count] : counts) sum += count;
    return sum;
  }

  std::string text() const {
    std::string all = std::to_string(total());
    for (const auto& [name, count] : counts)
      all += "\n  " + std::string(name) + ": " + std::to_string(count);
    return all;
  }
};

struct counted {
  tally launches;
  tally calls;

  template <class Work>
  explicit counted(const Work& work) {
    model::machine().launches.clear(), model::machine().calls.clear();
    work();
    launches = {model::machine().launches}, calls = {model::machine().calls};
  }
};

}  // namespace test
