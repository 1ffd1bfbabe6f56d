// Panels of curves, two in a row, as an SVG file.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/train/diagnostics/svg.hpp"

namespace examples {

using lowprec::detail::line_chart;
using curve = std::vector<line_chart::point>;

struct line {
  std::string name;
  curve points;
};

struct panel {
  std::string title;
  std::string x_name;
  std::vector<line> lines;
};

// f(value, label) for round numbers from zero to `end`.
void for_each_tick(double end, const auto& f) {
  const double decade = std::pow(10, std::floor(std::log10(end / 2)));
  const double step = decade * (end > 10 * decade ? 5 : (end > 5 * decade ? 2 : 1));
  for (int i = 0; i * step <= end * 1.001; ++i)
    f(i * step, lowprec::detail::number_text(i * step, 6));
}

inline void write_plot(const std::string& path, const std::vector<panel>& panels) {
  constexpr double height = 230;
  constexpr std::array styles = {"faint", "warm", ""};
  const double row_height = line_chart::full_height_for(height);
  const auto count = static_cast<double>(panels.size());
  lowprec::detail::markup svg;
  svg("<svg xmlns='http://www.w3.org/2000/svg' width='",
      line_chart::full_width * std::min(count, 2.0), "' height='",
      row_height * std::ceil(count / 2), "' font-family='sans-serif'><style>",
      lowprec::detail::chart_style, "</style><rect width='100%' height='100%' fill='white'/>\n");
  double number = 0;
  for (const auto& [title, x_name, lines] : panels) {
    line_chart::point end{1e-9, 1e-9};
    for (const line& each : lines) {
      for (const auto [x, y] : each.points) end = {std::max(end.x, x), std::max(end.y, y)};
    }
    line_chart chart(
        svg, title, x_name, {0, 0}, end, height,
        {line_chart::full_width * std::fmod(number, 2), row_height * std::floor(number / 2)});
    ++number;
    for_each_tick(end.x, [&](double x, const std::string& label) { chart.x_tick(x, label); });
    for_each_tick(end.y, [&](double y, const std::string& label) { chart.y_tick(y, label); });
    for (std::size_t i = 0; i < lines.size(); ++i)
      chart.line(lines[i].points, styles.at(i), lines[i].name);
  }
  if (!(std::ofstream(path) << std::move(svg).text() << "</svg>\n" << std::flush))
    throw std::runtime_error(path + " cannot be written");
}

}  // namespace examples
