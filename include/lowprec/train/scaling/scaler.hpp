// A loss scaler's state in an executor's memory: alone, shared, or inside an optimizer.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/ops/quantize/quantize.hpp"
#include "lowprec/train/scaling/policies.hpp"
#include "lowprec/train/storage/finite.hpp"

namespace lowprec {
namespace detail {

// Positive, normal and finite.
LOWPREC_HOST_DEVICE inline bool is_valid_scale(float scale) {
  return lane::to_bits(scale) >= 0x00800000U && lane::to_bits(scale) < 0x7f800000U;
}

template <class Policy>
struct scaler_device_state {
  typename Policy::state state;
  // Of the gradients since the last update. Infinity and NaN count as the largest of all.
  float largest = 0;
  bool has_seen = false;
  std::int64_t overflowed_steps = 0;

  // No loop takes this many steps between two updates, so nobody will lower the scale.
  LOWPREC_HOST_DEVICE bool is_neglected() const { return overflowed_steps >= 32; }

  LOWPREC_HOST_DEVICE void record_amax(float magnitude) {
    largest = lane::from_bits(lane::max(lane::to_bits(largest), lane::to_bits(magnitude)));
    has_seen = true;
    if (!lane::is_finite(magnitude)) ++overflowed_steps;
  }

  LOWPREC_HOST_DEVICE void update(const scaler_settings& settings) {
    if (has_seen) Policy::update(state, settings, {lane::is_finite(largest), largest});
    largest = 0;
    has_seen = false;
    overflowed_steps = 0;
  }
};

template <class Policy>
struct scaler_update_kernel {
  scaler_device_state<Policy>* cell;
  scaler_settings settings;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    if (team.leads()) cell->update(settings);
  }
};

// Shows gradients to a scaler and, unless `target` is null, writes them there unscaled.
template <class Policy, class Gradient, class Target>
struct unscale_body {
  scaler_device_state<Policy>* cell;
  const Gradient* gradients;
  Target* target;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const float scale = cell->state.scale;
    // Under a scale that a user's policy has spoilt, no gradient counts as finite.
    typename Team::bits largest = is_valid_scale(scale) ? 0U : 0x7fc00000U;
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const auto g = at.load(gradients);
      largest = lane::max(largest, lane::to_bits(lane::abs(g)));
      if (target == nullptr) return;
      at.store(target, lane::select(lane::is_finite(g), clamp_to_finite<Target>(g / scale), g));
    });
    const float found = largest_of(team, largest);
    if (!team.leads()) return;
    team.raise_to(&cell->largest, found);
    if (begin == 0) cell->has_seen = true;
  }
};

template <class Policy, class Exec>
class scaler_core {
  using state = typename Policy::state;

 public:
  scaler_core(const scaler_settings& settings, const Exec& exec)
      : settings_(settings),
        cell_(detail::cell(exec, scaler_device_state<Policy>{Policy::start(settings)})) {}

  const scaler_settings& settings() const { return settings_; }
  scaler_device_state<Policy>* cell() { return cell_.data(); }
  const float* scale() const { return &cell_.data()->state.scale; }
  const Exec& executor() const { return cell_.executor(); }

  // The scale to assume for a checkpoint that has none: the fixed one, or else 1.
  float unlisted_scale() const {
    return std::derived_from<Policy, fixed_scale> ? Policy::start(settings_).scale : 1;
  }

  LOWPREC_DETAIL_SETUP void list_state(state_table& table) {
    if constexpr (!std::derived_from<Policy, fixed_scale>) {
      state& now = cell()->state;
      const state fresh = Policy::start(settings_);
      list_members(table, now, fresh);
      table.add(entry("@scaler.scale", now.scale, fresh.scale).checked_by(is_scale));
    }
  }

 private:
  static float as_float(const void* value) { return *static_cast<const float*>(value); }
  static bool is_scale(const void* value) { return is_valid_scale(as_float(value)); }
  static bool is_moderate(const void* value) {
    return lane::is_finite(as_float(value)) && lane::abs(as_float(value)) < 0x1p20F;
  }
  static bool is_variance(const void* value) { return is_moderate(value) && as_float(value) >= 0; }

  // `member` is in the executor's memory, and becomes `fresh` if the file lacks it.
  template <class T>
  state_entry entry(const char* name, T& member, T fresh = {}) const {
    return state_entry::of(name, executor(), &member).or_else([exec = executor(), &member, fresh] {
      backend<Exec>::copy(exec, &member, &fresh, sizeof fresh);
    });
  }

