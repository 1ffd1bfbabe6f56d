// Saves and loads what objects list. The format is described in docs/checkpoints.md.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "lowprec/core/state.hpp"
#include "lowprec/interop/safetensors/file.hpp"

namespace lowprec {

/// Where a load was not a plain copy, by the names in the file.
struct load_report {
  std::vector<std::string> converted;  ///< Came from another type, or a weight from its master.
  std::vector<std::string> reset;      ///< Were not in the file, and start afresh.
  std::vector<std::string> unused;     ///< Are in the file, and nothing asked for them.

  bool is_exact() const { return converted.empty() && reset.empty(); }
};

/// A tensor of a safetensors file.
struct stored_tensor {
  std::string dtype;  ///< As the format spells it, such as "BF16".
  std::vector<index_t> shape;
};

namespace detail::safetensors {

inline constexpr const char* version_key = "lowprec.version";
inline constexpr const char* version = "1";

inline const dtype& dtype_of(const std::string& where, const state_entry& entry) {
  const dtype* type = find_dtype(entry.kind, &dtype::kind);
  if (type == nullptr)
    fail(where, "safetensors has no dtype for the elements of '", entry.name, "'");
  return *type;
}

inline std::size_t bytes_in(index_t count, const dtype& type) {
  return static_cast<std::size_t>(count * type.kind.bytes);
}

inline void save(const std::filesystem::path& path, state_table& table) {
  const std::string where = "save '" + path.string() + "'";
  // The widest first, which aligns them all.
  std::ranges::sort(table.entries, {}, [](const state_entry& each) {
    return std::pair(-each.kind.bytes, std::string_view(each.name));
  });
  header contents{{}, table.labels};
  contents.metadata[version_key] = version;
  index_t end = 0;
  for (const state_entry& entry : table.entries) {
    const index_t begin = std::exchange(end, end + entry.size() * entry.kind.bytes);
    contents.tensors[entry.name] = {
        std::string(dtype_of(where, entry).name), entry.shape, {begin, end}};
  }
  const std::string text = header_text(where, contents);

  replacement_file file(where, path);
  const std::uint64_t length = text.size();
  file.write(&length, sizeof length);
  file.write(text.data(), text.size());
  std::vector<std::byte> piece(piece_length * sizeof(double));
  for (const state_entry& entry : table.entries) {
    const dtype& type = dtype_of(where, entry);
    state_entry::for_each_piece(entry.size(), [&](index_t first, index_t count) {
      entry.read(first, count, piece.data());
      file.write(piece.data(), bytes_in(count, type));
    });
  }
  file.commit();
}

class loader {
 public:
  explicit loader(const std::filesystem::path& path) : file_("load", path) {
    if (const std::string* found = label(version_key); found != nullptr && *found != version) {
      fail(file_.where(), "the file has format version ", *found, ", and this lowprec reads up to ",
           version);
    }
  }

  const std::vector<index_t>* shape_of(const std::string& name) const {
    const tensor_record* found = file_.find(name);
    if (found == nullptr) return nullptr;
    // Only a known type's shape was held against the size of the file.
    if (find_dtype(found->dtype, &dtype::name) == nullptr)
      fail(file_.where(), "'", name, "' is ", found->dtype, ", which lowprec cannot read");
    return &found->shape;
  }

  load_report load(state_table& table) {
    for (const auto& [key, wanted] : table.labels) {
      if (const std::string* found = label(key); found != nullptr && *found != wanted) {
        fail(file_.where(), key, " is ", *found, " in the file, but ", wanted, " here");
      }
    }
    std::vector<const tensor_record*> sources;
    for (const state_entry& entry : table.entries) sources.push_back(choose_source(entry));
    for (const auto& [name, tensor] : file_.contents().tensors) {
      if (!used_.contains(&tensor)) report_.unused.push_back(name);
    }

    // All is read and checked once before anything is written.
    for (const bool writes : {false, true}) {
      for (std::size_t i = 0; i < sources.size(); ++i) {
        if (sources[i] != nullptr) transfer(*sources[i], table.entries[i], writes);
        if (sources[i] == nullptr && writes) table.entries[i].reset();
      }
    }
    table.finish_loading();
    return report_;
  }

 private:
  const std::string* label(const std::string& key) const {
    const auto found = file_.contents().metadata.find(key);
    return found == file_.contents().metadata.end() ? nullptr : &found->second;
  }

