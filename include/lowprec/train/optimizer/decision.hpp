// The decision that follows from a step's gradients. It is a kernel, so the host need not wait to
// learn whether a step is skipped.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "lowprec/train/optimizer/gradients.hpp"
#include "lowprec/train/optimizer/groups.hpp"
#include "lowprec/train/scaling/scaler.hpp"

namespace lowprec::detail {

// What the latest step decided.
struct step_decision {
  double grad_norm = 0;
  float loss_scale = 1;
  std::uint32_t culprit = no_culprit;
  bool at_floor = false;  // the scaler had no lower scale to offer
  bool stuck = false;
  // A gradient times both is unscaled and clipped. As one float their product could be subnormal.
  float grad_scale[2] = {1, 1};

  LOWPREC_HOST_DEVICE bool applied() const { return culprit == no_culprit; }
};

// What earlier kernels found wrong. The decision reads and clears it.
struct step_faults {
  float unaccumulated = 0;  // 1 + a tensor whose gradient changed after `accumulate`
  bool replicas_differ = false;
};

// In the executor's memory.
struct step_state {
  std::int64_t steps = 0;
  std::int64_t skipped_steps = 0;
  step_decision latest;
  step_faults faults;
};

// The largest gradient times a factor, as bits. A finite one stays finite.
LOWPREC_HOST_DEVICE inline std::uint32_t largest_times(const gradient_summary& all, double factor) {
  if (!lane::is_finite(lane::from_bits(all.amax_bits))) return all.amax_bits;
  const double largest = double{lane::from_bits(all.amax_bits)} * factor;
  return lane::to_bits(largest < double{FLT_MAX} ? static_cast<float>(largest) : FLT_MAX);
}

// All that one optimizer's decision depends on.
template <class Scaler>
struct step_inputs {
  const gradient_summary* summaries;
  index_t count;
  bool are_unscaled;  // as sums of micro-batches are
  const float* lr;    // or null
  step_faults* faults;
  scaler_settings settings;
  scaler_device_state<Scaler>* scaler;

  LOWPREC_HOST_DEVICE double gradient_scale() const {
    return are_unscaled ? 1 : double{scaler->state.scale};
  }
  LOWPREC_HOST_DEVICE bool is_at_floor() const {
    return Scaler::is_at_floor(scaler->state, settings);
  }

  template <class Team>
  LOWPREC_LANEWISE gradient_summary total(const Team& team) const {
    gradient_summary share;
    // Several at a time and with no branch, so that a GPU's thread waits for them together.
    constexpr int at_once = has_whole_form<Team> ? 8 : 1;
    const index_t turns = ceil_div(count, at_once);
    team.each_index(turns, [&](index_t turn) LOWPREC_INLINE {
      unroll<at_once>([&](int i) LOWPREC_INLINE {
        const index_t own = turn + i * turns;
        const gradient_summary next = summaries[smaller(own, count - 1)];
        share =
            share + gradient_summary{own < count ? next.squares : 0, next.amax_bits, next.culprit};
      });
    });
    return team.reduce(share, plus{});
  }

  // The host cannot see these on a GPU, so they skip the step.
  LOWPREC_HOST_DEVICE std::uint32_t other_reason() const {
    if (lr != nullptr && (!lane::is_finite(*lr) || *lr < 0)) return bad_lr;
    if (!is_valid_scale(scaler->state.scale)) return bad_scale;
    if (faults->unaccumulated != 0) return unaccumulated_gradient;
    return faults->replicas_differ ? unequal_replicas : no_culprit;
  }
};

// Of all optimizers in a step. It is unscaled, and tensors' numbers continue from one to the next.
struct joint_summary {
  gradient_summary all;
  bool at_floor;
};

// Adds an optimizer's gradients to those of the ones before it.
template <class Scaler>
struct join_kernel {
  step_inputs<Scaler> own;
  std::uint32_t tensors_before;
  bool is_first;
  joint_summary* joint;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    gradient_summary all = own.total(team);
    if (!team.leads()) return;
    all.squares = all.squares / own.gradient_scale() / own.gradient_scale();
    all.amax_bits = largest_times(all, 1 / own.gradient_scale());
    all.culprit = all.culprit != no_culprit ? all.culprit + tensors_before : own.other_reason();
    *joint = is_first ? joint_summary{all, own.is_at_floor()}
                      : joint_summary{joint->all + all, joint->at_floor && own.is_at_floor()};
  }
};

template <class Rule, class Scaler>
struct decision_kernel {
  step_inputs<Scaler> own;
  const joint_summary* joint;  // null in a step alone
  float clip_norm;
  Rule rule;
  bool owns_scaler;
  step_state* state;
  terms_of<Rule>* terms;  // for every tensor with the optimizer's own settings and count of steps

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    gradient_summary all = own.total(team);
    if (!team.leads()) return;
    if (joint != nullptr) return decide(joint->all, 1, joint->at_floor);
    all.culprit = lane::min(all.culprit, own.other_reason());
    decide(all, own.gradient_scale(), own.is_at_floor());
  }

  // `all` is of gradients that are multiplied by `scaled_by`.
  LOWPREC_HOST_DEVICE void decide(const gradient_summary& all, double scaled_by,
                                  bool at_floor) const {
    scaler_device_state<Scaler>& scaler = *own.scaler;
    const float scale = scaler.state.scale;
    const double norm = std::sqrt(all.squares) / scaled_by;
    const double limit = clip_norm;
    const double factor = (limit > 0 && norm > limit ? limit / norm : 1) / own.gradient_scale();
    const double high = factor < 0x1p-100 ? 0x1p-100 : factor;

    scaler.record_amax(lane::from_bits(largest_times(all, double{scale} / scaled_by)));
    const bool applies = all.culprit == no_culprit;
    const bool no_scale_helps = at_floor || all.culprit >= bad_lr || scaler.is_neglected();
    state->latest = {norm,
                     scale,
                     all.culprit,
                     at_floor,
                     !applies && !state->latest.applied() && no_scale_helps,
                     {static_cast<float>(high), static_cast<float>(factor / high)}};
    if (applies) {
      *terms = terms_at(group_rule<Rule>{rule, own.lr}.current(), ++state->steps);
    } else {
      ++state->skipped_steps;
    }
    state->faults = {};
    if (owns_scaler) scaler.update(own.settings);
  }
};

}  // namespace lowprec::detail
