// Running statistics that share the fate of a step.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "lowprec/core/state.hpp"
#include "lowprec/train/verdict.hpp"

namespace lowprec::detail {

struct running_statistic {
  float* kept;
  float* proposed;
  index_t size;

  template <class Team>
  LOWPREC_LANEWISE void settle(const Team& team, bool is_applied) const {
    team.each_index(size, [&](index_t i) LOWPREC_INLINE {
      if (is_applied && lane::is_finite(proposed[i])) kept[i] = proposed[i];
      proposed[i] = kept[i];
    });
  }

  template <class Exec>
  void list_state(state_table& table, const Exec& exec, const std::string& name) const {
    table.add(state_entry::of(name, exec, kept, {size}));
    table.add(state_entry::of(name + "@proposed", exec, proposed, {size}).or_from(name));
  }
};

struct settle_kernel {
  const running_statistic* statistics;
  const verdict* latest;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const running_statistic own = statistics[item];
    own.settle(team, latest->applied());
  }
};

// For a loop that has no verdict.
struct keep_kernel {
  running_statistic statistic;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    statistic.settle(team, true);
  }
};

template <class Exec>
class statistics_set {
 public:
  explicit statistics_set(const Exec& exec) : table_(0, exec) {}

  void add(std::string_view name, const array_view<float, 1>& kept,
           const array_view<float, 1>& proposed) {
    const std::string operation = "optimizer::add_statistics('" + std::string(name) + "')";
    if (by_name_.contains(name)) fail(operation, "the name is taken");
    check_shape(operation, "the proposed values", proposed, kept.shape());
    check_contiguous(operation, "the kept values", kept);
    check_contiguous(operation, "the proposed values", proposed);
    check_operand(operation, table_.executor(), "the proposed values", proposed, "the kept ones",
                  kept);
    check_reach(operation, table_.executor(), "the kept values", kept);

    const running_statistic added{kept.data(), proposed.data(), kept.size()};
    std::vector<running_statistic> rows{added};
    for (const auto& [known, each] : by_name_) rows.push_back(each);
    auto longer = copied(table_.executor(), rows.data(), std::ssize(rows));
    by_name_.emplace(name, added);
    table_ = std::move(longer);
  }

  void settle(const verdict* latest) const {
    constexpr index_t usual_size = 256;
    launch(table_.executor(), table_.size(), usual_size, settle_kernel{table_.data(), latest});
  }

  void list_state(state_table& table) const {
    for (const auto& [name, each] : by_name_) each.list_state(table, table_.executor(), name);
  }

  const auto& by_name() const { return by_name_; }

 private:
  std::map<std::string, running_statistic, std::less<>> by_name_;
  buffer<running_statistic, Exec> table_;
};

}  // namespace lowprec::detail
