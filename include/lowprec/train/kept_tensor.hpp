// All that an optimizer keeps for one tensor, and its names in a checkpoint.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/train/gradients.hpp"
#include "lowprec/train/registry.hpp"
#include "lowprec/train/updates.hpp"

namespace lowprec::detail {

template <class Kept, class Weight, class Gradient, class RuleState, class Exec>
struct kept_tensor {
  tensor_record* record;
  Weight* weights;
  const Gradient* gradients;
  buffer<typename Kept::extra_type, Exec> extra;
  RuleState state;
  buffer<float, Exec> sum;
  buffer<std::int64_t, Exec> missed_steps;

  Kept from(index_t first) {
    return {weights + first, Kept::keeps_extra ? extra.data() + first : nullptr};
  }

  gradient_slot slot_for(const void* values) const {
    return {values, record->size, record->number};
  }

  std::size_t bytes() const {
    return static_cast<std::size_t>(record->size) * (sizeof(Weight) + sizeof(Gradient)) +
           extra.bytes() + state.bytes() + sum.bytes() + missed_steps.bytes();
  }

  // That is between `accumulate` and `step`.
  bool has_stored_sum(const state_table& table) const {
    return table.is_loading ? table.is_in_file(sum_name()) || table.is_in_file(scaled_sum_name())
                            : record->has_sum;
  }

  void list_state(state_table& table, float unlisted_scale) {
    table.add_weights(record->name, exec(), weights, record->shape);
    if constexpr (Kept::keeps_extra) table.add(stored_extra(table).laid_out_as(weights));
    if (state.is_allocated()) state.list_state(table, *record);
    list_missed_steps(table);
    const bool has_sum = has_stored_sum(table);
    table.after_loading.emplace_back([this, has_sum] {
      record->has_sum = has_sum;
      record->was_in_last_micro_batch = false;
    });
    if (has_sum) table.add(stored_sum(table, unlisted_scale));
  }

 private:
  const Exec& exec() const { return sum.executor(); }
  std::string sum_name() const { return record->name + "@unscaled_gradient_sum"; }
  std::string scaled_sum_name() const { return record->name + "@gradient_sum"; }

  // Release 0.1 stored sums with their loss scale in them.
  state_entry stored_sum(const state_table& table, float unlisted_scale) {
    state_entry entry = state_entry::of(sum_name(), exec(), sum.data(), record->shape);
    if (!table.is_loading || table.is_in_file(sum_name())) return entry;
    const float scale = table.float_in_file("@scaler.scale").value_or(unlisted_scale);
    check_range("load", "@scaler.scale", scale, scale > 0, "positive");
    entry.name = scaled_sum_name();
    return std::move(entry).loaded_through([scale](float each) { return each / scale; });
  }

  // Both kinds of master are stored as floats. A compensation is stored as it is, or else made
  // from the most exact weights that the file has.
  state_entry stored_extra(const state_table& table) {
    const std::string& name = record->name;
    const auto as_floats = [&](const std::string& stored_name) {
      return state_entry::converted<float>(
          stored_name, exec(), extra.data(), record->shape,
          // NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes through it
          [this](index_t first, index_t count, const float* source, float* target) {
            map(exec(), count, weight_transfer_body<Kept>{from(first), source, target});
          });
    };
    const std::string master = name + "@master";
    const std::string compensation = name + "@compensation";
    if constexpr (std::same_as<typename Kept::update, master_copy>) {
      if (!table.is_loading) return as_floats(master);
      // Not through the weights, so that a file's weight wins if it is not its master rounded.
      return state_entry::of(master, exec(), extra.data(), record->shape)
          .or_from(name)
          .loaded_through([](float each) { return Kept::as_master(each); });
    } else if constexpr (std::same_as<typename Kept::update, split_master>) {
      return as_floats(master).or_from(name);
    } else if (table.is_loading && !table.is_in_file(compensation)) {
      return as_floats(compensation).or_from(table.is_in_file(master) ? master : name);
    } else {
      return state_entry::of(compensation, exec(), extra.data(), record->shape);
    }
  }

  // Stored unless it is zero.
  void list_missed_steps(state_table& table) {
    const std::string name = record->name + "@missed_steps";
    state_entry count = state_entry::of(name, exec(), missed_steps.data()).as_count();
    if (table.is_loading ? table.is_in_file(name) : fetch(exec(), missed_steps.data()) != 0) {
      table.add(std::move(count));
    } else {
      table.after_loading.push_back(count.reset);
    }
  }
};

}  // namespace lowprec::detail
