// The update under a `tensor_rule`: a launch for each of its stages, and then its pass.
#pragma once

#include <algorithm>

#include "lowprec/core/state.hpp"
#include "lowprec/train/optimizer/update.hpp"
#include "lowprec/train/rules/concepts.hpp"

namespace lowprec::detail {

// What a `tensor_rule` is given. Its public members are listed in docs/rules.md.
template <class Updated, class State, class OnChange>
struct whole_tensor {
  const State state;
  const index_t size;
  const decltype(Updated::terms) terms;
  const Updated& updated;
  const OnChange& on_change;

  template <class Cursor>
  LOWPREC_LANEWISE auto gradient(const Cursor& at) const {
    return updated.gradient(at);
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto weight(const Cursor& at) const {
    return finite_weights(updated.storage, at);
  }

  template <class Cursor>
  LOWPREC_LANEWISE void step(const Cursor& at, const typename Cursor::lanes& change) const {
    static_assert(!std::same_as<OnChange, no_terms>,
                  "lowprec: a rule calls `step` in `update`, not in `reduce`");
    with_synced_weights(updated.storage, at, [&]() LOWPREC_INLINE {
      on_change(updated, at, updated.storage.master_unchecked(at), change);
    });
  }
};

template <class Job, class Rule>
struct whole_tensor_pass {
  Job job;
  const typename Rule::state* states;
  work_span work;

  // f(rule, tensor, the item's number within it)
  template <class OnChange, class F>
  LOWPREC_LANEWISE void with_tensor(index_t item, const OnChange& on_change, const F& f) const {
    const work_item own = work.items[item];
    const auto updated = job[own.tensor];
    using tensor =
        whole_tensor<std::remove_const_t<decltype(updated)>, typename Rule::state, OnChange>;
    f(updated.rule,
      tensor{states[own.tensor], updated.source.size, updated.terms, updated, on_change},
      own.number);
  }

  template <bool WritesMoments, class Team, class OnChange>
  LOWPREC_LANEWISE void for_each_change(const Team& team, index_t item,
                                        const OnChange& on_change) const {
    with_tensor(item, on_change,
                [&](const Rule& rule, const auto& tensor, index_t number)
                    LOWPREC_INLINE { rule.update(team, tensor, number); });
  }
};

template <class Pass>
struct stage_kernel {
  Pass pass;
  int stage;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    if (pass.job.is_skipped()) return;
    pass.with_tensor(item, no_terms{},
                     [&](const auto& rule, const auto& tensor, index_t number)
                         LOWPREC_INLINE { rule.reduce(stage, team, tensor, number); });
  }
};

// The members are those of elementwise_driver.
template <class Rule>
struct whole_tensor_driver {
  using slot = typename Rule::state;
  static constexpr int stages = Rule::stages;

  static bool needs_state(const Rule& /*rule*/) { return true; }

  static index_t state_bytes(const tensor_record& tensor) {
    return laid_out(nullptr, tensor).own_bytes();
  }
  static index_t workspace_bytes(const tensor_record& tensor) {
    return laid_out(nullptr, tensor).workspace_bytes();
  }

  static slot slot_in(void* memory, const tensor_record& tensor, void* workspace) {
    tensor_memory arrays(tensor.name, tensor.shape, tensor.size, tensor.splits, memory, workspace);
    return Rule::lay_out(arrays);
  }

  // The work of a stage, where `stage == stages` means the final update.
  static tensor_work work(int stage, const slot& state, const tensor_record& tensor) {
    if (tensor.size == 0) return {0, 0};
    if constexpr (requires { Rule::work(stage, state); }) {
      return Rule::work(stage, state);
    } else {
      return {1, tensor.size};
    }
  }

  template <class Job>
  using pass = whole_tensor_pass<Job, Rule>;

  static bool is_in_file(const state_table& table, const tensor_record& tensor) {
    const tensor_memory arrays = laid_out(nullptr, tensor);
    return std::any_of(
        arrays.saved_arrays().begin(), arrays.saved_arrays().end(),
        [&](const auto& each) { return table.is_in_file(tensor.name + "@" + each.name); });
  }

  template <class Exec>
  LOWPREC_DETAIL_SETUP static void list_state(state_table& table, const Exec& exec,
                                              const tensor_record& tensor, void* memory) {
    const tensor_memory arrays = laid_out(memory, tensor);
    for (const auto& [name, shape, data, admitted] : arrays.saved_arrays()) {
      table.add(state_entry::of(tensor.name + "@" + name, exec, data, shape)
                    .or_zeros()
                    .checked_by(admitted == tensor_memory::values::non_negative ? is_magnitude
                                                                                : nullptr));
    }
  }

 private:
  static tensor_memory laid_out(void* memory, const tensor_record& tensor) {
    tensor_memory arrays(tensor.name, tensor.shape, tensor.size, tensor.splits, memory, nullptr);
    Rule::lay_out(arrays);
    return arrays;
  }
};

}  // namespace lowprec::detail
