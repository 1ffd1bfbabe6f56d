// What the examples show: one table, the same figures as JSON, and a report.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "common/settings.hpp"
#include "lowprec/lowprec.hpp"

namespace examples {

struct figure {
  std::string key;      // in the JSON
  std::string heading;  // in the table, which leaves out a figure without one
  std::variant<double, std::int64_t, std::string> value;
  int decimals = 1;
  double unit = 1;  // of the table's column
};

struct run_result {
  std::string precision;
  std::vector<figure> figures;
  std::vector<lowprec::diagnostics> watchers;  // empty without --report
  std::string sample{};                        // of what the model writes
};

using results = std::vector<run_result>;

// Finds out before the training, not after it.
void check_can_write(const settings& chosen);
void publish(const results& runs, const settings& chosen);

}  // namespace examples
