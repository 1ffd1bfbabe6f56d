// Runs an example under each policy that is asked for. An example has
//   name, summary, defaults()   for its command line
//   data                        which is made from the settings
//   run<P, Exec>                made from (data, settings, ranks, exec), with train_and_test(name)
//   precisions                  a tuple of `policy`; `over_presets` has the usual one
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "common/command.hpp"
#include "common/results.hpp"
#include "lowprec/lowprec.hpp"

namespace examples {

namespace lp = lowprec;

template <class Matmul>
struct fp8_with : lp::mixed_fp8 {
  using matmul = Matmul;
};

template <class P>
struct policy {
  using type = P;
  std::string_view name;
  std::string_view fp8_recipe = {};  // if --fp8-recipe tells it from others of its name
};

struct over_presets {
  static constexpr std::tuple precisions{
      policy<lp::fp32>{"fp32"},
      policy<lp::mixed_fp16>{"mixed_fp16"},
      policy<lp::mixed_bf16>{"mixed_bf16"},
      policy<lp::pure_bf16>{"pure_bf16"},
      policy<lp::fast_bf16>{"fast_bf16"},
      policy<lp::mixed_int8>{"mixed_int8"},
      policy<lp::mixed_fp8>{"mixed_fp8", "delayed"},
      policy<fp8_with<lp::fp8_current>>{"mixed_fp8", "current"},
      policy<fp8_with<lp::mxfp8>>{"mixed_fp8", "mx"},
      policy<fp8_with<lp::blockwise_fp8>>{"mixed_fp8", "blockwise"},
      policy<fp8_with<lp::nvfp4>>{"mixed_fp8", "nvfp4"}};
};

// An example under one policy on one device. Each adds itself to `all()`, from its own object file.
template <class Example>
struct trainer {
  std::string_view device;
  std::string_view name;
  std::string_view fp8_recipe;
  run_result (*train)(const typename Example::data&, const settings&, const ranks&,
                      const std::string& name);

  static std::vector<trainer>& all() {
    static std::vector<trainer> registered;
    return registered;
  }

  static trainer find(const std::string& precision, const settings& chosen) {
    for (const trainer& each : all()) {
      if (each.device == chosen.device && each.name == precision &&
          (each.fp8_recipe.empty() || each.fp8_recipe == chosen.fp8_recipe))
        return each;
    }
    if (chosen.device == "cpu")
      throw std::runtime_error(
          "--fp8-recipe: this build lacks it; scripts/demo makes one that has it");
    throw std::runtime_error(
        "--device gpu: this build is for the CPU; with nvcc, scripts/demo makes one "
        "for a GPU of each example that uses lp::nn");
  }
};

// `Device` has a `name`, makes its `executor`, and says what `hardware` that is.
template <class Example, std::size_t Policy, class Device>
struct on_device {
  static_assert(std::tuple_size_v<decltype(Example::precisions)> <= 11, "as in CMakeLists.txt");

  on_device() noexcept {
    if constexpr (Policy < std::tuple_size_v<decltype(Example::precisions)>) {
      constexpr auto chosen = std::get<Policy>(Example::precisions);
      trainer<Example>::all().push_back(
          {Device::name, chosen.name, chosen.fp8_recipe, train<typename decltype(chosen)::type>});
    }
  }

  template <class P>
  static run_result train(const typename Example::data& data, const settings& chosen,
                          const ranks& team, const std::string& name) {
    auto exec = Device::executor(chosen, team);
    run_result result = typename Example::template run<P, decltype(exec)>(data, chosen, team, exec)
                            .train_and_test(name);
    const std::string count = team.size() > 1 ? std::to_string(team.size()) + " x " : "";
    result.figures.push_back({"runs_on", "runs on", count + Device::hardware(exec)});
    return result;
  }
};

struct cpu_device {
  static constexpr const char* name = "cpu";
  static lp::parallel executor(const settings& chosen, const ranks& /*team*/) {
    return {.threads = chosen.threads};
  }
  static std::string hardware(const lp::parallel& /*cpu*/) {
    return std::string(lp::instruction_set());
  }
};

template <class Example, std::size_t Policy>
using on_cpu = on_device<Example, Policy, cpu_device>;

template <class Example>
int run_example(int argc, char** argv) {
  const auto train = [](const settings& chosen, const ranks& team) {
    if (team.rank() == 0) check_can_write(chosen);
    const typename Example::data data(chosen);
    results runs;
    std::vector<trainer<Example>> trainers;
    for (const std::string& name : chosen.precisions)
      trainers.push_back(trainer<Example>::find(name, chosen));
    for (const trainer<Example>& each : trainers)
      runs.push_back(each.train(data, chosen, team, std::string(each.name)));
    if (team.rank() == 0) publish(runs, chosen);
  };
  return run_command(argc, argv, Example::name, Example::summary, Example::defaults(), train);
}

// Registers every policy, for a program that is one file.
template <class Example, class Device>
bool register_all() noexcept {
  return []<std::size_t... Policy>(std::index_sequence<Policy...>) {
    return (on_device<Example, Policy, Device>(), ..., true);
  }
  (std::make_index_sequence<std::tuple_size_v<decltype(Example::precisions)>>{});
}

}  // namespace examples
