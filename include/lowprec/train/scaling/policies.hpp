// Scaler policies: how the loss scale adapts to the gradients.
//
// A scaler has a `state` with a member `scale`, which lives in the executor's memory, and
//   start(settings)                     checks the settings that it uses, on the host
//   update(state, settings, gradients)  runs in a kernel, once per step
//   is_at_floor(state, settings)        whether it has no lower scale to offer
#pragma once

#include <cfloat>
#include <concepts>
#include <cstdint>

#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec {

/// Every scaler takes these, and ignores the ones that it does not use.
struct scaler_settings {
  float initial = 65536;
  float growth = 2;
  float backoff = 0.5F;
  extent growth_interval = 2000;  ///< Clean steps in a row before the scale grows.
  extent hysteresis = 1;          ///< Skipped steps since it last grew before it backs off.
  float min = 1;
  float max = FLT_MAX;
};

/// What a scaler learns of one step's gradients, as they were stored.
struct gradient_range {
  bool finite;
  float largest;  ///< The largest magnitude, if they are finite.
};

template <class Scaler>
concept scaler_policy = requires(typename Scaler::state& state, const scaler_settings& settings) {
  { Scaler::start(settings) } -> std::same_as<typename Scaler::state>;
  { state.scale } -> std::same_as<float&>;
  Scaler::update(state, settings, gradient_range{});
  { Scaler::is_at_floor(state, settings) } -> std::same_as<bool>;
};

namespace detail {

struct fixed_scale {
  struct state {
    float scale;
  };
  LOWPREC_HOST_DEVICE static void update(state& /*now*/, const scaler_settings& /*settings*/,
                                         gradient_range /*gradients*/) {}
  LOWPREC_HOST_DEVICE static bool is_at_floor(const state& /*now*/,
                                              const scaler_settings& /*settings*/) {
    return true;
  }
};

inline void check_scale(std::string_view name, float scale) {
  check_range("scaler", name, scale, scale >= FLT_MIN, "a positive normal float");
}

inline void check_adaptive(const scaler_settings& settings) {
  const auto& [initial, growth, backoff, growth_interval, hysteresis, min, max] = settings;
  check_scale("min", min);
  check_range("scaler", "max", max, max >= min, "at least min");
  check_range("scaler", "initial", initial, initial >= min && initial <= max, "from min to max");
  check_range("scaler", "growth", growth, growth >= 1, "at least 1");
  check_range("scaler", "backoff", backoff, backoff > 0 && backoff < 1, "between 0 and 1");
  check_at_least("scaler", "growth_interval", growth_interval, 1);
  check_at_least("scaler", "hysteresis", hysteresis, 1);
}

}  // namespace detail

/// The scale is always 1.
struct no_scaler : detail::fixed_scale {
  static state start(const scaler_settings& /*settings*/) { return {1}; }
};

/// The scale is always `initial`.
struct static_scaler : detail::fixed_scale {
  static state start(const scaler_settings& settings) {
    detail::check_scale("initial", settings.initial);
    return {settings.initial};
  }
};

/// Backs off when gradients overflow and grows after a run of clean steps, within `min` and `max`.
struct dynamic_scaler {
  struct state {
    float scale;
    std::int64_t clean_steps;
    std::int64_t overflows;
  };

  static state start(const scaler_settings& settings) {
    detail::check_adaptive(settings);
    return {settings.initial, 0, 0};
  }

  LOWPREC_HOST_DEVICE static void update(state& now, const scaler_settings& settings,
                                         gradient_range gradients) {
    if (!gradients.finite) {
      now.clean_steps = 0;
      if (++now.overflows >= settings.hysteresis) {
        now.scale = lane::max(now.scale * settings.backoff, settings.min);
      }
    } else if (++now.clean_steps >= settings.growth_interval) {
      const double grown = double{now.scale} * double{settings.growth};
      now = {grown <= double{settings.max} ? static_cast<float>(grown) : now.scale, 0, 0};
    }
  }

  LOWPREC_HOST_DEVICE static bool is_at_floor(const state& now, const scaler_settings& settings) {
    return now.scale <= settings.min;
  }
};

/// Follows the mean and the deviation of the logarithm of the largest gradient, and picks the power
/// of two under which fp16 overflows less than once in a thousand steps. An overflow may lie in an
/// activation, where it cannot be foreseen, so the scale also stays under a ceiling. That falls and
/// rises as a `dynamic_scaler`'s scale does.
struct logmax_scaler {
  struct state {
    float scale;
    float mean;
    float variance;
    std::int64_t samples;
    dynamic_scaler::state ceiling;
  };

  static state start(const scaler_settings& settings) {
    detail::check_adaptive(settings);
    return {settings.initial, 0, 0, 0, {settings.max, 0, 0}};
  }

  LOWPREC_HOST_DEVICE static void update(state& now, const scaler_settings& settings,
                                         gradient_range gradients) {
    if (!gradients.finite) now.ceiling.scale = now.scale;
    dynamic_scaler::update(now.ceiling, settings, gradients);
    if (gradients.finite && gradients.largest >= FLT_MIN) {
      learn(now, rough_log2(gradients.largest) - rough_log2(now.scale));
      now.scale = fitted_scale(now);
    }
    now.scale = lane::max(lane::min(now.scale, now.ceiling.scale), settings.min);
  }

  LOWPREC_HOST_DEVICE static bool is_at_floor(const state& now, const scaler_settings& settings) {
    return now.scale <= settings.min;
  }

 private:
  // Within 0.09, and the same on every device, which a library's logarithm is not.
  LOWPREC_HOST_DEVICE static float rough_log2(float x) {
    return lane::to_float(lane::to_bits(x)) * 0x1p-23F - 127;
  }

  // Plain averages of the first hundred samples, and moving ones from then on.
  LOWPREC_HOST_DEVICE static void learn(state& now, float sample) {
    const float weight = 1 / static_cast<float>(detail::smaller(++now.samples, 100));
    const float surprise = sample - now.mean;
    now.mean += weight * surprise;
    now.variance = (1 - weight) * (now.variance + weight * surprise * surprise);
  }

  LOWPREC_HOST_DEVICE static float fitted_scale(const state& now) {
    constexpr float highest = 15;        // fp16 ends at 2^16; a binade is left for a poor estimate
    constexpr float deviations = 3.09F;  // which a normal variable passes once in a thousand times
    const float exponent = highest - now.mean - deviations * lane::sqrt(now.variance);
    const auto biased = static_cast<std::uint32_t>(lane::clamp_magnitude(exponent, 126) + 127);
    return lane::from_bits(biased << 23U);
  }
};

}  // namespace lowprec
