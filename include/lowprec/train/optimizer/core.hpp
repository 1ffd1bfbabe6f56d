// All that an optimizer holds, apart from its rule and its scaler. It knows no number type, so all
// policies and rules share its code: typed_core.hpp adds the types. step.hpp has the step, and
// saved_state.hpp the entries in a checkpoint.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "lowprec/core/sorted.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/train/optimizer/rank_state.hpp"
#include "lowprec/train/optimizer/running_statistics.hpp"
#include "lowprec/train/optimizer/update.hpp"

namespace lowprec::detail {

template <class Exec>
class optimizer_core;

enum class array_use { reads_weights, writes_weights, reads_gradients, has_accumulated, steps };

// How a checkpoint holds what an update policy keeps beside the weights.
enum class extra_kind { none, master, split_master, compensation };

// The kernels for tensors of one type, and what the core must know of that type.
template <class Exec>
struct tensor_type {
  number_kind weight;
  index_t gradient_bytes;
  extra_kind extra;
  index_t extra_bytes;
  std::uint32_t largest_master;  // as bits

  void (*norm)(const Exec&, gradient_table, work_span, gradient_summary*);
  void (*run_stages)(optimizer_core<Exec>&, tensor_run);
  void (*update)(optimizer_core<Exec>&, tensor_run);
  void (*transfer)(const Exec&, void*, void*, index_t, const float*, float*);  // if it has `extra`
};

// What the optimizer allocates for one tensor.
template <class Exec>
struct tensor_buffers {
  const tensor_type<Exec>* type;
  buffer<std::byte, Exec> extra;
  buffer<std::byte, Exec> rule_state;  // empty until a step needs it
  buffer<float, Exec> gradient_sum;    // empty until `accumulate`
  buffer<std::int64_t, Exec> missed_steps;
  std::shared_ptr<master_source> master{};  // by which an export of a layer finds `extra`
};

// What data parallelism adds to a step.
struct step_replicas {
  virtual ~step_replicas() = default;
  virtual void check_equal(float clip_norm) = 0;  // throws on every rank, or on none
  virtual const gradient_slot* all_reduce() = 0;  // returns where the mean gradients are
  virtual std::size_t bytes() const = 0;
};

template <class Exec>
class optimizer_core {
 public:
  LOWPREC_DETAIL_SETUP explicit optimizer_core(const Exec& executor);
  optimizer_core(const optimizer_core&) = delete;
  optimizer_core& operator=(const optimizer_core&) = delete;
  LOWPREC_DETAIL_SETUP virtual ~optimizer_core();

  // If it throws, nothing of the tensor stays.
  LOWPREC_DETAIL_SETUP void add(tensor_record tensor, const tensor_type<Exec>& type);
  group_settings& group(std::string_view operation, group_id id);
  void set_group(std::string_view name, group_id id);
  void reload_weights();
  std::size_t bytes() const;
  void set_gradient(std::string_view operation, tensor_record& tensor, const void* gradient);
  // Takes the weights of each tensor from `places[its number]`. If it throws, none has moved.
  LOWPREC_DETAIL_SETUP void move_weights(std::string_view operation,
                                         const std::vector<void*>& places);
  // Comes before every use of the user's arrays.
  void find_arrays(std::string_view operation, array_use use);

  bool is_frozen(const tensor_record& tensor) const {
    return tensor.frozen || is_in_frozen_group(tensor);
  }
  bool is_in_frozen_group(const tensor_record& tensor) const {
    return groups[static_cast<std::size_t>(tensor.group)].frozen;
  }

  // The phases of a step. A joint step runs each on all of its optimizers before the next.
  void begin_step(float clip_norm);
  void measure_gradients();
  void finish_step(float clip_norm, const joint_summary* joint_total);

  // Allocates what the active tensors still lack, and brings the kernels' tables up to date.
  void prepare(bool needs_sums);
  // `found` is what `find_unaccumulated` left, on this rank or another.
  void check_accumulated(float found);

  // A rule's part in a checkpoint.
  struct rule_listing {
    bool (*is_in_file)(const state_table&, const tensor_record&);
    void (*list_state)(state_table&, const Exec&, const tensor_record&, void*);
  };
  // `unlisted_scale` is the loss scale to assume for a file that has scaled sums and no scale.
  LOWPREC_DETAIL_SETUP void list_tensors(state_table& table, rule_listing of_rule,
                                         float unlisted_scale);

