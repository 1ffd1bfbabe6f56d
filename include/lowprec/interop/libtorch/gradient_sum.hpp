// libtorch adds each backward pass to a gradient in the gradient's own type. In 16 bits the sum
// soon stops growing, so this keeps it in float, and the gradient is that sum rounded once.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <mutex>
#include <utility>

namespace lowprec::detail::libtorch {

class gradient_sum : public std::enable_shared_from_this<gradient_sum> {
 public:
  explicit gradient_sum(at::Tensor parameter) : parameter_(std::move(parameter)) {}

  // Forgets the sum, and watches the passes that follow.
  void restart() {
    const std::lock_guard lock(mutex_);
    sum_.reset();
    has_first_ = false;
    if (parameter_.is_inference()) return;
    // Only then has it an accumulator, which it keeps while we hold that, or until it is moved.
    const bool is_required = parameter_.requires_grad();
    parameter_.set_requires_grad(true);
    auto now = torch::autograd::impl::grad_accumulator(parameter_);
    parameter_.set_requires_grad(is_required);
    if (now == accumulator_) return;
    now->add_pre_hook(std::make_unique<hook>(weak_from_this()));
    accumulator_ = std::move(now);
  }

 private:
  // Unlike a tensor's hook, it does not run for `torch::autograd::grad`, which accumulates nothing.
  struct hook final : torch::autograd::FunctionPreHook {
    explicit hook(std::weak_ptr<gradient_sum> sum) : owner(std::move(sum)) {}

    torch::autograd::variable_list operator()(
        const torch::autograd::variable_list& added) override {
      const auto alive = owner.lock();
      return alive && added[0].defined() ? torch::autograd::variable_list{alive->add(added[0])}
                                         : added;
    }

    std::weak_ptr<gradient_sum> owner;
  };

  // Returns what libtorch is still to add.
  at::Tensor add(const at::Tensor& added) {
    const std::lock_guard lock(mutex_);
    const at::Tensor& gradient = parameter_.grad();
    // One pass needs no sum, and a graph of the backward pass must have the addition in it.
    if (!std::exchange(has_first_, true) || !gradient.defined() || at::GradMode::is_enabled() ||
        gradient.layout() != c10::kStrided || added.layout() != c10::kStrided) {
      sum_.reset();
      return added;
    }
    // What the user has written to the gradient since, such as zeros, is the truth.
    const at::Tensor rounded = gradient.to(c10::kFloat, false, true);
    sum_ = sum_.defined() ? at::where(sum_.to(gradient.scalar_type()).eq(gradient), sum_, rounded)
                          : rounded;
    gradient.copy_(sum_.add_(added));
    return at::zeros_like(added);
  }

  at::Tensor parameter_;
  decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>())) accumulator_;
  std::mutex mutex_;  // several threads may run backward passes
  at::Tensor sum_;
  bool has_first_ = false;
};

}  // namespace lowprec::detail::libtorch
