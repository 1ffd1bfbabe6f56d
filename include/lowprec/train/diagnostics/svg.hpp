// Writes HTML and SVG, and line charts in that.
#pragma once

#include <charconv>
#include <cmath>
#include <concepts>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/core/config.hpp"

namespace lowprec::detail {

// Unlike printf, it is the same in every locale.
inline std::string number_text(double value, int digits = 3) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), value, std::chars_format::general, digits).ptr};
}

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
  LOWPREC_DETAIL_SETUP void add(std::string_view foreign) {
    for (const char letter : foreign) {
      const auto code = static_cast<unsigned char>(letter);
      const bool is_special =
          code < ' ' || std::string_view("&<>\"'").find(letter) != std::string_view::npos;
      is_special ? text_ += "&#" + std::to_string(code) + ";" : text_ += letter;
    }
  }

  std::string text_;
};

inline constexpr const char* chart_style = R"(
text { font-size: 10px; fill: #57606a; text-anchor: middle } .tick { text-anchor: end }
.title, .key { text-anchor: start } .title { font-size: 13px; fill: #1c2128 }
.grid { stroke: #e4e8ec } .band { fill: #c4320a55 }
.line { fill: none; stroke: #0969b2; stroke-width: 1.5 }
.line.warm { stroke: #d55e00 } .line.faint { stroke: #bbb; stroke-width: 5 }
)";

// An <svg> element, which is open while this lives. Positions are in the data's own units.
class line_chart {
 public:
  static constexpr double full_width = 500;

  struct point {
    double x;
    double y;
  };

  // `corner` places it within another <svg>.
  line_chart(markup& out, std::string_view title, std::string_view x_name, point low, point high,
             double height, point corner = {0, 0})
      : out_(out), low_(low), high_(high), height_(height) {
    const double full_height = full_height_for(height);
    out("<svg x='", corner.x, "' y='", corner.y, "' viewBox='0 0 ", full_width, " ", full_height,
        "' width='", full_width, "' height='", full_height, "' role='img' aria-label='", title,
        "'>");
    text("title", margin, 14, title);
    text("", margin + width / 2, top + height + 32, x_name);
  }

  line_chart(const line_chart&) = delete;
  line_chart& operator=(const line_chart&) = delete;
  ~line_chart() { out_("</svg>"); }

  static double full_height_for(double height) { return top + height + 40; }

  void x_tick(double value, std::string_view label) {
    text("", x(value), top + height_ + 16, label);
  }

  void y_tick(double value, std::string_view label) {
    out_("<path class='grid' d='M", margin, " ", y(value), "h", width, "'/>");
    text("tick", margin - 6, y(value) + 3, label);
  }

  void band(double from, double to, std::string_view tooltip) {
    out_("<rect class='band' x='", x(from), "' y='", top, "' width='",
         std::fmax(2.0, x(to) - x(from)), "' height='", height_, "'><title>", tooltip,
         "</title></rect>");
  }

  // A line with a name gets a key, in the lower right corner.
  void line(const std::vector<point>& points, const char* style = "", std::string_view name = {}) {
    const double key_height = top + height_ - 48 + 17 * keys_;
    out_("<path class='line ", style, "' d='");
    if (!name.empty()) out_("M", margin + width - 130, " ", key_height, "h22");
    out_("M");
    for (const point& each : points) out_(" ", x(each.x), " ", y(each.y));
    out_("'/>");
    if (name.empty()) return;
    text("key", margin + width - 100, key_height + 3, name);
    ++keys_;
  }

 private:
  static constexpr double margin = 64;
  static constexpr double width = 420;
  static constexpr double top = 26;

  double x(double value) const { return margin + width * (value - low_.x) / (high_.x - low_.x); }
  double y(double value) const { return top + height_ * (high_.y - value) / (high_.y - low_.y); }

  void text(const char* style, double across, double down, std::string_view words) {
    out_("<text class='", style, "' x='", across, "' y='", down, "'>", words, "</text>");
  }

  markup& out_;
  point low_;
  point high_;
  double height_;
  int keys_ = 0;
};

}  // namespace lowprec::detail
