// The optimizer: a rule and a precision policy, over the user's own memory.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "lowprec/train/optimizer/report.hpp"
#include "lowprec/train/optimizer/typed_core.hpp"
#include "lowprec/train/precision.hpp"
#include "lowprec/train/rules/adafactor.hpp"
#include "lowprec/train/rules/elementwise.hpp"

namespace lowprec {

struct step_options {
  /// Gradients shrink together until their unscaled 2-norm is at most this. 0 does not clip.
  float clip_norm = 0;
};

namespace detail {

// For joint steps, diagnostics and data parallelism.
struct optimizer_access {
  template <class Optimizer>
  static auto& core_of(Optimizer& optimizer) {
    return *optimizer.core_;
  }
};

}  // namespace detail

/// Applies `Rule` to weights that are stored as the policy `P` says. Movable, not copyable.
template <class P, class Rule, class Exec = parallel>
class optimizer {
  static_assert(detail::check_precision<P>() && detail::check_rule<Rule>());
  using core = detail::typed_core<P, Rule, Exec>;

 public:
  explicit optimizer(const Rule& rule = {}, const scaler_settings& scaling = {},
                     const Exec& exec = {})
      : optimizer(rule, scaler<typename P::scaler, Exec>(scaling, exec), exec) {
    core_->owns_scaler = true;
  }

  /// Borrows a scaler, which steps inform and only its own `update()` changes.
  template <class Policy>
  optimizer(const Rule& rule, const scaler<Policy, Exec>& shared)
      : optimizer(rule, shared, shared.executor()) {}

  template <class Policy>
  optimizer(const Rule& rule, const scaler<Policy, Exec>& shared, const Exec& exec) {
    static_assert(std::same_as<Policy, typename P::scaler>,
                  "lowprec: a borrowed scaler must be of the policy's `scaler`");
    detail::check_settings(rule);
    detail::check_one_stream("optimizer", exec, shared.executor());
    core_ = std::make_unique<core>(exec, rule, shared.core_);
  }

  /// Registers a tensor. Both arrays are contiguous and stay where they are, and anybody may
  /// write the weights between steps. They have the policy's types, or are both float.
  /// `splits` are the rows of matrices that it joins, such as queries, keys and values.
  template <class Weight, class Gradient, std::size_t Rank>
  LOWPREC_DETAIL_SETUP void add(std::string_view name, const array_view<Weight, Rank>& weights,
                                const array_view<Gradient, Rank>& gradients, group_id group = {},
                                const std::vector<extent>& splits = {}) {
    using gradient = std::remove_const_t<Gradient>;
    constexpr bool is_float = std::same_as<Weight, float> && std::same_as<gradient, float>;
    static_assert(is_float || (std::same_as<Weight, typename P::weight> &&
                               std::same_as<gradient, typename P::gradient>),
                  "lowprec: a tensor has the policy's weight and gradient types, or is float in "
                  "both, and its weights are not const");
    const std::string operation = detail::text_of("optimizer::add('", name, "')");
    detail::check_shape(operation, "the gradient", gradients, weights.shape());
    detail::check_contiguous(operation, "the weights", weights);
    detail::check_contiguous(operation, "the gradient", gradients);
    detail::check_operand(operation, exec(), "the gradient", gradients, "the weights", weights);
    detail::check_reach(operation, exec(), "the weights", weights);
    const std::vector<index_t> rows(splits.begin(), splits.end());
    detail::check_splits<Rule>(operation, rows, Rank > 0 ? weights.shape()[0] : 0);
    using types = detail::tensor_types<P, is_float>;
    core_->add({.name = std::string(name),
                .shape = {weights.shape(), weights.shape() + Rank},
                .size = weights.size(),
                .group = group,
                .is_float = is_float,
                .weights = weights.data(),
                .gradient = gradients.data(),
                .splits = rows},
               core::template type_for<typename types::storage, typename types::gradient>());
  }

  /// Takes a tensor's gradient from this array from now on. It has the type and the shape of the
  /// one before, which may then be freed.
  template <class Gradient, std::size_t Rank>
  void set_gradient(std::string_view name, const array_view<Gradient, Rank>& gradients) {
    constexpr std::string_view operation = "optimizer::set_gradient";
    detail::tensor_record& tensor = core_->tensors.find(operation, name);
    if (tensor.is_float ? !std::same_as<const Gradient, const float>
                        : !std::same_as<const Gradient, const typename P::gradient>)
      detail::fail(operation, "the gradient of '", name, "' must keep its type");
    if (!std::ranges::equal(gradients.shape(), tensor.shape) || !gradients.is_contiguous()) {
      detail::fail(operation, "the gradient of '", name, "' must be contiguous with shape ",
                   detail::list_text(tensor.shape), ", but has shape ",
                   detail::shape_text(gradients), " and strides ",
                   detail::list_text(gradients.strides()));
    }
    detail::check_reach(operation, exec(), name, gradients);
    core_->set_gradient(operation, tensor, gradients.data());
  }

