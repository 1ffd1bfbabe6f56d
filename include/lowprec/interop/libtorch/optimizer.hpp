// The optimizer over a module's parameters. libtorch frees and moves their memory as it likes, so
// each use of the optimizer first looks where they are.
#pragma once

#include <torch/ordered_dict.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/interop/libtorch/gradient_sum.hpp"
#include "lowprec/interop/libtorch/state_dict.hpp"
#include "lowprec/interop/libtorch/view.hpp"
#include "lowprec/interop/libtorch/weight_guards.hpp"
#include "lowprec/train/optimizer/optimizer.hpp"

namespace lowprec {
namespace detail::libtorch {

template <class P, class Exec>
class followed_parameters {
 public:
  followed_parameters(optimizer_core<Exec>& core, c10::Device device)
      : core_(core), device_(device) {}

  // A float tensor is stepped by the kernels of `float_type`, and any other by those of `type`.
  void add(const std::string& name, const at::Tensor& tensor, group_id group,
           const tensor_type<Exec>& type, const tensor_type<Exec>& float_type) {
    if (known_.contains(tensor.unsafeGetTensorImpl())) return;
    constexpr std::string_view operation = "libtorch::optimizer";
    const bool is_float = tensor.defined() && tensor.scalar_type() == c10::kFloat;
    followed added{tensor, text_of("the parameter '", name, "'"),
                   text_of("the gradient of '", name, "'"), core_.tensors.size()};
    check(operation, added.name, tensor, weight_type(is_float));
    if (!tensor.is_leaf())
      fail(operation, added.name, " is not a leaf tensor, so autograd gives it no gradient");
    // Earlier gradients may have been freed, and this tensor may lie in their place.
    if (std::exchange(has_seen_gradients_, false)) {
      follow_weights(operation);
      for (const auto& [key, each] : known_) core_.tensors.forget_gradient(record_of(each));
    }
    core_.add({.name = name,
               .shape = shape_of(tensor).vec(),
               .size = tensor.numel(),
               .group = group,
               .is_float = is_float,
               .weights = tensor.mutable_data_ptr(),
               .gradient = nullptr,
               .has_gradient = false},
              is_float ? float_type : type);
    if (!is_float) added.sum = std::make_shared<gradient_sum>(tensor), added.sum->restart();
    if (tensor.is_cpu() && tensor.dim() == 2) {
      // The weights may get other memory, and so another guard. Holding the first one keeps this
      // entry alive.
      const auto guard = weight_guards::of(tensor)->guard;
      const auto list = [guard, tensor, name](state_table& table) {
        state_list state(table);
        weight_guards::of(tensor)->guard->list_state(state, name);
      };
      core_.layer_states.add(
          {name + "@guard", guard->words(), product_guard::word_count, guard, {}, list});
    }
    known_.emplace(tensor.unsafeGetTensorImpl(), std::move(added));
  }

  void follow(std::string_view operation, array_use use) {
    // The gradients are in the sums now, so the next backward pass must not add to them.
    if (use == array_use::has_accumulated) return zero_grad(true);
    place<Exec>::check_current(operation, core_.exec, device_);
    follow_weights(operation);
    for (const auto& [key, each] : known_) {
      if (use == array_use::reads_gradients || use == array_use::steps)
        follow_gradient(operation, each);
      if (use == array_use::steps) check_accumulated(operation, each);
    }
    // A backward pass that saved the old weights then throws, as after libtorch's own optimizers.
    for (const auto& [key, each] : known_) {
      const tensor_record& record = record_of(each);
      const bool is_stepped =
          !core_.is_frozen(record) && (record.has_gradient || record.has_sum || core_.replicas);
      if (use == array_use::writes_weights || (use == array_use::steps && is_stepped))
        key->bump_version();
      if (use == array_use::steps && each.sum) each.sum->restart();
    }
  }

  void zero_grad(bool set_to_none) {
    for (const auto& [key, each] : known_) {
      at::Tensor& gradient = each.tensor.mutable_grad();
      if (set_to_none) gradient.reset();
      if (gradient.defined()) gradient = gradient.detach().zero_();
      if (each.sum) each.sum->restart();
    }
  }

 private:
  struct followed {
    at::Tensor tensor;
    std::string name;  // these two for messages
    std::string gradient_name;
    std::size_t number;
    std::shared_ptr<gradient_sum> sum{};  // unless it is float
  };

  static c10::ScalarType weight_type(bool is_float) {
    return is_float ? c10::kFloat : lowprec::libtorch::dtype<typename P::weight>;
  }

  // A scalar counts as a vector of one.
  static c10::IntArrayRef shape_of(const at::Tensor& tensor) {
    static constexpr std::int64_t one = 1;
    return tensor.dim() == 0 ? c10::IntArrayRef(one) : tensor.sizes();
  }

  tensor_record& record_of(const followed& each) const {
    return core_.tensors.begin()[static_cast<std::ptrdiff_t>(each.number)];
  }

