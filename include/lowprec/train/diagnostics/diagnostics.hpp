// Watches an optimizer's steps, and any other arrays that it is shown.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/train/diagnostics/findings.hpp"
#include "lowprec/train/diagnostics/kernels.hpp"
#include "lowprec/train/diagnostics/stored.hpp"
#include "lowprec/train/optimizer/optimizer.hpp"

namespace lowprec {

struct diagnostics_settings {
  std::string name = {};  ///< Of the run, for the report.
  /// Arrays are measured in the first `every` steps, then in each `every`th, and after a skip.
  extent every = 10;
};

namespace detail {

class recorder {
 public:
  diagnostics_settings settings;
  run_record run;
  bool is_watching = false;

  bool is_measuring() const {
    return run.steps < settings.every || run.steps % settings.every == 0 || follows_skip_;
  }

  template <class T, class Exec>
  void observe(const Exec& exec, std::string_view name, const T* values, index_t size) {
    const std::size_t place = place_of<T>(name, array_role::observed);
    if (!measure(exec, place, values, size) && first_overflow_ < 0) {
      first_overflow_ = static_cast<index_t>(place);
    }
  }

  // Between the decision and the update.
  template <class Core>
  void record_step(Core& step) {
    const step_decision decided = fetch(step.exec, step.latest());
    // Precision is not to blame for a wrong setting, and the step's report names it.
    if (!decided.applied() && decided.culprit >= bad_rate) return;
    if (is_measuring() || !decided.applied()) measure_tensors(step);
    if (is_measuring() && decided.applied()) measure_updates(step);

    period now{1, 0, decided.loss_scale, decided.grad_norm};
    if (!decided.applied()) {
      now = {1, 1, decided.loss_scale, 0, first_overflow_ >= 0 ? first_overflow_ : blame(step)};
      if (now.culprit >= 0) ++run.arrays[static_cast<std::size_t>(now.culprit)].overflows;
    }
    run.add_step(now, decided.at_floor);
    follows_skip_ = !decided.applied();
    first_overflow_ = -1;
  }

  void index_arrays() {
    places_.clear();
    for (std::size_t i = 0; i < run.arrays.size(); ++i) {
      places_[{run.arrays[i].name, run.arrays[i].role}] = i;
    }
    first_overflow_ = -1;
  }

 private:
  template <class T>
  std::size_t place_of(std::string_view name, array_role role) {
    auto found = places_.find({std::string(name), role});
    if (found == places_.end()) {
      run.arrays.push_back({std::string(name), role, {}});
      found = places_.try_emplace({std::string(name), role}, run.arrays.size() - 1).first;
    }
    run.arrays[found->second].format = format_range::of<T>();
    return found->second;
  }

  // Returns whether all values are finite.
  template <class T, class Exec>
  bool measure(const Exec& exec, std::size_t place, const T* values, index_t size) {
    array_statistics& subject = run.arrays[place];
    const exponent_histogram found = histogram_of(exec, values, size);
    subject.histogram += found;
    if (found.non_finite > 0) return false;
    if (size > 0) subject.underflow.add(underflow_share(found, subject.format));
    subject.latest_exponent = top_exponent(found);
    return true;
  }

  template <class Core>
  void measure_tensors(Core& step) {
    for (const tensor_record& each : step.tensors) {
      step.visit_types(each, [&]<class Types>(Types) {
        const auto measure_as = [&]<class T>(array_role role, const T* values, index_t size) {
          measure(step.exec, place_of<T>(each.name, role), values, size);
        };
        measure_as(array_role::weights, static_cast<const typename Types::weight*>(each.weights),
                   each.size);
        measure_as(array_role::gradient,
                   static_cast<const typename Types::gradient*>(each.gradient),
                   each.is_active ? each.size : 0);
        of(each, array_role::weights).is_updated_directly =
            std::same_as<typename Types::storage::update, direct_update> &&
            sizeof(typename Types::weight) < sizeof(float);
      });
    }
  }

  template <class Core>
  void measure_updates(Core& step) {
    std::vector<std::pair<double, double>> sums(step.tensors.size());  // intended, and lost
    step.for_each_update_run([&](tensor_run tensors, const tensor_record& first) {
      step.visit_types(first, [&]<class Types>(Types) {
        auto pass = step.template pass<typename Types::storage, typename Types::gradient>(tensors);
        buffer<update_tally, decltype(step.exec)> tallies(pass.work.count, step.exec);
        launch(step.exec, pass.work.count, pass.work.mean_size,
               dry_run_kernel<decltype(pass)>{pass, tallies.data()});
        for (const update_tally& each : on_host(tallies, tallies.size())) {
          sums[each.tensor].first += double{each.intended};
          sums[each.tensor].second += double{each.lost};
        }
      });
    });
    for (const tensor_record& each : step.tensors) {
      const auto [intended, lost] = sums[each.number];
      if (intended > 0) of(each, array_role::weights).lost_updates.add(lost / intended);
    }
  }

