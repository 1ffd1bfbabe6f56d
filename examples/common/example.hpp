// Runs an example under each policy that is asked for. An example has
//   name, summary, defaults()   for its command line
//   data                        which is made from the settings
//   run<P, Exec>                made from (data, settings, ranks, exec), with train_and_test(name)
//   for_each_policy(chosen, f)  which calls f(name, P{}); `over_presets` has the usual one
#pragma once

#include <stdexcept>
#include <string>

#include "common/command.hpp"
#include "lowprec/lowprec.hpp"

namespace examples {

namespace lp = lowprec;

template <class Matmul>
struct fp8_with : lp::mixed_fp8 {
  using matmul = Matmul;
};

struct over_presets {
  static void for_each_policy(const settings& chosen, const auto& f) {
    f("fp32", lp::fp32{});
    f("mixed_fp16", lp::mixed_fp16{});
    f("mixed_bf16", lp::mixed_bf16{});
    f("pure_bf16", lp::pure_bf16{});
    f("fast_bf16", lp::fast_bf16{});
    if (chosen.fp8_recipe == "delayed") f("mixed_fp8", lp::mixed_fp8{});
    if (chosen.fp8_recipe == "current") f("mixed_fp8", fp8_with<lp::fp8_current>{});
    if (chosen.fp8_recipe == "mx") f("mixed_fp8", fp8_with<lp::mxfp8>{});
  }
};

template <class Example, class Exec>
results train_each(const settings& chosen, const ranks& team, const Exec& exec,
                   std::string hardware) {
  if (team.size() > 1) hardware = std::to_string(team.size()) + " x " + hardware;
  const typename Example::data data(chosen);
  results runs;
  for (const std::string& wanted : chosen.precisions) {
    Example::for_each_policy(chosen, [&]<class P>(const std::string& name, P) {
      if (name != wanted) return;
      using run = typename Example::template run<P, Exec>;
      runs.push_back(run(data, chosen, team, exec).train_and_test(name));
      runs.back().figures.push_back({"runs_on", "runs on", hardware});
    });
  }
  return runs;
}

// Set by gpu.cu, in a program that is linked with it.
template <class Example>
inline results (*train_each_on_gpu)(const settings&, const ranks&) = nullptr;

template <class Example>
int run_example(int argc, char** argv) {
  const auto train = [](const settings& chosen, const ranks& team) {
    if (chosen.device == "cpu") {
      return train_each<Example>(chosen, team, lp::parallel{.threads = chosen.threads},
                                 std::string(lp::instruction_set()));
    }
    if (train_each_on_gpu<Example> == nullptr) {
      throw std::runtime_error(
          "--device gpu: this build is for the CPU; with nvcc, scripts/demo makes one "
          "for a GPU of each example that uses lp::nn");
    }
    return train_each_on_gpu<Example>(chosen, team);
  };
  return run_command(argc, argv, Example::name, Example::summary, Example::defaults(), train);
}

}  // namespace examples
