// Reads a file into what objects have listed, or refuses it before anything is written.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/interop/safetensors/conversion.hpp"
#include "lowprec/interop/safetensors/crc32.hpp"
#include "lowprec/interop/safetensors/interface.hpp"
#include "lowprec/interop/safetensors/shards.hpp"

namespace lowprec::detail::safetensors {

class loader {
 public:
  LOWPREC_DETAIL_SETUP explicit loader(const std::filesystem::path& path) : file_("load", path) {
    if (const std::string* found = label(version_key); found != nullptr && *found != version) {
      fail(where(), "the file has format version ", *found,
           ", but this release of lowprec reads only version ", version);
    }
    check_names();
  }

  const std::vector<index_t>* shape_of(const std::string& name) const {
    const tensor_record* found = file_.find(name);
    if (found == nullptr) return nullptr;
    // The shape of an unknown type has not been checked against the size of the file.
    if (find_dtype(found->dtype, &dtype::name) == nullptr)
      fail(where(), "'", name, "' is ", found->dtype, ", which lowprec cannot read");
    return &found->shape;
  }

  std::optional<float> read_float(const std::string& name) {
    const tensor_record* found = file_.find(name);
    if (found == nullptr || found->dtype != "F32" || !is_scalar(found->shape)) return std::nullopt;
    float value = 0;
    file_.read(*found, 0, &value, sizeof value);
    return value;
  }

  LOWPREC_DETAIL_SETUP load_report load(state_table& table) {
    for (const auto& [key, each] : table.settings) check_setting(key, each);
    std::vector<transfer> transfers;
    for (const state_entry& entry : table.entries) transfers.push_back(plan(entry));
    for (const auto& [name, tensor] : file_.contents().tensors) {
      if (!tensor.is_used) report_.unused.push_back(name);
    }
    for (const std::string& name : table.lacking) {
      if (std::ranges::binary_search(report_.unused, name))
        fail(where(), "the file has '", name,
             "', but its layer in this model was built without that parameter");
    }

    for (const transfer& each : transfers) {
      if (each.source != nullptr) check_unscaled(each), check_values(each);
    }
    check_overlaps(transfers);

    for (const transfer& each : transfers)
      each.source != nullptr ? write(each) : each.entry->reset();
    table.finish_loading();
    return report_;
  }

 private:
  // Where an entry's values come from.
  struct transfer {
    const state_entry* entry;
    const tensor_record* source = nullptr;  // null for an entry that is to be reset
    const std::string* name = nullptr;      // of the source
    const dtype* from = nullptr;
    const dtype* to = nullptr;
    bool reorders_filters = false;

    // Pieces begin and end at multiples of this.
    index_t unit() const {
      const index_t whole_bytes = from->kind.bits() < 8 ? 4 : 1;
      return whole_bytes * (reorders_filters ? entry->size() / entry->shape[0] : 1);
    }
    index_t piece_size() const { return larger(piece_length / unit(), 1) * unit(); }
    index_t address() const { return reinterpret_cast<std::intptr_t>(entry->data); }
    index_t end_address() const { return address() + entry->size() * to->kind.bytes; }
  };

  const std::string& where() const { return file_.where(); }

  const std::string* label(const std::string& key) const {
    const auto found = file_.contents().metadata.find(key);
    return found == file_.contents().metadata.end() ? nullptr : &found->second;
  }

  LOWPREC_DETAIL_SETUP void check_setting(const std::string& key, const layer_setting& own) {
    const std::string* const found = label(key);
    if (found == nullptr || own.value.empty() || *found == own.value) return;
    if (own.role == setting_role::training) return report_.changed.push_back(key);
    fail(where(), key, " is ", *found, " in the file, but ", own.value, " here",
         own.role == setting_role::function
             ? "; to load only the weights, write the file with export_weights"
             : "");
  }

  static bool is_scalar(const std::vector<index_t>& shape) {
    return shape.empty() || shape == std::vector<index_t>{1};
  }

  // A tool may drop tensors or add them. If both seem to have happened, a name is damaged.
  LOWPREC_DETAIL_SETUP void check_names() {
    const header& contents = file_.contents();
    const std::string* orphan = nullptr;
    for (const auto& [key, value] : contents.metadata) {
      is_ours_ = is_ours_ || key.starts_with("lowprec.");
      if (key.starts_with(checksum_prefix) &&
          file_.find(key.substr(checksum_prefix.size())) == nullptr)
        orphan = &key;
    }
    for (const auto& [name, tensor] : contents.tensors) {
      is_ours_ = is_ours_ || name.find('@') != std::string::npos;
      if (orphan != nullptr && label(checksum_key(name)) == nullptr)
        fail(where(), "the header is damaged: '", name, "' has no checksum, and the checksum ",
             *orphan, " belongs to no tensor");
    }
  }

