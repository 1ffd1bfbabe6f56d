// Trains the transformer on any text under each preset, and lets it write.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "charlm/learner.hpp"
#include "charlm/text.hpp"
#include "common/example.hpp"
#include "common/position.hpp"
#include "common/step_clock.hpp"

namespace examples {

template <class P, class Exec>
class text_run {
  static constexpr std::int64_t context = transformer_shape::context;

 public:
  text_run(const text& data, const settings& chosen, const ranks& team, const Exec& exec)
      : data_(data), chosen_(chosen), team_(team), exec_(exec) {}

  run_result train_and_test(const std::string& precision) {
    return chosen_.optimizer == "adafactor" ? with_rule<lp::adafactor>(precision)
                                            : with_rule<lp::adamw>(precision);
  }

 private:
  template <class Rule>
  run_result with_rule(const std::string& precision) {
    const auto [saved_per_sequence, largest_batch] = measure_memory<Rule>();
    lp::reset_peak_bytes();
    language_learner<P, Rule, Exec> learner(std::ssize(data_.alphabet()), chosen_, exec_);
    if (!chosen_.load.empty()) load(learner);
    if (team_.size() > 1)
      learner.optimizer.for_each([&](auto& each) { lp::distribute(each, team_); });
    if (!chosen_.report.empty()) watchers_ = learner.optimizer.watch(precision);

    const double step_ms = train(learner, precision);
    const auto peak_bytes = static_cast<std::int64_t>(lp::buffers_in_use().peak_bytes);
    if (chosen_.fp8_infer) freeze_to_fp8(learner);
    save(learner);
    const double tokens_per_second =
        step_ms > 0 ? 1000 * static_cast<double>(chosen_.batch_size * context) / step_ms : 0;
    return {precision,
            {{"train_loss", "loss", at_.mean_loss, 3},
             {"validation_loss", "validation",
              validation_loss(learner, nn::phase::evaluation, 2048), 3},
             {"step_ms", "ms/step", step_ms},
             {"tokens_per_second", "tokens/s", tokens_per_second, 0},
             {"peak_bytes", "peak MB", peak_bytes, 1, 1e6},
             {"saved_bytes_per_sequence", "", saved_per_sequence},
             {"largest_batch", "batch in " + std::to_string(chosen_.memory_budget_mb) + " MB",
              largest_batch},
             {"skipped_steps", "skipped", learner.optimizer.primary.skipped_steps()}},
            watchers_,
            data_.spelled(learner.write(data_.training()[0], chosen_.sample))};
  }

  // An epoch is as many passages as cover the text, though they are drawn at random.
  double train(auto& learner, const std::string& label) {
    const std::int64_t per_epoch =
        std::max<std::int64_t>(std::ssize(data_.training()) / context / chosen_.batch_size, 1);
    const std::int64_t end =
        std::min(chosen_.epochs * per_epoch, chosen_.steps > 0 ? chosen_.steps : INT32_MAX);
    step_clock clock(label, end - at_.steps, team_.rank() == 0);
    while (at_.steps < end) {
      clock.time([&] { return step(learner); });
      if (at_.steps % per_epoch != 0) continue;
      at_.end_epoch();
      if (at_.steps < end) save(learner);
    }
    return clock.median_ms();
  }

  float step(auto& learner) {
    const std::int64_t size = chosen_.batch_size;
    const auto starts = static_cast<std::uint64_t>(std::ssize(data_.training()) - context);
    batch_.clear();
    for (std::int64_t i = size * team_.rank() / team_.size();
         i < size * (team_.rank() + 1) / team_.size(); ++i) {
      const auto random = lp::random_bits(
          {.seed = learner.optimizer.primary.seed(), .step = at_.steps + 1, .index = i});
      batch_.push_back(data_.training().subspan(random * starts >> 32U, context + 1));
    }
    const float weight = team_.weight_of(std::ssize(batch_), size);
    learner.predict(batch_, nn::phase::training);
    learner.find_gradients(weight * chosen_.loss_weight);
    if (!watchers_.empty()) learner.model.show_to(watchers_[0]);
    learner.update(at_.steps);
    return at_.end_step(size, team_.mean(weight * learner.loss.value()));
  }