  bool contains(std::string_view name) const { return core_->tensors.contains(name); }

  /// Registers running statistics, such as a batch norm's. A forward pass changes only `proposed`.
  /// An applied step copies that to `kept`, and a skipped one copies `kept` back. Both outlive the
  /// optimizer.
  void add_statistics(std::string_view name, const array_view<float, 1>& kept,
                      const array_view<float, 1>& proposed) {
    for (const auto& written : {kept, proposed})
      core_->tensors.check_new(name, detail::bytes_of(written), {});
    core_->statistics.add(name, kept, proposed);
  }

  // For the layers' `add_to`.
  void add_rank_state(const detail::rank_state& state) { core_->layer_states.add(state); }

  /// Adds `weight` times the gradients to sums in float. The next step takes those sums in place of
  /// the gradients, and refuses gradients that have changed since.
  void accumulate(float weight = 1) {
    detail::check_not_negative("optimizer::accumulate", "the weight", weight);
    core_->accumulate(weight);
  }

  /// Checks the gradients, then unscales, clips and applies them; or skips the whole step if one is
  /// not finite. The gradients are not written.
  step_report<Exec> step(const step_options& options = {}) {
    core_->begin_step(options.clip_norm);
    core_->measure_gradients();
    core_->finish_step(options.clip_norm, nullptr);
    core_->joint_tensors.resize(1);
    return step_report<Exec>(*core_);
  }

  /// The settings, which may change between steps.
  Rule& rule() { return core_->rule; }
  const Rule& rule() const { return core_->rule; }

  /// Tensors join a group in `add` or through `set_group`. Its settings may change between steps.
  group_id add_group(const group_settings& settings = {}) {
    detail::check_group<Rule>(settings);
    core_->groups.push_back(settings);
    return group_id{core_->groups.size() - 1};
  }
  group_settings& group(group_id id) { return core_->group("optimizer::group", id); }
  const group_settings& group(group_id id) const { return core_->group("optimizer::group", id); }

  void set_group(std::string_view name, group_id id) { core_->set_group(name, id); }

  /// A frozen tensor's gradient is not read, and its weights, moments and count of steps stay.
  void freeze(std::string_view name) {
    detail::tensor_record& tensor = core_->tensors.find("optimizer::freeze", name);
    tensor.frozen = tensor.was_ever_frozen = true;
  }
  void unfreeze(std::string_view name) {
    core_->tensors.find("optimizer::unfreeze", name).frozen = false;
  }

  /// The next `accumulate` or `step` treats this tensor as frozen.
  void no_gradient(std::string_view name) {
    core_->tensors.find("optimizer::no_gradient", name).lacks_gradient = true;
  }

  /// With a tensor's name and the step, this fixes the noise of stochastic rounding.
  std::uint64_t& seed() { return core_->seed; }
  std::uint64_t seed() const { return core_->seed; }

  /// What the next step expects its gradients to have been multiplied by.
  float loss_scale() const { return detail::fetch(exec(), loss_scale_ptr()); }
  /// How many steps were applied.
  std::int64_t steps() const { return detail::fetch(exec(), steps_ptr()); }
  std::int64_t skipped_steps() const {
    return detail::fetch(exec(), &core_->state.data()->skipped_steps);
  }

  /// The same values in the executor's memory, for kernels. They stay put if the optimizer moves.
  const float* loss_scale_ptr() const { return core_->scaler->scale(); }
  const std::int64_t* steps_ptr() const { return &core_->state.data()->steps; }

  /// Each step takes its learning rate from this place in the executor's memory. Null undoes it.
  void read_lr_from(const float* lr) {
    detail::check_reach("optimizer::read_lr_from", exec(), "the learning rate", lr);
    core_->lr = lr;
  }

