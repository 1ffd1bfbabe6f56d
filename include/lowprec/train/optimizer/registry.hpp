// The host's record of an optimizer's tensors: their names, shapes and memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lowprec/core/tracked.hpp"
#include "lowprec/number/random.hpp"
#include "lowprec/ops/machinery/checks.hpp"
#include "lowprec/train/optimizer/groups.hpp"

namespace lowprec::detail {

// The stream of noise that belongs to a name: FNV-1a, mixed. Changing it would change every run.
constexpr std::uint64_t stream_of(std::string_view name) {
  std::uint64_t hash = 0xcbf29ce484222325U;
  for (const char letter : name)
    hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3U;
  return mix(hash);
}

// A set of addresses, as ranges that do not overlap.
class address_set {
 public:
  bool meets(byte_range range) const {
    const auto next = starts_.upper_bound(range.first);
    return range.length > 0 && next != starts_.end() && next->second < range.first + range.length;
  }

  void insert(byte_range range) {
    index_t begin = range.first;
    index_t end = range.first + range.length;
    auto next = starts_.upper_bound(begin);
    for (; next != starts_.end() && next->second < end; next = starts_.erase(next)) {
      begin = smaller(begin, next->second);
      end = larger(end, next->first);
    }
    if (begin < end) starts_[end] = begin;
  }

  // For a range that meets no other.
  void erase(byte_range range) {
    if (range.length > 0) starts_.erase(range.first + range.length);
  }

 private:
  std::map<index_t, index_t> starts_;  // by the end of each range
};

struct tensor_record {
  std::string name;
  std::vector<index_t> shape;
  index_t size;
  group_id group;
  bool is_float;  // in both arrays, whatever the policy's types
  void* weights;
  const void* gradient;
  std::vector<index_t> splits{};  // the rows of each matrix that it joins, or none
  bool has_gradient = true;       // or else that pointer is not to be read
  index_t weight_bytes = 0;
  index_t gradient_bytes = 0;
  std::uint32_t number = 0;  // in the order of `add`

  // These are null unless the weights are a layer's.
  shared_record memory{};
  parameter_record* parameter = nullptr;

  bool frozen = false;
  bool was_ever_frozen = false;  // these two decide what a checkpoint says of freezing
  bool was_ever_in_frozen_group = false;
  bool lacks_gradient = false;  // until the next `accumulate` or `step`
  bool has_rule_state = false;  // a step has seen to its allocation
  bool has_sum = false;         // of micro-batches, since the last step
  bool was_in_last_micro_batch = false;
  bool is_active = true;  // in the pass under way

  byte_range weight_range() const {
    return {reinterpret_cast<std::intptr_t>(weights), weight_bytes};
  }
  byte_range gradient_range() const {
    return {reinterpret_cast<std::intptr_t>(gradient), has_gradient ? gradient_bytes : 0};
  }

  void check_alive(std::string_view operation) const {
    if (memory && memory->is_freed)
      fail(operation, "the layer that owned '", name, "' has been destroyed");
  }

  bool has_faulty_gradient() const {
    return is_active && parameter != nullptr && !parameter->gradient_fault.empty();
  }
  void check_gradient(std::string_view operation) const {
    if (has_faulty_gradient()) fail(operation, "'", name, "': ", parameter->gradient_fault);
  }

  void note_gradient_taken() const {
    if (parameter == nullptr) return;
    ++parameter->updates;
    parameter->gradient_fault.clear();
  }
  void note_write() const {
    if (memory) memory->note_write();
  }
};

class tensor_registry {
 public:
  // Gradients are only read, so tensors may share them.
  LOWPREC_DETAIL_SETUP void check_new(std::string_view name, byte_range weights,
                                      byte_range gradients) {
    if (have_gradients_moved_) {
      gradients_ = {};
      for (const tensor_record& each : records_) gradients_.insert(each.gradient_range());
      have_gradients_moved_ = false;
    }
    if (numbers_.contains(name)) fail("optimizer::add", "there is already a tensor '", name, "'");
    if (weights_.meets(weights) || weights_.meets(gradients) || gradients_.meets(weights)) {
      fail("optimizer::add", "'", name, "' overlaps a tensor that was added before; add shared ",
           "weights once");
    }
  }

  // Numbers a tensor that has passed `check_new`. If this or `admit(record)` throws, nothing of the
  // tensor stays.
  template <class Admit>
  LOWPREC_DETAIL_SETUP void add(tensor_record tensor, const Admit& admit) {
    tensor.number = size();
    const auto take_back = [this](tensor_record* added) {
      numbers_.erase(added->name);
      weights_.erase(added->weight_range());
      have_gradients_moved_ = true;
      records_.pop_back();
    };
    std::unique_ptr<tensor_record, decltype(take_back)> added(
        &records_.emplace_back(std::move(tensor)), take_back);
    numbers_[added->name] = added->number;
    weights_.insert(added->weight_range());
    gradients_.insert(added->gradient_range());
    admit(*added);
    (void)added.release();
  }

  // It allocates nothing, because a gradient may move in every step.
  void move_gradient(std::string_view operation, tensor_record& tensor, const void* gradient) {
    if (weights_.meets({reinterpret_cast<std::intptr_t>(gradient), tensor.gradient_bytes}))
      fail(operation, "the gradient of '", tensor.name, "' overlaps weights");
    tensor.gradient = gradient, tensor.has_gradient = true;
    have_gradients_moved_ = true;
  }

  void forget_gradient(tensor_record& tensor) {
    tensor.has_gradient = false;
    have_gradients_moved_ = true;
  }

  LOWPREC_DETAIL_SETUP void move_weights(std::string_view operation,
                                         const std::vector<void*>& places) {
    address_set moved;
    for (const tensor_record& each : records_) {
      const byte_range range{reinterpret_cast<std::intptr_t>(places[each.number]),
                             each.weight_bytes};
      if (moved.meets(range)) fail(operation, "'", each.name, "' now overlaps other weights");
      moved.insert(range);
    }
    weights_ = std::move(moved);
    for (tensor_record& each : records_) each.weights = places[each.number];
  }

  bool contains(std::string_view name) const { return numbers_.contains(name); }
  tensor_record& find(std::string_view operation, std::string_view name) {
    const auto found = numbers_.find(name);
    if (found == numbers_.end()) fail(operation, "there is no tensor '", name, "'");
    return records_[found->second];
  }

  const tensor_record& operator[](std::size_t number) const { return records_[number]; }
  std::uint32_t size() const { return static_cast<std::uint32_t>(records_.size()); }
  auto begin() const { return records_.begin(); }
  auto end() const { return records_.end(); }
  auto begin() { return records_.begin(); }
  auto end() { return records_.end(); }

 private:
  std::deque<tensor_record> records_;  // others refer to them, so they must not move
  std::map<std::string, std::size_t, std::less<>> numbers_;
  address_set weights_;
  address_set gradients_;
  bool have_gradients_moved_ = false;
};

}  // namespace lowprec::detail
