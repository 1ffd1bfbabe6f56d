// A module's parameters and buffers in a checkpoint.
#pragma once

#include <ATen/ops/from_blob.h>
#include <torch/ordered_dict.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/core/state.hpp"
#include "lowprec/interop/libtorch/view.hpp"

namespace lowprec {
namespace detail::libtorch {

template <class Module>
concept is_module = requires(const Module& given) {
  given.named_parameters();
  given.named_buffers();
};

template <class... Types>
std::optional<number_kind> kind_among(c10::ScalarType type) {
  std::optional<number_kind> kind;
  ((kind = type == lowprec::libtorch::dtype<Types> ? kind_of<Types>() : kind), ...);
  return kind;
}

// libtorch does the copying, so the tensor may have any strides and any device.
inline state_entry entry_of(const state_table& table, const std::string& name,
                            const at::Tensor& given) {
  const auto kind =
      kind_among<double, float, half, bfloat16, float8_e4m3fn, float8_e5m2, float8_e4m3fnuz,
                 float8_e5m2fnuz, float8_e8m0fnu, std::int64_t, std::int32_t, std::int16_t,
                 std::int8_t, std::uint8_t, bool>(given.scalar_type());
  if (!kind)
    fail(table.operation(), "'", name, "' has type ", c10::toString(given.scalar_type()),
         ", which a checkpoint cannot hold");
  check_tensor(table.operation(), text_of("'", name, "'"), given, given.scalar_type());
  const at::Tensor tensor = given.detach();
  const auto on_host = [type = tensor.scalar_type()](index_t count, const void* piece) {
    return at::from_blob(const_cast<void*>(piece), {count}, type);
  };
  const auto read = [=](index_t first, index_t count, void* piece) {
    on_host(count, piece).copy_(tensor.reshape({-1}).narrow(0, first, count));
  };
  const auto write = [=](index_t first, index_t count, const void* piece) {
    at::Tensor from = tensor.contiguous();
    from.view({-1}).narrow(0, first, count).copy_(on_host(count, piece));
    if (tensor.is_contiguous()) return;
    // An expanded axis has one element in memory.
    at::Tensor to = tensor;
    for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
      if (tensor.stride(axis) == 0) to = to.narrow(axis, 0, 1), from = from.narrow(axis, 0, 1);
    }
    to.copy_(from);
  };
  state_entry entry(name, *kind, tensor.sizes().vec(), tensor.const_data_ptr());
  entry.read = read, entry.write = write;
  entry.is_converted = !tensor.is_contiguous();
  return entry;
}

}  // namespace detail::libtorch

namespace libtorch {

/// A module's parameters and buffers, for `save`, `load` and `export_weights`.
class state_dict {
 public:
  state_dict() = default;

  template <detail::libtorch::is_module Module>
  explicit state_dict(const Module& net)
      : parameters_(net.named_parameters()), buffers_(net.named_buffers()) {}

  /// A buffer that a file lacks keeps its values, and is reported as reset.
  void list_state(state_list& state) {
    detail::state_table& table = state.table();
    std::map<c10::TensorImpl*, std::vector<std::string>> names;
    for (const auto& each : parameters_) names[each->unsafeGetTensorImpl()].push_back(each.key());
    for (const auto& each : parameters_) {
      detail::state_entry entry = detail::libtorch::entry_of(table, each.key(), each.value());
      if (entry.shape.empty()) entry.shape = {1};  // as an optimizer lists a scalar
      table.add_tied_weights(std::move(entry), names[each->unsafeGetTensorImpl()]);
    }
    for (const auto& each : buffers_)
      table.add(detail::libtorch::entry_of(table, each.key(), each.value()).or_else([] {}));
  }

 private:
  torch::OrderedDict<std::string, at::Tensor> parameters_;
  torch::OrderedDict<std::string, at::Tensor> buffers_;
};

}  // namespace libtorch
}  // namespace lowprec