  // f(run, its first tensor) for each longest run of tensors with one type and one
  // `key_of(tensor)`.
  template <class KeyOf, class F>
  void for_each_run(const KeyOf& key_of, const F& f) const {
    for (std::size_t begin = 0, end = 0; begin < order.size(); begin = end) {
      const tensor_record& first = *order[begin];
      while (end < order.size() && order[end]->is_float == first.is_float &&
             key_of(*order[end]) == key_of(first))
        ++end;
      f(tensor_run{begin, end}, first);
    }
  }

  // The same for the runs that an update launches: the active tensors, a group at a time.
  template <class F>
  void for_each_update_run(const F& f) const {
    for_each_run([](const tensor_record& each) { return std::pair(each.is_active, each.group); },
                 [&](tensor_run run, const tensor_record& first) {
                   if (first.is_active) f(run, first);
                 });
  }

  const tensor_type<Exec>& type_of(const tensor_record& tensor) const {
    return *buffers[tensor.number].type;
  }
  gradient_table raw_gradients() const { return {gradient_slots.data(), false}; }
  gradient_table gradient_sums() const { return {sum_slots.data(), true}; }
  gradient_table local_gradients() const {
    return has_micro_batches ? gradient_sums() : raw_gradients();
  }
  const step_decision* latest() const { return &state.data()->latest; }
  step_faults* faults() { return &state.data()->faults; }

  Exec exec;
  std::uint64_t seed = 0;
  const float* lr = nullptr;  // from `read_lr_from`
  std::deque<group_settings> groups{1};
  tensor_registry tensors;
  std::deque<tensor_buffers<Exec>> buffers;  // by the tensors' numbers
  running_statistics<Exec> statistics{exec};
  rank_states layer_states;
  bool has_micro_batches = false;
  bool has_loaded_freezing = false;  // since the latest `distribute`
  std::uint64_t step_calls = 0;
  std::uint64_t edits = 0;  // of the state, other than by steps

  // The tables that kernels read, so that one launch covers many tensors.
  std::vector<const tensor_record*> order;
  work_list<Exec> chunks{exec};
  buffer<weight_slot, Exec> weight_slots{0, exec};
  buffer<gradient_slot, Exec> gradient_slots{0, exec};
  buffer<gradient_slot, Exec> sum_slots{0, exec};

  // Of the step under way, or the latest.
  buffer<step_state, Exec> state = cell(exec, step_state{});
  gradient_table step_gradients{};
  buffer<gradient_summary, Exec> summaries{0, exec};  // of each chunk
  index_t summary_count = 0;
  buffer<joint_summary, Exec> joint{1, exec};                   // if it leads a joint step
  std::vector<const tensor_registry*> joint_tensors{&tensors};  // of each optimizer in that

  // Set by the features that need them, so that other programs compile none of their kernels.
  std::unique_ptr<step_replicas> replicas;
  std::function<void()> find_unaccumulated;
  std::function<void()> observe;
  std::function<void(std::string_view, array_use)> follow_arrays;  // that another library moves

 protected:
  virtual void check_settings() const = 0;
  virtual bool needs_rule_state() const = 0;
  virtual index_t rule_state_bytes(const tensor_record& tensor) const = 0;
  virtual void build_rule_tables() = 0;
  virtual std::size_t rule_table_bytes() const = 0;
  // It launches a kernel, so it is not virtual. In a file that only steps an optimizer, GCC would
  // instantiate it where nvcc does not, and the linker could choose that copy, which has no kernel.
  std::function<void(float clip_norm, const joint_summary* joint_total)> decide;

