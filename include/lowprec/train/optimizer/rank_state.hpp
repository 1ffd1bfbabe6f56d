// What layers learn from their batches and data-parallel ranks keep equal, such as fp8 histories.
// In each step every word becomes the largest that any rank has, so one rank's checkpoint serves
// all.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/core/error.hpp"
#include "lowprec/core/state.hpp"

namespace lowprec::detail {

struct rank_state {
  std::string name;
  void* words;  // of 32 bits, in the executor's memory: counts, or floats that are not negative
  index_t count;
  std::weak_ptr<const void> owner;
  std::optional<std::uint64_t> noise_seed = {};  // which ranks need not share
  // For state that the optimizer's own checkpoint has too.
  std::function<void(state_table&)> list_state = {};
};

class rank_states {
 public:
  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP void add(rank_state added) {
    for (const rank_state& each : all_) {
      if (each.owner.expired()) continue;
      if (each.words == added.words) return;
      if (added.noise_seed && each.noise_seed == added.noise_seed && each.name == added.name)
        fail("add_to", "two layers draw ", added.name, " from one seed; rename one");
    }
    all_.push_back(std::move(added));
  }

  void list_state(state_table& table) const {
    for (const rank_state& each : all_) {
      if (each.list_state && !each.owner.expired()) each.list_state(table);
    }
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