  // An overflow spreads from its layer back to the first, so it began at the last tensor that has
  // it. If all of several have it, it came from the loss, and none is to blame.
  template <class Core>
  index_t blame(Core& step) {
    std::vector<bool> overflowed(step.tensors.size());
    for (const gradient_summary& each : on_host(step.summaries, step.summary_count)) {
      if (each.culprit != no_culprit) overflowed[each.culprit] = true;
    }
    const tensor_record* last = nullptr;
    index_t spared = 0;
    for (const tensor_record& each : step.tensors) {
      if (overflowed[each.number]) last = &each;
      if (!overflowed[each.number] && each.is_active && each.size > 0) ++spared;
    }
    if (last == nullptr || (spared == 0 && std::ranges::count(overflowed, true) > 1)) return -1;
    return &of(*last, array_role::gradient) - run.arrays.data();
  }

  array_statistics& of(const tensor_record& tensor, array_role role) {
    return run.arrays[places_.at({tensor.name, role})];
  }

  template <class T, class Exec>
  static std::vector<T> on_host(const buffer<T, Exec>& memory, index_t count) {
    std::vector<T> values(static_cast<std::size_t>(count));
    memory.copy_to(values.data(), count);
    return values;
  }

  std::map<std::pair<std::string, array_role>, std::size_t> places_;
  index_t first_overflow_ = -1;  // among the arrays observed since the last step
  bool follows_skip_ = false;
};

}  // namespace detail

/// Finds out what precision is costing a run, without changing a bit of it. A watched step waits
/// for the executor. Copies are the same record.
class diagnostics {
 public:
  explicit diagnostics(const diagnostics_settings& settings = {}) {
    detail::check_at_least("diagnostics", "every", settings.every, 1);
    self_->settings = settings;
  }

  /// Records each step from now on. Add tensors in the order of the forward pass.
  template <class P, class Rule, class Exec>
  void watch(optimizer<P, Rule, Exec>& watched) {
    auto& step = detail::optimizer_access::core_of(watched);
    if (self_->is_watching)
      detail::fail("diagnostics::watch", "each optimizer needs its own diagnostics");
    if (step.observe) detail::fail("diagnostics::watch", "the optimizer is already watched");
    self_->is_watching = true;
    self_->run.scaler_adapts = !std::derived_from<typename P::scaler, detail::fixed_scale>;
    step.observe = [self = self_, &step] { self->record_step(step); };
  }

  /// Measures any contiguous array, before the step that it belongs to. Of those that are not
  /// finite, the first is blamed for a skip, so observe them in the order that they were computed.
  template <class Exec, class T, std::size_t Rank>
  void observe(const Exec& exec, std::string_view name, const array_view<T, Rank>& values) {
    detail::check_element_types<std::remove_const_t<T>>();
    detail::check_contiguous("diagnostics::observe", name, values);
    detail::check_reach("diagnostics::observe", exec, name, values);
    if (values.size() == 0 || !self_->is_measuring()) return;
    self_->observe<std::remove_const_t<T>>(exec, name, values.data(), values.size());
  }

  /// Observes "NAME.output" of layers in forward order, and then "NAME.input_gradient" backwards.
  /// Of a module such as a `sequential`, it takes the layers that have parameters.
  template <class... Layers>
  void observe_layers(const Layers&... layers) {
    if (!self_->is_measuring()) return;
    std::vector<std::function<void()>> backwards;
    const auto take = [&](const auto& layer) {
      observe(layer.executor(), layer.name() + ".output", layer.output());
      backwards.emplace_back([&] {
        observe(layer.executor(), layer.name() + ".input_gradient", layer.input_gradient());
      });
    };
    const auto take_all = [&](const auto& given) {
      if constexpr (requires { given.output(); }) {
        take(given);
      } else {
        given.for_each_layer([&](const auto& layer) {
          if constexpr (requires { layer.output(), layer.has_parts(); }) {
            if (layer.has_parts()) take(layer);
          }
        });
      }
    };
    (take_all(layers), ...);
    for (auto look = backwards.rbegin(); look != backwards.rend(); ++look) (*look)();
  }

  /// What went wrong, if anything, with causes before their effects.
  std::vector<finding> findings() const { return detail::examiner(self_->run).findings(); }

  const std::string& name() const { return self_->settings.name; }
  const std::vector<array_statistics>& arrays() const { return self_->run.arrays; }
  /// At most 1,024 periods that cover every step.
  const std::vector<period>& history() const { return self_->run.history; }

  void list_state(state_list& state) {
    detail::stored_record::list(state.table(), self_->run,
                                [self = self_] { self->index_arrays(); });
  }

 private:
  std::shared_ptr<detail::recorder> self_ = std::make_shared<detail::recorder>();
};

}  // namespace lowprec