 private:
  template <class T>
  void allocate(buffer<T, Exec>& memory, index_t size) {
    if (memory.size() == size) return;
    memory = buffer<T, Exec>(size, exec);
    tables_are_current_ = false;
  }
  // The sum is followed by a fingerprint of each chunk.
  void allocate_sum(const tensor_record& tensor) {
    allocate(buffers[tensor.number].gradient_sum, tensor.size + ceil_div(tensor.size, chunk_size));
  }
  LOWPREC_DETAIL_SETUP void build_tables();
  LOWPREC_DETAIL_SETUP state_entry exact_weights(const std::string& name,
                                                 const tensor_record& tensor,
                                                 const tensor_buffers<Exec>& own) const;
  LOWPREC_DETAIL_SETUP state_entry stored_extra(const state_table& table,
                                                const tensor_record& tensor);
  struct in_group {
    tensor_record& tensor;
    bool is_frozen;  // its group, in a checkpoint
  };
  LOWPREC_DETAIL_SETUP void list_freezing(state_table& table);
  LOWPREC_DETAIL_SETUP void restore_groups(const std::vector<in_group>& stored);
  LOWPREC_DETAIL_SETUP void list_progress(state_table& table, tensor_record& tensor,
                                          float unlisted_scale);

  buffer<std::int64_t*, Exec> missed_step_slots_{0, exec};  // in the order of launching
  std::vector<gradient_slot> host_gradient_slots_;
  bool tables_are_current_ = true;
  bool have_gradients_moved_ = false;
};

template <class Exec>
optimizer_core<Exec>::optimizer_core(const Exec& executor) : exec(executor) {}

template <class Exec>
optimizer_core<Exec>::~optimizer_core() {
  for (const tensor_record& each : tensors) {
    if (each.parameter != nullptr) --each.parameter->optimizers;
  }
}

template <class Exec>
void optimizer_core<Exec>::add(tensor_record tensor, const tensor_type<Exec>& type) {
  tensor.weight_bytes = tensor.size * type.weight.bytes;
  tensor.gradient_bytes = tensor.size * type.gradient_bytes;
  const bool is_trained =
      !group(text_of("optimizer::add('", tensor.name, "')"), tensor.group).frozen &&
      tensor.has_gradient;
  tensor.was_ever_in_frozen_group = is_in_frozen_group(tensor);
  tensors.check_new(tensor.name, tensor.weight_range(), tensor.gradient_range());
  tensor.memory = record_of(tensor.weights);
  parameter_record* const parameter = tensor.memory ? tensor.memory->parameter.get() : nullptr;
  tensor.parameter = parameter;
  if (parameter != nullptr) statistics.attach(tensor.name, *parameter);

  tensors.add(std::move(tensor), [&](const tensor_record& added) {
    using bytes = buffer<std::byte, Exec>;
    const index_t state_bytes = rule_state_bytes(added);  // where a rule may refuse the tensor
    tensor_buffers<Exec> own{&type, bytes(added.size * type.extra_bytes, exec),
                             bytes(is_trained && needs_rule_state() ? state_bytes : 0, exec),
                             buffer<float, Exec>(0, exec),
                             cell(exec, fetch(exec, &state.data()->steps))};
    if (type.extra != extra_kind::none)
      type.transfer(exec, added.weights, own.extra.data(), added.size, nullptr, nullptr);
    if (type.extra != extra_kind::none && parameter != nullptr) {
      own.master = std::make_shared<master_source>(
          master_source{added.weights, added.size, exact_weights(added.name, added, own).read});
      std::erase_if(parameter->masters, [](const auto& each) { return each.expired(); });
      parameter->masters.insert(parameter->masters.begin(), own.master);
    }
    buffers.push_back(std::move(own));
    if (parameter != nullptr) ++parameter->optimizers;
  });
  tables_are_current_ = false;
}

// The weights as floats, with all that a master or a compensation knows of them.
template <class Exec>
state_entry optimizer_core<Exec>::exact_weights(const std::string& name,
                                                const tensor_record& tensor,
                                                const tensor_buffers<Exec>& own) const {
  auto* const extra = const_cast<std::byte*>(own.extra.data());
  return state_entry::converted<float>(
      name, exec, extra, tensor.shape,
      [this, type = own.type, extra, weights = static_cast<std::byte*>(tensor.weights)](
          index_t first, index_t count, const float* source, float* target) {
        type->transfer(exec, weights + first * type->weight.bytes,
                       extra + first * type->extra_bytes, count, source, target);
      });
}

template <class Exec>
group_settings& optimizer_core<Exec>::group(std::string_view operation, group_id id) {
  const auto number = static_cast<std::size_t>(id);
  if (number >= groups.size()) fail(operation, "there is no group ", number);
  return groups[number];
}

template <class Exec>
void optimizer_core<Exec>::set_group(std::string_view name, group_id id) {
  tensor_record& tensor = tensors.find("optimizer::set_group", name);
  group("optimizer::set_group", id);
  tensor.group = id;
  tables_are_current_ = false;
}

template <class Exec>
void optimizer_core<Exec>::reload_weights() {
  find_arrays("optimizer::reload_weights", array_use::reads_weights);
  for (const tensor_record& each : tensors) {
    if (type_of(each).extra != extra_kind::none)
      type_of(each).transfer(exec, each.weights, buffers[each.number].extra.data(), each.size,
                             nullptr, nullptr);
  }
  ++edits;
}

template <class Exec>
std::size_t optimizer_core<Exec>::bytes() const {
  std::size_t total = rule_table_bytes() + chunks.bytes() + weight_slots.bytes() +
                      gradient_slots.bytes() + sum_slots.bytes() + missed_step_slots_.bytes() +
                      summaries.bytes() + (replicas ? replicas->bytes() : 0);
  for (const tensor_record& each : tensors) {
    const auto& [type, extra, rule_state, gradient_sum, missed_steps, master] =
        buffers[each.number];
    total += static_cast<std::size_t>(each.size * (type->weight.bytes + type->gradient_bytes)) +
             extra.bytes() + rule_state.bytes() + gradient_sum.bytes() + missed_steps.bytes();
  }
  return total;
}

template <class Exec>
void optimizer_core<Exec>::set_gradient(std::string_view operation, tensor_record& tensor,
                                        const void* gradient) {
  const bool moves = gradient != tensor.gradient;
  tensors.move_gradient(operation, tensor, gradient);
  have_gradients_moved_ = have_gradients_moved_ || moves;
}

template <class Exec>
void optimizer_core<Exec>::move_weights(std::string_view operation,
                                        const std::vector<void*>& places) {
  tensors.move_weights(operation, places);
  tables_are_current_ = false;
}

template <class Exec>
void optimizer_core<Exec>::find_arrays(std::string_view operation, array_use use) {
  if (follow_arrays) follow_arrays(operation, use);
  for (const tensor_record& each : tensors) each.check_alive(operation);
}

template <class Exec>
void optimizer_core<Exec>::prepare(bool needs_sums) {
  const bool needs_state = needs_rule_state();
  for (tensor_record& each : tensors) {
    if (is_in_frozen_group(each)) each.was_ever_in_frozen_group = true;
    if (each.is_active && needs_sums) allocate_sum(each);
    if (each.is_active && needs_state && !each.has_rule_state) {
      allocate(buffers[each.number].rule_state, rule_state_bytes(each));
      each.has_rule_state = true;
    }
  }
  if (!tables_are_current_) build_tables();
  if (have_gradients_moved_) {
    // In place, so that a warm step allocates nothing.
    for (const tensor_record& each : tensors)
      host_gradient_slots_[each.number].values = each.gradient;
    gradient_slots.copy_from(host_gradient_slots_.data(), gradient_slots.size());
    have_gradients_moved_ = false;
  }
  statistics.prepare();
}

template <class Exec>
void optimizer_core<Exec>::build_tables() {
  order = sorted_by(tensors, [](const tensor_record& each) {
    return std::tuple(each.is_float, each.group, each.number);
  });
  chunks.build(order, [](const tensor_record& each) {
    return tensor_work{ceil_div(each.size, chunk_size), each.size};
  });
  weight_slots = table_of(exec, tensors, [this](const tensor_record& each) {
    tensor_buffers<Exec>& own = buffers[each.number];
    return weight_slot{each.weights, own.extra.data(), stream_of(each.name),
                       own.missed_steps.data()};
  });
  host_gradient_slots_.clear();
  for (const tensor_record& each : tensors)
    host_gradient_slots_.push_back({each.gradient, each.size});
  gradient_slots = copied(exec, host_gradient_slots_.data(), std::ssize(host_gradient_slots_));
  sum_slots = table_of(exec, tensors, [this](const tensor_record& each) {
    return gradient_slot{buffers[each.number].gradient_sum.data(), each.size};
  });
  missed_step_slots_ = table_of(exec, order, [this](const tensor_record* each) {
    return buffers[each->number].missed_steps.data();
  });
  build_rule_tables();
  tables_are_current_ = true;
}

}  // namespace lowprec::detail
