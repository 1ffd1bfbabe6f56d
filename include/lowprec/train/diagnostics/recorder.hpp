// Measures an optimizer's steps, and other arrays, into a run's record.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/train/diagnostics/kernels.hpp"
#include "lowprec/train/diagnostics/product_errors.hpp"
#include "lowprec/train/optimizer/typed_core.hpp"

namespace lowprec {

struct diagnostics_settings {
  std::string name = {};  ///< Of the run, for the report.
  /// Arrays are measured in the first `every` steps, then in each `every`th, and after a skip.
  extent every = 10;
};

namespace detail {

// How to measure arrays of one element type.
template <class Exec>
struct array_probe {
  format_range format;
  exponent_histogram (*histogram)(const Exec&, const void*, index_t);

  template <class T>
  static array_probe of() {
    return {format_range::of<T>(), histogram_of<T, Exec>};
  }
};

// And an optimizer's tensors of one type.
template <class Exec>
struct tensor_probe {
  array_probe<Exec> weights;
  array_probe<Exec> gradient;
  bool is_updated_directly;
  buffer<update_tally, Exec> (*dry_run)(optimizer_core<Exec>&, tensor_run);

  template <class Core, class Types>
  static tensor_probe of() {
    return {
        array_probe<Exec>::template of<typename Types::weight>(),
        array_probe<Exec>::template of<typename Types::gradient>(),
        std::same_as<typename Types::storage::update, direct_update> &&
            sizeof(typename Types::weight) < sizeof(float),
        dry_run_of<typename Core::rule_core, typename Types::storage, typename Types::gradient>};
  }

  template <class Core, class Storage, class Gradient>
  static buffer<update_tally, Exec> dry_run_of(optimizer_core<Exec>& core, tensor_run run) {
    auto pass = static_cast<Core&>(core).template pass<Storage, Gradient>(run);
    buffer<update_tally, Exec> tallies(pass.work.count, core.exec);
    launch(core.exec, pass.work.count, pass.work.mean_size,
           dry_run_kernel<decltype(pass)>{pass, tallies.data()});
    return tallies;
  }
};

// What copies of one `diagnostics` share.
struct recording {
  diagnostics_settings settings;
  run_record run{};
  bool is_watching = false;
  std::map<std::string, std::size_t> places{};  // in `run.arrays`, by role and name
  index_t first_overflow = -1;                  // among the arrays observed since the last step
  bool follows_skip = false;

  bool is_measuring() const {
    return run.steps < settings.every || run.steps % settings.every == 0 || follows_skip;
  }

  // Takes what a layer has measured, and says whether it is to do so in the next step.
  LOWPREC_DETAIL_ON_DEMAND
  void take_errors(const std::string& name, error_samples& samples) {
    using sample = error_samples::sample;
    auto layer = std::find_if(run.layers.begin(), run.layers.end(),
                              [&](const auto& each) { return each.name == name; });
    for (std::size_t i = 0; i < 3; ++i) {
      const sample& taken = samples.by_product[i];
      const bool has_error =
          samples.are_wanted && (taken.state == sample::measured || taken.state == sample::kept);
      if (layer == run.layers.end()) {
        if (!has_error && !taken.is_guarded) continue;
        layer = run.layers.insert(layer, {name});
      }
      layer->guarded[i] = taken.is_guarded;
      // What a product cost before it left the policy's arithmetic is past.
      if (taken.is_guarded || (has_error && taken.state == sample::kept)) layer->errors[i] = {};
      if (has_error) layer->errors[i].add(taken.error);
    }
    samples = error_samples();
    samples.are_wanted = run.steps % settings.every == 0;
  }

  static std::string key(std::string_view name, array_role role) { return text_of(role, name); }
};

template <class Exec>
class recorder {
 public:
  recorder(recording& shared, const Exec& exec) : shared_(shared), run_(shared.run), exec_(exec) {}

  void observe(std::string_view name, const array_probe<Exec>& probe, const void* values,
               index_t size);

  // Between the decision and the update. `probes` are for the policy's types and for floats.
  void record_step(optimizer_core<Exec>& step, const tensor_probe<Exec> (&probes)[2]);

 private:
  std::size_t place_of(std::string_view name, array_role role);
  array_statistics& of(const tensor_record& tensor, array_role role) {
    return run_.arrays[place_of(tensor.name, role)];
  }
  // Returns whether all values are finite.
  bool measure(array_statistics& subject, const array_probe<Exec>& probe, const void* values,
               index_t size);
  void measure_updates(optimizer_core<Exec>& step, const tensor_probe<Exec> (&probes)[2]);
  index_t blame(const optimizer_core<Exec>& step);

