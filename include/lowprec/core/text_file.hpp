// Writes a text file. Where the system can tell a plain file from a link or a device, a failure
// leaves the old file whole.
#pragma once

#include <cerrno>
#include <cstdio>
#include <string>
#include <system_error>

#include "lowprec/core/error.hpp"

#if __has_include(<sys/stat.h>) && !defined(_WIN32)
#include <sys/stat.h>
#define LOWPREC_DETAIL_STATS
#endif

namespace lowprec::detail {

// Closes the file. False if it is null, or if anything fails.
inline bool write_and_close(std::FILE* file, const std::string& text) {
  if (file == nullptr) return false;
  const bool is_written = std::fwrite(text.data(), 1, text.size(), file) == text.size();
  return std::fclose(file) == 0 && is_written;
}

inline void write_text(const std::string& where, const std::string& path, const std::string& text) {
#if defined(LOWPREC_DETAIL_STATS)
  if (struct stat old{}; lstat(path.c_str(), &old) == 0 && S_ISREG(old.st_mode)) {
    std::string temporary;
    std::FILE* file = nullptr;
    int attempt = 0;
    do {
      temporary = text_of(path, ".", attempt++, ".tmp");
      file = std::fopen(temporary.c_str(), "wbx");
    } while (file == nullptr && errno == EEXIST);
    if (file != nullptr) (void)chmod(temporary.c_str(), old.st_mode);
    if (write_and_close(file, text) && std::rename(temporary.c_str(), path.c_str()) == 0) return;
    const int cause = errno;
    (void)std::remove(temporary.c_str());
    fail(where, std::generic_category().message(cause));
  }
#endif
  if (!write_and_close(std::fopen(path.c_str(), "wb"), text))
    fail(where, std::generic_category().message(errno));
}

}  // namespace lowprec::detail
