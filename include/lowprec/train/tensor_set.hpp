// An optimizer's tensors of one type, with all that it owns for them.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/train/adafactor_state.hpp"
#include "lowprec/train/elementwise_state.hpp"
#include "lowprec/train/kept_tensor.hpp"

namespace lowprec::detail {

template <class P, class Weight, class Gradient, class Rule, class Exec>
class tensor_set {
  using kept = weights_under<typename P::update, Weight>;
  using rule_state = std::conditional_t<std::same_as<Rule, adafactor>, adafactor_state<Exec>,
                                        elementwise_state<typename P::state, Rule, Exec>>;

 public:
  using gradient = Gradient;
  using update = typename kept::update;
  using job = update_job<kept, Gradient, Rule>;

  explicit tensor_set(const Exec& exec)
      : exec_(exec),
        rule_state_(exec),
        chunks_(exec),
        weights_(0, exec),
        gradients_(0, exec),
        sums_(0, exec),
        missed_steps_(0, exec) {}

  index_t chunks() const { return chunks_.size(); }

  launch_order order() const { return order_; }
  work_span all_chunks() const {
    return order_.empty() ? work_span{} : chunks_.of({0, order_.size()});
  }
  const weight_slot<kept>* weight_slots() const { return weights_.data(); }
  const Weight* weights_of(const tensor_record& record) const {
    return tensors_[record.place].weights;
  }
  const Gradient* gradients_of(const tensor_record& record) const {
    return tensors_[record.place].gradients;
  }

  void add(tensor_record& record, Weight* weights, const Gradient* gradients,
           std::int64_t missed_steps, bool needs_state) {
    record.place = tensors_.size();
    tensor added{
        &record,
        weights,
        gradients,
        buffer<typename kept::extra_type, Exec>(kept::keeps_extra ? record.size : 0, exec_),
        {record, exec_},
        buffer<float, Exec>(0, exec_),
        cell(exec_, missed_steps)};
    if (needs_state) added.state.allocate();
    adopt(added);
    tensors_.push_back(std::move(added));
    invalidate_tables();
  }

  void invalidate_tables() { tables_are_current_ = false; }

  // Allocates what the tensors that take part still lack.
  void prepare(const Rule& rule, bool needs_sums) {
    for (tensor& each : tensors_) {
      if (!each.record->takes_part) continue;
      if (needs_sums) allocate_sum(each);
      if (rule_state::is_needed(rule)) allocate_state(each);
    }
    if (!tables_are_current_) build_tables();
    detour_ = nullptr;
  }

  static bool needs_state(const Rule& rule) { return rule_state::is_needed(rule); }

  // f(run, key) for each longest run of tensors with one `key_of(record)`.
  template <class KeyOf, class F>
  void for_each_run(const KeyOf& key_of, const F& f) const {
    for (std::size_t begin = 0, end = 0; begin < order_.size(); begin = end) {
      const auto key = key_of(*order_[begin]);
      while (end < order_.size() && key_of(*order_[end]) == key) ++end;
      f(tensor_run{begin, end}, key);
    }
  }

  // The gradients that the next step reads: the user's, their sums, or those of a `detour`.
  gradient_table<Gradient> gradients(bool are_summed) const {
    if (detour_ != nullptr) return {detour_, false};
    return {are_summed ? sums_.data() : gradients_.data(), are_summed};
  }
  void detour(const gradient_slot* slots) { detour_ = slots; }

  // `mode_of(record)` is a `carry`, or nothing for a tensor that is left alone.
  template <class Target, class ModeOf>
  void carry_gradients(bool from_sums, gradient_table<Target> targets, float weight,
                       const float* loss_scale, const ModeOf& mode_of) const {
    for_each_run(mode_of, [&](tensor_run run, std::optional<carry> mode) {
      if (!mode) return;
      const work_span work = chunks_.of(run);
      launch(exec_, work.count, work.mean_size,
             carry_kernel<Gradient, Target>{gradients(from_sums), targets, work.items, weight,
                                            loss_scale, *mode});
    });
  }