  void check(std::string_view operation, std::string_view name, const at::Tensor& tensor,
             c10::ScalarType type, const tensor_record* like = nullptr) const {
    check_tensor(operation, name, tensor, type);
    if (tensor.device() != device_)
      fail(operation, name, " is on ", tensor.device().str(), ", but the optimizer on ",
           device_.str());
    if (!tensor.is_contiguous()) {
      fail(operation, name, " must be contiguous, but has shape ", list_text(tensor.sizes()),
           " and strides ", list_text(tensor.strides()));
    }
    if (like != nullptr && shape_of(tensor) != c10::IntArrayRef(like->shape))
      fail(operation, name, " has shape ", list_text(tensor.sizes()), ", not ",
           list_text(like->shape));
  }

  // Weights may have moved to other memory, as they do in `torch::load`.
  void follow_weights(std::string_view operation) {
    std::vector<void*> places;
    for (const auto& [key, each] : known_) {
      const tensor_record& record = record_of(each);
      check(operation, each.name, each.tensor, weight_type(record.is_float), &record);
      void* const now = each.tensor.mutable_data_ptr();
      if (now == record.weights) continue;
      if (places.empty()) {
        for (const tensor_record& other : core_.tensors) places.push_back(other.weights);
      }
      places[each.number] = now;
    }
    if (!places.empty()) core_.move_weights(operation, places);
  }

  void follow_gradient(std::string_view operation, const followed& each) {
    tensor_record& record = record_of(each);
    const at::Tensor& gradient = each.tensor.grad();
    if (!gradient.defined()) return core_.tensors.forget_gradient(record);
    check(operation, each.gradient_name, gradient,
          record.is_float ? c10::kFloat : lowprec::libtorch::dtype<typename P::gradient>, &record);
    has_seen_gradients_ = true;
    core_.set_gradient(operation, record, gradient.const_data_ptr());
  }

  // `accumulate` frees gradients, so one that exists is new. Ranks check later, all together.
  void check_accumulated(std::string_view operation, const followed& each) const {
    const tensor_record& record = record_of(each);
    if (core_.has_micro_batches && !core_.replicas && record.has_gradient &&
        !record.lacks_gradient && !core_.is_frozen(record))
      fail_unaccumulated(operation, record.name);
  }

  optimizer_core<Exec>& core_;
  c10::Device device_;
  bool has_seen_gradients_ = false;
  std::map<c10::TensorImpl*, followed> known_;
};

}  // namespace detail::libtorch

namespace libtorch {

/// An `lp::optimizer` over tensors that have the policy's weight type, or are float. One whose
/// gradient is undefined sits out. For tensors on a GPU, `Exec` is `lp::gpu`.
template <class P, class Rule, class Exec = threads>
class optimizer : public lowprec::optimizer<P, Rule, Exec> {
  using base = lowprec::optimizer<P, Rule, Exec>;
  using place = detail::libtorch::place<Exec>;

 public:
  using parameter_list = torch::OrderedDict<std::string, at::Tensor>;

  explicit optimizer(const parameter_list& parameters, const Rule& rule = {},
                     const scaler_settings& scaling = {})
      : base(rule, scaling, place::executor()) {
    start(parameters);
  }

  /// Borrows a scaler.
  template <class Policy>
  optimizer(const parameter_list& parameters, const Rule& rule, const scaler<Policy, Exec>& shared)
      : base(rule, shared) {
    start(parameters);
  }

  /// Over a module's parameters. Its checkpoints then have the module's buffers too.
  template <detail::libtorch::is_module Module>
  explicit optimizer(const Module& net, const Rule& rule = {}, const scaler_settings& scaling = {})
      : optimizer(net.named_parameters(), rule, scaling) {
    module_ = state_dict(net);
  }

  template <detail::libtorch::is_module Module, class Policy>
  optimizer(const Module& net, const Rule& rule, const scaler<Policy, Exec>& shared)
      : optimizer(net.named_parameters(), rule, shared) {
    module_ = state_dict(net);
  }

  /// A tensor that it has already, under any name, is left as it is. So tied ones count once.
  void add(const std::string& name, const at::Tensor& parameter, group_id group = {}) {
    parameters_->add(name, parameter, group, type_for<detail::tensor_types<P, false>>(),
                     type_for<detail::tensor_types<P, true>>());
  }

  /// As libtorch's: frees the gradients, or else writes zeros to them.
  void zero_grad(bool set_to_none = true) { parameters_->zero_grad(set_to_none); }

  void list_state(state_list& state) {
    base::list_state(state);
    module_.list_state(state);
  }

 private:
  using followed = detail::libtorch::followed_parameters<P, Exec>;

  template <class Types>
  static auto& type_for() {
    return detail::typed_core<P, Rule, Exec>::template type_for<typename Types::storage,
                                                                typename Types::gradient>();
  }

  void start(const parameter_list& parameters) {
    auto& state = detail::optimizer_access::core_of<base>(*this);
    const auto shared = std::make_shared<followed>(state, place::device());
    state.follow_arrays = [shared](std::string_view operation, detail::array_use use) {
      shared->follow(operation, use);
    };
    parameters_ = shared.get();
    for (const auto& each : parameters) add(each.key(), each.value());
  }

  state_dict module_;
  followed* parameters_ = nullptr;  // the core owns it, so the base alone may be moved
};

}  // namespace libtorch
}  // namespace lowprec
