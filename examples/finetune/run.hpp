// A run of training, with its validation and its outputs. The first rank reports in lines of JSON.
#pragma once

#include <chrono>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

#include "common/attempts.hpp"
#include "finetune/batches.hpp"
#include "finetune/best_model.hpp"
#include "finetune/job.hpp"
#include "finetune/profiling.hpp"
#include "finetune/schedule.hpp"

namespace finetune {

// Linux's count. getrusage would include the parent's.
inline json peak_rss_mib() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> word) return std::stod(word) / 1024;
  }
  return nullptr;
}

// Buffers grow in the first step, and whenever a batch is larger than all before it. By default
// glibc would keep the old ones in its heap, where the larger ones do not fit.
inline void return_freed_buffers() {
#if defined(__GLIBC__)
  mallopt(M_MMAP_THRESHOLD, 128 << 10);  // NOLINT(concurrency-mt-unsafe): there is one thread yet
#endif
}

class run {
 public:
  run(const json& job, const model_config& config, const examples::ranks& team)
      : job_(job),
        layout_{config, job["lora"]},
        team_(team),
        training_(text("tokens"), text("training")),
        validation_(text("tokens"), text("validation")),
        schedule_{job["plan"]["schedule"], job["plan"]["lr"], job["plan"]["warmup"],
                  job["plan"]["steps"]},
        batch_size_(job["samples_in_step"]),
        order_(training_.size()) {
    if (!training_.have_one_length() || job["recompute"]) return_freed_buffers();
    const run_size size = size_of(job, training_, validation_);
    most_kept_ = most_kept_tokens(size);
    learner_ = make_learner(job, layout_, saves_logits(config, size), team);
    learner_->prepare_training(size.uses_muon);
    job["load"].is_null() ? load_given_model(job, layout_, *learner_) : resume();
    if (team.size() > 1) learner_->distribute(team);
    if (size.has_report) watchers_ = learner_->watch(text("precision"));
    if (!job["best"].is_null() && team.rank() == 0) best_.emplace(job, layout_, *learner_);
    team.mean(0);  // Once every rank has opened the job's files, they may be removed.
    tell("ready", json::object());
  }

  void train_and_save() {
    const std::int64_t first_step = steps_;
    if (validate()) tell_samples("before");
    while (steps_ < job_["steps"] && !is_stopping()) {
      profiling_.run([this] { step(); });
      if (is_validation_due()) validate();
      if (steps_ < job_["steps"]) save_if_due();
    }
    if (team_.rank() == 0) finish(steps_ > first_step);
  }

 private:
  using clock = std::chrono::steady_clock;

  std::string text(const char* key) const { return job_[key]; }

  void tell(const char* event, json details) const {
    details["event"] = event;
    if (team_.rank() == 0) std::cout << details << std::endl;
  }

  void tell_samples(const char* when) {
    if (team_.rank() != 0) return;
    tell(when,
         {{"step", steps_of_weights_}, {"loss", loss_}, {"written", generate(job_, *learner_)}});
  }

  // A signal would end the ranks before they could save, so Ctrl-C comes as a file.
  bool is_stopping() {
    has_stopped_ = has_stopped_ || team_.mean(std::filesystem::exists(text("stop")) ? 1 : 0) > 0;
    return has_stopped_;
  }

  // This rank's share of a batch, with the weights that make the ranks' mean the batch's loss.
  std::vector<micro_batch> share_of(const samples& data, const sample_list& all) const {
    const int count = team_.size() * job_["micro_batches"].get<int>();
    const std::vector<share> shares = shares_of(all, data.lengths(), count);
    std::vector<micro_batch> own;
    for (int i = team_.rank(); i < count; i += team_.size()) {
      const auto& [chosen, tokens] = shares[static_cast<std::size_t>(i)];
      own.push_back({data.packed(chosen),
                     team_.weight_of(data.counted_labels(chosen), data.counted_labels(all)),
                     tokens > most_kept_});
    }
    return own;
  }

  void step() {
    const auto start = clock::now();
    const sample_list chosen = order_.draw(batch_size_, learner_->seed());
    const std::vector<micro_batch> parts = share_of(training_, chosen);
    const float lr = schedule_.rate_at(steps_);
    const step_outcome own = learner_->step(parts, lr);
    const float loss = team_.mean(own.loss);
    const std::chrono::duration<double, std::milli> time = clock::now() - start;
    steps_of_weights_ = ++steps_;
    is_sound_ = own.is_applied && std::isfinite(loss);
    tell("step", {{"step", steps_},
                  {"loss", loss},
                  {"lr", lr},
                  {"applied", own.is_applied},
                  {"recomputed", std::ranges::any_of(parts, &micro_batch::recomputes)},
                  {"ms", time.count()},
                  {"samples", chosen}});
  }

  bool is_validation_due() const {
    const std::int64_t interval = job_["plan"]["validate_every"];
    return steps_ == job_["steps"] || (interval > 0 && steps_ % interval == 0);
  }

