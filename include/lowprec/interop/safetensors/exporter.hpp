// Writes weights alone, as PyTorch and the hub have them.
#pragma once

#include <fnmatch.h>

#include <deque>
#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "lowprec/interop/rearranged.hpp"
#include "lowprec/interop/safetensors/saver.hpp"
#include "lowprec/interop/safetensors/shards.hpp"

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

// Readers would take the files of an earlier export for this one's.
inline void remove_other_exports(const std::string& where, const std::filesystem::path& folder,
                                 const std::set<std::string>& written) {
  std::error_code failure;
  for (std::filesystem::directory_iterator each(folder, failure), end; !failure && each != end;) {
    const std::string name = each->path().filename().string();
    const bool is_ours = name == single_name || name == index_name ||
                         fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name.c_str(), 0) == 0;
    if (is_ours && !written.contains(name)) std::filesystem::remove(each->path(), failure);
    if (!failure) each.increment(failure);
  }
  if (failure) fail(where, failure.message());
}

inline void export_weights(const std::filesystem::path& path, index_t max_shard_bytes,
                           state_table& table) {
  const std::string where = "export_weights '" + path.string() + "'";
  if (max_shard_bytes < 1) fail(where, "max_shard_bytes must be at least 1, not ", max_shard_bytes);
  for (const std::string& name : table.merged) {
    if (table.places.contains(name))
      fail(where, "'", name, "' is merged into its weights already; leave the optimizer out");
  }
  std::vector<state_entry> weights = weights_of(table);
  const bool is_one_file = path.extension() == ".safetensors";
  const auto shards = in_shards(weights, is_one_file ? largest_span : max_shard_bytes);
  std::error_code failure;
  if (!is_one_file) std::filesystem::create_directories(path, failure);
  if (failure) fail(where, failure.message());

  // No old file is replaced until all new ones are written.
  std::deque<replacement_file> files;
  std::set<std::string> names;
  nlohmann::json index;
  index_t total_bytes = 0;
  for (const std::span<state_entry> shard : shards) {
    char numbered[80];
    (void)std::snprintf(numbered, sizeof numbered, "model-%05zu-of-%05zu.safetensors",
                        files.size() + 1, shards.size());
    const char* const name = shards.size() == 1 ? single_name : numbered;
    names.insert(name);
    write(where, shard, {{export_key, "1"}},
          files.emplace_back(where, is_one_file ? path : path / name));
    for (const state_entry& entry : shard) {
      index["weight_map"][entry.name] = name;
      total_bytes += bytes_of(entry);
    }
  }
  if (shards.size() > 1) {
    index["metadata"]["total_size"] = total_bytes;
    names.insert(index_name);
    const std::string text = index.dump(2) + '\n';
    files.emplace_back(where, path / index_name).write(text.data(), text.size());
  }
  for (replacement_file& file : files) file.commit();

  if (!is_one_file) remove_other_exports(where, path, names);
}

}  // namespace lowprec::detail::safetensors
