// All that an optimizer holds, and the phases of its step.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/train/statistics.hpp"
#include "lowprec/train/tensor_set.hpp"

namespace lowprec::detail {

// What the tensors of one type do in a step.
struct step_part {
  virtual ~step_part() = default;
  virtual void prepare(bool needs_sums) = 0;
  virtual index_t inspect(gradient_summary* summaries) = 0;  // returns how many it wrote
  virtual void gather() = 0;
  virtual void update() = 0;
};

// What data parallelism adds to a step.
struct step_replicas {
  virtual ~step_replicas() = default;
  virtual void check_equal(float clip_norm) = 0;  // throws on every rank, or on none
  virtual void exchange() = 0;
  virtual std::size_t bytes() const = 0;
};

template <class P, class Rule, class Exec>
struct stepper {
  using scaler_type = scaler_core<typename P::scaler, Exec>;
  static constexpr bool has_narrow_tensors =
      !std::same_as<typename P::weight, float> || !std::same_as<typename P::gradient, float>;

  Exec exec;
  Rule rule;
  std::shared_ptr<scaler_type> scaler;
  bool owns_scaler;
  std::uint64_t seed = 0;
  const float* lr = nullptr;
  std::deque<group_settings> groups{1};
  tensor_registry tensors{};
  bool has_micro_batches = false;
  std::uint64_t step_calls = 0;
  std::uint64_t edits = 0;  // of the state, other than by steps
  tensor_set<P, typename P::weight, typename P::gradient, Rule, Exec> narrow{exec};
  tensor_set<P, float, float, Rule, Exec> floats{exec};
  statistics_set<Exec> statistics{exec};
  std::unique_ptr<step_part> parts[2]{};  // of those two sets, once they have a tensor

  buffer<progress<Rule>, Exec> state = cell(exec, progress<Rule>{});
  buffer<gradient_summary, Exec> summaries{0, exec};
  index_t summary_count = 0;
  // For a joint step that this one leads.
  buffer<joint_summary, Exec> joint{1, exec};
  std::vector<const tensor_registry*> suspects{&tensors};

  // Set by those who ask for them, so that other programs compile none of their kernels.
  std::unique_ptr<step_replicas> replicas{};
  std::function<void()> find_unaccumulated{};
  std::function<void()> observe{};

  template <class F>
  void for_each_set(const F& f) {
    if constexpr (has_narrow_tensors) f(narrow);
    f(floats);
  }

  template <class F>
  void with_set_of(const tensor_record& tensor, const F& f) {
    if constexpr (has_narrow_tensors) {
      if (!tensor.is_float) return f(narrow);
    }
    f(floats);
  }

  // f(set, job, run) for each launch of the update.
  template <class F>
  void for_each_job(const F& f) {
    for_each_set([&](auto& set) {
      for_each_job_of(set, [&](const auto& job, tensor_run run) { f(set, job, run); });
    });
  }

  // The set for a tensor that is about to be added. Only this compiles the set's part in a step.
  template <bool IsFloat>
  auto& open_set() {
    const auto opened = [&]<class Set>(Set& set, auto& part) -> Set& {
      if (!part) part = std::make_unique<part_of<Set>>(*this, set);
      return set;
    };
    if constexpr (IsFloat) {
      return opened(floats, parts[1]);
    } else {
      return opened(narrow, parts[0]);
    }
  }

  bool is_frozen(const tensor_record& tensor) const {
    return tensor.frozen || groups[static_cast<std::size_t>(tensor.group)].frozen;
  }

  const verdict* latest() const { return &state.data()->latest; }

  step_faults* faults() { return &state.data()->faults; }

  void check_alive(std::string_view operation) const {
    for (const tensor_record& each : tensors) each.check_alive(operation);
  }

  // `found` is what `find_unaccumulated` left, on this rank or another.
  void check_accumulated(float found) {
    if (found == 0) return;
    const step_faults none;
    backend<Exec>::copy(exec, faults(), &none, sizeof none);
    fail("optimizer::step", "the gradient of '", tensors[static_cast<std::size_t>(found) - 1].name,
         "' changed after the last accumulate, and would be lost; accumulate every micro-batch");
  }

  void prepare(bool needs_sums) {
    for_each_part([&](step_part& part) { part.prepare(needs_sums); });
    statistics.prepare();
  }

  void accumulate(float weight) {
    check_alive("optimizer::accumulate");
    for (tensor_record& each : tensors) each.takes_part = !is_frozen(each) && !each.lacks_gradient;
    prepare(true);
    find_unaccumulated = [this] {
      for_each_set([&](auto& set) { set.find_unaccumulated(&faults()->unaccumulated); });
    };
    for_each_set([&](auto& set) { set.accumulate(weight, scaler->scale()); });
    for (tensor_record& each : tensors) {
      each.has_sum = each.has_sum || each.takes_part;
      each.was_in_last_micro_batch = each.takes_part;
      each.lacks_gradient = false;
    }
    has_micro_batches = true;
  }

