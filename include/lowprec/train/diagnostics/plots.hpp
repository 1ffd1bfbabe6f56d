// The report's plots, as SVG elements.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/train/diagnostics/findings.hpp"

namespace lowprec::detail {

// Zeros, the binades from `least` to `most`, and what is not finite, over the format's range.
LOWPREC_DETAIL_ON_DEMAND
void draw_histogram(markup& out, const array_statistics& subject, int least, int most) {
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
        *std::max_element(shown.begin(), shown.end()));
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

  line_chart chart(out, title, "steps", {0, least}, {steps, most}, 130);
  for (const double step : {0.0, steps}) chart.x_tick(step, number_text(step, 15));
  const auto spacing = static_cast<int>(std::ceil((most - least) / 5));
  for (auto exponent = static_cast<int>(least); exponent <= most; exponent += spacing)
    chart.y_tick(exponent, number_text(std::exp2(exponent), exponent > 0 && exponent < 20 ? 6 : 2));

  std::vector<line_chart::point> stretch;
  double start = 0;
  for (const period& each : history) {
    const double end = start + static_cast<double>(each.steps);
    if (each.skipped > 0) {
      const bool is_known = each.culprit >= 0 && each.culprit < std::ssize(arrays);
      chart.band(
          start, end,
          text_of("Skipped at step ", static_cast<index_t>(start) + 1, ": ",
                  is_known ? std::string_view(arrays[static_cast<std::size_t>(each.culprit)].name)
                           : "no single tensor"));
    }
    if (value_of(each) > 0)
      stretch.insert(stretch.end(),
                     {{start, std::log2(value_of(each))}, {end, std::log2(value_of(each))}});
    if (!stretch.empty() && (value_of(each) <= 0 || &each == &history.back()))
      chart.line(std::exchange(stretch, {}));
    start = end;
  }
}

}  // namespace lowprec::detail
