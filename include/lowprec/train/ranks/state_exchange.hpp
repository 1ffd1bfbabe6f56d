// Keeps what layers learn from their batches equal on all ranks. Each word of a `rank_state`
// becomes the largest that any rank has. Running statistics become rank 0's, as in PyTorch's DDP.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "lowprec/train/optimizer/core.hpp"
#include "lowprec/train/ranks/gradient_exchange.hpp"

namespace lowprec::detail {

// A word may be a float, or half of a 64-bit count.
using state_word [[gnu::may_alias]] = std::uint32_t;

struct largest_of_ranks_body {
  const std::uint32_t* shares;  // one after another
  index_t length;
  index_t ranks;
  std::uint32_t* largest;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each_index(end - begin, [&](index_t i) LOWPREC_INLINE {
      index_t most = 0;
      for (index_t rank = 0; rank < ranks; ++rank)
        most = larger(most, shares[rank * length + begin + i]);
      largest[begin + i] = static_cast<std::uint32_t>(most);
    });
  }
};

// A layer's array, and its place in the buffer that the ranks exchange.
struct state_route {
  void* own;
  void* on_wire;
  index_t count;
};

struct move_states_kernel {
  const state_route* routes;
  bool returns;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const state_route route = routes[item];
    const auto* const source = static_cast<const state_word*>(returns ? route.on_wire : route.own);
    auto* const target = static_cast<state_word*>(returns ? route.own : route.on_wire);
    team.each_index(route.count, [&](index_t i) LOWPREC_INLINE { target[i] = source[i]; });
  }
};

template <class Exec>
class state_exchange {
 public:
  LOWPREC_DETAIL_SETUP state_exchange(const optimizer_core<Exec>& owner, index_t ranks)
      : states_(owner.layer_states.all()),
        exchange_(owner.exec, {sizeof(std::uint32_t), nullptr, take_largest}, sizes_of(states_),
                  ranks),
        statistics_(2 * owner.statistics.values(), owner.exec),
        routes_(0, owner.exec) {
    for (const auto& [name, each] : owner.statistics.by_name()) {
      const auto [committed, proposed, size, offset] = each.arrays;
      statistic_routes_.push_back({committed, statistics_.data() + 2 * offset, size});
      statistic_routes_.push_back({proposed, statistics_.data() + 2 * offset + size, size});
    }
  }

  void merge(rank_link<Exec>& link) {
    find_routes();
    move(false);
    exchange_.reduce(link);
    if (statistics_.size() > 0) link.broadcast(statistics_.data(), statistics_.size());
    move(true);
  }

  std::size_t bytes() const { return exchange_.bytes() + statistics_.bytes() + routes_.bytes(); }

 private:
  void move(bool returns) const {
    constexpr index_t usual_count = 256;
    launch(routes_.executor(), routes_.size(), usual_count,
           move_states_kernel{routes_.data(), returns});
  }

  static std::vector<index_t> sizes_of(const std::vector<rank_state>& states) {
    std::vector<index_t> sizes;
    sizes.reserve(states.size());
    for (const rank_state& each : states) sizes.push_back(each.count);
    return sizes;
  }

  static void take_largest(const Exec& exec, const void* shares, index_t length, index_t ranks,
                           void* result) {
    launch_ranges(exec, length,
                  largest_of_ranks_body{static_cast<const std::uint32_t*>(shares), length, ranks,
                                        static_cast<std::uint32_t*>(result)});
  }

  // A layer without weights may be destroyed before its optimizer, so its route must go.
  void find_routes() {
    const auto is_alive = [](const rank_state& each) { return !each.owner.expired(); };
    const index_t alive = std::count_if(states_.begin(), states_.end(), is_alive);
    if (alive + std::ssize(statistic_routes_) == routes_.size()) return;
    std::vector<state_route> routes = statistic_routes_;
    for (std::size_t i = 0; i < states_.size(); ++i) {
      if (is_alive(states_[i]))
        routes.push_back({states_[i].words, exchange_.place(i), states_[i].count});
    }
    routes_ = copied(routes_.executor(), routes.data(), std::ssize(routes));
  }

  std::vector<rank_state> states_;
  gradient_exchange<Exec> exchange_;
  buffer<float, Exec> statistics_;
  std::vector<state_route> statistic_routes_;
  buffer<state_route, Exec> routes_;
};

}  // namespace lowprec::detail
