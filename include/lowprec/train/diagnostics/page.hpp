// The report: one page of HTML, with no script and no other file.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "lowprec/core/text_file.hpp"
#include "lowprec/train/diagnostics/diagnostics.hpp"
#include "lowprec/train/diagnostics/plots.hpp"

namespace lowprec {
namespace detail {

inline constexpr const char* page_head = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>lowprec report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff;
       max-width: 1100px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.8em; border-bottom: 1px solid #d5dae0 } h3 { margin-bottom: .3em }
li { margin: .25em 0 } summary { cursor: pointer } .note { color: #57606a }
.healthy, .findings { margin: 0; padding: .5em 1em; border-left: 4px solid; list-style: none }
.healthy { border-color: #1a7f37; background: #eefaf0 }
.findings { border-color: #c4320a; background: #fff3ee }
.scroll { overflow-x: auto } table { border-collapse: collapse }
th, td { padding: 3px 10px; text-align: right; border-bottom: 1px solid #eaedf0; white-space: nowrap }
th:first-child, td:first-child { text-align: left; white-space: normal; min-width: 11em; padding-left: 0 }
td svg { display: block } p svg { max-width: 100%; height: auto }
tspan { font-size: 8px }
.normal { fill: #f1f5f9 } .subnormal { fill: #fdf0c4 } .outside { fill: #fbd9d0 }
.values { fill: #0969b2 } .zeros { fill: #8c959f } .bad { fill: #c4320a })";

LOWPREC_DETAIL_ON_DEMAND
void write_findings(markup& out, const diagnostics& run) {
  constexpr std::size_t shown_of_a_cause = 3;
  if (!run.name().empty()) out("<h3>", run.name(), "</h3>");
  const std::vector<finding> findings = run.findings();
  if (run.history().empty() && run.arrays().empty())
    return out("<p class='note'>No step was recorded.</p>\n");
  if (findings.empty()) return out("<p class='healthy'>No finding.</p>\n");

  out("<ul class='findings'>\n");
  for (auto next = findings.begin(); next != findings.end();) {
    const auto alike = static_cast<std::size_t>(std::count_if(
        next, findings.end(), [&](const auto& each) { return each.cause == next->cause; }));
    for (std::size_t i = 0; i < alike; ++i, ++next) {
      if (i == shown_of_a_cause)
        out("<li><details><summary>", alike - i, " more of this kind</summary><ul>");
      out("<li>", next->text, "</li>\n");
    }
    if (alike > shown_of_a_cause) out("</ul></details></li>");
  }
  out("</ul>\n");
}

LOWPREC_DETAIL_ON_DEMAND
void write_history(markup& out, const diagnostics& run) {
  std::int64_t steps = 0;
  std::int64_t skipped = 0;
  for (const period& each : run.history()) steps += each.steps, skipped += each.skipped;
  out("<p>", steps, " steps, of which ", skipped, skipped == 1 ? " was" : " were", " skipped");
  const char* separator = " (in red): ";
  for (const array_statistics& each : run.arrays()) {
    if (each.overflows > 0) out(std::exchange(separator, ", "), each.overflows, " for ", each.name);
  }
  out(".</p><p>");
  draw_history(out, run.history(), run.arrays(), "Loss scale",
               [](const period& each) { return double{each.loss_scale}; });
  draw_history(out, run.history(), run.arrays(), "Gradient norm",
               [](const period& each) { return each.grad_norm; });
  out("</p>\n");
}

LOWPREC_DETAIL_ON_DEMAND
void write_arrays(markup& out, const diagnostics& run, array_role role, const char* title) {
  if (std::none_of(run.arrays().begin(), run.arrays().end(),
                   [&](const auto& each) { return each.role == role; }))
    return;
  // All of half, and as much more as large values need.
  constexpr int least = -40;
  int most = 19;
  for (const array_statistics& each : run.arrays())
    most = std::max(most, top_exponent(each.histogram) + 2);

  const bool are_weights = role == array_role::weights;
  out("<h3>", title, "</h3><div class='scroll'><table><tr><th>Name<th>Format<th>Magnitudes<th>Zero",
      "<th>Underflow<th>Saturated<th>", are_weights ? "Updates lost" : "Not finite", "</tr>\n");
  for (const array_statistics& each : run.arrays()) {
    if (each.role != role) continue;
    const exponent_histogram& counts = each.histogram;
    out("<tr><td>", each.name, "<td>", each.format.name(), "<td>");
    draw_histogram(out, each, least, most);
    for (const double share :
         {counts.share(counts.zeros), each.underflow.value, counts.share(counts.saturated),
          are_weights ? each.lost_updates.value : counts.share(counts.non_finite)}) {
      out("<td>", percent_text(share));
    }
    out("</tr>\n");
  }
  out("</table></div>\n");
}

LOWPREC_DETAIL_ON_DEMAND
void write_layers(markup& out, const diagnostics& run) {
  if (run.layers().empty()) return;
  out("<h3>Errors of products, against fp32</h3>");
  const char* separator = "<p>The guard keeps these in 16 bits, because integers are too inexact: ";
  for (const layer_statistics& each : run.layers()) {
    for (std::size_t i = 0; i < 3; ++i) {
      if (each.guarded[i])
        out(std::exchange(separator, ", "), each.name, " (", product_names[i], ")");
    }
  }
  if (*separator == ',') out(".</p>");
  out("<div class='scroll'><table><tr><th>Layer<th>Forward",
      "<th>Input's gradient<th>Weights' gradient</tr>\n");
  for (const layer_statistics& each : run.layers()) {
    out("<tr><td>", each.name);
    for (std::size_t i = 0; i < 3; ++i) {
      const sample_mean& error = each.errors[i];
      out("<td>",
          each.guarded[i] ? "guarded" : (error.samples > 0 ? percent_text(error.value) : ""));
    }
    out("</tr>\n");
  }
  out("</table></div>\n");
}

}  // namespace detail

/// The report on one or more runs, as a page that needs no other file.
LOWPREC_DETAIL_ON_DEMAND
std::string html_report(std::span<const diagnostics> runs) {
  detail::markup out;
  out(detail::page_head, detail::chart_style,
      "</style>\n<h1>What precision costs</h1>\n<h2>Findings</h2>\n");
  for (const diagnostics& run : runs) detail::write_findings(out, run);
  out("<p class='note'>Underflow and lost updates are weighed by magnitude, and averaged over the "
      "measured steps. In the histograms, yellow marks a format's subnormals and red what lies "
      "outside it. Gradients are shown as they are stored, with the loss scale.</p>\n");
  for (const diagnostics& run : runs) {
    out("<h2>", run.name().empty() ? std::string("The run") : run.name(), "</h2>\n");
    detail::write_history(out, run);
    detail::write_layers(out, run);
    detail::write_arrays(out, run, array_role::weights, "Weights");
    detail::write_arrays(out, run, array_role::gradient, "Gradients");
    detail::write_arrays(out, run, array_role::observed, "Other arrays");
  }
  out("</html>\n");
  return std::move(out).text();
}

LOWPREC_DETAIL_ON_DEMAND
std::string html_report(const diagnostics& run) { return html_report({&run, 1}); }

/// Writes that page to a file. `runs` is one `diagnostics`, or a contiguous range of them.
template <class Runs>
void write_report(const std::string& path, const Runs& runs) {
  detail::write_text("write_report '" + path + "'", path, html_report(runs));
}

}  // namespace lowprec
