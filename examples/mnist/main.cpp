// Trains one net on handwritten digits under each preset. Only a template argument differs.
#include <string>

#include "common/command.hpp"
#include "common/results.hpp"
#include "mnist/train.hpp"

namespace examples {

void compare_presets(const settings& chosen, const ranks& team) {
  const digits data{{chosen.data, "train"}, {chosen.data, "t10k"}};
  publish(chosen, team, [&] {
    if (chosen.device == "gpu") return train_each_on_gpu(data, chosen, team);
    return train_each(data, chosen, team, lp::parallel{.threads = chosen.threads},
                      std::string(lp::instruction_set()));
  });
}

}  // namespace examples

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): run_command catches
  examples::settings defaults;
  defaults.data = MNIST_SAMPLE;
  return examples::run_command(argc, argv, "mnist",
                               "Trains a convolutional net on digits under each preset.", defaults,
                               examples::compare_presets);
}
