// An optimizer's tensors in a checkpoint. docs/checkpoints.md has their names.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/train/optimizer/core.hpp"

namespace lowprec::detail {

template <class Exec>
void optimizer_core<Exec>::list_tensors(state_table& table, rule_listing of_rule,
                                        float unlisted_scale) {
  find_arrays(table.operation(),
              table.is_loading ? array_use::writes_weights : array_use::reads_weights);
  for (tensor_record& each : tensors) {
    tensor_buffers<Exec>& own = buffers[each.number];
    table.add_weights(state_entry::of(each.name, exec, each.weights, own.type->weight, each.shape));
    if (own.type->extra != extra_kind::none) {
      table.add(stored_extra(table, each).laid_out_as(each.parameter));
      if (table.seeks_masters)
        table.masters->listed[each.weights] = {each.weights, each.size,
                                               exact_weights(each.name, each, own).read};
    }

    // The settings may call for moments only later.
    if (own.rule_state.size() == 0 && of_rule.is_in_file(table, each)) {
      allocate(own.rule_state, rule_state_bytes(each));
      table.unless_loaded.emplace_back([this, &own] { allocate(own.rule_state, 0); });
    }
    if (own.rule_state.size() == rule_state_bytes(each))
      of_rule.list_state(table, exec, each, own.rule_state.data());
    list_progress(table, each, unlisted_scale);
  }
  table.after_loading.emplace_back([this] {
    has_micro_batches = false;
    for (const tensor_record& each : tensors) has_micro_batches = has_micro_batches || each.has_sum;
    ++edits;
  });

  list_freezing(table);
  statistics.list_state(table);
  layer_states.list_state(table);
  table.add(state_entry::of("@steps", exec, &state.data()->steps).as_count());
  table.add(state_entry::of("@skipped_steps", exec, &state.data()->skipped_steps).as_count());
  table.add(state_entry::of("@seed", host_memory{}, &seed).or_else([] {}));
}

// Both kinds of master are stored as floats. A compensation is stored as it is, or else made from
// the most exact weights that the file has.
template <class Exec>
state_entry optimizer_core<Exec>::stored_extra(const state_table& table,
                                               const tensor_record& tensor) {
  const tensor_type<Exec>& type = type_of(tensor);
  std::byte* const extra = buffers[tensor.number].extra.data();
  const auto as_floats = [&](const std::string& name) {
    return exact_weights(name, tensor, buffers[tensor.number]);
  };
  const std::string master = tensor.name + "@master";
  const std::string compensation = tensor.name + "@compensation";
  if (type.extra == extra_kind::master && table.is_loading) {
    // Not through the weights, so that a file's weight wins if it is not its master rounded.
    return state_entry::of(master, exec, extra, kind_of<float>(), tensor.shape)
        .or_from(tensor.name)
        .loaded_through([largest = type.largest_master](float each) {
          return clamp_bits(finite_or_zero(each), largest);
        });
  }
  if (type.extra != extra_kind::compensation) return as_floats(master).or_from(tensor.name);
  if (table.is_loading && !table.is_in_file(compensation))
    return as_floats(compensation).or_from(table.is_in_file(master) ? master : tensor.name);
  return state_entry::of(compensation, exec, extra, kind_of<bfloat16>(), tensor.shape);
}

// A file says nothing of a tensor that was never frozen. So a program may freeze it before the
// load, and one that unfroze a tensor on its way resumes with that tensor unfrozen.
template <class Exec>
void optimizer_core<Exec>::list_freezing(state_table& table) {
  const auto stored = std::make_shared<std::vector<in_group>>();  // the table keeps it, below
  stored->reserve(tensors.size());                                // and points into it
  const auto add = [&](const std::string& name, bool& flag) {
    table.add(state_entry::of(name, host_memory{}, &flag).or_else([] {}));
    table.after_loading.emplace_back([this] { has_loaded_freezing = true; });
  };
  for (tensor_record& each : tensors) {
    const std::string own = each.name + "@frozen";
    if (table.is_loading ? table.is_in_file(own) : each.was_ever_frozen) {
      add(own, each.frozen);
      table.after_loading.emplace_back([&each] { each.was_ever_frozen = true; });
    }
    const std::string of_group = each.name + "@group_frozen";
    const bool is_frozen_now = is_in_frozen_group(each);
    if (table.is_loading ? table.is_in_file(of_group)
                         : is_frozen_now || each.was_ever_in_frozen_group)
      add(of_group, stored->emplace_back(in_group{each, is_frozen_now}).is_frozen);
  }
  table.after_loading.emplace_back([this, stored] { restore_groups(*stored); });
}

// The groups may be others by now. One is frozen if all of its tensors were, and otherwise those
// tensors are frozen singly.
template <class Exec>
void optimizer_core<Exec>::restore_groups(const std::vector<in_group>& stored) {
  std::vector<index_t> not_frozen(groups.size());
  const auto count_of = [&](const tensor_record& each) -> index_t& {
    return not_frozen[static_cast<std::size_t>(each.group)];
  };
  for (const tensor_record& each : tensors) ++count_of(each);
  for (const in_group& each : stored) count_of(each.tensor) -= each.is_frozen ? 1 : 0;
  for (const in_group& each : stored) {
    each.tensor.was_ever_in_frozen_group = true;
    if (!each.is_frozen || count_of(each.tensor) == 0)
      group("load", each.tensor.group).frozen = each.is_frozen;
  }
  for (const in_group& each : stored) {
    if (each.is_frozen && !is_in_frozen_group(each.tensor))
      each.tensor.frozen = each.tensor.was_ever_frozen = true;
  }
}

// The steps that a tensor has missed, if any, and its sum between `accumulate` and `step`.
template <class Exec>
void optimizer_core<Exec>::list_progress(state_table& table, tensor_record& tensor,
                                         float unlisted_scale) {
  tensor_buffers<Exec>& own = buffers[tensor.number];
  state_entry missed =
      state_entry::of(tensor.name + "@missed_steps", exec, own.missed_steps.data()).as_count();
  if (table.is_loading ? table.is_in_file(missed.name)
                       : fetch(exec, own.missed_steps.data()) != 0) {
    table.add(std::move(missed));
  } else {
    table.after_loading.push_back(missed.reset);
  }

  // Release 0.1 stored sums with their loss scale in them.
  const std::string unscaled = tensor.name + "@unscaled_gradient_sum";
  const std::string scaled = tensor.name + "@gradient_sum";
  const bool is_scaled = table.is_in_file(scaled) && !table.is_in_file(unscaled);
  const bool has_sum = table.is_loading ? is_scaled || table.is_in_file(unscaled) : tensor.has_sum;
  table.after_loading.emplace_back([&tensor, has_sum] {
    tensor.has_sum = has_sum;
    tensor.was_in_last_micro_batch = false;
  });
  if (!has_sum) return;
  allocate_sum(tensor);
  state_entry sum =
      state_entry::of(is_scaled ? scaled : unscaled, exec, own.gradient_sum.data(), tensor.shape);
  if (!is_scaled) return table.add(std::move(sum));
  const float scale = table.float_in_file("@scaler.scale").value_or(unlisted_scale);
  check_range("load", "@scaler.scale", scale, scale > 0, "positive");
  table.add(std::move(sum).loaded_through([scale](float each) { return each / scale; }));
}

}  // namespace lowprec::detail
