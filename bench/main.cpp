// lowprec_bench [GOOGLE BENCHMARK'S FLAGS] [PRODUCT]...   times its own work and the named products
// lowprec_bench --plans [PRODUCT]...                       prints how lowprec would compute them
// lowprec_bench --data                                     prints the shared data, as raw floats
#include <benchmark/benchmark.h>

#include <cstdio>
#include <iostream>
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
  // Google Benchmark calls this several times, and the data is made only once.
  auto measure = [=, made = trial{}, error = -1.0](benchmark::State& state) mutable {
    if (!made.call) {
      made = prepare();
      if (!made.call) return state.SkipWithError("not available on this CPU");
      made.call();
      if (made.error) error = made.error();
    }
    while (state.KeepRunning()) made.call();
    if (flops > 0) state.counters["flops"] = flops;
    if (error >= 0) state.counters["error"] = error;
  };
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the library owns what it registers
  benchmark::RegisterBenchmark((work + "/" + contender).c_str(), measure)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

}  // namespace bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  for (const auto enter_all : bench::waiting<>()) enter_all();
  for (const std::string name : std::span(argv + 1, argv + argc)) {
    if (name == "--data") {
      const std::vector<float>& values = bench::deviates(bench::operand::first);
      return std::fwrite(values.data(), sizeof(float), values.size(), stdout) == values.size() ? 0
                                                                                               : 1;
    }
    if (name == "--plans") {
      bench::prints_plans = true;
    } else if (!bench::enter_product<bench::gemm_shape>(name) &&
               !bench::enter_product<bench::conv_shape>(name)) {
      std::cerr << "'" << name << "' names no product\n";
      return 1;
    }
  }
  if (bench::prints_plans) return 0;
  benchmark::AddCustomContext("instruction_set", std::string(lowprec::instruction_set()));
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