  void list_members(state_table& table, dynamic_scaler::state& now,
                    const dynamic_scaler::state& /*fresh*/) const {
    table.add(entry("@scaler.clean_steps", now.clean_steps).as_count());
    table.add(entry("@scaler.overflows", now.overflows).as_count());
  }

  void list_members(state_table& table, logmax_scaler::state& now,
                    const logmax_scaler::state& fresh) const {
    list_members(table, now.ceiling, fresh.ceiling);
    table.add(
        entry("@scaler.ceiling", now.ceiling.scale, fresh.ceiling.scale).checked_by(is_scale));
    table.add(entry("@scaler.mean", now.mean).checked_by(is_moderate));
    table.add(entry("@scaler.variance", now.variance).checked_by(is_variance));
    table.add(entry("@scaler.samples", now.samples).as_count());
  }

  // A user's state is stored as its bytes.
  template <class Other>
  void list_members(state_table& table, Other& now, const Other& fresh) const {
    state_entry bytes = state_entry::of("@scaler.state", executor(),
                                        reinterpret_cast<std::uint8_t*>(&now), {sizeof now});
    bytes.reset = [write = bytes.write, fresh] { write(0, sizeof fresh, &fresh); };
    bytes.resets_for_another_shape = true;
    table.add(std::move(bytes));
  }

  scaler_settings settings_;
  buffer<scaler_device_state<Policy>, Exec> cell_;
};

}  // namespace detail

/// A loss scaler by itself: around somebody else's optimizer, or lent to several of ours. It sees
/// gradients through `inspect`, `unscale` and the steps of those optimizers, and changes only in
/// `update`. Copies are the same scaler.
template <class Policy = dynamic_scaler, class Exec = parallel>
class scaler {
  static_assert(scaler_policy<Policy>,
                "lowprec: not a scaler policy; it needs a `state` with a float `scale`, and static "
                "members start, update and is_at_floor");

 public:
  explicit scaler(const scaler_settings& settings = {}, const Exec& exec = {})
      : core_(std::make_shared<detail::scaler_core<Policy, Exec>>(settings, exec)) {}

  /// What the loss is to be multiplied by. Reading it waits for the executor.
  float loss_scale() const { return detail::fetch(executor(), loss_scale_ptr()); }
  const float* loss_scale_ptr() const { return core_->scale(); }

  /// Looks at a contiguous array of scaled gradients.
  template <class Gradient, std::size_t Rank>
  void inspect(const array_view<Gradient, Rank>& gradients) {
    pass("scaler::inspect", gradients, static_cast<float*>(nullptr));
  }

  /// The same, and writes them to `target` divided by the scale. That may be the same array.
  template <class Gradient, class Target, std::size_t Rank>
  void unscale(const array_view<Gradient, Rank>& gradients,
               const array_view<Target, Rank>& target) {
    constexpr std::string_view name = "scaler::unscale";
    detail::check_shape(name, "the target", target, gradients.shape());
    detail::check_contiguous(name, "the target", target);
    detail::check_in_place_or_apart(name, target, gradients);
    detail::check_reach(name, executor(), "the target", target);
    pass(name, gradients, target.data());
  }

  /// Whether all gradients since the last update were finite. It waits for the executor.
  bool finite() const {
    return lane::is_finite(detail::fetch(executor(), &core_->cell()->largest));
  }

  /// Adapts the scale to the gradients since the last update. If there were none, nothing changes.
  void update() {
    launch(executor(), 1, 1,
           detail::scaler_update_kernel<Policy>{core_->cell(), core_->settings()});
  }

  const Exec& executor() const { return core_->executor(); }
  LOWPREC_DETAIL_SETUP void list_state(state_list& state) { core_->list_state(state.table()); }

 private:
  template <class, class, class>
  friend class optimizer;

  template <class Gradient, class Target, std::size_t Rank>
  void pass(std::string_view name, const array_view<Gradient, Rank>& gradients, Target* target) {
    detail::check_element_types<Target, Gradient>();
    detail::check_contiguous(name, "the gradients", gradients);
    detail::check_reach(name, executor(), "the gradients", gradients);
    launch_ranges(executor(), gradients.size(),
                  detail::unscale_body<Policy, std::remove_const_t<Gradient>, Target>{
                      core_->cell(), gradients.data(), target});
  }

  std::shared_ptr<detail::scaler_core<Policy, Exec>> core_;
};

}  // namespace lowprec
