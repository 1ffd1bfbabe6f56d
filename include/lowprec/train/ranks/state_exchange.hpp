// Gives every rank the largest value that any has, for each word of the layers' `rank_state`.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "lowprec/train/optimizer/rank_state.hpp"
#include "lowprec/train/ranks/gradient_exchange.hpp"

namespace lowprec::detail {

// Some of the words are halves of 64-bit counts.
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
    const state_word* const source =
        static_cast<const state_word*>(returns ? route.on_wire : route.own);
    state_word* const target = static_cast<state_word*>(returns ? route.own : route.on_wire);
    team.each_index(route.count, [&](index_t i) LOWPREC_INLINE { target[i] = source[i]; });
  }
};

template <class Exec>
class state_exchange {
 public:
  LOWPREC_DETAIL_SETUP state_exchange(const Exec& exec, const std::vector<rank_state>& states,
                                      index_t ranks)
      : states_(states),
        exchange_(exec, {sizeof(std::uint32_t), nullptr, take_largest}, sizes_of(states), ranks),
        routes_(0, exec) {}

  void merge(rank_link<Exec>& link) {
    find_routes();
    constexpr index_t usual_count = 1024;
    launch(routes_.executor(), routes_.size(), usual_count,
           move_states_kernel{routes_.data(), false});
    exchange_.reduce(link);
    launch(routes_.executor(), routes_.size(), usual_count,
           move_states_kernel{routes_.data(), true});
  }

  std::size_t bytes() const { return exchange_.bytes() + routes_.bytes(); }

 private:
  static std::vector<index_t> sizes_of(const std::vector<rank_state>& states) {
    std::vector<index_t> sizes;
    for (const rank_state& each : states) sizes.push_back(each.count);
    return sizes;
  }

  static void take_largest(const Exec& exec, const void* shares, index_t length, index_t ranks,
                           void* result) {
    launch_ranges(exec, length,
                  largest_of_ranks_body{static_cast<const std::uint32_t*>(shares), length, ranks,
                                        static_cast<std::uint32_t*>(result)});
  }

  // A layer without weights may be gone before its optimizer.
  void find_routes() {
    const auto is_alive = [](const rank_state& each) { return !each.owner.expired(); };
    if (std::count_if(states_.begin(), states_.end(), is_alive) == routes_.size()) return;
    std::vector<state_route> routes;
    for (std::size_t i = 0; i < states_.size(); ++i) {
      if (is_alive(states_[i]))
        routes.push_back({states_[i].words, exchange_.place(i), states_[i].count});
    }
    routes_ = copied(routes_.executor(), routes.data(), std::ssize(routes));
  }

  std::vector<rank_state> states_;
  gradient_exchange<Exec> exchange_;
  buffer<state_route, Exec> routes_;
};

}  // namespace lowprec::detail
