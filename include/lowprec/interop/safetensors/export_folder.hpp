// Replaces the weights in a model's folder, if they are an export of ours.
#pragma once

#include <fnmatch.h>

#include <cstdio>
#include <deque>
#include <filesystem>
#include <map>
#include <set>
#include <string>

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
  return input_file(where + ": refusing to overwrite", path).contents();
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
      : where_(where), path_(path) {
    std::error_code failure;
    std::filesystem::create_directories(path, failure);
    check(failure);
    // Exports to one folder take turns, where the file system has locks.
    lock_.reset(std::fopen(path.c_str(), "re"));
    if (lock_) (void)flock(fileno(lock_.get()), LOCK_EX);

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

  // Files are committed in this order, so add the index last.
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
  void check(const std::error_code& failure) const {
    if (failure) fail(where_, failure.message());
  }

  // An export makes no symbolic links, so a link is never ours: it may lead into the hub's cache.
  void check_ours(const std::string& name) {
    std::error_code ignored;
    bool is_ours =
        std::filesystem::is_regular_file(std::filesystem::symlink_status(path_ / name, ignored));
    if (is_ours && name == index_name) {
      old_index_ = read_index(where_ + ": refusing to overwrite " + name, path_ / name);
      for (const auto& [tensor, shard] : old_index_) is_ours = is_ours && old_.contains(shard);
      is_ours = is_ours && !old_index_.empty();
    } else if (is_ours) {
      is_ours = header_to_replace(where_, path_ / name).metadata.contains(export_key);
    }
    if (!is_ours) {
      fail(where_, "the folder already has ", name,
           ", which is not part of a lowprec export; remove it, or choose another folder");
    }
  }

  // A new shard may replace an old one, so the old index first moves to second names of its shards.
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
  file_handle lock_;
  std::set<std::string> old_;
  std::set<std::string> new_;
  std::map<std::string, std::string> old_index_;
  std::deque<replacement_file> files_;
};

}  // namespace lowprec::detail::safetensors
