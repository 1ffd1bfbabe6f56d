// A run's record in a checkpoint: its names as bytes, and its numbers as rows of doubles.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "lowprec/core/state.hpp"
#include "lowprec/train/diagnostics/record.hpp"

namespace lowprec::detail {

// The order of these members is part of the format.

void for_each_number(array_statistics& each, const auto& f) {
  f(each.role, each.format.mantissa_bits, each.format.min_exponent, each.format.max_exponent,
    each.underflow.value, each.underflow.samples, each.lost_updates.value,
    each.lost_updates.samples, each.overflows, each.latest_exponent, each.is_updated_directly,
    each.histogram.zeros, each.histogram.non_finite, each.histogram.saturated);
  for (std::int64_t& bin : each.histogram.bins) f(bin);
}

void for_each_number(layer_statistics& each, const auto& f) {
  for (sample_mean& error : each.errors) f(error.value, error.samples);
}

void for_each_number(period& each, const auto& f) {
  f(each.steps, each.skipped, each.loss_scale, each.grad_norm, each.culprit);
}

void for_each_number(run_record& run, const auto& f) {
  f(run.steps, run.skipped, run.skipped_at_floor, run.skipped_at_start);
}

LOWPREC_DETAIL_ON_DEMAND
class stored_record {
 public:
  // `loaded()` is called once `run` has been replaced.
  static void list(state_table& table, run_record& run, const std::function<void()>& loaded) {
    const auto self = std::make_shared<stored_record>();
    list_names(table, "@diagnostics.names", self->names_, run.arrays);
    if (table.is_loading ? table.is_in_file("@diagnostics.layers") : !run.layers.empty()) {
      list_names(table, "@diagnostics.layer_names", self->layer_names_, run.layers);
      list_rows(table, "@diagnostics.layers", self->layers_, run.layers);
      for (const layer_statistics& each : run.layers)
        self->guarded_.insert(self->guarded_.end(), each.guarded.begin(), each.guarded.end());
      if (table.is_loading && !table.is_in_file("@diagnostics.guarded")) {
        self->guarded_.clear();
      } else {
        list_array(table, "@diagnostics.guarded", self->guarded_, nullptr);
      }
    }
    list_rows(table, "@diagnostics.arrays", self->arrays_, run.arrays);
    list_rows(table, "@diagnostics.history", self->history_, run.history);
    list_rows(table, "@diagnostics.counts", self->counts_, std::span(&run, 1));
    table.after_loading.emplace_back([self, &run, loaded] {
      self->restore(run);
      loaded();
    });
  }

 private:
  static bool is_moderate(const void* value) {
    const double number = *static_cast<const double*>(value);
    return (__builtin_bit_cast(std::uint64_t, number) >> 52U & 0x7ffU) != 0x7ffU && number >= -1024;
  }

  // A load takes the length that the file has.
  template <class T>
  static void list_array(state_table& table, const std::string& name, std::vector<T>& values,
                         bool (*admits)(const void*)) {
    if (table.is_loading) {
      const std::vector<index_t>* shape = table.shape_in_file(name);
      values.assign(
          shape != nullptr && shape->size() == 1 ? static_cast<std::size_t>((*shape)[0]) : 0, 0);
    }
    table.add(state_entry::of(name, host_memory{}, values.data(), {std::ssize(values)})
                  .or_else([] {})
                  .checked_by(admits));
  }

  static void list_names(state_table& table, const std::string& name,
                         std::vector<std::uint8_t>& letters, const auto& rows) {
    for (const auto& each : rows) {
      letters.insert(letters.end(), each.name.begin(), each.name.end());
      letters.push_back(0);
    }
    list_array(table, name, letters, nullptr);
  }

  static void list_rows(state_table& table, const std::string& name, std::vector<double>& numbers,
                        auto&& rows) {
    for (auto& row : rows) {
      for_each_number(
          row, [&](auto... members) { (numbers.push_back(static_cast<double>(members)), ...); });
    }
    list_array(table, name, numbers, is_moderate);
  }

  // Takes as many whole rows as there are.
  template <class Row>
  static std::vector<Row> rows_of(const std::vector<double>& numbers) {
    std::vector<Row> rows;
    for (std::size_t next = 0; next < numbers.size();) {
      const auto take = [&]<class T>(T& member) {
        const double most = std::is_floating_point_v<T> ? 3e38 : (sizeof(T) == 8 ? 0x1p53 : 1024);
        member = static_cast<T>(next < numbers.size() ? std::min(numbers[next], most) : 0);
        ++next;
      };
      for_each_number(rows.emplace_back(), [&](auto&... members) { (take(members), ...); });
      if (next > numbers.size()) rows.pop_back();
    }
    return rows;
  }

  void restore(run_record& run) const {
    const bool scaler_adapts = run.scaler_adapts;
    const std::vector<run_record> counted = rows_of<run_record>(counts_);
    run = counted.empty() ? run_record{} : counted[0];
    run.scaler_adapts = scaler_adapts;
    run.history = rows_of<period>(history_);
    run.arrays = rows_of<array_statistics>(arrays_);
    run.layers = rows_of<layer_statistics>(layers_);
    for (std::size_t i = 0; i < std::min(guarded_.size(), 3 * run.layers.size()); ++i)
      run.layers[i / 3].guarded[i % 3] = guarded_[i] != 0;
    restore_names(names_, run.arrays);
    restore_names(layer_names_, run.layers);
  }

  static void restore_names(const std::vector<std::uint8_t>& letters, auto& rows) {
    std::size_t place = 0;
    for (const std::uint8_t letter : letters) {
      if (letter != 0 && place < rows.size()) rows[place].name += static_cast<char>(letter);
      if (letter == 0) ++place;
    }
  }

  std::vector<std::uint8_t> names_;
  std::vector<double> arrays_;
  std::vector<std::uint8_t> layer_names_;
  std::vector<double> layers_;
  std::vector<std::uint8_t> guarded_;  // three for each layer
  std::vector<double> history_;
  std::vector<double> counts_;
};

}  // namespace lowprec::detail