  const std::string& source_name(const state_entry& entry, const dtype& wanted) const {
    const tensor_record* const own = file_.find(entry.name);
    const tensor_record* const other =
        entry.stand_in.empty() ? nullptr : file_.find(entry.stand_in);
    const bool is_better = other != nullptr &&
                           (own == nullptr || (own->dtype != wanted.name && other->dtype == "F32"));
    return is_better ? entry.stand_in : entry.name;
  }

  LOWPREC_DETAIL_SETUP transfer plan(const state_entry& entry) {
    const dtype& wanted = dtype_of(where(), entry);
    const std::string& name = source_name(entry, wanted);
    const tensor_record* const source = file_.find(name);
    const std::vector<index_t>& shape = entry.shape;
    // If a filter's shape fits both orders, assume PyTorch's, unless `save` wrote the file.
    const bool reorders = source != nullptr && entry.holds_filters &&
                          source->shape == std::vector{shape[0], shape[3], shape[1], shape[2]} &&
                          (!is_ours_ || label(export_key) != nullptr || source->shape != shape);
    const bool fits = source != nullptr && (reorders || source->shape == shape ||
                                            (is_scalar(source->shape) && is_scalar(shape)));

    if (entry.reset && (source == nullptr || (!fits && entry.resets_for_another_shape))) {
      report_.reset.push_back(entry.name);
      return {&entry};
    }
    if (source == nullptr)
      fail(where(), "the file has no tensor '", entry.name, "'; lp::list_tensors shows its names");
    if (!fits) {
      fail(where(), "'", entry.name, "' has shape ", list_text(source->shape), " in the file, but ",
           list_text(shape), " here");
    }
    const dtype* stored = find_dtype(source->dtype, &dtype::name);
    if (stored == nullptr || stored->is_floating() != wanted.is_floating()) {
      fail(where(), "'", entry.name, "' is ", source->dtype,
           " in the file, which cannot be converted to ", wanted.name);
    }
    if (name != entry.name || stored != &wanted || reorders || entry.is_rounded)
      report_.converted.push_back(entry.name);
    source->is_used = true;
    if (const tensor_record* own = file_.find(entry.name)) own->is_used = true;
    return {&entry, source, &name, stored, &wanted, reorders && entry.size() > 0};
  }

  // Libraries name an fp8 tensor's scale in many ways, and some store its inverse, so no guess is
  // made. They all put it in the tensor's module.
  LOWPREC_DETAIL_SETUP void check_unscaled(const transfer& each) const {
    if (each.from == each.to || !each.from->is_floating() || each.from->kind.bytes != 1) return;
    const std::string module = each.name->substr(0, each.name->rfind('.') + 1);
    for (auto other = std::ranges::lower_bound(report_.unused, module);
         other != report_.unused.end() && other->starts_with(module); ++other) {
      if (other->find("scale", module.size()) == std::string::npos ||
          other->find('@') != std::string::npos)
        continue;
      fail(where(), "'", *each.name, "' is ", each.from->name, " and needs its scale '", *other,
           "'; load both in their stored types, and call dequantize");
    }
  }

  template <class F>
  static void for_each_piece(const transfer& each, const F& f) {
    state_entry::for_each_piece(each.entry->size(), f, each.piece_size());
  }

  void check_values(const transfer& each) {
    crc32_sum checksum;
    const std::string* const expected = label(checksum_key(*each.name));
    bool fits_type = true;
    bool is_valid = true;
    for_each_piece(each, [&](index_t first, index_t count) {
      read_stored(each, first, count, expected != nullptr ? &checksum : nullptr);
      fits_type = convert(each, count) && fits_type;
      for (index_t i = 0; each.entry->admits != nullptr && i < count; ++i)
        is_valid = is_valid && each.entry->admits(piece_.data() + each.to->bytes_of(i));
    });
    if (expected != nullptr && *expected != checksum.text()) {
      fail(where(), "'", *each.name, "' is damaged: its CRC-32 is ", checksum.text(), ", but ",
           checksum_key(*each.name), " says ", *expected);
    }
    if (!fits_type || !is_valid)
      fail(where(), "'", each.entry->name, "' holds a value that is out of range for ",
           fits_type ? "this kind of training state" : each.to->name);
  }

