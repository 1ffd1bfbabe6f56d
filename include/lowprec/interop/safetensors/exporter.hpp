// Writes weights alone, as PyTorch and the hub have them.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "lowprec/interop/rearranged.hpp"
#include "lowprec/interop/safetensors/conversion.hpp"
#include "lowprec/interop/safetensors/export_folder.hpp"
#include "lowprec/interop/safetensors/saver.hpp"

namespace lowprec::detail::safetensors {

inline std::vector<state_entry> weights_of(state_table& table) {
  std::vector<state_entry> weights;
  for (state_entry& entry : table.entries) {
    if (entry.name.find('@') != std::string::npos) continue;
    const std::vector<index_t> shape = entry.shape;
    weights.push_back(entry.holds_filters ? with_matrices_transposed(
                                                std::move(entry), shape[1] * shape[2], shape[3],
                                                {shape[0], shape[3], shape[1], shape[2]})
                                          : std::move(entry));
  }
  return weights;
}

// Rounds each floating tensor to nearest, as it is written.
inline void convert_weights(const std::string& where, std::span<state_entry> weights,
                            const std::string& type_name) {
  const dtype* const to = find_dtype(type_name, &dtype::name);
  // Narrower types need scales.
  if (to == nullptr || !to->is_floating() || to->kind.bytes < 2)
    fail(where, "the dtype must be F64, F32, F16 or BF16, not '", type_name, "'");
  const auto unrounded = std::make_shared<std::vector<double>>(piece_length);  // fits any type
  const auto scratch = std::make_shared<std::vector<any_number>>();
  for (state_entry& entry : weights) {
    const dtype* const from = &dtype_of(where, entry);
    if (!from->is_floating() || from == to || entry.keeps_type) continue;
    entry.kind = to->kind;
    entry.read = [=, name = entry.name, plain = entry.read](index_t first, index_t count,
                                                            void* piece) {
      plain(first, count, unrounded->data());
      if (!convert_piece(*from, unrounded->data(), *to, piece, count, *scratch))
        fail(where, "'", name, "' holds a value that is out of range for ", to->name);
    };
  }
}

inline index_t bytes_of(const state_entry& entry) { return entry.kind.packed_bytes(entry.size()); }

// A tensor over the limit has a shard of its own.
inline std::vector<std::span<state_entry>> in_shards(std::span<state_entry> entries,
                                                     index_t max_bytes) {
  std::vector<std::span<state_entry>> shards;
  do {
    std::size_t count = 0;
    for (index_t bytes = 0; count < entries.size(); ++count) {
      bytes += bytes_of(entries[count]);
      if (bytes > max_bytes && count > 0) break;
    }
    shards.push_back(entries.first(count));
    entries = entries.subspan(count);
  } while (!entries.empty());
  return shards;
}

template <class>
void export_weights(const std::filesystem::path& path, const export_options& options,
                    const lister& list_objects) {
  const auto& [max_shard_bytes, type_name] = options;
  master_list masters;
  state_table table;
  table.is_exporting = true;
  table.masters = &masters;
  // A layer may come before the optimizer that has its masters.
  for (const bool seeks_masters : {true, false}) {
    table.seeks_masters = seeks_masters;
    list_objects(state_list(table));
  }
  const std::string where = "export_weights '" + path.string() + "'";
  if (max_shard_bytes < 1) fail(where, "max_shard_bytes must be at least 1, not ", max_shard_bytes);
  for (const std::string& name : table.merged) {
    if (table.places.contains(name))
      fail(where, "'", name,
           "' is an adapter that the export merges into its layer's weights, so it cannot be "
           "listed by itself; export the model without the optimizer");
  }
  std::vector<state_entry> weights = weights_of(table);
  if (!type_name.empty()) convert_weights(where, weights, type_name);
  const std::map<std::string, std::string> labels = metadata_of(table);

  if (path.extension() == ".safetensors") {
    check_replaceable(where, path);
    replacement_file file(where, path);
    write(where, weights, labels, file);
    return file.commit();
  }

  const auto shards = in_shards(weights, max_shard_bytes);
  export_folder folder(where, path);
  std::map<std::string, std::string> shard_names;
  index_t total_bytes = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string name = shard_name(i, shards.size());
    write(where, shards[i], labels, folder.add(name));
    for (const state_entry& entry : shards[i]) {
      shard_names[entry.name] = name;
      total_bytes += bytes_of(entry);
    }
  }
  if (shards.size() > 1) write_index(shard_names, total_bytes, folder.add(index_name));
  folder.commit();
}

}  // namespace lowprec::detail::safetensors
