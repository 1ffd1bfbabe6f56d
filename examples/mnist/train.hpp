// Trains the net under one policy, and tests it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "common/batches.hpp"
#include "common/position.hpp"
#include "common/ranks.hpp"
#include "common/settings.hpp"
#include "common/step_clock.hpp"
#include "mnist/net.hpp"

namespace examples {

struct digits {
  labelled_images training;
  labelled_images test;
};

template <class P, class Exec>
class digit_run {
 public:
  digit_run(const digits& data, const settings& chosen, const ranks& team, const Exec& exec)
      : chosen_(chosen),
        team_(team),
        learner_(chosen.lr, chosen.seed, exec, team.rank()),
        training_(data.training, chosen.batch_size, exec),
        test_(data.test, chosen.batch_size, exec) {
    if (!chosen.load.empty()) resume(chosen.load, at_, learner_.net, learner_.optimizer);
    if (at_.sample >= training_.samples()) at_.end_epoch();
    check_can_save(chosen.save);
    if (team.size() > 1) lp::distribute(learner_.optimizer, team);
  }

  // Returns the median time of a step.
  double train(lp::diagnostics& watcher) {
    if (!chosen_.report.empty()) watcher.watch(learner_.optimizer);
    std::int64_t steps = training_.count_from(at_.sample) +
                         (chosen_.epochs - at_.epoch - 1) * training_.count_from(0);
    if (chosen_.steps > 0) steps = std::min(steps, chosen_.steps - at_.steps);
    step_clock clock(watcher.name(), steps, team_.rank() == 0);
    while (steps > 0) {
      training_.shuffle(learner_.optimizer.seed(), at_.epoch);
      for (; steps > 0 && at_.sample < training_.samples(); --steps) {
        clock.time([&] { return step(watcher); });
      }
      if (at_.sample == training_.samples()) at_.end_epoch();
      if (steps > 0) save();
    }
    return clock.median_ms();
  }

  // Records the layers' ranges over some batches, and fixes their scales.
  void freeze_to_fp8() {
    constexpr std::int64_t most_samples = 1024;
    learner_.net.for_each_weighted([](auto& layer) { layer.thaw(); });
    training_.shuffle(learner_.optimizer.seed(), 0);
    for (std::int64_t i = 0; i < std::min(most_samples, training_.samples());
         i += chosen_.batch_size) {
      learner_.net.forward(training_.load(i).images, lp::phase::calibration);
    }
    learner_.net.for_each_weighted([](auto& layer) { layer.freeze_to_fp8(); });
  }

  double test_accuracy() {
    std::int64_t correct = 0;
    for (std::int64_t i = 0; i < test_.samples(); i += chosen_.batch_size) {
      const auto [images, labels] = test_.load(i);
      correct += learner_.count_correct(images, labels);
    }
    return static_cast<double>(correct) / static_cast<double>(test_.samples());
  }

  run_result train_and_test(const std::string& precision, const std::string& hardware) {
    lp::diagnostics watcher({.name = precision});
    const double step_ms = train(watcher);
    if (chosen_.fp8_infer) freeze_to_fp8();
    save();
    const auto& optimizer = learner_.optimizer;
    return {
        .precision = precision,
        .train_loss = at_.mean_loss,
        .test_accuracy = test_accuracy(),
        .step_ms = step_ms,
        .bytes_per_parameter =
            static_cast<double>(optimizer.bytes()) / static_cast<double>(optimizer.parameters()),
        .skipped_steps = optimizer.skipped_steps(),
        .tested_in = chosen_.fp8_infer ? "frozen fp8" : "the same",
        .runs_on = team_.size() == 1 ? hardware : std::to_string(team_.size()) + " x " + hardware,
        .diagnostics = watcher};
  }

 private:
  // Returns the batch's loss.
  float step(lp::diagnostics& watcher) {
    const std::int64_t size = training_.size_at(at_.sample);
    const auto [images, labels] = training_.load(at_.sample, team_.rank(), team_.size());
    // The ranks' gradients are averaged, so a larger part of the batch must count for more.
    const float weight =
        static_cast<float>(labels.size() * team_.size()) / static_cast<float>(size);
    learner_.find_gradients(images, labels, weight * chosen_.loss_weight);
    if (!chosen_.report.empty()) learner_.net.show_to(watcher);
    learner_.optimizer.step();
    return at_.end_step(size, team_.mean(weight * learner_.loss.value()));
  }

  void save() const {
    if (!chosen_.save.empty() && team_.rank() == 0)
      lp::save(chosen_.save, at_, learner_.net, learner_.optimizer);
  }

  const settings& chosen_;
  const ranks& team_;
  digit_learner<P, Exec> learner_;
  batches<typename P::activation, Exec> training_;
  batches<typename P::activation, Exec> test_;
  position at_;
};

template <class Exec>
std::vector<run_result> train_each(const digits& data, const settings& chosen, const ranks& team,
                                   const Exec& exec, const std::string& hardware) {
  std::vector<run_result> runs;
  for (const std::string& name : chosen.precisions) {
    runs.push_back(with_preset(name, chosen.fp8_recipe, [&]<class P>(P) {
      return digit_run<P, Exec>(data, chosen, team, exec).train_and_test(name, hardware);
    }));
  }
  return runs;
}

// In gpu.cu, or in no_gpu.cpp in a build without CUDA.
std::vector<run_result> train_each_on_gpu(const digits& data, const settings& chosen,
                                          const ranks& team);

}  // namespace examples
