// All that needs JSON, which is slow to compile: the results, and checkpoints.
#include <algorithm>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>

#include "common/attempts.hpp"
#include "common/outputs.hpp"
#include "common/position.hpp"
#include "common/results.hpp"
#include "lowprec/checkpoint.hpp"

namespace examples {
namespace {

// `publish` reports the failures, once all that can be written has been.
attempts& writing() {
  static attempts all;
  return all;
}

std::string cell_of(const figure& shown) {
  if (const auto* text = std::get_if<std::string>(&shown.value)) return *text;
  const auto* count = std::get_if<std::int64_t>(&shown.value);
  if (count != nullptr && shown.unit == 1) return std::to_string(*count);
  const double number =
      count != nullptr ? static_cast<double>(*count) : std::get<double>(shown.value);
  std::ostringstream text;
  text << std::fixed << std::setprecision(shown.decimals) << number / shown.unit;
  return text.str();
}

void print_table(const results& runs) {
  std::vector<std::vector<std::string>> rows{{"precision"}};
  for (const run_result& run : runs) {
    rows.push_back({run.precision});
    for (const figure& each : run.figures) {
      if (each.heading.empty()) continue;
      rows.back().push_back(cell_of(each));
      if (&run == runs.data()) rows.front().push_back(each.heading);
    }
  }
  for (const auto& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      std::size_t width = 0;
      for (const auto& other : rows) width = std::max(width, other[column].size());
      std::cout << (column == 0 ? std::left : std::right) << std::setw(static_cast<int>(width) + 2)
                << row[column];
    }
    std::cout << '\n';
  }
}

void write_json(const std::string& path, const results& runs) {
  nlohmann::json all;
  for (const run_result& run : runs) {
    auto& own = all["runs"].emplace_back(nlohmann::json{{"precision", run.precision}});
    for (const figure& each : run.figures) {
      std::visit([&](const auto& value) { own[each.key] = value; }, each.value);
    }
    if (!run.sample.empty()) own["sample"] = run.sample;
  }
  if (!(std::ofstream(path) << all.dump(2) << '\n' << std::flush)) {
    throw std::runtime_error(path + " cannot be written");
  }
}

void write_report(const std::string& path, const results& runs) {
  std::vector<lowprec::diagnostics> all;
  for (const run_result& run : runs)
    all.insert(all.end(), run.watchers.begin(), run.watchers.end());
  for (const lowprec::diagnostics& each : all) {
    const auto findings = each.findings();
    if (!findings.empty()) std::cout << each.name() << ": " << findings[0].text << '\n';
  }
  lowprec::write_report(path, all);
}

}  // namespace

void check_can_write(const settings& chosen) {
  check_outputs({{{"--save", chosen.save}, R"("run.epoch":{)", true},
                 {{"--json", chosen.json}, "{\n  \"runs\": [\n"},
                 {{"--report", chosen.report}, "<title>lowprec report</title>"}},
                {{"--data", chosen.data}, {"--load", chosen.load}});
}

void publish(const results& runs, const settings& chosen) {
  print_table(runs);
  if (!chosen.json.empty()) writing().make("--json", [&] { write_json(chosen.json, runs); });
  if (!chosen.report.empty())
    writing().make("--report", [&] { write_report(chosen.report, runs); });
  if (!runs.back().sample.empty()) {
    std::cout << "\nA sample from " << runs.back().precision << ":\n" << runs.back().sample << '\n';
  }
  const auto& failures = writing().failures();
  if (!failures.empty()) throw std::runtime_error(failures.begin()->second);
}

void save(const std::string& path, const contents& objects) {
  writing().make("--save", [&] { lowprec::save(path, objects); });
}

void load(const std::string& path, contents objects) { lowprec::load(path, objects); }

std::optional<std::vector<std::int64_t>> stored_shape(const std::string& path,
                                                      const std::string& name) {
  const auto stored = lowprec::list_tensors(path);
  return stored.contains(name) ? std::optional(stored.at(name).shape) : std::nullopt;
}

void resume(const settings& chosen, position& at, contents objects) {
  const std::string& path = chosen.load;
  if (chosen.has_seed && stored_shape(path, "@seed")) {
    std::uint64_t seed = 0;
    lowprec::load(path, lowprec::named("@seed", seed));
    if (seed != chosen.seed) std::cerr << path << " keeps its own --seed " << seed << '\n';
  }
  const auto report = stored_shape(path, "run.epoch") ? lowprec::load(path, at, objects)
                                                      : lowprec::load(path, objects);
  if (report.is_exact()) return;
  std::cerr << path << ": " << report.converted.size() << " tensors were converted, and "
            << report.reset.size() << " reset\n";
  for (const std::string& name : report.changed) std::cerr << name << " has another value now\n";
}

}  // namespace examples
