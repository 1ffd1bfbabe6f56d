// lowprec_bench [PRODUCT]...           answers each line of SECONDS, WORK and CONTENDER, between
//                                      tabs, with a turn of that contender, as JSON
// lowprec_bench --list [PRODUCT]...    prints its own work and the named products, by contender
// lowprec_bench --plans [PRODUCT]...   prints how lowprec would compute them
// lowprec_bench --data                 prints the shared data, as raw floats
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <map>
#include <random>
#include <span>

#include "lowprec/cpu/dispatch.hpp"
#include "shapes.hpp"

namespace bench {
namespace {

template <class... Shape>
auto& waiting() {
  static std::vector<void (*)(const Shape&...)> functions;
  return functions;
}

bool prints_plans = false;

struct entry {
  std::string work;
  std::string contender;
  double flops;
  std::function<trial()> prepare;
};

std::vector<entry> all_entries;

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

// The contenders for one work keep their data from turn to turn.
void serve_turns() {
  std::map<std::string, trial> prepared;
  std::string latest;
  for (std::string seconds, work, contender; std::getline(std::cin, seconds, '\t') &&
                                             std::getline(std::cin, work, '\t') &&
                                             std::getline(std::cin, contender);) {
    if (std::exchange(latest, work) != work) prepared.clear();
    const auto found = std::ranges::find_if(all_entries, [&](const entry& each) {
      return each.work == work && each.contender == contender;
    });
    const bool is_new = found != all_entries.end() && !prepared.contains(contender);
    const trial& timed = is_new ? prepared[contender] = found->prepare() : prepared[contender];
    std::cout << '{';
    if (timed.call) {
      std::cout << R"("ms": )" << 1000 * take_turn(timed, std::stod(seconds));
      if (found->flops > 0) std::cout << R"(, "flops": )" << found->flops;
      if (const double error = is_new && timed.error ? timed.error() : -1; !(error < 0))
        std::cout << R"(, "error": )" << (std::isfinite(error) ? error : 1e30);
    }
    std::cout << '}' << std::endl;
  }
}

template <class Shape>
bool enter_product(const std::string& name) {
  const auto shape = Shape::named(name);
  if (!shape) return false;
  for (const auto enter_all : waiting<Shape>()) enter_all(*shape);
  return true;
}

}  // namespace

entries::entries(void (*enter_all)()) noexcept { waiting<>().push_back(enter_all); }
entries::entries(void (*enter_all)(const gemm_shape&)) noexcept {
  waiting<gemm_shape>().push_back(enter_all);
}
entries::entries(void (*enter_all)(const conv_shape&)) noexcept {
  waiting<conv_shape>().push_back(enter_all);
}

const std::vector<float>& deviates(operand which) {
  static const auto first = [] {
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same in every run
    std::normal_distribution<float> normal;
    std::vector<float> values(100'003);  // a prime, so that no two rows are alike
    for (float& each : values) each = normal(random);
    return values;
  }();
  static const std::vector<float> second(first.rbegin(), first.rend());
  return which == operand::first ? first : second;
}

void enter_plan(const std::string& work, const std::string& contender,
                const std::function<std::string()>& plan) {
  if (prints_plans) std::cout << work << '\t' << contender << '\t' << plan() << '\n';
}

void enter(const std::string& work, const std::string& contender, double flops,
           const std::function<trial()>& prepare) {
  all_entries.push_back({work, contender, flops, prepare});
}

}  // namespace bench

int main(int argc, char** argv) {
  bool lists = false;
  for (const auto enter_all : bench::waiting<>()) enter_all();
  for (const std::string name : std::span(argv + 1, argv + argc)) {
    if (name == "--data") {
      const std::vector<float>& values = bench::deviates(bench::operand::first);
      return std::fwrite(values.data(), sizeof(float), values.size(), stdout) == values.size() ? 0
                                                                                               : 1;
    }
    if (name == "--plans") {
      bench::prints_plans = true;
    } else if (name == "--list") {
      lists = true;
    } else if (!bench::enter_product<bench::gemm_shape>(name) &&
               !bench::enter_product<bench::conv_shape>(name)) {
      std::cerr << "'" << name << "' names no product\n";
      return 1;
    }
  }
  if (lists) {
    std::cout << lowprec::instruction_set() << '\n';
    for (const auto& each : bench::all_entries)
      std::cout << each.work << '\t' << each.contender << '\n';
  } else if (!bench::prints_plans) {
    bench::serve_turns();
  }
  return 0;
}
