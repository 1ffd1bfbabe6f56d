// Gives optimizer_core what depends on types: the rule, the scaler, and the kernels of each tensor.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "lowprec/train/optimizer/accumulation.hpp"
#include "lowprec/train/optimizer/elementwise_update.hpp"
#include "lowprec/train/optimizer/saved_state.hpp"
#include "lowprec/train/optimizer/step.hpp"
#include "lowprec/train/optimizer/whole_tensor_update.hpp"

namespace lowprec::detail {

// It depends only on the type of the moments, so policies that agree in that share their kernels.
template <class State, class Rule, class Exec>
class rule_core : public optimizer_core<Exec> {
  using core = optimizer_core<Exec>;

 public:
  using driver = std::conditional_t<tensor_rule<Rule>, whole_tensor_driver<Rule>,
                                    elementwise_driver<State, Rule>>;

  rule_core(const Exec& executor, const Rule& settings)
      : core(executor),
        rule(settings),
        terms(cell(executor, terms_of<Rule>{})),
        slots_(0, executor) {}

  // A kernel's arguments for one stage over a run of tensors; by default for the final update.
  template <class Storage, class Gradient>
  auto pass(tensor_run run, int stage = driver::stages) const {
    using job = update_job<Storage, Gradient, Rule>;
    return typename driver::template pass<job>{
        {this->weight_slots.data(), this->step_gradients, rule_of(run), this->seed,
         this->state.data(), terms.data()},
        slots_.data(),
        tensor_rule<Rule> ? work_[static_cast<std::size_t>(stage)].of(run) : this->chunks.of(run)};
  }

  template <class Storage, class Gradient>
  static void run_stages([[maybe_unused]] core& erased, [[maybe_unused]] tensor_run run) {
    if constexpr (driver::stages > 0) {
      const auto& self = static_cast<const rule_core&>(erased);
      for (int stage = 0; stage < driver::stages; ++stage) {
        const auto pass = self.template pass<Storage, Gradient>(run, stage);
        launch(self.exec, pass.work.count, pass.work.mean_size,
               stage_kernel<std::remove_const_t<decltype(pass)>>{pass, stage});
        if constexpr (requires { self.rule.after(stage, self.exec, self.host_slots_[0]); }) {
          for (std::size_t i = run.begin; i < run.end; ++i) {
            if (self.order[i]->size > 0)
              pass.job.settings.rule.after(stage, self.exec,
                                           self.host_slots_[self.order[i]->number]);
          }
        }
      }
    }
  }

  template <class Storage, class Gradient>
  static void update(core& erased, tensor_run run) {
    constexpr index_t arrays = 4;  // w, g, m and v: a hint of the cost
    auto pass = static_cast<const rule_core&>(erased).template pass<Storage, Gradient>(run);
    launch(erased.exec, pass.work.count, arrays * pass.work.mean_size,
           update_kernel<decltype(pass)>{pass});
  }

  template <class Storage, class Gradient>
  static const tensor_type<Exec>& type_for() {
    static constexpr tensor_type<Exec> type = [] {
      tensor_type<Exec> made{kind_of<std::remove_pointer_t<decltype(Storage::weights)>>(),
                             sizeof(Gradient),
                             extra_kind::none,
                             0,
                             0,
                             launch_norm<Gradient, Exec>,
                             run_stages<Storage, Gradient>,
                             update<Storage, Gradient>,
                             nullptr};
      if constexpr (Storage::keeps_extra) {
        made.extra = std::same_as<typename Storage::update, kahan> ? extra_kind::compensation
                                                                   : extra_kind::split_master;
        made.extra_bytes = sizeof(typename Storage::extra_type);
        made.transfer = transfer_weights<Storage, Exec>;
      }
      if constexpr (std::same_as<typename Storage::update, master_copy>) {
        made.extra = extra_kind::master;
        made.largest_master = Storage::largest;
      }
      return made;
    }();
    return type;
  }

  Rule rule;
  buffer<terms_of<Rule>, Exec> terms;

 private:
  group_rule<Rule> rule_of(tensor_run run) const {
    return group_rule<Rule>::of(
        rule, this->lr, this->groups[static_cast<std::size_t>(this->order[run.begin]->group)]);
  }

  void check_settings() const override {
    detail::check_settings(rule);
    for (const group_settings& each : this->groups) check_group<Rule>(each);
  }

  bool needs_rule_state() const override { return driver::needs_state(rule); }
  index_t rule_state_bytes(const tensor_record& tensor) const override {
    return driver::state_bytes(tensor);
  }

  LOWPREC_DETAIL_SETUP void build_rule_tables() override {
    if constexpr (tensor_rule<Rule>) {
      for (const tensor_record& each : this->tensors)
        workspace_.shaped({driver::workspace_bytes(each)});
    }
    host_slots_.clear();
    for (const tensor_record& each : this->tensors)
      host_slots_.push_back(
          driver::slot_in(this->buffers[each.number].rule_state.data(), each, workspace_.data()));
    slots_ = copied(this->exec, host_slots_.data(), std::ssize(host_slots_));
    if constexpr (tensor_rule<Rule>) {
      work_.clear();
      for (int stage = 0; stage <= driver::stages; ++stage) {
        work_.emplace_back(this->exec).build(this->order, [&](const tensor_record& each) {
          return driver::work(stage, host_slots_[each.number], each);
        });
      }
    }
  }

