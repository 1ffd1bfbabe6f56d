// From a run's record to what went wrong, in plain words.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "lowprec/core/error.hpp"
#include "lowprec/train/diagnostics/product_errors.hpp"
#include "lowprec/train/diagnostics/record.hpp"
#include "lowprec/train/diagnostics/svg.hpp"

namespace lowprec {

enum class cause { overflow, saturation, underflow, lost_updates, inexact_products };

struct finding {
  lowprec::cause cause;
  std::string name;  ///< Of the tensor, the observed array or the layer. Empty if it is not known.
  std::string text;  ///< The whole finding, such as "fc1.weight: 61% of updates are lost; ...".
};

namespace detail {

inline std::string percent_text(double share) {
  if (share > 0 && share < 1e-4) return "<0.01%";
  return (share >= 0.1 ? number_text(std::round(100 * share)) : number_text(100 * share, 2)) + "%";
}

LOWPREC_DETAIL_ON_DEMAND
class examiner {
 public:
  explicit examiner(const run_record& run) : run_(run) {}

  // Causes come before what may follow from them, and the worst of each first.
  std::vector<finding> findings() && {
    find_overflow();
    for (const array_statistics* each : worst_first(run_.arrays, saturated, notable_saturation)) {
      add(cause::saturation, *each, percent_text(saturated(*each)), " of ", values_of(*each),
          " are at the largest value of ", each->format.name(), "; ",
          each->role == array_role::weights ? "lower the learning rate, or add weight decay"
                                            : "scale them down, or use a format with more range");
    }
    for (const array_statistics* each : worst_first(run_.arrays, underflow, notable_loss)) {
      add(cause::underflow, *each, percent_text(underflow(*each)), " of ",
          each->role == array_role::gradient ? "its gradient" : "its magnitude", " underflows ",
          each->format.name(), "; ", underflow_advice(*each));
    }
    for (const array_statistics* each : worst_first(run_.arrays, lost_updates, notable_loss)) {
      add(cause::lost_updates, *each, percent_text(lost_updates(*each)), " of updates are lost; ",
          each->is_updated_directly
              ? "use kahan or stochastic_update"
              : "they are too small even for float, so raise the learning rate");
    }
    find_inexact_layers();
    return std::move(found_);
  }

 private:
  // Healthy runs of the presets lose less than this, and the broken runs that we know lose half.
  static constexpr double notable_loss = 0.1;
  static constexpr double notable_saturation = 1e-3;
  // fp8 costs a product up to 10% on ordinary values, and int8 1%.
  static constexpr double notable_error = 0.15;
  // A dynamic scaler skips one step in each growth interval by design.
  static constexpr double notable_skips = 0.05;
  // In binades: a gradient that stands so far above all others leaves them little of half's range.
  static constexpr int notable_lead = 10;

  static double saturated(const array_statistics& each) {
    return each.histogram.share(each.histogram.saturated);
  }
  // Weights may be zero or tiny for good reasons.
  static double underflow(const array_statistics& each) {
    return each.role == array_role::weights ? 0 : each.underflow.value;
  }
  static double lost_updates(const array_statistics& each) { return each.lost_updates.value; }
  static double largest_error(const layer_statistics& each) {
    return std::max({each.errors[0].value, each.errors[1].value, each.errors[2].value});
  }

  static const char* values_of(const array_statistics& each) {
    if (each.role == array_role::observed) return "its values";
    return each.role == array_role::weights ? "its weights" : "its gradient's values";
  }

  template <class Statistics>
  static auto worst_first(const auto& all, double (*measure)(const Statistics&), double least) {
    std::vector<const Statistics*> chosen;
    for (const Statistics& each : all) {
      if (measure(each) >= least) chosen.push_back(&each);
    }
    std::sort(chosen.begin(), chosen.end(), [&](const auto* a, const auto* b) {
      return measure(*a) != measure(*b) ? measure(*a) > measure(*b) : a < b;
    });
    return chosen;
  }

  template <class... Parts>
  void add(cause why, const array_statistics& subject, const Parts&... parts) {
    found_.push_back(
        {why, subject.name, text_of(subject.name, subject.name.empty() ? "" : ": ", parts...)});
  }

  const char* underflow_advice(const array_statistics& each) const {
    if (each.format != format_range::of<half>()) return "scale it up";
    if (!run_.scaler_adapts) return "scale the loss with dynamic_scaler, or use bfloat16";
    return !found_.empty() && found_[0].cause == cause::overflow
               ? "the overflow keeps the loss scale too low"
               : "the loss scale is too low, so raise the scaler's initial or max, shorten its "
                 "growth_interval, or use bfloat16";
  }

  bool holds_scale_down(const array_statistics& culprit) const {
    int others = no_exponent;
    for (const array_statistics& each : run_.arrays) {
      if (each.role != array_role::gradient || &each == &culprit) continue;
      others = std::max(others, each.latest_exponent);
    }
    return culprit.role == array_role::gradient && others != no_exponent &&
           culprit.latest_exponent >= others + notable_lead;
  }

  void find_inexact_layers() {
    for (const layer_statistics* layer : worst_first(run_.layers, largest_error, notable_error)) {
      std::string products;
      for (std::size_t i = 0; i < 3; ++i) {
        if (layer->errors[i].value >= notable_error)
          products += text_of(products.empty() ? "" : ", ", "product::", product_names[i]);
      }
      found_.push_back({cause::inexact_products, layer->name,
                        text_of(layer->name, ": its products have a relative error of ",
                                percent_text(largest_error(*layer)),
                                "; keep them in 16 bits with keep_as_stored({", products, "})")});
    }
  }

  void find_overflow() {
    if (run_.skipped == 0 || run_.history.empty()) return;
    const auto most =
        std::max_element(run_.arrays.begin(), run_.arrays.end(),
                         [](const auto& a, const auto& b) { return a.overflows < b.overflows; });
    const array_statistics nobody{};
    const array_statistics& culprit =
        most != run_.arrays.end() && most->overflows > 0 ? *most : nobody;

    const std::int64_t later_skips = run_.skipped - run_.skipped_at_start;
    const bool is_frequent = later_skips > 2 && static_cast<double>(later_skips) >
                                                    notable_skips * static_cast<double>(run_.steps);
    const bool never_applied = run_.skipped == run_.steps;
    const bool others_underflow = !worst_first(run_.arrays, underflow, notable_loss).empty();
    if (run_.skipped_at_floor == 0 && !is_frequent && !never_applied && !others_underflow &&
        !holds_scale_down(culprit)) {
      return;
    }

    const std::string scale = number_text(run_.history.back().loss_scale, 6);
    const std::string effect = run_.skipped_at_floor > 0 ? ", which no lower loss scale can cure"
                                                         : ", and the loss scale is now " + scale;
    if (&culprit == &nobody) {
      return add(cause::overflow, nobody, run_.skipped, " of ", run_.steps, " steps were skipped",
                 effect,
                 "; no single tensor is the cause, so check the data, and call observe_layers");
    }
    add(cause::overflow, culprit, culprit.role == array_role::gradient ? "its gradient" : "it",
        " overflowed ", culprit.format.name(), " or was NaN in ", culprit.overflows, " of ",
        run_.steps, " steps", effect,
        "; lower the learning rate, or scale that layer's weights or inputs down",
        culprit.format.is_as_wide_as_float() ? "" : ", or use bfloat16");
  }

  const run_record& run_;
  std::vector<finding> found_;
};

}  // namespace detail
}  // namespace lowprec
