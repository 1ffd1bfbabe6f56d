// What a layer's parameter shares with the optimizers and the checkpoints that take it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lowprec/core/view.hpp"

namespace lowprec::detail {

// A batch norm's running statistic, which joins any optimizer that takes one of its parameters.
struct attached_statistic {
  const char* suffix;
  array_view<float, 1> committed;
  array_view<float, 1> proposed;
};

// An optimizer's more exact copy of some weights, which an export takes in their place.
struct master_source {
  const void* weights;
  index_t size;
  std::function<void(index_t first, index_t count, void* floats)> read;  // to the host's memory
};

// What a layer's setting decides, and so what a load does if the file has another value.
enum class setting_role {
  encoding,  // what the stored numbers mean: an error, and an export has it too
  function,  // what the layer computes from them: an error
  training   // only how it trains: the load is not exact
};

struct layer_setting {
  std::string value;
  setting_role role = setting_role::function;
};

template <class... Parts>
layer_setting training_setting(const Parts&... parts) {
  return {text_of(parts...), setting_role::training};
}

struct parameter_record {
  std::map<std::string, layer_setting> settings;  // of its layer, for an optimizer's checkpoint
  bool holds_filters = false;                     // a convolution's weights: K, R, S, C
  std::vector<attached_statistic> statistics;
  std::vector<std::weak_ptr<master_source>> masters;  // the latest optimizer's first
  int optimizers = 0;                                 // that have it now
  // Counts the times that an optimizer took the gradient, or the library wrote the weights.
  std::uint64_t updates = 0;
  std::string gradient_fault;  // why the gradient of tied weights must not be used now
};

}  // namespace lowprec::detail
