// Reading a safetensors file, and replacing a file atomically.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>

#include "lowprec/interop/safetensors/header.hpp"

namespace lowprec::detail::safetensors {

[[noreturn, gnu::cold]] inline void fail_with_errno(const std::string& where) {
  fail(where, std::generic_category().message(errno));
}

struct file_closer {
  void operator()(std::FILE* file) const { (void)std::fclose(file); }
};
using file_handle = std::unique_ptr<std::FILE, file_closer>;

class input_file {
 public:
  LOWPREC_DETAIL_SETUP input_file(const std::string& operation, const std::filesystem::path& path)
      : where_(text_of(operation, " '", path.native(), "'")) {
    std::error_code failure;
    const std::uint64_t size = std::filesystem::file_size(path, failure);
    if (failure) fail(where_, failure.message());
    stream_.open(path, std::ios::binary);
    if (!stream_) fail_with_errno(where_);

    std::uint64_t length = 0;
    if (size < sizeof length)
      fail(where_, "this is not a safetensors file: it has only ", size, " bytes");
    read(0, &length, sizeof length);
    if (length > max_header_bytes) {
      fail(where_, "this is not a safetensors file, or it is compressed, or its header exceeds ",
           max_header_bytes, " bytes");
    }
    if (length > size - sizeof length) fail(where_, "the file is truncated within its header");
    std::string text(length, ' ');
    read(sizeof length, text.data(), text.size());
    data_start_ = static_cast<index_t>(sizeof length + length);
    header_ = parse_header(where_, text, static_cast<index_t>(size) - data_start_);
  }

  const header& contents() const { return header_; }

  // `offset` counts from the end of the header, as a tensor's offsets do.
  void read(index_t offset, void* target, std::size_t bytes) {
    stream_.seekg(data_start_ + offset);
    if (!stream_.read(static_cast<char*>(target), static_cast<std::streamsize>(bytes))) {
      fail(where_, "the file cannot be read at byte ", data_start_ + offset);
    }
  }

 private:
  std::string where_;
  std::ifstream stream_;
  index_t data_start_ = 0;
  header header_;
};

// Writes beside the target, and renames once all is on the disk. Until then the old file is whole.
// The temporary file is locked while it is written, so an unlocked one is left from a crash.
class replacement_file {
 public:
  LOWPREC_DETAIL_SETUP replacement_file(const std::string& where, const std::filesystem::path& path)
      : where_(where), target_(behind_links(path)) {
    namespace fs = std::filesystem;
    std::error_code ignored;
    const fs::file_status old = fs::status(target_, ignored);
    if (fs::exists(old) && !fs::is_regular_file(old)) fail(where, "this is not a regular file");
    remove_abandoned(target_.parent_path());
    while (!try_to_create()) {
    }
    if (fs::exists(old)) fs::permissions(temporary_, old.permissions(), ignored);
  }

  replacement_file(const replacement_file&) = delete;
  replacement_file& operator=(const replacement_file&) = delete;
  ~replacement_file() { (void)std::remove(temporary_.c_str()); }

  void rewind() {
    if (std::fseek(file_.get(), 0, SEEK_SET) != 0) fail_with_errno(where_);
  }

  void write(const void* source, std::size_t bytes) {
    if (std::fwrite(source, 1, bytes, file_.get()) != bytes) fail_with_errno(where_);
    unsent_bytes_ += bytes;
    if (unsent_bytes_ >= send_bytes) start_sending();
  }

  // After this, a full disk cannot stop `commit`.
  void flush() {
    if (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0) fail_with_errno(where_);
  }

  LOWPREC_DETAIL_SETUP void commit() {
    flush();
    if (std::rename(temporary_.c_str(), target_.c_str()) != 0) fail_with_errno(where_);
    // So that the new name outlasts a power cut, where the file system can promise it.
    if (const file_handle folder{std::fopen(target_.parent_path().c_str(), "re")})
      (void)fsync(fileno(folder.get()));
  }

 private:
  static constexpr std::string_view prefix = ".lowprec-";
  static constexpr std::string_view suffix = ".tmp";
  static constexpr std::size_t send_bytes = 4 << 20;

  // The disk then works while the rest is written. It is only a hint: `flush` reports any failure.
  void start_sending() {
    unsent_bytes_ = 0;
#if defined(SYNC_FILE_RANGE_WRITE)
    (void)sync_file_range(fileno(file_.get()), 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
  }

  // Follows symbolic links, even to a file that does not exist yet, so that a link stays a link.
  LOWPREC_DETAIL_SETUP std::filesystem::path behind_links(const std::filesystem::path& path) const {
    namespace fs = std::filesystem;
    constexpr int max_links = 40;  // as in Linux
    std::error_code failure;
    std::error_code ignored;
    fs::path target = fs::absolute(path, failure);
    for (int links = 0; !failure && fs::is_symlink(target, ignored); ++links) {
      if (links == max_links) fail(where_, std::generic_category().message(ELOOP));
      target = target.parent_path() / fs::read_symlink(target, failure);
    }
    if (failure) fail(where_, failure.message());
    return target;
  }

  LOWPREC_DETAIL_SETUP static void remove_abandoned(const std::filesystem::path& folder) {
    namespace fs = std::filesystem;
    std::error_code ignored;
    for (fs::directory_iterator each(folder, ignored), end; each != end; each.increment(ignored)) {
      const std::string name = each->path().filename().string();
      if (!name.starts_with(prefix) || !name.ends_with(suffix)) continue;
      const int file = open(each->path().c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
      if (file < 0) continue;
      if (flock(file, LOCK_SH | LOCK_NB) == 0) (void)unlink(each->path().c_str());
      (void)close(file);
    }
  }

  // False if the name was taken, or if another save removed the file before it had its lock.
  LOWPREC_DETAIL_SETUP bool try_to_create() {
    static std::atomic<unsigned> attempts;
    temporary_ = target_.parent_path() / text_of(prefix, getpid(), "-", attempts++, suffix);
    file_.reset(std::fopen(temporary_.c_str(), "wbxe"));
    if (!file_ && errno == EEXIST) return false;
    if (!file_) fail_with_errno(where_);
    (void)flock(fileno(file_.get()), LOCK_EX);  // without locks, nobody removes anything either
    struct stat status {};
    return fstat(fileno(file_.get()), &status) != 0 || status.st_nlink > 0;
  }

  std::string where_;
  std::filesystem::path target_;
  std::filesystem::path temporary_;
  file_handle file_;
  std::size_t unsent_bytes_ = 0;
};

}  // namespace lowprec::detail::safetensors
