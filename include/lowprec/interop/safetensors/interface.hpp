// The four functions that read and write checkpoints. They know none of the user's types, so
// lowprec::kernels compiles them once, and its users parse no other file of this folder.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "lowprec/core/state.hpp"

namespace lowprec {

/// A tensor of a safetensors file.
struct stored_tensor {
  std::string dtype;  ///< As the format spells it, such as "BF16".
  std::vector<index_t> shape;
};

struct export_options {
  extent max_shard_bytes = 5'000'000'000;
  /// The type of all floating tensors, such as "BF16". By default each is as exact as it is known:
  /// "F32" for weights that have masters.
  std::string dtype{};
};

/// Where a load was not a plain copy, by the names in the file.
struct load_report {
  std::vector<std::string> converted;  ///< Came from another type, or a weight from its master.
  std::vector<std::string> reset;      ///< Were not in the file, and start afresh.
  std::vector<std::string> unused;     ///< Are in the file, and nothing asked for them.
  /// Layers' settings for training, such as a dropout rate, that had another value when saved.
  std::vector<std::string> changed{};

  bool is_exact() const { return converted.empty() && reset.empty() && changed.empty(); }
};

namespace detail::safetensors {

// Adds the user's objects to a list.
using lister = std::function<void(state_list)>;

LOWPREC_DETAIL_ON_DEMAND
LOWPREC_DETAIL_SETUP void save(const std::filesystem::path& path, const lister& list_objects);
LOWPREC_DETAIL_ON_DEMAND
LOWPREC_DETAIL_SETUP void export_weights(const std::filesystem::path& path,
                                         const export_options& options, const lister& list_objects);
LOWPREC_DETAIL_ON_DEMAND
LOWPREC_DETAIL_SETUP load_report load(const std::filesystem::path& path,
                                      const lister& list_objects);
LOWPREC_DETAIL_ON_DEMAND
std::map<std::string, stored_tensor> list_tensors(const std::filesystem::path& path);

}  // namespace detail::safetensors
}  // namespace lowprec