  // Returns false if the run was stopped first.
  bool validate() {
    double sum = 0;
    double labels = 0;
    for (std::size_t first = 0; first < validation_.size(); first += batch_size_) {
      if (is_stopping()) return false;
      const sample_list chosen = batch_from(first, batch_size_, validation_.size());
      float own = 0;
      for (const micro_batch& each : share_of(validation_, chosen)) {
        if (each.weight > 0 || team_.size() > 1)
          own += each.weight * learner_->loss(each.sequences);
      }
      const auto counted = static_cast<double>(validation_.counted_labels(chosen));
      sum += counted * double{team_.mean(own)};
      labels += counted;
      tell("validating", {{"done", first + chosen.size()}, {"loss", sum / labels}});
    }
    loss_ = sum / labels;
    tell("validated", {{"step", steps_}, {"loss", loss_}});
    // An unbroken run would not have validated at the step from which this one goes on.
    if (best_ && (is_validation_due() || !best_->exists())) {
      examples::attempts own;
      if (!own.make("The best model so far",
                    [&] { best_->consider(steps_, loss_, steps_ >= job_["steps"]); }))
        tell("failed", {{"failures", own.failures()}});
    }
    return true;
  }

  examples::contents state() {
    return {[this](lp::state_list& list) {
      learner_->list_model(list);
      learner_->list_optimizer(list);
      list.add(lp::named("run.steps", steps_), lp::named("run.samples", order_.drawn),
               lp::named("run.fingerprint", fingerprint_));
    }};
  }

  void resume() {
    const lp::load_report report = lp::load(text("load"), state());
    refuse_unused_weights(text("load"), report);
    steps_of_weights_ = steps_;
    tell("resumed", {{"step", steps_}, {"is_exact", report.is_exact()}});
  }

  // resuming.py writes the settings, and reads them before the next run starts.
  void save(const std::string& path) {
    fingerprint_ = job_["fingerprint"];
    const std::string settings = text("settings");
    const std::vector<std::uint8_t> bytes(settings.begin(), settings.end());
    const examples::contents all{
        [&](lp::state_list& list) { list.add(state(), lp::named("run@settings", bytes)); }};
    best_ && best_->exists() ? best_->save_with(path, steps_, all) : lp::save(path, all);
  }

  // Returns the first of these files that could be written, or null.
  json save_to_any(const json& paths, const std::string& output, examples::attempts& writing) {
    for (const json& each : paths) {
      if (writing.make(output, [&] { save(each); })) return each;
    }
    return nullptr;
  }

  void save_if_due() {
    const std::chrono::duration<double> interval(job_["seconds_between_saves"].get<double>());
    if (team_.rank() != 0 || interval.count() == 0 || !is_sound_ ||
        clock::now() - saved_at_ < interval)
      return;
    examples::attempts own;
    const json path = save_to_any(job_["interim_checkpoints"], "A checkpoint", own);
    tell(path.is_null() ? "failed" : "saved", {{"checkpoint", path}, {"failures", own.failures()}});
    saved_at_ = clock::now();
  }

  // Neither an untrained model nor a ruined one replaces what the user has.
  void finish(bool has_trained) {
    const bool saves = has_stopped_ ? has_trained : std::isfinite(loss_);
    json checkpoint;
    if (saves && !job_["save"].is_null())
      checkpoint = save_to_any(json::array({job_["save"]}), "--save", writing_);
    // What was asked for is not all there, so the training is kept wherever there is room.
    const auto rescue = [&] {
      if (saves && has_trained && checkpoint.is_null())
        checkpoint = save_to_any(job_["spare_checkpoints"], "a checkpoint", writing_);
    };
    if (has_stopped_ || !writing_.failures().empty()) rescue();
    if (!has_stopped_) {
      // The last weights are given up here, and those of a long run must not be lost that way.
      const bool was_better =
          !job_["exports"].empty() && best_ && best_->exists() && best_->step() != steps_;
      if (was_better && best_->step() == 0 && saved_at_ != started_at_) rescue();
      if (was_better && (saves || best_->step() > 0)) {
        best_->restore();
        steps_of_weights_ = best_->step(), loss_ = best_->loss();
      }
      if (has_trained || was_better) tell_samples("after");
      if (std::isfinite(loss_) && !writing_.make("--out", [&] { export_all(); })) rescue();
    }
    if (!watchers_.empty())
      writing_.make("--report", [&] { lp::write_report(text("report"), watchers_); });
    tell("end", {{"has_stopped", has_stopped_},
                 {"checkpoint", checkpoint},
                 {"failures", writing_.failures()},
                 {"step", steps_},
                 {"profile", profiling_.result()},
                 {"peak_rss_mib", peak_rss_mib()},
                 {"runs_on", text("device") == "cpu" ? lp::instruction_set() : "gpu"}});
  }

  void export_all() {
    for (const json& each : job_["exports"])
      export_part(each["part"], each["path"], each["dtype"], layout_, *learner_);
  }

  const json& job_;
  hub_layout layout_;
  const examples::ranks& team_;
  samples training_;
  samples validation_;
  schedule schedule_;
  std::size_t batch_size_;
  lp::index_t most_kept_;  // tokens in a micro-batch that does not recompute
  std::unique_ptr<learner> learner_;
  std::optional<best_model> best_;
  std::vector<lp::diagnostics> watchers_;
  profiling profiling_{job_};
  examples::attempts writing_;

  std::int64_t steps_ = 0;
  std::int64_t steps_of_weights_ = 0;  // fewer, once the best weights have been restored
  std::uint32_t fingerprint_ = 0;      // of the samples and the flags that shape the steps
  batch_order order_;
  double loss_ = 0;        // of the latest validation
  bool is_sound_ = false;  // whether the latest step was applied, with a finite loss
  bool has_stopped_ = false;
  clock::time_point started_at_ = clock::now();
  clock::time_point saved_at_ = started_at_;
};

}  // namespace finetune
