// A linear layer in our arithmetics, for libtorch's autograd.
#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include <mutex>
#include <optional>
#include <string_view>
#include <type_traits>

#include "lowprec/interop/libtorch/view.hpp"
#include "lowprec/interop/libtorch/weight_guards.hpp"

namespace lowprec {
namespace detail::libtorch {
inline namespace LOWPREC_DETAIL_TORCH_DEVICES {

struct linear_pass {
  c10::intrusive_ptr<weight_guards> guards;  // null unless the products may run in int8
  guard_options options;
};

// y = x * transposed(w) + bias, as a linear layer's product `Which`.
template <class Matmul, product Which, class Exec>
void guarded_product(const Exec& exec, linear_pass pass, const auto& x, const auto& w,
                     const auto& y, const auto& bias) {
  const auto operands = product_of<Which>(Which == product::weight_gradient ? transposed(x) : x,
                                          Which == product::forward ? w : transposed(w));
  if constexpr (takes_integers<Matmul, Exec>) {
    // Only the choice is locked, so that threads which share a model multiply at the same time.
    std::unique_lock lock(pass.guards->mutex);
    const bool rejects = pass.guards->guard->rejects<Matmul>(exec, operands, y, pass.options);
    lock.unlock();
    if (rejects) return operands.template compute<as_stored>(exec, y, bias);
  }
  operands.template compute<Matmul>(exec, y, bias);
}

// The same for autograd, of matrices with one type and device.
template <class Matmul, product Which = product::forward>
struct linear_function : torch::autograd::Function<linear_function<Matmul, Which>> {
  using context = torch::autograd::AutogradContext;

  static at::Tensor forward(context* saved, const at::Tensor& x, const at::Tensor& w,
                            const std::optional<at::Tensor>& bias, const linear_pass& pass) {
    // Each is needed only for the other's gradient.
    saved->save_for_backward(
        {w.requires_grad() ? x : at::Tensor(), x.requires_grad() ? w : at::Tensor()});
    saved->saved_data["has_bias"] = bias.has_value();
    if (pass.guards) saved->saved_data["guards"] = c10::IValue::make_capsule(pass.guards);
    at::Tensor y = at::empty({x.size(0), w.size(0)}, x.options().requires_grad(std::nullopt));
    const auto multiply = [&]<class T>(T /*type*/) {
      using lowprec::libtorch::view;
      const optional_bias<T> added{bias ? view<const T, 1>(*bias) : array_view<const T, 1>{}};
      on_device(x.device(), [&](const auto& exec) {
        guarded_product<Matmul, Which>(exec, pass, view<const T, 2>(x), view<const T, 2>(w),
                                       view<T, 2>(y), added);
      });
    };
    if (x.scalar_type() == c10::kFloat) multiply(float{});
    if (x.scalar_type() == c10::kHalf) multiply(half{});
    if (x.scalar_type() == c10::kBFloat16) multiply(bfloat16{});
    return y;
  }

  // Only first derivatives have guards, so higher ones multiply as stored.
  template <product Gradient>
  using derivative =
      std::conditional_t<Which == product::forward && !std::same_as<Matmul, as_stored>,
                         linear_function<Matmul, Gradient>, linear_function<as_stored>>;

  // It calls this same function, so that it has derivatives of any order.
  static torch::autograd::variable_list backward(context* saved,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list operands = saved->get_saved_variables();
    const at::Tensor& x = operands[0];
    const at::Tensor& w = operands[1];
    linear_pass pass;
    if (const c10::IValue& guards = saved->saved_data["guards"]; guards.isCapsule())
      pass.guards = c10::static_intrusive_pointer_cast<weight_guards>(guards.toCapsule());
    // The gradient of a sum is one number at strides of 0, which would be gathered slowly.
    const at::Tensor dy = gradients[0].contiguous();
    const std::optional<at::Tensor> none;
    torch::autograd::variable_list found(4);
    if (saved->needs_input_grad(0))
      found[0] = derivative<product::input_gradient>::apply(dy, w.t(), none, pass);
    if (saved->needs_input_grad(1))
      found[1] = derivative<product::weight_gradient>::apply(dy.t(), x.t(), none, pass);
    if (saved->saved_data["has_bias"].toBool() && saved->needs_input_grad(2)) found[2] = dy.sum(0);
    return found;
  }
};

// Not through autocast's cache, which keeps the weights of before a step until it is cleared.
inline at::Tensor as_autocast_would(const at::Tensor& tensor) {
  if (!tensor.defined() || !(tensor.is_cpu() || tensor.is_cuda())) return tensor;
  const c10::DeviceType device = tensor.device().type();
  return at::autocast::is_autocast_enabled(device) && at::autocast::is_eligible(tensor, device)
             ? tensor.to(at::autocast::get_autocast_dtype(device))
             : tensor;
}

template <class Matmul>
at::Tensor checked_linear(const at::Tensor& x, const at::Tensor& own_weight,
                          const at::Tensor& bias) {
  const at::Tensor weight = as_autocast_would(own_weight);
  constexpr std::string_view operation = "libtorch::linear";
  if (!weight.defined()) fail(operation, "the weight is undefined");
  const c10::ScalarType type = weight.scalar_type();
  if (type != c10::kFloat && type != c10::kHalf && type != c10::kBFloat16)
    fail(operation, "the weight has type ", c10::toString(type), ", not Float, Half or BFloat16");
  check_known(operation, "the weight", weight.device());
  const auto check = [&](std::string_view name, const at::Tensor& tensor) {
    check_tensor(operation, name, tensor, type);
    if (tensor.device() != weight.device())
      fail(operation, name, " is on ", tensor.device().str(), ", but the weight on ",
           weight.device().str());
  };
  check("the weight", weight);
  check("the input", x);
  if (bias.defined()) check("the bias", bias);
  if (weight.dim() != 2 || x.dim() == 0 || x.size(-1) != weight.size(1)) {
    fail(operation, "the input has shape ", list_text(x.sizes()), ", but the weight ",
         list_text(weight.sizes()), "; they must be [..., inputs] and [outputs, inputs]");
  }
  if (bias.defined() && (bias.dim() != 1 || bias.size(0) != weight.size(0)))
    fail(operation, "the bias has shape ", list_text(bias.sizes()), ", not [", weight.size(0), "]");

  auto shape = x.sizes().vec();
  shape.back() = weight.size(0);
  const at::Tensor rows = x.dim() == 1 ? x.unsqueeze(0) : x.flatten(0, -2);
  linear_pass pass{.guards = {}, .options = {.is_evaluation = !c10::GradMode::is_enabled()}};
  if (!std::same_as<Matmul, as_stored>) pass.guards = weight_guards::of(own_weight);
  return linear_function<Matmul>::apply(rows, weight,
                                        bias.defined() ? std::optional(bias) : std::nullopt, pass)
      .view(shape);
}

}  // namespace LOWPREC_DETAIL_TORCH_DEVICES
}  // namespace detail::libtorch

namespace libtorch {
inline namespace LOWPREC_DETAIL_TORCH_DEVICES {

/// As `torch::linear`, with its three products under `Matmul`. The tensors are all float, all half
/// or all bfloat16, or autocast makes them so.
template <class Matmul = as_stored>
at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {}) {
  using detail::libtorch::as_autocast_would;
  return detail::libtorch::checked_linear<Matmul>(as_autocast_would(x), weight,
                                                  as_autocast_would(bias));
}

}  // namespace LOWPREC_DETAIL_TORCH_DEVICES
}  // namespace libtorch
}  // namespace lowprec
