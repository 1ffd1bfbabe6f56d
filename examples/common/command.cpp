#include "common/command.hpp"

#include <CLI/CLI.hpp>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <limits>
#include <string>
#include <utility>
#include <vector>

namespace examples {

int run_command(int argc, char** argv, const std::string& name, const std::string& summary,
                settings chosen, const std::function<void(const settings&, const ranks&)>& train) {
  // A reader that leaves, as `head` does, must not end the run before it has saved.
  (void)std::signal(SIGPIPE, SIG_IGN);
  CLI::App app(summary, name);
  try {
    const auto count = CLI::Range(1, std::numeric_limits<int>::max());
    app.add_option("--data", chosen.data, "Where the data is")->capture_default_str();
    app.add_option("--precision", chosen.precisions, "Policies to train under (default: all)")
        ->delimiter(',')
        ->check(CLI::IsMember(std::vector(chosen.precisions)));
    const auto* epochs = app.add_option("--epochs", chosen.epochs,
                                        "Passes over the data, those of a loaded run included")
                             ->check(CLI::Range(0, std::numeric_limits<int>::max()))
                             ->capture_default_str();
    const auto* steps =
        app.add_option("--steps", chosen.steps, "Stop after this many steps")->check(count);
    app.add_option("--batch-size", chosen.batch_size, "Samples in a step")
        ->check(count)
        ->capture_default_str();
    const auto* lr = app.add_option("--lr", chosen.lr, "Learning rate")->capture_default_str();
    app.add_option("--loss-weight", chosen.loss_weight,
                   "Multiplies the loss, as a huge batch would")
        ->capture_default_str();
    app.add_flag("!--no-loss-scale", chosen.scales_loss, "Keeps mixed_fp16's loss scale at 1");
    app.add_option("--seed", chosen.seed, "Fixes the weights, the order of the data and all noise")
        ->check(CLI::Range(std::int64_t{0}, std::numeric_limits<std::int64_t>::max()));
    app.add_option("--device", chosen.device, "Where to train")
        ->check(CLI::IsMember({"cpu", "gpu"}))
        ->capture_default_str();
    app.add_option("--threads", chosen.threads, "CPU threads (default: all cores)")
        ->check(CLI::Range(1, 1024));
    app.add_option("--ranks", chosen.ranks, "Processes that share each batch, over MPI")
        ->check(CLI::Range(1, 1024));
    app.add_option("--json", chosen.json, "Also write the results to this file");
    app.add_option("--report", chosen.report, "Watch the runs, and write a page of HTML on them");
    app.add_option("--fp8-recipe", chosen.fp8_recipe, "How mixed_fp8 quantises its products")
        ->check(CLI::IsMember({"delayed", "current", "mx", "blockwise", "nvfp4"}))
        ->capture_default_str();
    app.add_flag("--fp8-infer", chosen.fp8_infer, "After training, calibrate and test in fp8");
    app.add_option("--save", chosen.save, "Write a checkpoint after each epoch and at the end");
    app.add_option("--load", chosen.load, "Go on from a checkpoint; with --epochs 0, only test it");
    if (!chosen.optimizer.empty()) {
      app.add_option("--optimizer", chosen.optimizer, "The rule; adafactor's default rate is 0.01")
          ->check(CLI::IsMember({"adamw", "adafactor", "muon"}))
          ->capture_default_str();
      app.add_option("--sample", chosen.sample, "Characters to write at the end")
          ->check(CLI::Range(0, 1 << 20))
          ->capture_default_str();
      app.add_option("--memory-budget", chosen.memory_budget_mb,
                     "Megabytes, for the largest batch that fits")
          ->check(count)
          ->capture_default_str();
    }
    app.parse(argc, argv);

    for (const auto& [flag, value] :
         {std::pair("--lr", chosen.lr), {"--loss-weight", chosen.loss_weight}}) {
      if (!std::isfinite(value) || value < 0) {
        throw CLI::ValidationError(flag, "must be finite and at least 0");
      }
    }
    if (!chosen.save.empty() && chosen.precisions.size() != 1) {
      throw CLI::ValidationError("--save", "a file holds one run, so choose one --precision");
    }
    chosen.has_seed = app.count("--seed") > 0;
    if (!steps->empty() && epochs->empty()) chosen.epochs = chosen.steps;
    if (steps->empty() && !epochs->empty()) chosen.steps = 0;
    if (chosen.optimizer == "adafactor" && lr->empty()) chosen.lr = 1e-2F;

    const ranks team(chosen.ranks);
    train(chosen, team);
    team.finish();
    return EXIT_SUCCESS;
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const std::exception& failure) {
    std::cerr << name + ": " + failure.what() + '\n';
    return EXIT_FAILURE;
  }
}

}  // namespace examples
