// Running statistics that share the fate of a step.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/core/state.hpp"
#include "lowprec/train/verdict.hpp"

namespace lowprec::detail {

struct running_statistic {
  float* kept;
  float* proposed;
  index_t size;
  index_t offset = 0;  // among all values of an optimizer's statistics

  template <class Team>
  LOWPREC_LANEWISE void settle(const Team& team, const float* accepted) const {
    team.each_index(size, [&](index_t i) LOWPREC_INLINE {
      if (lane::is_finite(accepted[i])) kept[i] = accepted[i];
      proposed[i] = kept[i];
    });
  }

  template <class Exec>
  void list_state(state_table& table, const Exec& exec, const std::string& name,
                  bool is_optional = false) const {
    const auto add = [&](state_entry entry) {
      table.add(is_optional ? std::move(entry).or_else([] {}) : std::move(entry));
    };
    add(state_entry::of(name, exec, kept, {size}));
    add(state_entry::of(name + "@proposed", exec, proposed, {size}).or_from(name));
  }
};

struct settle_kernel {
  const running_statistic* statistics;
  const verdict* latest;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const running_statistic own = statistics[item];
    own.settle(team, latest->applied() ? own.proposed : own.kept);
  }
};

// For a loop that has no verdict.
struct keep_kernel {
  running_statistic statistic;
  const float* accepted;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    statistic.settle(team, accepted);
  }
};

template <class Exec>
class statistics_set {
 public:
  explicit statistics_set(const Exec& exec) : table_(0, exec) {}

  void add(std::string_view name, const array_view<float, 1>& kept,
           const array_view<float, 1>& proposed, bool is_attached = false) {
    const std::string operation = "optimizer::add_statistics('" + std::string(name) + "')";
    if (by_name_.contains(name)) fail(operation, "the name is taken");
    check_shape(operation, "the proposed values", proposed, kept.shape());
    check_contiguous(operation, "the kept values", kept);
    check_contiguous(operation, "the proposed values", proposed);
    check_operand(operation, table_.executor(), "the proposed values", proposed, "the kept ones",
                  kept);
    check_reach(operation, table_.executor(), "the kept values", kept);

    auto address = node_of<decltype(addresses_)>(kept.data());
    by_name_.emplace(name, entry{{kept.data(), proposed.data(), kept.size(), values_},
                                 claim(record_of(kept.data())),
                                 is_attached});
    addresses_.insert(std::move(address));
    values_ += kept.size();
  }

  // Adds those that go with a layer's parameter, under the name that it has here.
  void attach(std::string_view tensor, const memory_record& parameter) {
    if (tensor.ends_with(".weight") || tensor.ends_with(".bias"))
      tensor = tensor.substr(0, tensor.rfind('.'));
    for (const auto& [suffix, kept, proposed] : parameter.statistics) {
      if (!addresses_.contains(kept.data()))
        add(std::string(tensor) + suffix, kept, proposed, true);
    }
  }

  void prepare() {
    if (table_.size() == std::ssize(by_name_)) return;
    std::vector<running_statistic> rows;
    for (const auto& [name, each] : by_name_) rows.push_back(each.arrays);
    table_ = copied(table_.executor(), rows.data(), std::ssize(rows));
  }

  // Runs `make_kernel(table)` with an item for each statistic.
  template <class MakeKernel>
  void launch_over(const MakeKernel& make_kernel) const {
    constexpr index_t usual_size = 256;
    launch(table_.executor(), table_.size(), usual_size, make_kernel(table_.data()));
  }

  void settle(const verdict* latest) const {
    launch_over([&](const running_statistic* table) { return settle_kernel{table, latest}; });
  }

  // Nobody asked for those that were attached, so a file may lack them.
  void list_state(state_table& table) const {
    for (const auto& [name, each] : by_name_)
      each.arrays.list_state(table, table_.executor(), name, each.is_attached);
  }

  const auto& by_name() const { return by_name_; }
  index_t values() const { return values_; }

 private:
  struct entry {
    running_statistic arrays;
    shared_record owner;
    bool is_attached;
  };

  // While the result lives, the layer leaves its statistics to an optimizer.
  static shared_record claim(const shared_record& record) {
    if (!record) return nullptr;
    ++record->optimizers;
    return {record.get(), [record](memory_record* /*same*/) { --record->optimizers; }};
  }

  std::map<std::string, entry, std::less<>> by_name_;
  std::set<const float*> addresses_;
  index_t values_ = 0;
  buffer<running_statistic, Exec> table_;
};

}  // namespace lowprec::detail
