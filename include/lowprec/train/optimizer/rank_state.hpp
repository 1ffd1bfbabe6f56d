// What layers learn from their batches and data-parallel ranks keep equal, such as fp8 histories.
// In each step every word becomes the largest that any rank has, so one rank's checkpoint serves
// all.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/core/error.hpp"
#include "lowprec/core/integer.hpp"

namespace lowprec::detail {

struct rank_state {
  std::string name;
  void* words;  // of 32 bits, in the executor's memory: counts, or floats that are not negative
  index_t count;
  std::weak_ptr<const void> owner;
  bool seeds_noise = false;  // which its name then fixes
};

class rank_states {
 public:
  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP void add(rank_state added) {
    for (const rank_state& each : all_) {
      if (each.owner.expired()) continue;
      if (each.words == added.words) return;
      if (added.seeds_noise && each.name == added.name)
        fail("add_to", "two layers draw ", added.name, ", which is the same noise; rename one");
    }
    all_.push_back(std::move(added));
  }

  const std::vector<rank_state>& all() const { return all_; }

 private:
  std::vector<rank_state> all_;
};

// `add_to` also takes optimizers of the user's own, which have no ranks.
template <class Optimizer>
void share_between_ranks([[maybe_unused]] Optimizer& optimizer,
                         [[maybe_unused]] const rank_state& state) {
  if constexpr (requires { optimizer.add_rank_state(state); }) optimizer.add_rank_state(state);
}

}  // namespace lowprec::detail