  std::size_t rule_table_bytes() const override {
    std::size_t total = slots_.bytes() + workspace_.bytes();
    for (const work_list<Exec>& each : work_) total += each.bytes();
    return total;
  }

  std::vector<typename driver::slot> host_slots_;
  buffer<typename driver::slot, Exec> slots_;
  buffer<std::byte, Exec> workspace_{0, this->exec};
  std::vector<work_list<Exec>> work_;  // of a `tensor_rule`: each stage's, and then the update's
};

// A tensor's types under a policy. It has the policy's, or is float in both arrays.
template <class P, bool IsFloat>
struct tensor_types {
  using weight = std::conditional_t<IsFloat, float, typename P::weight>;
  using gradient = std::conditional_t<IsFloat, float, typename P::gradient>;
  using storage = weight_storage_for<typename P::update, weight>;
};

template <class P, class Rule, class Exec>
class typed_core final
    : public rule_core<std::conditional_t<tensor_rule<Rule>, float, typename P::state>, Rule,
                       Exec> {
  using base = typename typed_core::rule_core;
  using scaler_policy = typename P::scaler;

 public:
  LOWPREC_DETAIL_SETUP typed_core(const Exec& executor, const Rule& settings,
                                  std::shared_ptr<scaler_core<scaler_policy, Exec>> shared)
      : base(executor, settings), scaler(std::move(shared)) {
    this->decide = [this](float clip_norm, const joint_summary* joint_total) {
      launch_decision(clip_norm, joint_total);
    };
  }

  // f(tensor_types)
  template <class F>
  static void visit_types(const tensor_record& tensor, const F& f) {
    tensor.is_float ? f(tensor_types<P, true>{}) : f(tensor_types<P, false>{});
  }

  void accumulate(float weight) {
    this->find_arrays("optimizer::accumulate", array_use::reads_gradients);
    for (tensor_record& each : this->tensors)
      each.is_active = !this->is_frozen(each) && !each.lacks_gradient && each.has_gradient;
    for (const tensor_record& each : this->tensors) each.check_gradient("optimizer::accumulate");
    this->prepare(true);
    this->find_unaccumulated = [this] { compare_with_last_micro_batch(); };
    const auto mode_of = [](const tensor_record& each) {
      return each.has_sum ? accumulate_mode::add : accumulate_mode::copy;
    };
    this->for_each_run(
        [&](const tensor_record& each) { return std::pair(each.is_active, mode_of(each)); },
        [&](tensor_run run, const tensor_record& first) {
          if (!first.is_active) return;
          const work_span work = this->chunks.of(run);
          visit_types(first, [&]<class Types>(Types) {
            launch(this->exec, work.count, work.mean_size,
                   accumulate_kernel<typename Types::gradient, float>{
                       this->raw_gradients(), this->gradient_sums(), work.items, weight,
                       scaler->scale(), mode_of(first)});
          });
        });
    for (tensor_record& each : this->tensors) {
      each.has_sum = each.has_sum || each.is_active;
      each.was_in_last_micro_batch = each.is_active;
      each.lacks_gradient = false;
      each.note_gradient_taken();
    }
    this->has_micro_batches = true;
    if (this->follow_arrays)
      this->follow_arrays("optimizer::accumulate", array_use::has_accumulated);
  }

  // Adds this optimizer's gradients to a joint step's total.
  void join(joint_summary* total, std::uint32_t tensors_before, bool is_first) {
    launch(this->exec, 1, this->summary_count,
           join_kernel<scaler_policy>{inputs(), tensors_before, is_first, total});
  }

  LOWPREC_DETAIL_SETUP void list_state(state_table& table) {
    this->list_tensors(table, {base::driver::is_in_file, base::driver::template list_state<Exec>},
                       scaler->unlisted_scale());
    table.add_setting("@rule", {std::string(name_of<Rule>())});
    scaler->list_state(table);
  }

  std::shared_ptr<scaler_core<scaler_policy, Exec>> scaler;
  bool owns_scaler = false;

 private:
  step_inputs<scaler_policy> inputs() {
    return {.summaries = this->summaries.data(),
            .count = this->summary_count,
            .are_unscaled = this->step_gradients.are_sums,
            .lr = this->lr,
            .faults = this->faults(),
            .settings = scaler->settings(),
            .scaler = scaler->cell()};
  }

  void launch_decision(float clip_norm, const joint_summary* joint_total) {
    launch(
        this->exec, 1, this->summary_count,
        decision_kernel<Rule, scaler_policy>{inputs(), joint_total, clip_norm, this->rule,
                                             owns_scaler, this->state.data(), this->terms.data()});
  }

  void compare_with_last_micro_batch() {
    const auto is_checked = [](const tensor_record& each) {
      return each.is_active && each.was_in_last_micro_batch && each.has_gradient;
    };
    this->for_each_run(is_checked, [&](tensor_run run, const tensor_record& first) {
      if (!is_checked(first)) return;
      const work_span work = this->chunks.of(run);
      visit_types(first, [&]<class Types>(Types) {
        launch(this->exec, work.count, work.mean_size,
               unaccumulated_kernel<typename Types::gradient>{this->raw_gradients(),
                                                              this->sum_slots.data(), work.items,
                                                              &this->faults()->unaccumulated});
      });
    });
  }
};

}  // namespace lowprec::detail
