// Replaces the weights in a model's folder, if they are an export of ours.
#pragma once

#include <fnmatch.h>

#include <cstdio>
#include <deque>
#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "lowprec/interop/safetensors/format.hpp"
#include "lowprec/interop/safetensors/shards.hpp"

namespace lowprec::detail::safetensors {

inline std::string shard_name(std::size_t number, std::size_t count) {
  char numbered[80];
  (void)std::snprintf(numbered, sizeof numbered, "model-%05zu-of-%05zu.safetensors", number + 1,
                      count);
  return count == 1 ? single_name : numbered;
}

inline void write_index(const std::map<std::string, std::string>& shard_names, index_t total_bytes,
                        replacement_file& file) {
  nlohmann::json index;
  index["metadata"]["total_size"] = total_bytes;
  index["weight_map"] = shard_names;
  const std::string text = index.dump(2) + '\n';
  file.write(text.data(), text.size());
}

inline header header_to_replace(const std::string& where, const std::filesystem::path& path) {
  return input_file(where + ": it will not replace", path).contents();
}

// An export to one file may replace any file that lowprec wrote.
inline void check_replaceable(const std::string& where, const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored) || std::filesystem::is_empty(path, ignored))
    return;
  if (!header_to_replace(where, path).metadata.contains(version_key))
    fail(where, "another program wrote this file; remove it, or choose another path");
}

// Readers take the single file if there is one, and otherwise the shards that the index names. So
// one renaming or removal turns the folder from the whole old export into the whole new one.
class export_folder {
 public:
  export_folder(const std::string& where, const std::filesystem::path& path)
      : where_(where), path_(created(where, path)), lock_(path_) {
    std::error_code failure;
    for (std::filesystem::directory_iterator each(path_, failure), end; !failure && each != end;
         each.increment(failure)) {
      const std::string name = each->path().filename().string();
      if (name == single_name || name == index_name ||
          fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name.c_str(), 0) == 0)
        old_.insert(name);
    }
    check(failure);
    for (const std::string& name : old_) check_ours(name);
  }

  // The index comes last.
  replacement_file& add(const std::string& name) {
    new_.insert(name);
    return files_.emplace_back(where_, path_ / name);
  }

  void commit() {
    for (replacement_file& file : files_) file.flush();
    set_old_shards_aside();
    for (replacement_file& file : files_) file.commit();
    // An index goes before its shards, without which it could not be recognised.
    remove_old(index_name);
    remove_old(single_name);
    for (const std::string& name : old_) remove_old(name);
  }

 private:
  // Exports to one folder take turns, where the file system has locks.
  class folder_lock {
   public:
    explicit folder_lock(const std::filesystem::path& path)
        : folder_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
      if (folder_ >= 0) (void)flock(folder_, LOCK_EX);
    }
    folder_lock(const folder_lock&) = delete;
    folder_lock& operator=(const folder_lock&) = delete;
    ~folder_lock() {
      if (folder_ >= 0) (void)close(folder_);
    }

   private:
    int folder_;
  };

  static std::filesystem::path created(const std::string& where,
                                       const std::filesystem::path& path) {
    std::error_code failure;
    std::filesystem::create_directories(path, failure);
    if (failure) fail(where, failure.message());
    return path;
  }

  void check(const std::error_code& failure) const {
    if (failure) fail(where_, failure.message());
  }

  // We make no links. One may lead into the hub's cache, even to an export that was uploaded.
  void check_ours(const std::string& name) {
    std::error_code ignored;
    bool is_ours =
        std::filesystem::is_regular_file(std::filesystem::symlink_status(path_ / name, ignored));
    if (is_ours && name == index_name) {
      old_index_ = read_index(where_ + ": it will not replace " + name, path_ / name);
      for (const auto& [tensor, shard] : old_index_) is_ours = is_ours && old_.contains(shard);
      is_ours = is_ours && !old_index_.empty();
    } else if (is_ours) {
      is_ours = header_to_replace(where_, path_ / name).metadata.contains(export_key);
    }
    if (!is_ours) {
      fail(where_, "the folder has ", name,
           ", which is no earlier export of lowprec's; remove it, or choose another folder");
    }
  }

  // New shards may have the names of the old. Those get second names first, which the index takes.
  void set_old_shards_aside() {
    namespace fs = std::filesystem;
    std::map<std::string, std::string> second_names;
    index_t total_bytes = 0;
    for (auto& [tensor, shard] : old_index_) {
      if (!new_.contains(shard)) continue;
      const std::string second = fs::path(shard).replace_extension(".old.safetensors").string();
      if (second_names.emplace(shard, second).second) {
        std::error_code failure;
        if (!old_.insert(second).second) fs::remove(path_ / second, failure);
        fs::create_hard_link(path_ / shard, path_ / second, failure);
        if (failure) fs::copy_file(path_ / shard, path_ / second, failure);
        if (failure) (void)std::remove((path_ / second).c_str());
        check(failure);
        total_bytes += static_cast<index_t>(fs::file_size(path_ / second, failure));
      }
      shard = second;
    }
    if (second_names.empty()) return;
    replacement_file index(where_, path_ / index_name);
    write_index(old_index_, total_bytes, index);
    index.commit();
  }

  void remove_old(const std::string& name) const {
    std::error_code failure;
    if (old_.contains(name) && !new_.contains(name)) std::filesystem::remove(path_ / name, failure);
    check(failure);
  }

  std::string where_;
  std::filesystem::path path_;
  folder_lock lock_;
  std::set<std::string> old_;
  std::set<std::string> new_;
  std::map<std::string, std::string> old_index_;
  std::deque<replacement_file> files_;
};

}  // namespace lowprec::detail::safetensors
