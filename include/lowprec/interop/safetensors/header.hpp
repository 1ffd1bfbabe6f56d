// The JSON header of a safetensors file, and the metadata that docs/checkpoints.md describes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/core/sorted.hpp"
#include "lowprec/interop/safetensors/json.hpp"
#include "lowprec/interop/safetensors/types.hpp"

namespace lowprec::detail::safetensors {

// The limit of the format's own implementation.
inline constexpr std::uint64_t max_header_bytes = 100'000'000;
inline constexpr std::size_t max_axes = 64;
inline constexpr const char* metadata_key = "__metadata__";
inline constexpr const char* version_key = "lowprec.version";
inline constexpr const char* version = "1";
// This key marks an export, whose convolution filters are in PyTorch's order.
inline constexpr const char* export_key = "lowprec.export";

// Each tensor's checksum is in the metadata, under this prefix and the tensor's name.
inline constexpr std::string_view checksum_prefix = "lowprec.crc32.";

inline std::string checksum_key(const std::string& tensor) {
  return std::string(checksum_prefix) + tensor;
}

struct tensor_record {
  std::string dtype;
  std::vector<index_t> shape;
  std::vector<index_t> offsets;  // of its first byte and past its last, from the end of the header
  bool has_shape = false;
  std::size_t shard = 0;
  mutable bool is_used = false;  // by the load under way
};

struct header {
  std::map<std::string, tensor_record> tensors;
  std::map<std::string, std::string> metadata;
};

// The depths are 1 for the names, 2 for a tensor's fields or the metadata, and 3 for the numbers of
// a list. `tensor` is null within the metadata.
inline void take_value(const std::string& where, const json_event& event, header& target,
                       tensor_record* tensor) {
  using is = json_kind;
  const auto& [kind, depth, name, field, text, number] = event;
  const bool is_in_tensor = depth >= 2 && tensor != nullptr;
  if (kind == is::list && is_in_tensor) {
    tensor->has_shape = tensor->has_shape || field == "shape";
  } else if (kind == is::string && depth == 2 && (tensor == nullptr || field == "dtype")) {
    (tensor == nullptr ? target.metadata[field] : tensor->dtype) = text;
  } else if (is_in_tensor && field != "shape" && field != "data_offsets") {
    return;  // the format does not have this field
  } else if (kind == is::count && depth == 3) {
    std::vector<index_t>& numbers = field == "shape" ? tensor->shape : tensor->offsets;
    if (numbers.size() == max_axes)
      fail(where, "the header gives '", name, "' more than 64 axes or offsets");
    if (number > std::uint64_t{largest_span})
      fail(where, "the header has a number above 2^60 at '", name, "'");
    numbers.push_back(static_cast<index_t>(number));
  } else {
    constexpr const char* values[] = {"an object",         "a list",     "a string",  "a number",
                                      "a negative number", "a fraction", "a boolean", "null"};
    fail(where, "the header has ", values[static_cast<int>(kind)], " at '", name,
         "', where the format allows none");
  }
}

// `tensor` follows the names as they pass.
LOWPREC_DETAIL_SETUP inline void take_event(const std::string& where, const json_event& event,
                                            header& target, tensor_record*& tensor) {
  using is = json_kind;
  const auto& [kind, depth, name, field, text, number] = event;
  if (kind == is::fault) fail(where, "the header is not valid JSON at byte ", number);
  if ((kind == is::object && depth >= 2) || (kind == is::list && depth >= 3))
    fail(where, "the header is nested deeper at '", name, "' than the format allows");
  if (kind == is::key && depth == 1) {
    if (target.tensors.contains(name)) fail(where, "the header names '", name, "' twice");
    tensor = name == metadata_key ? nullptr : &target.tensors[name];
  }
  const bool is_null_metadata = kind == is::null && depth == 1 && tensor == nullptr;
  if (kind != is::key && kind != is::object && !is_null_metadata)
    take_value(where, event, target, tensor);
}

LOWPREC_DETAIL_SETUP inline void check_record(const std::string& where, const std::string& name,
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
    fail(where, "'", name, "' has ", tensor.offsets[1] - tensor.offsets[0],
         " bytes, which is the wrong size for ", tensor.dtype, " of shape ",
         list_text(tensor.shape));
  }
}

// The tensors must fill the `data_bytes` that follow the header, as the format demands.
LOWPREC_DETAIL_SETUP inline header parse_header(const std::string& where, const std::string& text,
                                                index_t data_bytes) {
  header parsed;
  tensor_record* latest = nullptr;
  json_reader::read(text,
                    [&](const json_event& event) { take_event(where, event, parsed, latest); });
  for (const auto& [name, tensor] : parsed.tensors) check_record(where, name, tensor);

  const auto offsets_of = [](const auto& each) {
    return std::pair(each.second.offsets[0], each.second.offsets[1]);
  };
  index_t filled = 0;
  for (const auto* each : sorted_by(parsed.tensors, offsets_of)) {
    const std::string& name = each->first;
    const auto [begin, end] = offsets_of(*each);
    if (begin != filled) fail(where, "'", name, "' overlaps another tensor or leaves a gap");
    if (end > data_bytes)
      fail(where, "the file is truncated: '", name, "' lacks ", end - data_bytes, " bytes");
    filled = end;
  }
  if (filled != data_bytes)
    fail(where, "the file has ", data_bytes - filled, " bytes after its last tensor");
  return parsed;
}

// Padded, so that the data is aligned.
LOWPREC_DETAIL_SETUP inline std::string header_text(const std::string& where,
                                                    const header& contents) {
  using json = nlohmann::json;
  json all;
  for (const auto& [key, value] : contents.metadata) all[metadata_key][key] = value;
  for (const auto& [name, tensor] : contents.tensors) {
    if (name == metadata_key) fail(where, "a tensor cannot be named ", metadata_key);
    json& record = all[name];
    record["dtype"] = tensor.dtype;
    record["shape"] = tensor.shape;
    record["data_offsets"] = tensor.offsets;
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
