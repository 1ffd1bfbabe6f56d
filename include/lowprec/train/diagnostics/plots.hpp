// The report's plots, as SVG elements.
#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/train/diagnostics/findings.hpp"

namespace lowprec::detail {

// Writes literals as they are, and any other text so that it stays text.
class markup {
 public:
  template <class... Parts>
  void operator()(const Parts&... parts) {
    (add(parts), ...);
  }

  std::string text() && { return std::move(text_); }

 private:
  void add(const char* tags) { text_ += tags; }
  void add(double value) { text_ += number_text(std::round(10 * value) / 10, 7); }
  void add(std::integral auto value) { text_ += std::to_string(value); }
  void add(std::string_view foreign) {
    for (const char letter : foreign) {
      const auto code = static_cast<unsigned char>(letter);
      const bool is_special =
          code < ' ' || std::string_view("&<>\"'").find(letter) != std::string_view::npos;
      is_special ? text_ += "&#" + std::to_string(code) + ";" : text_ += letter;
    }
  }

  std::string text_;
};

// Zeros, the binades from `least` to `most`, and what is not finite, over the format's range.
inline void draw_histogram(markup& out, const array_statistics& subject, int least, int most) {
  constexpr double left = 18;
  constexpr double width = 284;
  constexpr double height = 38;
  const exponent_histogram& counts = subject.histogram;
  const double binade = width / (most + 1 - least);
  const auto x = [&](int exponent) {
    return left + binade * (std::clamp(exponent, least, most + 1) - least);
  };
  const auto band = [&](const char* style, int from, int to) {
    out("<rect class='", style, "' x='", x(from), "' width='", x(to) - x(from), "' height='",
        height, "'/>");
  };
  const format_range& format = subject.format;
  out("<svg viewBox='0 0 320 52' width='320' height='52' role='img' aria-label='Magnitudes'>");
  band("outside", least, most + 1);
  band("subnormal", format.min_exponent - format.mantissa_bits, format.min_exponent);
  band("normal", format.min_exponent, format.max_exponent + 1);

  std::vector<std::int64_t> shown(static_cast<std::size_t>(most + 1 - least));
  for (std::size_t i = 0; i < counts.bins.size(); ++i) {
    const int exponent = static_cast<int>(i) + exponent_histogram::least_exponent;
    shown[static_cast<std::size_t>(std::clamp(exponent, least, most) - least)] += counts.bins[i];
  }
  const auto bar = [&](const char* style, double from, double across, std::int64_t count,
                       std::int64_t full) {
    if (count <= 0) return;
    const double tall = std::max(1.0, (height - 2) * static_cast<double>(count) /
                                          static_cast<double>(std::max(full, count)));
    out("<rect class='", style, "' x='", from, "' y='", height - tall, "' width='", across,
        "' height='", tall, "'/>");
  };
  // These two are shares of all values, or a sparse array's zeros would flatten the rest.
  bar("zeros", 4, 8, counts.zeros, counts.total());
  bar("bad", 308, 8, counts.non_finite, counts.total());
  for (int exponent = least; exponent <= most; ++exponent) {
    bar("values", x(exponent), 0.85 * binade, shown[static_cast<std::size_t>(exponent - least)],
        std::ranges::max(shown));
  }

  out("<text x='8' y='50'>0</text><text x='312' y='50'>&#8734;</text>");
  const int spacing = most - least > 80 ? 40 : 10;
  for (int exponent = (least + 3) / spacing * spacing; exponent < most; exponent += spacing) {
    out("<text x='", x(exponent), "' y='50'>2<tspan dy='-3'>", exponent, "</tspan></text>");
  }
  out("</svg>");
}

// `value_of(period)` over the steps, on a logarithmic axis. It is not drawn where it is zero.
template <class ValueOf>
void draw_history(markup& out, const std::vector<period>& history,
                  const std::vector<array_statistics>& arrays, const char* title,
                  const ValueOf& value_of) {
  constexpr double left = 64;
  constexpr double width = 420;
  constexpr double top = 26;
  constexpr double height = 130;
  double steps = 0;
  double least = 1e9;
  double most = -1e9;
  for (const period& each : history) {
    steps += static_cast<double>(each.steps);
    if (value_of(each) <= 0) continue;
    least = std::min(least, std::ceil(std::log2(value_of(each))) - 1);
    most = std::max(most, std::floor(std::log2(value_of(each))) + 1);
  }
  if (least > most || steps <= 0) return;
  const auto x = [&](double step) { return left + width * step / steps; };
  const auto y = [&](double exponent) { return top + height * (most - exponent) / (most - least); };

  out("<svg viewBox='0 0 500 184' width='500' height='184' role='img' aria-label='", title, "'>",
      "<text class='title' x='", left, "' y='14'>", title, "</text><text x='", left,
      "' y='174'>0</text>", "<text x='", x(steps / 2), "' y='174'>steps</text><text x='", x(steps),
      "' y='174'>", steps, "</text>");
  const auto spacing = static_cast<int>(std::ceil((most - least) / 5));
  for (auto exponent = static_cast<int>(least); exponent <= most; exponent += spacing) {
    out("<path class='grid' d='M", left, " ", y(exponent), "h", width, "'/><text class='tick' x='",
        left - 6, "' y='", y(exponent) + 3, "'>",
        number_text(std::exp2(exponent), exponent > 0 && exponent < 20 ? 6 : 2), "</text>");
  }

  double step = 0;
  for (const period& each : history) {
    if (each.skipped > 0) {
      const bool is_known = each.culprit >= 0 && each.culprit < std::ssize(arrays);
      out("<rect class='skip' x='", x(step), "' y='", top, "' width='",
          std::max(2.0, x(static_cast<double>(each.steps)) - left), "' height='", height,
          "'><title>Skipped at step ", step + 1, ": ",
          is_known ? std::string_view(arrays[static_cast<std::size_t>(each.culprit)].name)
                   : "no one tensor",
          "</title></rect>");
    }
    step += static_cast<double>(each.steps);
  }

  out("<path class='line' d='");
  step = 0;
  bool is_drawing = false;
  for (const period& each : history) {
    const double start = std::exchange(step, step + static_cast<double>(each.steps));
    if (value_of(each) > 0)
      out(is_drawing ? "L" : "M", x(start), " ", y(std::log2(value_of(each))), "H", x(step));
    is_drawing = value_of(each) > 0;
  }
  out("'/></svg>");
}

}  // namespace lowprec::detail
