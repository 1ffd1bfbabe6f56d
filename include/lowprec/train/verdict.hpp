// The decision that follows from a step's gradients. It is a kernel, so the host need not wait to
// learn whether a step is skipped.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "lowprec/train/gradients.hpp"
#include "lowprec/train/rule_traits.hpp"
#include "lowprec/train/scaler.hpp"

namespace lowprec::detail {

// What the latest step decided.
struct verdict {
  double grad_norm = 0;
  float loss_scale = 1;
  std::uint32_t culprit = no_culprit;
  bool at_floor = false;  // the scaler had no lower scale to offer
  bool stuck = false;
  // Their product unscales and clips. As one float it could be subnormal.
  float factors[2] = {1, 1};

  LOWPREC_HOST_DEVICE bool applied() const { return culprit == no_culprit; }
};

template <class Rule>
struct progress {
  std::int64_t steps = 0;
  std::int64_t skipped_steps = 0;
  verdict latest;
  terms_of<Rule> terms{};
};

struct summary_list {
  const gradient_summary* summaries;
  index_t count;

  template <class Team>
  LOWPREC_LANEWISE gradient_summary total(const Team& team) const {
    gradient_summary share;
    team.each_index(count, [&](index_t i) LOWPREC_INLINE { share = share + summaries[i]; });
    return team.reduce(share, plus{});
  }
};

// What is finite stays so.
LOWPREC_HOST_DEVICE inline std::uint32_t largest_times(const gradient_summary& all, double factor) {
  if (all.culprit != no_culprit) return all.largest_bits;
  const double largest = double{lane::from_bits(all.largest_bits)} * factor;
  return lane::to_bits(largest < double{FLT_MAX} ? static_cast<float>(largest) : FLT_MAX);
}

// Of all optimizers in a step. It is unscaled, and the tensors are numbered through.
struct joint_summary {
  gradient_summary all;
  bool at_floor;
};

// Adds an optimizer's gradients to those of the ones before it.
template <class Scaler>
struct join_kernel {
  summary_list own;
  scaler_settings settings;
  const scaler_cell<Scaler>* scaler;
  std::uint32_t tensors_before;
  bool is_first;
  joint_summary* joint;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    gradient_summary all = own.total(team);
    if (!team.leads()) return;
    all.squares = all.squares / double{scaler->state.scale} / double{scaler->state.scale};
    all.largest_bits = largest_times(all, 1 / double{scaler->state.scale});
    if (all.culprit != no_culprit) all.culprit += tensors_before;
    const bool at_floor = Scaler::is_at_floor(scaler->state, settings);
    *joint = is_first ? joint_summary{all, at_floor}
                      : joint_summary{joint->all + all, joint->at_floor && at_floor};
  }
};

template <class Rule, class Scaler>
struct verdict_kernel {
  summary_list own;
  const joint_summary* joint;  // null in a step alone
  float clip_norm;
  Rule rule;
  scaler_settings settings;
  scaler_cell<Scaler>* scaler;
  bool owns_scaler;
  progress<Rule>* state;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    const gradient_summary all = own.total(team);
    if (!team.leads()) return;
    if (joint != nullptr) {
      gradient_summary of_all = joint->all;
      of_all.largest_bits = largest_times(of_all, scaler->state.scale);
      return decide(of_all, std::sqrt(of_all.squares), joint->at_floor);
    }
    decide(all, std::sqrt(all.squares) / double{scaler->state.scale},
           Scaler::is_at_floor(scaler->state, settings));
  }

  LOWPREC_HOST_DEVICE void decide(const gradient_summary& all, double norm, bool at_floor) const {
    const double scale = scaler->state.scale;
    const double limit = clip_norm;
    const double factor = (limit > 0 && norm > limit ? limit / norm : 1) / scale;
    const double first = factor < 0x1p-100 ? 0x1p-100 : factor;

    const bool finite = all.culprit == no_culprit;
    state->latest = {norm,
                     scaler->state.scale,
                     all.culprit,
                     at_floor,
                     !finite && !state->latest.applied() && at_floor,
                     {static_cast<float>(first), static_cast<float>(factor / first)}};
    if (finite) {
      state->terms = terms_at(rule, ++state->steps);
    } else {
      ++state->skipped_steps;
    }
    scaler->see(lane::from_bits(all.largest_bits));
    if (owns_scaler) scaler->update(settings);
  }
};

}  // namespace lowprec::detail
