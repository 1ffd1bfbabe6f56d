// Running statistics, such as a batch norm's, which a step commits or, if it is skipped, rolls
// back.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/core/state.hpp"
#include "lowprec/train/optimizer/decision.hpp"

namespace lowprec::detail {

struct running_statistic {
  float* committed;
  float* proposed;
  index_t size;
  index_t offset = 0;  // among all values of an optimizer's statistics

  template <class Team>
  LOWPREC_LANEWISE void commit(const Team& team, const float* accepted) const {
    team.each_index(size, [&](index_t i) LOWPREC_INLINE {
      if (lane::is_finite(accepted[i])) committed[i] = accepted[i];
      proposed[i] = committed[i];
    });
  }

  template <class Exec>
  LOWPREC_DETAIL_SETUP void list_state(state_table& table, const Exec& exec,
                                       const std::string& name, bool is_optional = false) const {
    const auto add = [&](state_entry entry) {
      table.add(is_optional ? std::move(entry).or_else([] {}) : std::move(entry));
    };
    add(state_entry::of(name, exec, committed, {size}));
    add(state_entry::of(name + "@proposed", exec, proposed, {size}).or_from(name));
  }
};

struct commit_kernel {
  const running_statistic* statistics;
  const step_decision* latest;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const running_statistic own = statistics[item];
    own.commit(team, latest->applied() ? own.proposed : own.committed);
  }
};

// For a loop with no optimizer of ours.
struct keep_kernel {
  running_statistic statistic;
  const float* accepted;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    statistic.commit(team, accepted);
  }
};

template <class Exec>
class running_statistics {
 public:
  explicit running_statistics(const Exec& exec) : table_(0, exec) {}

  LOWPREC_DETAIL_SETUP void add(std::string_view name, const array_view<float, 1>& committed,
                                const array_view<float, 1>& proposed, bool is_attached = false) {
    const std::string operation = text_of("optimizer::add_statistics('", name, "')");
    if (by_name_.contains(name)) fail(operation, "there are already statistics of that name");
    check_shape(operation, "the proposed values", proposed, committed.shape());
    check_contiguous(operation, "the kept values", committed);
    check_contiguous(operation, "the proposed values", proposed);
    check_operand(operation, table_.executor(), "the proposed values", proposed, "the kept ones",
                  committed);
    check_reach(operation, table_.executor(), "the kept values", committed);

    by_name_.emplace(name, entry{{committed.data(), proposed.data(), committed.size(), values_},
                                 claim(parameter_at(committed.data())),
                                 is_attached});
    values_ += committed.size();
  }

  // Adds those that go with a layer's parameter, under the name that it has here.
  LOWPREC_DETAIL_SETUP void attach(std::string_view tensor, const parameter_record& parameter) {
    if (tensor.ends_with(".weight") || tensor.ends_with(".bias"))
      tensor = tensor.substr(0, tensor.rfind('.'));
    for (const auto& [suffix, committed, proposed] : parameter.statistics) {
      bool is_new = true;
      for (const auto& [name, each] : by_name_)
        is_new = is_new && each.arrays.committed != committed.data();
      if (is_new) add(std::string(tensor) + suffix, committed, proposed, true);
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

  void commit(const step_decision* latest) const {
    launch_over([&](const running_statistic* table) { return commit_kernel{table, latest}; });
  }

  // Statistics that came with a parameter, unasked, are optional in a checkpoint.
  LOWPREC_DETAIL_SETUP void list_state(state_table& table) const {
    for (const auto& [name, each] : by_name_)
      each.arrays.list_state(table, table_.executor(), name, each.is_attached);
  }

  const auto& by_name() const { return by_name_; }
  index_t values() const { return values_; }

 private:
  struct entry {
    running_statistic arrays;
    std::shared_ptr<parameter_record> owner;
    bool is_attached;
  };

  // While the result lives, the layer leaves its statistics to an optimizer.
  static std::shared_ptr<parameter_record> claim(const std::shared_ptr<parameter_record>& record) {
    if (!record) return nullptr;
    ++record->optimizers;
    return {record.get(), [record](parameter_record* /*same*/) { --record->optimizers; }};
  }

  std::map<std::string, entry, std::less<>> by_name_;
  index_t values_ = 0;
  buffer<running_statistic, Exec> table_;
};

}  // namespace lowprec::detail
