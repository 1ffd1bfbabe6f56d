// The JSON header of a safetensors file.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "lowprec/interop/safetensors/types.hpp"

namespace lowprec::detail::safetensors {

// The limit of the format's own implementation.
inline constexpr std::uint64_t max_header_bytes = 100'000'000;
inline constexpr std::size_t max_axes = 64;
inline constexpr const char* metadata_key = "__metadata__";

struct tensor_record {
  std::string dtype;
  std::vector<index_t> shape;
  std::vector<index_t> offsets;  // of its first byte and past its last, from the end of the header
  bool has_shape = false;
  std::size_t shard = 0;
};

struct header {
  std::map<std::string, tensor_record> tensors;
  std::map<std::string, std::string> metadata;
};

// Fills a header as the text is read, so that it stops at the first fault and builds no tree. The
// depths are 1 for the names, 2 for a tensor's fields or the metadata, and 3 for a list.
class header_reader final : public nlohmann::json::json_sax_t {
 public:
  explicit header_reader(header& target) : target_(target) {}

  const std::string& fault() const { return fault_; }

  bool start_object(std::size_t /*size*/) override { return ++depth_ <= 2 || too_deep(); }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }

  bool start_array(std::size_t /*size*/) override {
    if (++depth_ > 3) return too_deep();
    if (depth_ < 3 || tensor_ == nullptr) return misplaced("a list");
    tensor_->has_shape = tensor_->has_shape || field_ == "shape";
    return true;
  }

  bool key(std::string& text) override {
    field_ = std::move(text);
    if (depth_ == 2) return true;
    name_ = field_;
    tensor_ = nullptr;
    if (name_ == metadata_key) return true;
    const auto [place, is_new] = target_.tensors.try_emplace(name_);
    tensor_ = &place->second;
    return is_new || refuse("names '" + name_ + "' twice");
  }

  bool string(std::string& text) override {
    if (depth_ == 2 && tensor_ == nullptr) {
      target_.metadata[field_] = std::move(text);
    } else if (depth_ == 2 && field_ == "dtype") {
      tensor_->dtype = std::move(text);
    } else {
      return other("a string");
    }
    return true;
  }

  bool number_unsigned(std::uint64_t value) override {
    if (depth_ != 3 || !is_known_field()) return other("a number");
    std::vector<index_t>& list = field_ == "shape" ? tensor_->shape : tensor_->offsets;
    if (list.size() == max_axes)
      return refuse("gives '" + name_ + "' more than 64 axes or offsets");
    list.push_back(static_cast<index_t>(value));
    return value <= std::uint64_t{largest_span} || misplaced("a number above 2^60");
  }

  bool null() override { return (depth_ == 1 && tensor_ == nullptr) || other("null"); }
  bool boolean(bool /*value*/) override { return other("a boolean"); }
  bool number_integer(std::int64_t /*value*/) override { return other("a negative number"); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return other("a fraction");
  }
  bool binary(binary_t& /*value*/) override { return false; }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*cause*/) override {
    return refuse("is not valid JSON at byte " + std::to_string(position));
  }

 private:
  bool is_known_field() const { return field_ == "shape" || field_ == "data_offsets"; }

  // Fields that the format does not have are passed over.
  bool other(const std::string& what) {
    return (depth_ >= 2 && tensor_ != nullptr && !is_known_field()) || misplaced(what);
  }
  bool misplaced(const std::string& what) { return refuse("has " + what + " at '" + name_ + "'"); }
  bool too_deep() { return refuse("is nested deeper than a tensor's shape at '" + name_ + "'"); }
  bool refuse(std::string fault) {
    fault_ = std::move(fault);
    return false;
  }

  header& target_;
  int depth_ = 0;
  std::string name_;
  std::string field_;
  tensor_record* tensor_ = nullptr;  // null within the metadata
  std::string fault_;
};

inline void check_record(const std::string& where, const std::string& name,
                         const tensor_record& tensor) {
  if (tensor.dtype.empty() || !tensor.has_shape || tensor.offsets.size() != 2 ||
      tensor.offsets[0] > tensor.offsets[1]) {
    fail(where, "'", name, "' lacks a dtype, a shape or two ordered data_offsets");
  }
  const dtype* type = find_dtype(tensor.dtype, &dtype::name);
  if (type == nullptr) return;  // an error only if somebody asks for it
  index_t bytes = std::ranges::count(tensor.shape, 0) > 0 ? 0 : type->kind.bytes;
  const bool overflows = std::ranges::any_of(
      tensor.shape, [&](index_t length) { return product_is_too_large(bytes, length, bytes); });
  const index_t count = bytes / type->kind.bytes;
  if (overflows || count % 8 * type->kind.bits() % 8 != 0 ||
      type->kind.packed_bytes(count) != tensor.offsets[1] - tensor.offsets[0]) {
    fail(where, "'", name, "' has ", tensor.offsets[1] - tensor.offsets[0], " bytes, which is not ",
         tensor.dtype, " of shape ", list_text(tensor.shape));
  }
}

// The tensors must fill the `data_bytes` that follow the header, as the format demands.
inline header parse_header(const std::string& where, const std::string& text, index_t data_bytes) {
  header parsed;
  header_reader reader(parsed);
  if (!nlohmann::json::sax_parse(text, &reader)) fail(where, "the header ", reader.fault());

  std::vector<std::tuple<index_t, index_t, const std::string*>> stretches;
  for (const auto& [name, tensor] : parsed.tensors) {
    check_record(where, name, tensor);
    stretches.emplace_back(tensor.offsets[0], tensor.offsets[1], &name);
  }
  std::ranges::sort(stretches);
  index_t filled = 0;
  for (const auto& [begin, end, name] : stretches) {
    if (begin != filled) fail(where, "'", *name, "' overlaps another tensor or leaves a gap");
    if (end > data_bytes)
      fail(where, "the file is truncated: '", *name, "' ends ", end - data_bytes, " bytes past it");
    filled = end;
  }
  if (filled != data_bytes)
    fail(where, "the file has ", data_bytes - filled, " bytes after its last tensor");
  return parsed;
}

// Padded, so that the data is aligned.
inline std::string header_text(const std::string& where, const header& contents) {
  using json = nlohmann::json;
  json all = {{metadata_key, contents.metadata}};
  for (const auto& [name, tensor] : contents.tensors) {
    if (name == metadata_key) fail(where, "a tensor cannot be named ", metadata_key);
    all[name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", tensor.offsets}};
  }
  std::string text = all.dump(-1, ' ', false, json::error_handler_t::replace);
  if (text != all.dump(-1, ' ', false, json::error_handler_t::ignore))
    fail(where, "a name is not valid UTF-8");
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > max_header_bytes)
    fail(where, "the header would pass the limit of ", max_header_bytes, " bytes");
  return text;
}

}  // namespace lowprec::detail::safetensors
