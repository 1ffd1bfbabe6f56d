// Trains the net for digits under the ways to keep a narrow weight and its moments, and under two
// that are known to fail.
#include <stdexcept>
#include <string>
#include <vector>

#include "common/command.hpp"
#include "common/results.hpp"
#include "mnist/train.hpp"

namespace examples {

template <class Update, class State = float>
struct bf16_with : lp::mixed_bf16 {
  using update = Update;
  using state = State;
};

template <class Scaler>
struct fp16_with : lp::mixed_fp16 {
  using scaler = Scaler;
};

// f(name, P{}) for each policy.
void for_each_policy(const auto& f) {
  f("master", bf16_with<lp::master_copy>{});
  f("split", bf16_with<lp::split_master>{});
  f("kahan", bf16_with<lp::kahan, lp::bfloat16>{});
  f("stochastic", bf16_with<lp::stochastic_update, lp::bfloat16>{});
  f("block8", bf16_with<lp::stochastic_update, lp::block8>{});
  f("direct", bf16_with<lp::direct_update>{});
  f("logmax", fp16_with<lp::logmax_scaler>{});
  f("unscaled", fp16_with<lp::no_scaler>{});
}

void compare_policies(const settings& chosen, const ranks& team) {
  if (chosen.device != "cpu")
    throw std::runtime_error("--device: this example is built for the CPU");
  const digits data{{chosen.data, "train"}, {chosen.data, "t10k"}};
  const lp::parallel cpu{.threads = chosen.threads};
  publish(chosen, team, [&] {
    std::vector<run_result> runs;
    for (const std::string& wanted : chosen.precisions) {
      for_each_policy([&]<class P>(const std::string& name, P) {
        if (name != wanted) return;
        digit_run<P, lp::parallel> run(data, chosen, team, cpu);
        runs.push_back(run.train_and_test(name, std::string(lp::instruction_set())));
      });
    }
    return runs;
  });
}

}  // namespace examples

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): run_command catches
  examples::settings defaults;
  defaults.data = MNIST_SAMPLE;
  defaults.precisions.clear();
  examples::for_each_policy(
      [&](const char* name, auto) { defaults.precisions.emplace_back(name); });
  return examples::run_command(argc, argv, "policies",
                               "Trains a net on digits under each update and state policy.",
                               defaults, examples::compare_policies);
}
