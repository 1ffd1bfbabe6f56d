// Files that last as long as a test.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string>

#include "support/checks.hpp"

namespace test {

// A file's path, in a folder of its own.
class temporary_file {
 public:
  temporary_file() {
    std::string folder = std::filesystem::temp_directory_path() / "lowprec é XXXXXX";
    REQUIRE(mkdtemp(folder.data()) != nullptr);
    path_ = std::filesystem::path(folder) / "model.safetensors";
  }
  temporary_file(const temporary_file&) = delete;
  temporary_file& operator=(const temporary_file&) = delete;
  ~temporary_file() {
    std::error_code ignored;
    std::filesystem::remove_all(path_.parent_path(), ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path beside(const std::string& name) const { return path_.parent_path() / name; }

  std::string read() const {
    std::ostringstream bytes;
    bytes << std::ifstream(path_, std::ios::binary).rdbuf();
    return bytes.str();
  }

  void write(const std::string& bytes) const { std::ofstream(path_, std::ios::binary) << bytes; }

  std::ptrdiff_t files_in_folder() const {
    return std::distance(std::filesystem::directory_iterator(path_.parent_path()), {});
  }

 private:
  std::filesystem::path path_;
};

template <class T>
std::string bytes_of(const T& value) {
  std::string bytes(sizeof value, '\0');
  std::memcpy(bytes.data(), &value, sizeof value);
  return bytes;
}

inline std::string safetensors(const std::string& header, const std::string& data = "") {
  return bytes_of(std::uint64_t{header.size()}) + header + data;
}

}  // namespace test
