// Counts a layer's passes in the executor's memory, so that a replayed graph draws new noise.
#pragma once

#include <cstdint>
#include <string>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/ops/launch.hpp"

namespace lowprec::detail {

struct increment_kernel {
  std::uint64_t* count;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    if (team.leads()) ++*count;
  }
};

// With the seed and the layer's name, the count fixes a pass's noise.
template <class Exec>
class pass_noise {
 public:
  pass_noise(std::uint64_t stream, counter seed, const Exec& exec)
      : seed_(seed), stream_(stream), passes_(1, exec) {}

  void advance() { launch(passes_.executor(), 1, 1, increment_kernel{passes_.data()}); }
  stochastic from(counter index) const { return {seed_, stream_, passes_.data(), index}; }

  LOWPREC_DETAIL_SETUP void list_state(state_table& table, const std::string& name) {
    table.add(state_entry::of(name + "@passes", passes_.executor(), passes_.data()).or_zeros());
    table.add(state_entry::of(name + "@seed", host_memory{}, &seed_).or_else([] {}));
  }

 private:
  std::uint64_t seed_;
  std::uint64_t stream_;
  buffer<std::uint64_t, Exec> passes_;
};

}  // namespace lowprec::detail
