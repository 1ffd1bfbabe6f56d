// Times lowprec and its peers in C++ on a GPU, for compare_gpu.py. It reads lines of seconds, a tab
// and a work. It gives each of the work's contenders a turn of those seconds, and answers in JSON.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

#include "gpu/suite.hpp"

namespace gpu_bench {

std::unique_ptr<work> prepared(const std::string& name, int shrink) {
  const auto found = works().find(name);
  if (found == works().end()) throw std::runtime_error("there is no work '" + name + "'");
  std::unique_ptr<work> made = found->second(shrink);
  for (const auto& [contender, call] : made->contenders) made->mean_ms(call, 1);
  return made;
}

// The first call only tells how many fit. With several, their launches overlap the GPU's work.
double turn_ms(const work& current, const std::function<void()>& call, double seconds) {
  constexpr int fewest_calls = 3;
  const double first = current.mean_ms(call, 1);
  if (seconds <= 0) return first;
  return current.mean_ms(call, std::max(fewest_calls, static_cast<int>(1000 * seconds / first)));
}

void serve(int shrink) {
  std::string current_name;
  std::unique_ptr<work> current;
  double seconds = 0;
  for (std::string name; std::getline(std::cin >> seconds >> std::ws, name);) {
    if (name != current_name) {
      current.reset();  // first, so that the next can measure its own memory
      current = prepared(name, shrink);
      current_name = name;
    }
    nlohmann::json answer{{"facts", current->facts}};
    for (const auto& [contender, call] : current->contenders)
      answer["ms"][contender] = turn_ms(*current, call, seconds);
    current->verify();
    std::cout << answer << std::endl;
  }
}

}  // namespace gpu_bench

int main(int argc, char** argv) try {
  CLI::App flags("Times works on a GPU, for compare_gpu.py.");
  bool lists = false;
  int shrink = 1;
  flags.add_flag("--list", lists, "Prints the names of the works");
  flags.add_option("--shrink", shrink, "Divides all sizes")->check(CLI::Range(1, 64));
  CLI11_PARSE(flags, argc, argv);
  if (lists) {
    for (const auto& [name, maker] : gpu_bench::works()) std::cout << name << '\n';
  } else {
    gpu_bench::serve(shrink);
  }
  return EXIT_SUCCESS;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return EXIT_FAILURE;
}