  /// Replaces a tensor's weights. A master keeps `values` exactly.
  template <class Float, std::size_t Rank>
  void set_weights(std::string_view name, const array_view<Float, Rank>& values) {
    const auto& tensor =
        checked_transfer("optimizer::set_weights", detail::array_use::writes_weights, name, values);
    auto staged = detail::copied(exec(), values.data(), tensor.size);
    transfer(tensor, staged.data(), nullptr);
    tensor.note_write();
    ++core_->edits;
  }

  void set_weights(std::string_view name, const std::vector<float>& values) {
    set_weights(name, view(values));
  }

  /// Reads a tensor's weights as exactly as they are known: from the master, if there is one.
  template <std::size_t Rank>
  void get_weights(std::string_view name, const array_view<float, Rank>& values) const {
    const auto& tensor =
        checked_transfer("optimizer::get_weights", detail::array_use::reads_weights, name, values);
    buffer<float, Exec> staged(tensor.size, exec());
    transfer(tensor, nullptr, staged.data());
    staged.copy_to(values.data(), tensor.size);
  }

  std::vector<float> get_weights(std::string_view name) const {
    const index_t size = core_->tensors.find("optimizer::get_weights", name).size;
    std::vector<float> values(static_cast<std::size_t>(size));
    get_weights(name, view(values));
    return values;
  }

  /// Drops all that masters and compensations know beyond the weights. Moments stay as they are.
  void reload_weights() { core_->reload_weights(); }

  /// For checkpoints: weights, masters, moments, counts, what is frozen, the seed and the scaler.
  LOWPREC_DETAIL_SETUP void list_state(state_list& state) { core_->list_state(state.table()); }

  /// How many weights there are.
  index_t parameters() const {
    index_t count = 0;
    for (const detail::tensor_record& tensor : core_->tensors) count += tensor.size;
    return count;
  }

  /// The memory of the weights, their gradients and all that the optimizer has allocated for them.
  std::size_t bytes() const { return core_->bytes(); }

 private:
  friend detail::optimizer_access;

  const Exec& exec() const { return core_->exec; }

  // From `source` or to `target`, in the executor's memory.
  void transfer(const detail::tensor_record& tensor, const float* source, float* target) const {
    core::visit_types(tensor, [&]<class Types>(Types) {
      detail::transfer_weights<typename Types::storage>(exec(), tensor.weights,
                                                        core_->buffers[tensor.number].extra.data(),
                                                        tensor.size, source, target);
    });
  }

  template <class Float, std::size_t Rank>
  const detail::tensor_record& checked_transfer(std::string_view operation, detail::array_use use,
                                                std::string_view name,
                                                const array_view<Float, Rank>& values) const {
    static_assert(std::same_as<const Float, const float>, "lowprec: weights are set from floats");
    const detail::tensor_record& tensor = core_->tensors.find(operation, name);
    if (core_->follow_arrays) core_->follow_arrays(operation, use);
    tensor.check_alive(operation);
    detail::check_contiguous(operation, "the values", values);
    if (values.size() != tensor.size) {
      detail::fail(operation, "'", name, "' has ", tensor.size, " weights, not ", values.size());
    }
    return tensor;
  }

  std::unique_ptr<core> core_;
};

/// Steps several optimizers with one norm and one decision: all apply, or all skip. Their policies
/// and rules may differ.
template <class Exec, class P, class Rule, class... Ps, class... Rules>
step_report<Exec> step(const step_options& options, optimizer<P, Rule, Exec>& first,
                       optimizer<Ps, Rules, Exec>&... others) {
  auto& leader = detail::optimizer_access::core_of(first);
  const auto for_each = [&](const auto& f) {
    f(leader);
    (f(detail::optimizer_access::core_of(others)), ...);
  };
  leader.joint_tensors.clear();
  for_each([&](auto& each) {
    if (std::count(leader.joint_tensors.begin(), leader.joint_tensors.end(), &each.tensors) > 0) {
      detail::fail("step", "an optimizer is passed twice");
    }
    leader.joint_tensors.push_back(&each.tensors);
    detail::check_one_stream("step", leader.exec, each.exec);
  });
  for_each([&](auto& each) { each.begin_step(options.clip_norm); });

  std::uint32_t tensors_before = 0;
  for_each([&](auto& each) {
    each.measure_gradients();
    each.join(leader.joint.data(), tensors_before, &each.tensors == &leader.tensors);
    tensors_before += each.tensors.size();
  });
  for_each([&](auto& each) { each.finish_step(options.clip_norm, leader.joint.data()); });
  return step_report<Exec>(leader);
}

}  // namespace lowprec
