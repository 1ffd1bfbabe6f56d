// Writes what objects have listed to a file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/interop/safetensors/crc32.hpp"
#include "lowprec/interop/safetensors/file.hpp"
#include "lowprec/interop/safetensors/interface.hpp"

namespace lowprec::detail::safetensors {

LOWPREC_DETAIL_SETUP inline std::map<std::string, std::string> metadata_of(
    const state_table& table) {
  std::map<std::string, std::string> metadata;
  for (const auto& [key, each] : table.settings) {
    if (!each.value.empty() && (!table.is_exporting || each.role == setting_role::encoding))
      metadata[key] = each.value;
  }
  if (table.is_exporting) metadata[export_key] = "1";
  return metadata;
}

// Leaves `file` to be committed.
LOWPREC_DETAIL_SETUP inline void write(const std::string& where,
                                       std::span<const state_entry> entries,
                                       const std::map<std::string, std::string>& labels,
                                       replacement_file& file) {
  // The widest first, which aligns them all.
  const auto order = sorted_by(entries, [](const state_entry& each) {
    return std::pair(-each.kind.bytes, std::string_view(each.name));
  });
  header contents{{}, labels};
  contents.metadata[version_key] = version;
  contents.metadata["format"] = "pt";  // without which transformers refuses a file
  index_t end = 0;
  for (const state_entry* each : order) {
    const state_entry& entry = *each;
    if (entry.size() % 8 * entry.kind.bits() % 8 != 0)
      fail(where, "'", entry.name, "' has ", entry.size(), " elements of ", entry.kind.bits(),
           " bits, but safetensors needs whole bytes");
    const index_t begin = std::exchange(end, end + entry.kind.packed_bytes(entry.size()));
    contents.tensors[entry.name] = {
        std::string(dtype_of(where, entry).name), entry.shape, {begin, end}};
    contents.metadata[checksum_key(entry.name)] = crc32_sum().text();
  }

  const auto write_header = [&] {
    const std::string text = header_text(where, contents);
    const std::uint64_t length = text.size();
    file.write(&length, sizeof length);
    file.write(text.data(), text.size());
  };
  write_header();
  std::vector<std::byte> piece(piece_length * sizeof(double));
  for (const state_entry* each : order) {
    const state_entry& entry = *each;
    crc32_sum checksum;
    state_entry::for_each_piece(entry.size(), [&](index_t first, index_t count) {
      entry.read(first, count, piece.data());
      if (entry.kind.bits() < 8) pack_codes(piece.data(), count, entry.kind.bits());
      const auto bytes = static_cast<std::size_t>(entry.kind.packed_bytes(count));
      file.write(piece.data(), bytes);
      checksum.add(piece.data(), bytes);
    });
    contents.metadata[checksum_key(entry.name)] = checksum.text();
  }
  file.rewind();
  write_header();  // with the checksums, and just as long
}

template <class>
void save(const std::filesystem::path& path, const lister& list_objects) {
  state_table table;
  list_objects(state_list(table));
  const std::string where = text_of("save '", path.native(), "'");
  replacement_file file(where, path);
  write(where, table.entries, metadata_of(table), file);
  file.commit();
}

}  // namespace lowprec::detail::safetensors