  // This and `inspect` write nothing that outlasts the step, so they may throw.
  void begin(float clip_norm) {
    check_alive("optimizer::step");
    for (tensor_record& each : tensors) {
      each.takes_part =
          !is_frozen(each) && !each.lacks_gradient && (each.has_sum || !has_micro_batches);
    }
    prepare(false);
    if (has_micro_batches && find_unaccumulated) find_unaccumulated();
    // First, or a rank that refuses its own settings would leave the others waiting.
    if (replicas) replicas->check_equal(clip_norm);
    if constexpr (backend<Exec>::is_host_memory) check_accumulated(faults()->unaccumulated);
    if (lane::is_nan(clip_norm) || clip_norm < 0)
      fail("optimizer::step", "clip_norm must be at least 0, not ", clip_norm);
    check_settings(rule);
    for (const group_settings& group : groups) check_group<Rule>(group);
  }

  void inspect() {
    if (replicas) replicas->exchange();
    gradient_summary* const first = summaries.shaped({narrow.chunks() + floats.chunks()}).data();
    summary_count = 0;
    for_each_part([&](step_part& part) { summary_count += part.inspect(first + summary_count); });
  }

  void join(joint_summary* total, std::uint32_t tensors_before, bool is_first) {
    launch(exec, 1, summary_count,
           join_kernel<typename P::scaler>{inputs(), tensors_before, is_first, total});
  }

  // `total` is null in a step alone.
  void finish(float clip_norm, const joint_summary* total) {
    decide(clip_norm, total);
    for_each_part([](step_part& part) { part.gather(); });
    if (observe) observe();
    for_each_part([](step_part& part) { part.update(); });
    statistics.settle(latest());

    for (tensor_record& each : tensors) {
      if (each.takes_part) each.note_write();
      each.lacks_gradient = each.has_sum = false;
    }
    has_micro_batches = false;
    ++step_calls;
  }

  void list_state(state_table& table) {
    check_alive(table.operation());
    for (const tensor_record& each : tensors) {
      with_set_of(each, [&](auto& set) { set.list_state(table, each, scaler->unlisted_scale()); });
    }
    table.after_loading.emplace_back([this] {
      has_micro_batches = std::ranges::any_of(tensors, &tensor_record::has_sum);
      ++edits;
    });
    statistics.list_state(table);
    table.labels[table.prefix + "@rule"] = name_of<Rule>();
    table.add(state_entry::of("@steps", exec, &state.data()->steps).as_count());
    table.add(state_entry::of("@skipped_steps", exec, &state.data()->skipped_steps).as_count());
    table.add(state_entry::of("@seed", host_memory{}, &seed).or_else([] {}));
    scaler->list_state(table);
  }

 private:
  step_inputs<typename P::scaler> inputs() {
    return {.summaries = summaries.data(),
            .count = summary_count,
            .are_unscaled = has_micro_batches && !replicas,
            .lr = lr,
            .faults = faults(),
            .settings = scaler->settings(),
            .scaler = scaler->cell()};
  }

  void decide(float clip_norm, const joint_summary* total) {
    launch(exec, 1, summary_count,
           verdict_kernel<Rule, typename P::scaler>{inputs(), total, clip_norm, rule, owns_scaler,
                                                    state.data()});
  }

  template <class F>
  void for_each_part(const F& f) {
    for (const auto& part : parts) {
      if (part) f(*part);
    }
  }

  template <class Set, class F>
  void for_each_job_of(Set& set, const F& f) {
    const auto rule_of = [&](group_id group) {
      return group_rule<Rule>::of(rule, lr, groups[static_cast<std::size_t>(group)]);
    };
    set.for_each_job(has_micro_batches, rule_of, seed, state.data(), f);
  }

  template <class Set>
  class part_of final : public step_part {
   public:
    part_of(stepper& whole, Set& set) : whole_(whole), set_(set) {}

    void prepare(bool needs_sums) override { set_.prepare(whole_.rule, needs_sums); }

    index_t inspect(gradient_summary* first) override {
      return set_.inspect(whole_.has_micro_batches, first);
    }

    void gather() override {
      whole_.for_each_job_of(set_, [&](const auto& job, tensor_run run) { set_.gather(job, run); });
    }

    void update() override {
      whole_.for_each_job_of(set_, [&](const auto& job, tensor_run run) { set_.apply(job, run); });
      set_.count_missed(whole_.latest());
    }

   private:
    stepper& whole_;
    Set& set_;
  };
};

}  // namespace lowprec::detail