  void accumulate(float weight, const float* loss_scale) const {
    carry_gradients<float>(
        false, {sums_.data(), true}, weight, loss_scale, [](const tensor_record& each) {
          return each.takes_part ? std::optional(each.has_sum ? carry::add : carry::copy)
                                 : std::nullopt;
        });
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes through it
  void find_unaccumulated(float* found) const {
    const auto is_checked = [](const tensor_record& each) {
      return each.takes_part && each.was_in_last_micro_batch;
    };
    for_each_run(is_checked, [&](tensor_run run, bool is) {
      const work_span work = chunks_.of(run);
      launch(exec_, is ? work.count : 0, work.mean_size,
             unaccumulated_kernel<Gradient>{gradients(false), sums_.data(), work.items, found});
    });
  }

  // Returns how many summaries it wrote.
  index_t inspect(bool are_summed, gradient_summary* summaries) const {
    index_t written = 0;
    for_each_run(takes_part, [&](tensor_run run, bool does) {
      if (!does) return;
      const work_span work = chunks_.of(run);
      launch(exec_, work.count, work.mean_size,
             inspect_kernel<Gradient>{gradients(are_summed), work.items, summaries + written});
      written += work.count;
    });
    return written;
  }

  // f(job, run) for the tensors that take part, a group at a time. `rule_of(group)` is its rule.
  template <class RuleOf, class F>
  void for_each_job(bool are_summed, const RuleOf& rule_of, std::uint64_t seed,
                    const progress<Rule>* state, const F& f) const {
    const auto group_of = [](const tensor_record& each) {
      return each.takes_part ? std::optional(each.group) : std::nullopt;
    };
    for_each_run(group_of, [&](tensor_run run, std::optional<group_id> group) {
      if (group) f(job{weights_.data(), gradients(are_summed), rule_of(*group), seed, state}, run);
    });
  }

  void gather(const job& work, tensor_run run) { rule_state_.gather(work, run); }
  auto pass(const job& work, tensor_run run) const {
    return rule_state_.pass(work, run, chunks_.of(run));
  }

  void apply(const job& work, tensor_run run) const {
    constexpr index_t arrays = 4;  // that an update touches, for the scheduler
    const update_kernel<decltype(pass(work, run))> kernel{pass(work, run)};
    launch(exec_, kernel.pass.work.count, arrays * kernel.pass.work.mean_size, kernel);
  }

  void count_missed(const verdict* latest) const {
    for_each_run(takes_part, [&](tensor_run run, bool does) {
      const auto count = static_cast<index_t>(run.end - run.begin);
      if (does) return;
      launch(exec_, 1, count, count_missed_kernel{missed_steps_.data() + run.begin, count, latest});
    });
  }

  // From `source` or to `target`, in the executor's memory.
  // NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes through it
  void transfer(const tensor_record& record, const float* source, float* target) {
    map(exec_, record.size,
        weight_transfer_body<kept>{tensors_[record.place].from(0), source, target});
  }

  void adopt_all() {
    for (tensor& each : tensors_) adopt(each);
  }

  // `unlisted_scale` is the loss scale to assume for a file that has scaled sums and no scale.
  void list_state(state_table& table, const tensor_record& record, float unlisted_scale) {
    tensor& each = tensors_[record.place];
    // The settings may call for moments only later.
    if (!each.state.is_allocated() && rule_state::entry::is_in_file(table, record.name)) {
      allocate_state(each);
      table.unless_loaded.emplace_back([&each] { each.state.release(); });
    }
    if (each.has_stored_sum(table)) allocate_sum(each);
    each.list_state(table, unlisted_scale);
  }

  std::size_t bytes() const {
    std::size_t total = rule_state_.bytes() + chunks_.bytes() + weights_.bytes() +
                        gradients_.bytes() + sums_.bytes() + missed_steps_.bytes();
    for (const tensor& each : tensors_) total += each.bytes();
    return total;
  }

 private:
  using tensor = kept_tensor<kept, Weight, Gradient, typename rule_state::entry, Exec>;

  static bool takes_part(const tensor_record& each) { return each.takes_part; }

  void allocate_state(tensor& each) {
    if (each.state.is_allocated()) return;
    each.state.allocate();
    invalidate_tables();
  }

  void allocate_sum(tensor& each) {
    const index_t with_fingerprints = each.record->size + ceil_div(each.record->size, chunk_size);
    if (each.sum.size() == with_fingerprints) return;
    each.sum = buffer<float, Exec>(with_fingerprints, exec_);
    invalidate_tables();
  }

  void adopt(tensor& each) const {
    if constexpr (kept::keeps_extra) {
      map(exec_, each.record->size, weight_transfer_body<kept>{each.from(0)});
    }
  }

  void build_tables() {
    order_.clear();
    for (const tensor& each : tensors_) order_.push_back(each.record);
    std::ranges::sort(
        order_, {}, [](const tensor_record* each) { return std::pair(each->group, each->number); });
    chunks_.build(order_,
                  [](const tensor_record& each) { return ceil_div(each.size, chunk_size); });
    weights_ = table_of(exec_, tensors_, [](tensor& each) {
      return weight_slot<kept>{each.from(0), stream_of(each.record->name),
                               each.missed_steps.data()};
    });
    gradients_ =
        table_of(exec_, tensors_, [](tensor& each) { return each.slot_for(each.gradients); });
    sums_ = table_of(exec_, tensors_, [](tensor& each) { return each.slot_for(each.sum.data()); });
    missed_steps_ = table_of(exec_, order_, [this](const tensor_record* each) {
      return tensors_[each->place].missed_steps.data();
    });
    rule_state_.build_tables(tensors_, order_);
    tables_are_current_ = true;
  }

  Exec exec_;
  std::vector<tensor> tensors_;
  std::vector<const tensor_record*> order_;  // by group
  rule_state rule_state_;
  work_list<Exec> chunks_;
  buffer<weight_slot<kept>, Exec> weights_;
  buffer<gradient_slot, Exec> gradients_;
  buffer<gradient_slot, Exec> sums_;
  buffer<std::int64_t*, Exec> missed_steps_;  // in the order of launching
  const gradient_slot* detour_ = nullptr;
  bool tables_are_current_ = true;
};

}  // namespace lowprec::detail
