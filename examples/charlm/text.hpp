// A text as numbers: each character's place in the text's own alphabet.
#pragma once

#include <iconv.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/input_file.hpp"
#include "common/settings.hpp"

namespace examples {

// Nothing, if the source is not in the encoding `from`. No character grows more than fourfold.
template <class To, class From>
std::optional<std::basic_string<To>> recoded(std::span<From> source, const char* from,
                                             const char* to) {
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open(to, from), iconv_close);
  std::basic_string<To> target(4 * source.size() / sizeof(To), To{});
  auto* in = reinterpret_cast<char*>(source.data());
  auto* out = reinterpret_cast<char*>(target.data());
  std::size_t unread = source.size_bytes();
  std::size_t room = target.size() * sizeof(To);
  if (unread > 0 && iconv(converter.get(), &in, &unread, &out, &room) != 0) return std::nullopt;
  target.resize(target.size() - room / sizeof(To));
  return target;
}

class text {
 public:
  static constexpr std::size_t most_bytes = std::size_t{1} << 28U;
  static constexpr std::size_t least_characters = 650;  // whose last tenth fills a context
  static constexpr std::size_t most_letters = 1 << 15;

  explicit text(const settings& chosen) {
    input_file file(chosen.data);
    const std::u32string characters = read(file);
    if (characters.size() < least_characters) {
      file.fail("has " + std::to_string(characters.size()) + " characters, and needs at least 650");
    }
    std::vector<std::int32_t> numbers(0x110000, -1);
    for (const char32_t each : characters) numbers[each] = 0;
    for (char32_t each = 0; each < numbers.size(); ++each) {
      if (numbers[each] < 0) continue;
      numbers[each] = static_cast<std::int32_t>(alphabet_.size());
      alphabet_ += each;
    }
    if (alphabet_.size() > most_letters) file.fail("has more than 32768 different characters");
    letters_.reserve(characters.size());
    for (const char32_t each : characters) letters_.push_back(numbers[each]);
  }

  std::span<const std::int32_t> training() const {
    return std::span(letters_).first(letters_.size() * 9 / 10);
  }
  std::span<const std::int32_t> validation() const {
    return std::span(letters_).subspan(training().size());
  }
  const std::u32string& alphabet() const { return alphabet_; }

  std::string spelled(std::span<const std::int32_t> letters) const {
    std::u32string characters;
    for (const std::int32_t each : letters) characters += alphabet_[static_cast<std::size_t>(each)];
    return recoded<char>(std::span(characters), "WCHAR_T", "UTF-8").value_or("");
  }

 private:
  // Every kind of line end becomes a line feed.
  static std::u32string read(input_file& file) {
    std::vector<std::uint8_t> bytes = file.read_up_to(most_bytes + 1);
    if (bytes.size() > most_bytes) file.fail("is over the limit of 256 MiB");
    const bool has_utf16_mark = bytes.size() > 1 && bytes[0] >= 0xfe && bytes[1] >= 0xfe;
    const auto decoded =
        recoded<char32_t>(std::span(bytes), has_utf16_mark ? "UTF-16" : "UTF-8", "WCHAR_T");
    if (!decoded ||
        std::ranges::any_of(*decoded, [](char32_t each) { return each == 0 || each > 0x10ffff; })) {
      file.fail("is not text in UTF-8, or in UTF-16 with a byte order mark; plain or gzipped");
    }
    std::u32string characters;
    for (std::size_t i = decoded->starts_with(U'\ufeff') ? 1 : 0; i < decoded->size(); ++i) {
      const char32_t each = (*decoded)[i];
      if (each != U'\r' || (*decoded)[i + 1] != U'\n') characters += each == U'\r' ? U'\n' : each;
    }
    return characters;
  }

  std::u32string alphabet_;
  std::vector<std::int32_t> letters_;
};

}  // namespace examples
