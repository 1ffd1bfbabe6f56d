// Reads JSON as a series of events, so that a reader stops at the first fault and builds no tree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>

#include "lowprec/core/config.hpp"

namespace lowprec::detail::safetensors {

enum class json_kind { object, list, string, count, negative, fraction, boolean, null, key, fault };

// A key, the start of a value, or a fault in the text.
struct json_event {
  json_kind kind{};
  int depth = 0;             // how many objects and lists it lies in
  std::string name{};        // the latest key at depth 1
  std::string field{};       // the latest key at any depth
  std::string text{};        // of a string
  std::uint64_t number = 0;  // a count, or the position of a fault
};

// The member functions that return `bool` are nlohmann's SAX interface.
class json_reader {
 public:
  // `take` refuses an event by throwing.
  LOWPREC_DETAIL_SETUP static void read(const std::string& text,
                                        const std::function<void(const json_event&)>& take) {
    json_reader reader(take);
    // The public function also compiles readers for five binary formats, which takes two seconds.
#if NLOHMANN_JSON_VERSION_MAJOR == 3 && NLOHMANN_JSON_VERSION_MINOR <= 12
    using nlohmann::detail::input_adapter;
    nlohmann::detail::parser<nlohmann::json, decltype(input_adapter(text))>(input_adapter(text))
        .sax_parse(&reader);
#else
    nlohmann::json::sax_parse(text, &reader);
#endif
  }

  bool start_object(std::size_t /*size*/) { return emit(json_kind::object) && ++now_.depth > 0; }
  bool start_array(std::size_t /*size*/) { return emit(json_kind::list) && ++now_.depth > 0; }
  bool end_object() { return --now_.depth >= 0; }
  bool end_array() { return --now_.depth >= 0; }
  bool string(std::string& text) { return now_.text.swap(text), emit(json_kind::string); }
  bool number_unsigned(std::uint64_t value) { return emit(json_kind::count, value); }
  bool number_integer(std::int64_t /*value*/) { return emit(json_kind::negative); }
  bool number_float(double /*value*/, const std::string& /*text*/) {
    return emit(json_kind::fraction);
  }
  bool boolean(bool /*value*/) { return emit(json_kind::boolean); }
  bool null() { return emit(json_kind::null); }
  bool binary(nlohmann::json::binary_t& /*value*/) { return emit(json_kind::fault); }

  bool key(std::string& text) {
    if (now_.depth == 1) now_.name = text;
    now_.field = text;
    return emit(json_kind::key);
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const std::exception& /*cause*/) {
    return !emit(json_kind::fault, position);
  }

 private:
  explicit json_reader(const std::function<void(const json_event&)>& take) : take_(take) {}

  [[gnu::noinline]] bool emit(json_kind kind, std::uint64_t number = 0) {
    now_.kind = kind, now_.number = number;
    take_(now_);
    return true;
  }

  const std::function<void(const json_event&)>& take_;
  json_event now_;
};

}  // namespace lowprec::detail::safetensors