  // Over passages that lie end to end, or over `most` that are spread evenly.
  double validation_loss(auto& learner, nn::phase phase, std::int64_t most) {
    const std::int64_t all = (std::ssize(data_.validation()) - 1) / context;
    const std::int64_t count = std::min(all, most);
    double sum = 0;
    for (std::int64_t first = 0; first < count; first += chosen_.batch_size) {
      batch_.clear();
      for (std::int64_t i = first; i < std::min(first + chosen_.batch_size, count); ++i) {
        batch_.push_back(data_.validation().subspan(
            static_cast<std::size_t>(i * all / count * context), context + 1));
      }
      learner.predict(batch_, phase);
      sum += double{learner.loss.value()} * static_cast<double>(batch_.size());
    }
    return sum / static_cast<double>(count);
  }

  void freeze_to_fp8(auto& learner) {
    for_each_fp8_layer(learner.model, [](auto& layer) { layer.thaw(); });
    validation_loss(learner, nn::phase::calibration, 64);
    for_each_fp8_layer(learner.model, [](auto& layer) { layer.freeze_to_fp8(); });
  }

  struct memory_use {
    std::int64_t saved_per_sequence;  // by the forward pass
    std::int64_t largest_batch;
  };

  // Memory grows by the same for each further sequence, so two steps tell it for any batch.
  template <class Rule>
  memory_use measure_memory() const {
    // Beyond so many, attention's scratch does not grow.
    const auto some = 4 * static_cast<std::size_t>(lp::parallel{chosen_.threads}.concurrency());
    const auto in_use = [] { return static_cast<std::int64_t>(lp::buffers_in_use().bytes); };
    language_learner<P, Rule, Exec> probe(std::ssize(data_.alphabet()), chosen_, exec_);
    const auto after_forward_and_step = [&](std::size_t sequences) {
      probe.predict(passages(sequences, data_.training().first(context + 1)), nn::phase::training);
      const std::int64_t after_forward = in_use();
      probe.find_gradients(1);
      probe.update(0);
      return std::pair(after_forward, in_use());
    };
    const std::int64_t for_some = after_forward_and_step(some).second;
    const auto [with_more_saved, for_more] = after_forward_and_step(some + 1);
    const std::int64_t spare = chosen_.memory_budget_mb * 1'000'000 - for_some;
    const auto further = static_cast<std::int64_t>(
        std::floor(static_cast<double>(spare) / static_cast<double>(for_more - for_some)));
    return {with_more_saved - for_some,
            std::max<std::int64_t>(static_cast<std::int64_t>(some) + further, 0)};
  }

  // A model means nothing under another alphabet, even one of the same size.
  void load(auto& learner) {
    std::u32string alphabet = data_.alphabet();
    const auto shape = stored_shape(chosen_.load, "alphabet");
    const bool has_size = shape == std::vector{std::ssize(alphabet)};
    if (has_size)
      examples::load(chosen_.load,
                     contents{[&](auto& state) { state.add(lp::named("alphabet", alphabet)); }});
    if (shape && (!has_size || alphabet != data_.alphabet())) {
      throw std::runtime_error(chosen_.load + " was trained on a text with other characters");
    }
    const bool is_from_0_1 = stored_shape(chosen_.load, "letters.weight").has_value();
    resume(chosen_, at_, contents{[&](auto& state) {
             is_from_0_1 ? state.add(lp::renamed(name_in_0_1, learner)) : state.add(learner);
           }});
  }

  void save(const auto& learner) const {
    if (chosen_.save.empty() || team_.rank() != 0) return;
    examples::save(chosen_.save, contents{[&](auto& state) {
                     state.add(at_, learner, lp::named("alphabet", data_.alphabet()));
                   }});
  }

  const text& data_;
  const settings& chosen_;
  const ranks& team_;
  Exec exec_;
  position at_;
  passages batch_;
  std::vector<lp::diagnostics> watchers_;
};

struct charlm : over_presets {
  static constexpr const char* name = "charlm";
  static constexpr const char* summary = "Trains a character transformer under each preset.";
  static settings defaults() {
    return {
        .data = OWN_HEADERS, .epochs = 2000, .steps = 2000, .batch_size = 12, .optimizer = "adamw"};
  }

  using data = text;
  template <class P, class Exec>
  using run = text_run<P, Exec>;
};

}  // namespace examples
