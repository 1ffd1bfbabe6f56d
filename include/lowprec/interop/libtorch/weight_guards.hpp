// `libtorch::linear` has the arguments of `torch::linear`, so it finds its guard by its weights.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "lowprec/ops/product_guard.hpp"

namespace lowprec::detail::libtorch {

// Autograd can keep such a class from a forward to its backward.
struct weight_guards : torch::CustomClassHolder {
  std::mutex mutex;  // since threads may share a model
  std::shared_ptr<product_guard> guard = std::make_shared<product_guard>();

  static c10::intrusive_ptr<weight_guards> of(const at::Tensor& weights) {
    // Never destroyed, because a model with static storage may outlive any other object.
    static auto* const known = new registry;
    const std::lock_guard lock(known->mutex);
    if (known->entries.size() >= 2 * known->survivors) {
      std::erase_if(known->entries, [](const auto& each) { return each.first.first.expired(); });
      known->survivors = known->entries.size() + 1;
    }
    auto& found =
        known->entries[{weights.storage().getWeakStorageImpl(), weights.storage_offset()}];
    if (!found) found = c10::make_intrusive<weight_guards>();
    return found;
  }

 private:
  struct registry {
    // By storage and offset, which a view that is made anew in each pass keeps.
    using key = std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, std::int64_t>;

    std::mutex mutex;
    std::map<key, c10::intrusive_ptr<weight_guards>> entries;
    std::size_t survivors = 0;  // of the latest sweep
  };
};

}  // namespace lowprec::detail::libtorch
