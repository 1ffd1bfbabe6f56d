// A run's record in a checkpoint: its names as bytes, and its numbers as rows of doubles.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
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

// Adds `values` to the table. A load takes the file's length, and then calls `restore(values)`.
template <class T, class Restore>
void list_recorded(state_table& table, const std::string& name, std::vector<T> values,
                   const Restore& restore) {
  if (table.is_loading) {
    const std::vector<index_t>* shape = table.shape_in_file(name);
    values.assign(
        shape != nullptr && shape->size() == 1 ? static_cast<std::size_t>((*shape)[0]) : 0, 0);
  }
  const auto is_moderate = [](const void* value) {
    const double number = *static_cast<const double*>(value);
    return sticky::is_finite(number) && number >= -1024;
  };
  const auto kept = std::make_shared<std::vector<T>>(std::move(values));
  table.add(state_entry::of(name, host_memory{}, kept->data(), {std::ssize(*kept)})
                .or_else([] {})
                .checked_by(std::is_same_v<T, double> ? +is_moderate : nullptr));
  table.after_loading.emplace_back([kept, restore] { restore(*kept); });
}

std::vector<double> numbers_of(auto&& rows) {
  std::vector<double> numbers;
  for (auto& row : rows)
    for_each_number(row,
                    [&](auto... each) { (numbers.push_back(static_cast<double>(each)), ...); });
  return numbers;
}

// Takes as many whole rows as there are.
template <class Row>
std::vector<Row> rows_from(const std::vector<double>& numbers) {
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

template <class Row>
void list_rows(state_table& table, const std::string& name, std::vector<Row>& rows) {
  list_recorded(table, name, numbers_of(rows),
                [&rows](const auto& numbers) { rows = rows_from<Row>(numbers); });
}

template <class Row>
void list_names(state_table& table, const std::string& name, std::vector<Row>& rows) {
  std::vector<std::uint8_t> letters;
  for (const Row& each : rows) {
    letters.insert(letters.end(), each.name.begin(), each.name.end());
    letters.push_back(0);
  }
  list_recorded(table, name, letters, [&rows](const auto& stored) {
    std::size_t place = 0;
    for (const std::uint8_t letter : stored) {
      if (letter != 0 && place < rows.size()) rows[place].name += static_cast<char>(letter);
      if (letter == 0) ++place;
    }
  });
}

// A load restores these in order. The counts reset the whole record, and rows precede their names.
template <std::same_as<run_record> Record>  // so that only its users compile it
LOWPREC_DETAIL_SETUP void list_record(state_table& table, Record& run) {
  const auto restore_counts = [&run](const auto& numbers) {
    const std::vector<run_record> counted = rows_from<run_record>(numbers);
    const run_record old = std::exchange(run, counted.empty() ? run_record{} : counted[0]);
    run.scaler_adapts = old.scaler_adapts;
  };
  list_recorded(table, "@diagnostics.counts", numbers_of(std::span(&run, 1)), restore_counts);
  list_rows(table, "@diagnostics.history", run.history);
  list_rows(table, "@diagnostics.arrays", run.arrays);
  list_names(table, "@diagnostics.names", run.arrays);
  if (table.is_loading ? !table.is_in_file("@diagnostics.layers") : run.layers.empty()) return;
  list_rows(table, "@diagnostics.layers", run.layers);
  list_names(table, "@diagnostics.layer_names", run.layers);
  if (table.is_loading && !table.is_in_file("@diagnostics.guarded")) return;
  std::vector<std::uint8_t> guarded;
  for (const layer_statistics& each : run.layers)
    guarded.insert(guarded.end(), each.guarded.begin(), each.guarded.end());
  list_recorded(table, "@diagnostics.guarded", guarded, [&run](const auto& stored) {
    for (std::size_t i = 0; i < std::min(stored.size(), 3 * run.layers.size()); ++i)
      run.layers[i / 3].guarded[i % 3] = stored[i] != 0;
  });
}

}  // namespace lowprec::detail
