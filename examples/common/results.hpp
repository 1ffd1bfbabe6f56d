// What the examples show: one table, the same figures as JSON, and a report.
#pragma once

#include <fstream>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/ranks.hpp"
#include "common/settings.hpp"

namespace examples {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(run_result, precision, train_loss, test_accuracy, step_ms,
                                   bytes_per_parameter, skipped_steps, tested_in, runs_on)

inline void print_table(const std::vector<run_result>& runs) {
  using std::setprecision, std::setw;
  std::cout << "precision       loss  accuracy  ms/step  bytes/param  skipped  tested in  runs on\n"
            << std::fixed;
  for (const run_result& run : runs) {
    std::cout << std::left << setw(11) << run.precision << std::right          //
              << setw(9) << setprecision(4) << run.train_loss                  //
              << setw(9) << setprecision(2) << 100 * run.test_accuracy << '%'  //
              << setw(9) << setprecision(1) << run.step_ms                     //
              << setw(13) << run.bytes_per_parameter                           //
              << setw(9) << run.skipped_steps << setw(11) << run.tested_in << "  " << run.runs_on
              << '\n';
  }
}

// Finds out at once, not after the training, whether the files can be written. No path, no file.
class result_files {
 public:
  explicit result_files(const settings& chosen) : chosen_(chosen) {
    write(chosen.json, "", std::ios::app);
    write(chosen.report, "", std::ios::app);
  }

  void save(const std::vector<run_result>& runs) const {
    write(chosen_.json, nlohmann::json{{"runs", runs}}.dump(2) + '\n', std::ios::trunc);
    if (chosen_.report.empty()) return;
    std::vector<lowprec::diagnostics> watched;
    for (const run_result& run : runs) {
      watched.push_back(run.diagnostics);
      const auto findings = run.diagnostics.findings();
      if (!findings.empty()) std::cout << run.precision << ": " << findings[0].text << '\n';
    }
    lowprec::write_report(chosen_.report, watched);
  }

 private:
  static void write(const std::string& path, const std::string& text, std::ios::openmode mode) {
    if (!path.empty() && !(std::ofstream(path, mode) << text << std::flush)) {
      throw std::runtime_error(path + " cannot be written");
    }
  }

  const settings& chosen_;
};

// Shows and stores what `train()` returns. Of several ranks, only the first does.
template <class Train>
void publish(const settings& chosen, const ranks& team, const Train& train) {
  if (team.rank() != 0) return void(train());
  const result_files files(chosen);
  const std::vector<run_result> runs = train();
  print_table(runs);
  files.save(runs);
}

}  // namespace examples
