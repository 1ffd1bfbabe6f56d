// Decides whether the paths that an example is given may be written.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace examples {

namespace fs = std::filesystem;

struct input {
  std::string flag;
  fs::path path;  // empty if the flag was not given
};

struct output : input {
  std::string mark;            // near the start of every file that is written under this flag
  bool is_renamed = false;     // written beside its place first, as a checkpoint is
  bool makes_folders = false;  // on the way to it
};

// Also follows a link whose target does not exist yet.
inline fs::path behind_links(const fs::path& path) {
  fs::path real;
  for (const fs::path& part : fs::absolute(path)) {
    real = (real / part).lexically_normal();
    if (!fs::is_symlink(real)) continue;
    (void)fs::exists(real);  // which throws on a loop of links
    real = behind_links(real.parent_path() / fs::read_symlink(real));
  }
  return real;
}

// Whether `other` is the same file as `real`, or would lie within it.
inline bool covers(const fs::path& real, const fs::path& other) {
  std::error_code ignored;
  return fs::equivalent(real, other, ignored) ||
         std::ranges::mismatch(real, behind_links(other)).in1 == real.end();
}

// Hugging Face's clients keep each model in such a folder, and trust what they find there.
inline bool is_in_hub_cache(fs::path real) {
  for (; real.has_relative_path(); real = real.parent_path()) {
    if (real.filename().string().starts_with("models--") && fs::exists(real / "snapshots"))
      return true;
  }
  return false;
}

inline bool can_be_written(const output& given, const fs::path& real) {
  const auto is_writable = [](const fs::path& path) { return access(path.c_str(), W_OK) == 0; };
  if (!given.makes_folders && !fs::exists(fs::absolute(given.path).parent_path())) return false;
  if (fs::exists(real)) {
    if (!fs::is_regular_file(real) || !is_writable(real)) return false;
    if (!given.is_renamed) return true;
  }
  fs::path folder = real.parent_path();
  while (given.makes_folders && !fs::exists(folder)) folder = folder.parent_path();
  return real.has_filename() && fs::is_directory(folder) && is_writable(folder);
}

inline bool has_mark(const output& given) {
  std::string start(std::size_t{1} << 20U, '\0');
  std::ifstream(given.path, std::ios::binary).read(start.data(), std::ssize(start));
  // A text may quote the mark. JSON and markup open with it or with a tag, and a checkpoint has a
  // length before its JSON.
  const bool opens_alike = start.starts_with(given.mark) || start.starts_with("<!DOCTYPE html>") ||
                           start.starts_with("<svg") || (start[7] == '\0' && start[8] == '{');
  return given.mark.empty() || (opens_alike && start.find(given.mark) != std::string::npos);
}

// Finds out before the work, not after it. Only an example's own earlier output is replaced.
inline void check_outputs(const std::vector<output>& outputs, std::vector<input> all = {}) {
  for (const output& each : outputs) all.push_back({each.flag, each.path});
  for (const output& each : outputs) {
    // A terminal or a pipe has nothing to lose.
    if (each.path.empty() || (fs::is_other(each.path) && !each.is_renamed)) continue;
    const auto refuse = [&](const std::string& why) {
      throw std::runtime_error(each.flag + ": " + each.path.string() + " " + why);
    };
    const fs::path real = behind_links(each.path);
    if (is_in_hub_cache(real)) refuse("is in the hub's cache");
    if (!can_be_written(each, real)) refuse("cannot be written");
    for (const input& other : all) {
      const bool goes_on = each.flag == "--save" && other.flag == "--load";
      if (!other.path.empty() && other.flag != each.flag && !goes_on && covers(real, other.path))
        refuse("would overwrite " + other.flag);
    }
    if (fs::exists(real) && !fs::is_empty(real) && !has_mark(each))
      refuse("exists, and is no earlier output of that flag; move it, or choose another path");
  }
}

}  // namespace examples
