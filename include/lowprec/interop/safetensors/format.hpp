// What lowprec adds to the safetensors format. It is described in docs/checkpoints.md.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "lowprec/core/state.hpp"
#include "lowprec/interop/safetensors/types.hpp"

namespace lowprec::detail::safetensors {

inline constexpr const char* version_key = "lowprec.version";
inline constexpr const char* version = "1";
// An export has it, and its filters in PyTorch's order.
inline constexpr const char* export_key = "lowprec.export";

// The metadata has each tensor's checksum under this and its name.
inline constexpr std::string_view checksum_prefix = "lowprec.crc32.";

inline std::string checksum_key(const std::string& tensor) {
  return std::string(checksum_prefix) + tensor;
}

inline const dtype& dtype_of(const std::string& where, const state_entry& entry) {
  const dtype* type = find_dtype(entry.kind, &dtype::kind);
  if (type == nullptr)
    fail(where, "safetensors has no dtype for the elements of '", entry.name, "'");
  return *type;
}

// Of a piece in memory.
inline std::size_t bytes_in(index_t count, const dtype& type) {
  return static_cast<std::size_t>(count * type.kind.bytes);
}

}  // namespace lowprec::detail::safetensors
