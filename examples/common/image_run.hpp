// Trains a learner, such as classifier.hpp's, on labelled images, and tests it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/batches.hpp"
#include "common/classifier.hpp"
#include "common/example.hpp"
#include "common/position.hpp"
#include "common/step_clock.hpp"

namespace examples {

struct image_sets {
  labelled_images training;
  labelled_images test;

  explicit image_sets(const settings& chosen)
      : training(chosen.data, "train"), test(chosen.data, "t10k") {}
};

template <class Learner, class Exec>
class image_run {
 public:
  image_run(const image_sets& data, const settings& chosen, const ranks& team, const Exec& exec)
      : chosen_(chosen),
        team_(team),
        learner_(chosen, exec),
        training_(data.training, chosen.batch_size, exec),
        test_(data.test, chosen.batch_size, exec) {
    if (chosen.fp8_infer && !can_freeze)
      throw std::runtime_error("--fp8-infer is not for this example");
    if (!chosen.load.empty())
      resume(chosen, at_, contents{[&](auto& state) { state.add(learner_); }});
    if (at_.sample >= training_.samples()) at_.end_epoch();
  }

  run_result train_and_test(const std::string& precision) {
    learner_.for_each_optimizer([&](auto& optimizer, const std::string& part) {
      if (team_.size() > 1) lp::distribute(optimizer, team_);
      if (chosen_.report.empty()) return;
      watchers_.emplace_back(lp::diagnostics_settings{.name = precision + part}).watch(optimizer);
    });
    const double step_ms = train(precision);
    if constexpr (can_freeze) {
      if (chosen_.fp8_infer) freeze_to_fp8();
    }
    save();

    double bytes = 0;
    double parameters = 0;
    learner_.for_each_optimizer([&](const auto& optimizer, const std::string& /*part*/) {
      bytes += static_cast<double>(optimizer.bytes());
      parameters += static_cast<double>(optimizer.parameters());
    });
    return {precision,
            {{"train_loss", "loss", at_.mean_loss, 4},
             {"test_accuracy", "accuracy %", test_accuracy(), 2, 0.01},
             {"step_ms", "ms/step", step_ms},
             {"bytes_per_parameter", "bytes/param", bytes / parameters},
             {"skipped_steps", "skipped", learner_.optimizer.skipped_steps()},
             {"tested_in", "tested in", chosen_.fp8_infer ? "frozen fp8" : "the same"}},
            watchers_};
  }

 private:
  static constexpr bool can_freeze = requires { Learner::freezes_to_fp8; };

  // Returns the median time of a step.
  double train(const std::string& label) {
    std::int64_t steps = training_.count_from(at_.sample) +
                         (chosen_.epochs - at_.epoch - 1) * training_.count_from(0);
    if (chosen_.steps > 0) steps = std::min(steps, chosen_.steps - at_.steps);
    step_clock clock(label, steps, team_.rank() == 0);
    while (steps > 0) {
      training_.shuffle(learner_.optimizer.seed(), at_.epoch);
      for (; steps > 0 && at_.sample < training_.samples(); --steps)
        clock.time([&] { return step(); });
      if (at_.sample == training_.samples()) at_.end_epoch();
      if (steps > 0) save();
    }
    return clock.median_ms();
  }

  // Returns the batch's loss.
  float step() {
    const std::int64_t size = training_.size_at(at_.sample);
    const auto [images, labels] = training_.load(at_.sample, team_.rank(), team_.size());
    const float weight = team_.weight_of(labels.size(), size);
    learner_.find_gradients(images, labels, weight * chosen_.loss_weight);
    if (!watchers_.empty()) learner_.show_to(watchers_[0]);
    const double epochs = at_.epoch + at_.sample / static_cast<double>(training_.samples());
    learner_.update(epochs / static_cast<double>(chosen_.epochs));
    return at_.end_step(size, team_.mean(weight * learner_.latest_loss()));
  }

  // Records the layers' ranges over some batches, and fixes their scales.
  void freeze_to_fp8() {
    constexpr std::int64_t most_samples = 1024;
    for_each_fp8_layer(learner_.net, [](auto& layer) { layer.thaw(); });
    training_.shuffle(learner_.optimizer.seed(), 0);
    for (std::int64_t i = 0; i < std::min(most_samples, training_.samples());
         i += chosen_.batch_size) {
      learner_.net.forward(training_.load(i).images, lp::phase::calibration);
    }
    for_each_fp8_layer(learner_.net, [](auto& layer) { layer.freeze_to_fp8(); });
  }

  double test_accuracy() {
    std::int64_t correct = 0;
    for (std::int64_t i = 0; i < test_.samples(); i += chosen_.batch_size) {
      const auto [images, labels] = test_.load(i);
      correct += learner_.count_correct(images, labels);
    }
    return static_cast<double>(correct) / static_cast<double>(test_.samples());
  }

  void save() const {
    if (!chosen_.save.empty() && team_.rank() == 0)
      examples::save(chosen_.save, contents{[&](auto& state) { state.add(at_, learner_); }});
  }

  const settings& chosen_;
  const ranks& team_;
  Learner learner_;
  batches<typename Learner::activation, Exec> training_;
  batches<typename Learner::activation, Exec> test_;
  position at_;
  std::vector<lp::diagnostics> watchers_;
};

}  // namespace examples
