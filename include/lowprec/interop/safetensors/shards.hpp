// A checkpoint as the hub has it: one file, or shards with an index.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lowprec/interop/safetensors/file.hpp"

namespace lowprec::detail::safetensors {

inline constexpr const char* single_name = "model.safetensors";
inline constexpr const char* index_name = "model.safetensors.index.json";

// Maps each tensor's name to that of its shard.
LOWPREC_DETAIL_SETUP inline std::map<std::string, std::string> read_index(
    const std::string& where, const std::filesystem::path& path) {
  std::error_code failure;
  const std::uint64_t size = std::filesystem::file_size(path, failure);
  if (failure) fail(where, failure.message());
  if (size > max_header_bytes)
    fail(where, "the index exceeds the limit of ", max_header_bytes, " bytes");
  std::string text(size, ' ');
  std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text));

  std::map<std::string, std::string> shards;
  bool has_map = false;
  json_reader::read(text, [&](const json_event& event) {
    constexpr int max_depth = 16;
    if (event.depth > max_depth) fail(where, "the index is nested deeper than ", max_depth);
    if (event.kind == json_kind::fault) has_map = false;
    if (event.name != "weight_map" || event.kind >= json_kind::key) return;
    if (event.depth == 1) has_map = event.kind == json_kind::object, shards.clear();
    if (event.depth == 1 || !has_map) return;
    if (event.kind != json_kind::string || std::filesystem::path(event.text).has_parent_path())
      fail(where, "the shard of '", event.field, "' must be the name of a file beside the index");
    shards[event.field] = event.text;
  });
  if (!has_map) fail(where, "the index is not JSON with a weight_map");
  return shards;
}

// The tensors of a file, of an index's shards, or of a folder that has either.
class input_shards {
 public:
  LOWPREC_DETAIL_SETUP input_shards(const std::string& operation,
                                    const std::filesystem::path& given) {
    const std::filesystem::path path = within_folder(operation, given);
    where_ = operation + " '" + path.string() + "'";
    if (!path.string().ends_with(".index.json")) {
      add(operation, path);
      return;
    }
    std::map<std::string, std::size_t> numbers;
    for (const auto& [tensor, shard] : read_index(where_, path)) {
      if (!numbers.contains(shard)) {
        numbers[shard] = files_.size();
        add(operation, path.parent_path() / shard);
      }
      const tensor_record* const found = find(tensor);
      if (found == nullptr || found->shard != numbers[shard])
        fail(where_, "the index puts '", tensor, "' in ", shard, ", which has no such tensor");
    }
  }

  const std::string& where() const { return where_; }
  const header& contents() const { return all_; }
  const tensor_record* find(const std::string& name) const {
    const auto found = all_.tensors.find(name);
    return found == all_.tensors.end() ? nullptr : &found->second;
  }

  void read(const tensor_record& tensor, index_t offset, void* target, std::size_t bytes) {
    files_[tensor.shard]->read(tensor.offsets[0] + offset, target, bytes);
  }

 private:
  // The single file comes first, as in transformers.
  LOWPREC_DETAIL_SETUP static std::filesystem::path within_folder(
      const std::string& operation, const std::filesystem::path& path) {
    std::error_code ignored;
    if (!std::filesystem::is_directory(path, ignored)) return path;
    for (const char* name : {single_name, index_name}) {
      if (std::filesystem::exists(path / name, ignored)) return path / name;
    }
    fail(operation + " '" + path.string() + "'", "this is a directory with neither ", single_name,
         " nor ", index_name);
  }

  LOWPREC_DETAIL_SETUP void add(const std::string& operation, const std::filesystem::path& path) {
    const header& own =
        files_.emplace_back(std::make_unique<input_file>(operation, path))->contents();
    for (const auto& [key, value] : own.metadata) {
      if (!all_.metadata.contains(key)) all_.metadata[key] = value;
    }
    for (const auto& [name, tensor] : own.tensors) {
      if (all_.tensors.contains(name)) fail(where_, "'", name, "' is in two shards");
      (all_.tensors[name] = tensor).shard = files_.size() - 1;
    }
  }

  std::string where_;
  std::vector<std::unique_ptr<input_file>> files_;
  header all_;
};

}  // namespace lowprec::detail::safetensors