  // Tied weights may be stored under both names, but then they must be equal.
  LOWPREC_DETAIL_SETUP void check_overlaps(const std::vector<transfer>& transfers) {
    const auto by_address = [](const transfer& each) {
      return std::pair(each.address(), each.entry);
    };
    // The earlier transfers agree with each other, so compare with the one that reaches furthest.
    const transfer* earlier = nullptr;
    for (const transfer* each : sorted_by(transfers, by_address)) {
      if (each->source == nullptr || each->entry->is_converted) continue;
      if (earlier != nullptr) check_agree(*earlier, *each);
      if (earlier == nullptr || each->end_address() > earlier->end_address()) earlier = each;
    }
  }

  void check_agree(const transfer& a, const transfer& b) {
    const index_t end = smaller(a.end_address(), b.end_address());
    for (index_t begin = b.address(); begin < end; begin += piece_length) {
      const index_t size = smaller(end - begin, piece_length);
      const auto of_a = loaded_bytes(a, begin, size);
      const std::vector<std::byte> kept(of_a.begin(), of_a.end());
      if (!std::ranges::equal(kept, loaded_bytes(b, begin, size))) {
        fail(where(), "'", a.entry->name, "' and '", b.entry->name,
             "' differ in the file, but share their memory here, as tied weights do");
      }
    }
  }

  // What a transfer would write from an address on.
  std::span<const std::byte> loaded_bytes(const transfer& each, index_t address, index_t size) {
    const index_t unit_bytes = each.unit() * each.to->kind.bytes;
    const index_t offset = address - each.address();
    const index_t first = offset / unit_bytes * each.unit();
    const index_t end = ceil_div(offset + size, unit_bytes) * each.unit();
    read_loaded(each, first, smaller(end, each.entry->size()) - first);
    return {piece_.data() + offset % unit_bytes, static_cast<std::size_t>(size)};
  }

  void write(const transfer& each) {
    for_each_piece(each, [&](index_t first, index_t count) {
      read_loaded(each, first, count);
      each.entry->write(first, count, piece_.data());
    });
  }

  // The rest work on `piece_`.

  void read_stored(const transfer& each, index_t first, index_t count,
                   crc32_sum* checksum = nullptr) {
    piece_.resize(std::max({piece_.size(), each.from->bytes_of(count), each.to->bytes_of(count)}));
    const number_kind& kind = each.from->kind;
    const auto bytes = static_cast<std::size_t>(kind.packed_bytes(count));
    file_.read(*each.source, kind.packed_bytes(first), piece_.data(), bytes);
    if (checksum != nullptr) checksum->add(piece_.data(), bytes);
    if (kind.bits() < 8) unpack_codes(piece_.data(), count, kind.bits());
  }

  void read_loaded(const transfer& each, index_t first, index_t count) {
    read_stored(each, first, count);
    convert(each, count);
    if (each.reorders_filters) move_channels_last(each, count);
  }

  // False if a value is out of range.
  bool convert(const transfer& each, index_t count) {
    if (each.from == each.to && each.to->kind.family != 'b') return true;
    stored_.resize(piece_.size());
    stored_.swap(piece_);
    return convert_piece(*each.from, stored_.data(), *each.to, piece_.data(), count, numbers_);
  }

  // From K, C, R, S to K, R, S, C.
  void move_channels_last(const transfer& each, index_t count) {
    const index_t channels = each.entry->shape[3];
    const index_t filter = each.entry->size() / each.entry->shape[0];
    const std::vector<std::byte> stored(piece_.data(), piece_.data() + each.to->bytes_of(count));
    for (index_t i = 0; i < count; ++i) {
      const index_t within = i % filter;
      const index_t from = i - within + within % channels * (filter / channels) + within / channels;
      std::memcpy(&piece_[each.to->bytes_of(i)], &stored[each.to->bytes_of(from)],
                  each.to->bytes_of(1));
    }
  }

  input_shards file_;
  bool is_ours_ = false;
  load_report report_;
  std::vector<std::byte> piece_;
  std::vector<std::byte> stored_;  // the piece before its conversion
  std::vector<any_number> numbers_;
};

template <class>
load_report load(const std::filesystem::path& path, const lister& list_objects) {
  loader file(path);
  state_table table;
  table.is_loading = true;
  table.look_up = [&](const std::string& name) { return file.shape_of(name); };
  table.read_float = [&](const std::string& name) { return file.read_float(name); };
  list_objects(state_list(table));
  return file.load(table);
}

template <class>
std::map<std::string, stored_tensor> list_tensors(const std::filesystem::path& path) {
  const input_shards file("list_tensors", path);
  std::map<std::string, stored_tensor> tensors;
  for (const auto& [name, tensor] : file.contents().tensors)
    tensors[name] = {tensor.dtype, tensor.shape};
  return tensors;
}

}  // namespace lowprec::detail::safetensors
