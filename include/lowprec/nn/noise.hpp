// The random numbers of a layer: new in each pass, and the same again when a pass is recomputed.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/nn/module.hpp"
#include "lowprec/nn/pass_info.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/train/optimizer/rank_state.hpp"
#include "lowprec/train/optimizer/registry.hpp"

namespace lowprec {
namespace detail {

struct increment_kernel {
  std::uint64_t* count;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    if (team.leads()) ++*count;
  }
};

}  // namespace detail

namespace nn {

struct noise_settings {
  counter seed = 0;
  /// Ranks with equal batches draw the noise of their joined batch. By default it is the rank in
  /// `current_pass()`.
  std::optional<counter> rank = {};
};

/// The seed, the name and the number of passes so far fix the noise. That number is in the
/// executor's memory, so a replayed CUDA graph draws anew. List it among a layer's `parts()`.
template <class Exec = parallel>
class noise : public module<noise<Exec>> {
 public:
  explicit noise(std::string name, const noise_settings& settings = {}, const Exec& exec = {})
      : name_(std::move(name)),
        stream_(detail::stream_of(name_)),
        seed_(settings.seed),
        given_rank_(settings.rank),
        passes_(std::make_shared<buffer<std::uint64_t, Exec>>(1, exec)) {}

  noise(noise&&) noexcept = default;
  noise& operator=(noise&&) noexcept = default;

  /// Moves on to the noise of the next pass, unless this one is a recomputation.
  void advance() {
    const pass_info pass = current_pass();
    if (pass.is_recomputation) return;
    rank_ = given_rank_.value_or(pass.rank);
    launch(passes_->executor(), 1, 1, detail::increment_kernel{passes_->data()});
  }

  /// From the number `first` on, of the `count` that the latest pass draws on this rank.
  stochastic counters(counter count, counter first = 0) const {
    return {seed_, stream_, passes_->data(), rank_ * count + first};
  }

  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... /*group*/) {
    detail::share_between_ranks(
        optimizer, {"the noise of '" + name_ + "'", passes_->data(), 2, passes_, seed_});
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    using entry = detail::state_entry;
    state.table().add(
        entry::of(name_ + "@passes", passes_->executor(), passes_->data()).or_zeros());
    state.table().add(entry::of(name_ + "@seed", detail::host_memory{}, &seed_).or_else([] {}));
  }

 private:
  std::string name_;
  std::uint64_t stream_;
  std::uint64_t seed_;
  std::optional<counter> given_rank_;
  std::uint64_t rank_ = 0;
  std::shared_ptr<buffer<std::uint64_t, Exec>> passes_;
};

}  // namespace nn
}  // namespace lowprec
