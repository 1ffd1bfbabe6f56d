// A checkpoint as the hub has it: one file, or shards with an index.
#pragma once

#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "lowprec/interop/safetensors/file.hpp"

namespace lowprec::detail::safetensors {

inline constexpr const char* single_name = "model.safetensors";
inline constexpr const char* index_name = "model.safetensors.index.json";

// Each tensor's shard.
inline std::map<std::string, std::string> read_index(const std::string& where,
                                                     const std::filesystem::path& path) {
  using json = nlohmann::json;
  constexpr int max_depth = 16;
  std::error_code failure;
  const std::uint64_t size = std::filesystem::file_size(path, failure);
  if (failure) fail(where, failure.message());
  if (size > max_header_bytes)
    fail(where, "the index passes the limit of ", max_header_bytes, " bytes");
  const auto limit_depth = [&](int depth, json::parse_event_t /*event*/, json& /*value*/) {
    if (depth > max_depth) fail(where, "the index is nested deeper than ", max_depth);
    return true;
  };
  const json index = json::parse(std::ifstream(path), limit_depth, false);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object())
    fail(where, "the index is not JSON with a weight_map");

  std::map<std::string, std::string> shards;
  for (const auto& entry : map->items()) {
    const auto* const shard = entry.value().get_ptr<const std::string*>();
    if (shard == nullptr || std::filesystem::path(*shard).has_parent_path())
      fail(where, "the shard of '", entry.key(), "' must be the name of a file beside the index");
    shards[entry.key()] = *shard;
  }
  return shards;
}

// The tensors of a file, of an index's shards, or of a folder that has either.
class input_shards {
 public:
  input_shards(const std::string& operation, const std::filesystem::path& given) {
    const std::filesystem::path path = within_folder(operation, given);
    where_ = operation + " '" + path.string() + "'";
    if (!path.string().ends_with(".index.json")) {
      add(operation, path);
      return;
    }
    std::map<std::string, std::size_t> numbers;
    for (const auto& [tensor, shard] : read_index(where_, path)) {
      const auto [number, is_new] = numbers.emplace(shard, files_.size());
      if (is_new) add(operation, path.parent_path() / shard);
      const tensor_record* const found = find(tensor);
      if (found == nullptr || found->shard != number->second)
        fail(where_, "the index puts '", tensor, "' in ", shard, ", which lacks it");
    }
  }

  const std::string& where() const { return where_; }
  const header& contents() const { return all_; }
  const tensor_record* find(const std::string& name) const {
    const auto found = all_.tensors.find(name);
    return found == all_.tensors.end() ? nullptr : &found->second;
  }

  void read(const tensor_record& tensor, index_t offset, void* target, std::size_t bytes) {
    files_[tensor.shard].read(tensor.offsets[0] + offset, target, bytes);
  }

 private:
  // The single file comes first, as in transformers.
  static std::filesystem::path within_folder(const std::string& operation,
                                             const std::filesystem::path& path) {
    std::error_code ignored;
    if (!std::filesystem::is_directory(path, ignored)) return path;
    for (const char* name : {single_name, index_name}) {
      if (std::filesystem::exists(path / name, ignored)) return path / name;
    }
    fail(operation + " '" + path.string() + "'", "this is a directory with neither ", single_name,
         " nor ", index_name);
  }

  void add(const std::string& operation, const std::filesystem::path& path) {
    const header& own = files_.emplace_back(operation, path).contents();
    all_.metadata.insert(own.metadata.begin(), own.metadata.end());
    for (const auto& each : own.tensors) {
      const auto [place, is_new] = all_.tensors.insert(each);
      if (!is_new) fail(where_, "'", each.first, "' is in two shards");
      place->second.shard = files_.size() - 1;
    }
  }

  std::string where_;
  std::deque<input_file> files_;
  header all_;
};

}  // namespace lowprec::detail::safetensors