  template <class T>
  static std::vector<T> on_host(const buffer<T, Exec>& memory, index_t count) {
    std::vector<T> values(static_cast<std::size_t>(count));
    memory.copy_to(values.data(), count);
    return values;
  }

  recording& shared_;
  run_record& run_;
  const Exec& exec_;
};

template <class Exec>
void recorder<Exec>::observe(std::string_view name, const array_probe<Exec>& probe,
                             const void* values, index_t size) {
  const std::size_t place = place_of(name, array_role::observed);
  if (!measure(run_.arrays[place], probe, values, size) && shared_.first_overflow < 0)
    shared_.first_overflow = static_cast<index_t>(place);
}

template <class Exec>
void recorder<Exec>::record_step(optimizer_core<Exec>& step,
                                 const tensor_probe<Exec> (&probes)[2]) {
  const step_decision decided = fetch(exec_, step.latest());
  // Precision is not to blame for a wrong setting, and the step's report names it.
  if (!decided.applied() && decided.culprit >= bad_lr) return;
  for (const tensor_record& each : step.tensors) {
    if (!shared_.is_measuring() && decided.applied()) break;
    const tensor_probe<Exec>& probe = probes[each.is_float ? 1 : 0];
    measure(of(each, array_role::weights), probe.weights, each.weights, each.size);
    measure(of(each, array_role::gradient), probe.gradient, each.gradient,
            each.is_active && each.has_gradient ? each.size : 0);
    of(each, array_role::weights).is_updated_directly = probe.is_updated_directly;
  }
  if (shared_.is_measuring() && decided.applied()) measure_updates(step, probes);

  period now{1, 0, decided.loss_scale, decided.grad_norm};
  if (!decided.applied()) {
    now = {1, 1, decided.loss_scale, 0,
           shared_.first_overflow >= 0 ? shared_.first_overflow : blame(step)};
    if (now.culprit >= 0) ++run_.arrays[static_cast<std::size_t>(now.culprit)].overflows;
  }
  run_.add_step(now, decided.at_floor);
  shared_.follows_skip = !decided.applied();
  shared_.first_overflow = -1;
}

template <class Exec>
std::size_t recorder<Exec>::place_of(std::string_view name, array_role role) {
  std::string key = recording::key(name, role);
  if (const auto found = shared_.places.find(key); found != shared_.places.end())
    return found->second;
  run_.arrays.push_back({std::string(name), role, {}});
  return shared_.places.emplace(std::move(key), run_.arrays.size() - 1).first->second;
}

template <class Exec>
bool recorder<Exec>::measure(array_statistics& subject, const array_probe<Exec>& probe,
                             const void* values, index_t size) {
  subject.format = probe.format;
  const exponent_histogram found = probe.histogram(exec_, values, size);
  subject.histogram += found;
  if (found.non_finite > 0) return false;
  if (size > 0) subject.underflow.add(underflow_share(found, subject.format));
  subject.latest_exponent = top_exponent(found);
  return true;
}

template <class Exec>
void recorder<Exec>::measure_updates(optimizer_core<Exec>& step,
                                     const tensor_probe<Exec> (&probes)[2]) {
  std::vector<double> intended(step.tensors.size());
  std::vector<double> lost(step.tensors.size());
  step.for_each_update_run([&](tensor_run run, const tensor_record& first) {
    const buffer<update_tally, Exec> tallies = probes[first.is_float ? 1 : 0].dry_run(step, run);
    for (const update_tally& each : on_host(tallies, tallies.size())) {
      intended[each.tensor] += double{each.intended};
      lost[each.tensor] += double{each.lost};
    }
  });
  for (const tensor_record& each : step.tensors) {
    if (intended[each.number] > 0)
      of(each, array_role::weights).lost_updates.add(lost[each.number] / intended[each.number]);
  }
}

// An overflow spreads from its layer back to the first, so it began at the last tensor that has it.
// If all of several have it, it came from the loss, and none is to blame.
template <class Exec>
index_t recorder<Exec>::blame(const optimizer_core<Exec>& step) {
  std::vector<char> overflowed(step.tensors.size());
  for (const gradient_summary& each : on_host(step.summaries, step.summary_count)) {
    if (each.culprit != no_culprit) overflowed[each.culprit] = 1;
  }
  const tensor_record* last = nullptr;
  index_t hit = 0;
  index_t spared = 0;
  for (const tensor_record& each : step.tensors) {
    if (overflowed[each.number] != 0) last = &each, ++hit;
    if (overflowed[each.number] == 0 && each.is_active && each.size > 0) ++spared;
  }
  if (last == nullptr || (spared == 0 && hit > 1)) return -1;
  return static_cast<index_t>(place_of(last->name, array_role::gradient));
}

}  // namespace detail
}  // namespace lowprec
