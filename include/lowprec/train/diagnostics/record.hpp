// What diagnostics gather about a run, on the host.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "lowprec/number/basic_float.hpp"

namespace lowprec {

/// Counts of values by their size.
struct exponent_histogram {
  static constexpr int least_exponent = -127;  ///< Its bin also takes all that is smaller.

  /// `bins[i]` counts the finite magnitudes from 2^(i + least_exponent) up to twice that.
  std::array<std::int64_t, 255> bins{};
  std::int64_t zeros = 0;
  std::int64_t non_finite = 0;
  std::int64_t saturated = 0;  ///< Those in `bins` that have the format's largest magnitude.

  std::int64_t total() const {
    std::int64_t count = zeros + non_finite;
    for (const std::int64_t bin : bins) count += bin;
    return count;
  }

  double share(std::int64_t count) const {
    return count == 0 ? 0 : static_cast<double>(count) / static_cast<double>(total());
  }

  exponent_histogram& operator+=(const exponent_histogram& other) {
    for (std::size_t i = 0; i < bins.size(); ++i) bins[i] += other.bins[i];
    zeros += other.zeros;
    non_finite += other.non_finite;
    saturated += other.saturated;
    return *this;
  }
};

/// Where a format's values lie.
struct format_range {
  int mantissa_bits = 0;
  int min_exponent = 0;  ///< Of its least normal value.
  int max_exponent = 0;

  template <class T>
  static format_range of() {
    using format = detail::codes<detail::format_of<T>>;
    return {format::mantissa_bits, format::min_exponent, format::max_exponent};
  }

  bool operator==(const format_range&) const = default;
  bool is_as_wide_as_float() const { return min_exponent <= -126; }

  std::string name() const {
    if (*this == of<float>()) return "float";
    if (*this == of<half>()) return "half";
    if (*this == of<bfloat16>()) return "bfloat16";
    return "a format of " + std::to_string(mantissa_bits + 1) + " significant bits";
  }
};

/// The mean of what was measured so far, or 0.
struct sample_mean {
  double value = 0;
  std::int64_t samples = 0;

  void add(double sample) { value += (sample - value) / static_cast<double>(++samples); }
};

enum class array_role { weights, gradient, observed };

/// Of one array, over the steps that were measured.
struct array_statistics {
  std::string name;
  array_role role = array_role::observed;
  format_range format;
  exponent_histogram histogram{};
  /// The share of a step's magnitude that subnormals and zeros can be expected to have lost.
  sample_mean underflow{};
  /// For weights: the share of a step's magnitude that rounding took away whole.
  sample_mean lost_updates{};
  /// The skipped steps that began here.
  std::int64_t overflows = 0;
  int latest_exponent = 0;  ///< Of the largest magnitude, when all were last found finite.
  bool is_updated_directly = false;
};

/// Of a layer whose policy has another arithmetic than `as_stored`.
struct layer_statistics {
  std::string name;
  /// By `nn::product`: the norm of that arithmetic's error, as a share of the exact result's.
  std::array<sample_mean, 3> errors{};
  /// Those that the guard keeps out of integers, as of the latest step.
  std::array<bool, 3> guarded{};
};

/// One step, or several neighbours once a run is long.
struct period {
  std::int64_t steps = 0;
  std::int64_t skipped = 0;
  float loss_scale = 1;       ///< The least.
  double grad_norm = 0;       ///< The largest of the steps that were applied.
  std::int64_t culprit = -1;  ///< Of its last skip, as a place among the arrays; or -1.
};

namespace detail {

inline constexpr int no_exponent = exponent_histogram::least_exponent - 1;

inline int top_exponent(const exponent_histogram& counts) {
  const auto top =
      std::find_if(counts.bins.rbegin(), counts.bins.rend(), [](auto bin) { return bin > 0; });
  return no_exponent + static_cast<int>(counts.bins.rend() - top);
}

// A zero or a subnormal is off by a quarter of the least value, on average. True zeros are charged
// too, which is nothing beside an array that the format does hold.
inline double underflow_share(const exponent_histogram& step, const format_range& format) {
  auto coarse = static_cast<double>(step.zeros);
  double magnitude = 0;
  for (std::size_t i = 0; i < step.bins.size(); ++i) {
    const int exponent = static_cast<int>(i) + exponent_histogram::least_exponent;
    if (exponent < format.min_exponent) coarse += static_cast<double>(step.bins[i]);
    magnitude += std::ldexp(1.5 * static_cast<double>(step.bins[i]), exponent);
  }
  if (coarse == 0 || (magnitude == 0 && format.is_as_wide_as_float())) return 0;
  const double lost = std::ldexp(coarse, format.min_exponent - format.mantissa_bits - 2);
  return lost / (magnitude + lost);
}

struct run_record {
  static constexpr std::size_t max_periods = 1024;

  std::vector<array_statistics> arrays;
  std::vector<layer_statistics> layers;
  std::vector<period> history;
  std::int64_t steps = 0;
  std::int64_t skipped = 0;
  std::int64_t skipped_at_floor = 0;
  std::int64_t skipped_at_start = 0;  // before any was applied, while a scaler finds its scale
  bool scaler_adapts = false;

  LOWPREC_DETAIL_ON_DEMAND
  void add_step(const period& step, bool at_floor) {
    if (skipped == steps) skipped_at_start += step.skipped;
    ++steps;
    skipped += step.skipped;
    skipped_at_floor += at_floor ? step.skipped : 0;

    if (history.size() > 1 && history.back().steps < history.front().steps) {
      history.back() = joined(history.back(), step);
      return;
    }
    if (history.size() >= max_periods) {
      for (std::size_t i = 0; i < max_periods / 2; ++i) {
        history[i] = joined(history[2 * i], history[2 * i + 1]);
      }
      history.resize(max_periods / 2);
    }
    history.push_back(step);
  }

 private:
  static period joined(const period& a, const period& b) {
    return {a.steps + b.steps, a.skipped + b.skipped, std::min(a.loss_scale, b.loss_scale),
            std::max(a.grad_norm, b.grad_norm), b.skipped > 0 ? b.culprit : a.culprit};
  }
};

}  // namespace detail
}  // namespace lowprec