  // Null for an entry that is to be reset.
  const tensor_record* choose_source(const state_entry& entry) {
    const std::string& where = file_.where();
    const dtype& wanted = dtype_of(where, entry);
    const tensor_record* const own = file_.find(entry.name);
    const tensor_record* source = own;
    if (!entry.stand_in.empty() && file_.find(entry.stand_in) != nullptr &&
        (own == nullptr ||
         (own->dtype != wanted.name && file_.find(entry.stand_in)->dtype == "F32"))) {
      source = file_.find(entry.stand_in);
    }
    const auto is_scalar = [](const std::vector<index_t>& shape) {
      return shape.empty() || shape == std::vector<index_t>{1};
    };
    const bool fits = source != nullptr && (source->shape == entry.shape ||
                                            (is_scalar(source->shape) && is_scalar(entry.shape)));

    if (entry.reset && (source == nullptr || (!fits && entry.resets_for_another_shape))) {
      report_.reset.push_back(entry.name);
      return nullptr;
    }
    if (source == nullptr) fail(where, "the file has no tensor '", entry.name, "'");
    if (!fits) {
      fail(where, "'", entry.name, "' has shape ", list_text(source->shape), " in the file, but ",
           list_text(entry.shape), " here");
    }
    const dtype* stored = find_dtype(source->dtype, &dtype::name);
    if (stored == nullptr || stored->is_floating() != wanted.is_floating()) {
      fail(where, "'", entry.name, "' is ", source->dtype, " in the file, which cannot become ",
           wanted.name);
    }
    if (source != own || stored != &wanted) report_.converted.push_back(entry.name);
    used_.insert({own, source});
    return source;
  }

  void transfer(const tensor_record& source, const state_entry& entry, bool writes) {
    const dtype& from = *find_dtype(source.dtype, &dtype::name);
    const dtype& to = dtype_of(file_.where(), entry);
    const bool must_look = writes || entry.admits != nullptr || !to.is_floating();
    state_entry::for_each_piece(entry.size(), [&](index_t first, index_t count) {
      file_.read(source.offsets[0] + first * from.kind.bytes, piece_.data(), bytes_in(count, from));
      bool is_valid = true;
      if (must_look && (&from != &to || to.kind.family == 'b')) {
        numbers_.resize(static_cast<std::size_t>(count));
        from.widen(piece_.data(), numbers_);
        is_valid = to.narrow(numbers_, piece_.data());
      }
      for (index_t i = 0; entry.admits != nullptr && i < count; ++i) {
        is_valid = is_valid && entry.admits(piece_.data() + bytes_in(i, to));
      }
      if (!is_valid) fail(file_.where(), "'", entry.name, "' holds a value that is out of range");
      if (writes) entry.write(first, count, piece_.data());
    });
  }

  input_file file_;
  load_report report_;
  std::set<const tensor_record*> used_;
  std::vector<std::byte> piece_ = std::vector<std::byte>(piece_length * sizeof(double));
  std::vector<any_number> numbers_;
};

}  // namespace detail::safetensors

/// Writes optimizers, layers, `named` values and your own objects to one safetensors file. If it
/// fails or is killed, an old file of that name stays whole.
template <class... Objects>
void save(const std::filesystem::path& path, Objects&&... objects) {
  detail::state_table table;
  state_list(table).add(objects...);
  detail::safetensors::save(path, table);
}

/// Reads them back, converting where their types differ from the file's. If it refuses the file,
/// nothing has changed.
template <class... Objects>
load_report load(const std::filesystem::path& path, Objects&&... objects) {
  detail::safetensors::loader file(path);
  detail::state_table table;
  table.is_loading = true;
  table.look_up = [&](const std::string& name) { return file.shape_of(name); };
  state_list(table).add(objects...);
  return file.load(table);
}

/// What any safetensors file holds, by name. Only its header is read.
inline std::map<std::string, stored_tensor> list_tensors(const std::filesystem::path& path) {
  const detail::safetensors::input_file file("list_tensors", path);
  std::map<std::string, stored_tensor> tensors;
  for (const auto& [name, tensor] : file.contents().tensors)
    tensors[name] = {tensor.dtype, tensor.shape};
  return tensors;
}

}  // namespace lowprec
