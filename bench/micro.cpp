// Runs lowprec's cases under Google Benchmark, which has all the flags but --threads.
#include <benchmark/benchmark.h>

#include <charconv>
#include <cstdio>
#include <iostream>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "lowprec/core/executor.hpp"
#include "lowprec/cpu/dispatch.hpp"
#include "registry.hpp"

namespace bench {
namespace {

#if defined(_OPENMP)
constexpr int most_threads = 1024;
void use_threads(int count) { omp_set_num_threads(count); }
#else
constexpr int most_threads = 1;
void use_threads(int /*count*/) {}
#endif

constexpr std::string_view threads_flag = "--threads=";

void print_help() {
  std::puts(
      "scripts/bench micro [--threads=N[,N]...] [FLAGS OF GOOGLE BENCHMARK]\n\n"
      "Names are FUNCTION/INPUT/TYPE/threads:N, as in softmax/32x256/bf16/threads:2.\n"
      "--threads gives the threads that share each call: by default OMP_NUM_THREADS, or one\n"
      "for each core. The other flags are Google Benchmark's:\n");
  benchmark::PrintDefaultHelp();
}

std::vector<int> thread_counts_in(std::string_view flag) {
  std::vector<int> counts;
  const char* const end = flag.data() + flag.size();
  bool is_valid = flag.starts_with(threads_flag);
  for (std::size_t at = threads_flag.size(); is_valid && at <= flag.size();) {
    int count = 0;
    const char* const after = std::from_chars(flag.data() + at, end, count).ptr;
    is_valid = count >= 1 && count <= most_threads && (after == end || *after == ',');
    counts.push_back(count);
    at = static_cast<std::size_t>(after - flag.data()) + 1;
  }
  if (is_valid) return counts;
  throw std::invalid_argument("'" + std::string(flag) +
                              "' is not like --threads=1,2, with counts from 1 to " +
                              std::to_string(most_threads));
}

// Removes the flag from the arguments.
std::vector<int> take_thread_counts(int& argc, char** argv) {
  std::vector<int> counts = {lp::parallel{}.concurrency()};
  int kept = 1;
  for (int i = 1; i < argc; ++i) {
    if (std::string_view(argv[i]).starts_with("--threads")) {
      counts = thread_counts_in(argv[i]);
    } else {
      argv[kept++] = argv[i];
    }
  }
  argc = kept;
  return counts;
}

// Google Benchmark runs a case several times while it chooses the number of iterations, and a large
// case takes longer to prepare than to run. So this keeps the latest case's data.
class case_runner {
 public:
  void run(benchmark::State& state, const entry& each) try {
    const trial& timed = prepared(each, static_cast<int>(state.range(0)));
    for ([[maybe_unused]] const auto iteration : state) timed.call();
    const auto [bytes, elements, flops] = timed.of_call;
    if (bytes > 0) state.SetBytesProcessed(state.iterations() * bytes);
    state.counters["operations_per_second"] = {flops > 0 ? flops : static_cast<double>(elements),
                                               benchmark::Counter::kIsIterationInvariantRate};
    // Google Benchmark's own field "threads" counts the callers, of which there is one.
    state.counters["concurrency"] = lp::parallel{}.concurrency();
  } catch (const std::exception& failure) {
    has_failed_ = true;
    state.SkipWithError(failure.what());
  }

  bool has_failed() const { return has_failed_; }

 private:
  const trial& prepared(const entry& each, int threads) {
    if (latest_ != std::pair(&each, threads)) {
      latest_ = {};
      trial_ = {};
      use_threads(threads);
      trial_ = each.prepare();
      trial_.call();  // The first call grows the workspaces and starts the threads.
      latest_ = {&each, threads};
    }
    return trial_;
  }

  std::pair<const entry*, int> latest_;
  trial trial_;
  bool has_failed_ = false;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  const std::vector<int> thread_counts = bench::take_thread_counts(argc, argv);
  benchmark::Initialize(&argc, argv, bench::print_help);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::AddCustomContext("lowprec_instruction_set", std::string(lowprec::instruction_set()));

  bench::case_runner runner;
  for (const bench::entry& each : bench::enter_all().contenders) {
    if (each.name.empty()) continue;
    auto* const registered = benchmark::RegisterBenchmark(
        each.name.c_str(), [&](benchmark::State& state) { runner.run(state, each); });
    // The threads share one call, so only the real time means anything.
    registered->UseRealTime()->ArgName("threads");
    for (const int count : thread_counts) registered->Arg(count);
  }
  const std::size_t matched = benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return matched == 0 || runner.has_failed() ? 1 : 0;
} catch (const std::exception& failure) {
  std::cerr << "scripts/bench micro: " << failure.what() << '\n';
  return 1;
}
