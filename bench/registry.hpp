// All that has entered the suite, for the two programs that run it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "suite.hpp"

namespace bench {

struct entry {
  std::string name;  // Google Benchmark's name for it. A peer has none.
  table_row row;
  std::function<trial()> prepare;
};

struct plan_entry {
  table_row row;
  std::function<std::string()> plan;
};

struct registry {
  std::vector<entry> contenders;
  std::vector<plan_entry> plans;
};

// Call it once. `products` are named as shapes.hpp says. Without any, it enters the usual ones.
const registry& enter_all(const std::vector<std::string>& products = {});

}  // namespace bench
