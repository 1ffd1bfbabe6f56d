// Saves and loads what objects list. The format is described in docs/checkpoints.md.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "lowprec/core/state.hpp"
#include "lowprec/interop/safetensors/exporter.hpp"
#include "lowprec/interop/safetensors/loader.hpp"
#include "lowprec/interop/safetensors/saver.hpp"

namespace lowprec {

/// A tensor of a safetensors file.
struct stored_tensor {
  std::string dtype;  ///< As the format spells it, such as "BF16".
  std::vector<index_t> shape;
};

/// Writes optimizers, layers, `named` values and your own objects to one safetensors file. If it
/// fails or is killed, an old file of that name stays whole.
template <class... Objects>
void save(const std::filesystem::path& path, Objects&&... objects) {
  detail::state_table table;
  state_list(table).add(objects...);
  detail::safetensors::save(path, table);
}

struct export_options {
  extent max_shard_bytes = 5'000'000'000;
  /// The type of all floating tensors, such as "BF16". By default each is as exact as it is known:
  /// "F32" for weights that have masters.
  std::string dtype{};
};

/// Writes only what PyTorch's `state_dict` has: weights under all of their names, and running
/// statistics. A path that does not end in `.safetensors` is a folder, as on the hub. It replaces
/// only what lowprec wrote, and if it fails or is killed, the old export stays whole.
template <class... Objects>
void export_weights(const std::filesystem::path& path, const export_options& options,
                    Objects&&... objects) {
  detail::master_list masters;
  detail::state_table table;
  table.is_exporting = true;
  table.masters = &masters;
  // A layer may come before the optimizer that has its masters.
  for (const bool seeks_masters : {true, false}) {
    table.seeks_masters = seeks_masters;
    state_list(table).add(objects...);
  }
  detail::safetensors::export_weights(path, options.max_shard_bytes, options.dtype, table);
}

template <class First, class... Objects>
requires(!std::same_as<std::remove_cvref_t<First>, export_options>) void export_weights(
    const std::filesystem::path& path, First&& first, Objects&&... objects) {
  lowprec::export_weights(path, export_options{}, first, objects...);
}

/// Reads them back, converting where their types differ from the file's. If it refuses the file,
/// nothing has changed. The path may also be an index of shards, or a folder as on the hub.
template <class... Objects>
load_report load(const std::filesystem::path& path, Objects&&... objects) {
  detail::safetensors::loader file(path);
  detail::state_table table;
  table.is_loading = true;
  table.look_up = [&](const std::string& name) { return file.shape_of(name); };
  table.read_float = [&](const std::string& name) { return file.read_float(name); };
  state_list(table).add(objects...);
  return file.load(table);
}

/// What any safetensors file holds, by name. Only its header is read.
inline std::map<std::string, stored_tensor> list_tensors(const std::filesystem::path& path) {
  const detail::safetensors::input_shards file("list_tensors", path);
  std::map<std::string, stored_tensor> tensors;
  for (const auto& [name, tensor] : file.contents().tensors)
    tensors[name] = {tensor.dtype, tensor.shape};
  return tensors;
}

}  // namespace lowprec
