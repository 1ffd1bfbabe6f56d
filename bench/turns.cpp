// The C++ side of the table that compare.py prints.
//
// lowprec_bench [PRODUCT]...           answers each line of SECONDS, WORK and CONTENDER, between
//                                      tabs, with a turn of that contender, as JSON
// lowprec_bench --list [PRODUCT]...    prints the instruction set, and each work and contender
// lowprec_bench --plans [PRODUCT]...   prints how lowprec would compute the products
// lowprec_bench --data                 prints the shared data, as raw floats
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <map>
#include <string_view>
#include <utility>

#include "lowprec/cpu/dispatch.hpp"
#include "machine.hpp"
#include "registry.hpp"

namespace bench {
namespace {

double seconds_for(const trial& timed, int64_t calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int64_t i = 0; i < calls; ++i) timed.call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The median time of a call. The first calls are not counted: they bring the data back into the
// caches, and find how many take long enough to hide the clock.
double take_turn(const trial& timed, double seconds) {
  int64_t calls = 1;
  if (seconds_for(timed, 1) < seconds) {
    while (seconds_for(timed, calls) < 50e-6) calls *= 2;
  }
  std::vector<double> times;
  for (double spent = 0; spent < seconds; spent += times.back())
    times.push_back(seconds_for(timed, calls));
  std::ranges::sort(times);
  return times[(times.size() - 1) / 2] / static_cast<double>(calls);
}

trial prepare_contender(const registry& all, const std::string& work,
                        const std::string& contender) {
  // This one moves as many bytes as the contender that it names.
  constexpr std::string_view copy_for = "memcpy for ";
  if (contender.starts_with(copy_for)) {
    const cost of_call = prepare_contender(all, work, contender.substr(copy_for.size())).of_call;
    return of_call.bytes > 0 && of_call.flops == 0 ? copying(of_call.bytes / 2) : trial{};
  }
  const auto found = std::ranges::find_if(all.contenders, [&](const entry& each) {
    return each.row.work == work && each.row.contender == contender;
  });
  return found == all.contenders.end() ? trial{} : found->prepare();
}

// The contenders for one work keep their data from turn to turn.
void serve_turns(const registry& all) {
  std::map<std::string, trial> prepared;
  std::string latest;
  for (std::string seconds, work, contender; std::getline(std::cin, seconds, '\t') &&
                                             std::getline(std::cin, work, '\t') &&
                                             std::getline(std::cin, contender);) {
    if (std::exchange(latest, work) != work) prepared.clear();
    const bool is_new = !prepared.contains(contender);
    if (is_new) prepared[contender] = prepare_contender(all, work, contender);
    const trial& timed = prepared[contender];
    std::cout << '{';
    if (timed.call) {
      std::cout << R"("ms": )" << 1000 * take_turn(timed, std::stod(seconds));
      if (timed.of_call.flops > 0) std::cout << R"(, "flops": )" << timed.of_call.flops;
      if (const double error = is_new && timed.error ? timed.error() : -1; !(error < 0))
        std::cout << R"(, "error": )" << (std::isfinite(error) ? error : 1e30);
    }
    std::cout << '}' << std::endl;
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  std::vector<std::string> products(argv + 1, argv + argc);
  const auto take_flag = [&](const char* flag) { return std::erase(products, flag) > 0; };
  if (take_flag("--data")) {
    const std::vector<float>& values = bench::deviates(bench::operand::first);
    return std::fwrite(values.data(), sizeof(float), values.size(), stdout) == values.size() ? 0
                                                                                             : 1;
  }
  const bool lists = take_flag("--list");
  const bool prints_plans = take_flag("--plans");
  const bench::registry& all = bench::enter_all(products);
  if (lists) {
    std::cout << lowprec::instruction_set() << '\n';
    for (const auto& each : all.contenders)
      std::cout << each.row.work << '\t' << each.row.contender << '\n';
  } else if (prints_plans) {
    for (const auto& [row, plan] : all.plans)
      std::cout << row.work << '\t' << row.contender << '\t' << plan() << '\n';
  } else {
    bench::serve_turns(all);
  }
  return 0;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
