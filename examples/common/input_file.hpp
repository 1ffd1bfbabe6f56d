// A file's bytes, gzipped or not.
#pragma once

#include <zlib.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace examples {

class input_file {
 public:
  explicit input_file(const std::filesystem::path& path)
      : path_(path.string()), file_(gzopen(path_.c_str(), "rb"), gzclose) {
    if (!file_) fail("cannot be opened");
  }

  // In pieces, so that memory grows only as far as the file goes.
  std::vector<std::uint8_t> read_up_to(std::size_t count) {
    std::vector<std::uint8_t> bytes;
    std::size_t filled = 0;
    while (filled == bytes.size() && filled < count) {
      bytes.resize(filled + std::min(count - filled, std::size_t{1} << 22U));
      filled += gzfread(&bytes[filled], 1, bytes.size() - filled, file_.get());
      check();
    }
    bytes.resize(filled);
    return bytes;
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw std::runtime_error(path_ + " " + cause);
  }

 private:
  void check() const {
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_BUF_ERROR) fail("is truncated");
    if (status != Z_OK) fail(status == Z_DATA_ERROR ? "holds damaged gzip data" : "cannot be read");
  }

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace examples
