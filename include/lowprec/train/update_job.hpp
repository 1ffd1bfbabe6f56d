// What the second half of a step is given, whatever the rule.
//
// A rule's work ends in a pass, which has `for_each_change<Stores>(team, item, take)`. That calls
// `take(tensor, at, weight, change)` over an item, and updates the rule's state if it `Stores`.
#pragma once

#include <cstdint>

#include "lowprec/train/groups.hpp"
#include "lowprec/train/updates.hpp"
#include "lowprec/train/verdict.hpp"

namespace lowprec::detail {

template <class Kept>
struct weight_slot {
  Kept kept;
  std::uint64_t stream;
  std::int64_t* missed_steps;  // applied ones, in which it was frozen or had no gradient
};

// All that a kernel knows of one tensor in this step.
template <class Kept, class Gradient, class Rule>
struct stepped_tensor {
  Kept kept;
  gradient_source<Gradient> source;
  Rule rule;
  terms_of<Rule> terms;
  float factors[2];
  stochastic counters;
  noise weight_noise;
  // As nearly always: the user's own gradient, and one factor that cannot make it overflow.
  bool is_plain = !source.is_sum && factors[0] <= 1 && factors[1] == 1;

  // Unscaled and clipped.
  template <class Cursor>
  LOWPREC_LANEWISE auto gradient(const Cursor& at) const {
    if (is_plain) return at.load(static_cast<const Gradient*>(source.values)) * factors[0];
    return finite_in<float>(source.load(at) * factors[0] * factors[1]);
  }

  template <class Cursor>
  LOWPREC_LANEWISE void prefetch(const Cursor& at) const {
    source.prefetch(at);
    at.prefetch(kept.weights, prefetched_elements);
    if constexpr (Kept::keeps_extra) at.prefetch(kept.extra, prefetched_elements);
  }

  LOWPREC_HOST_DEVICE noise moment_noise(std::uint64_t moment) const {
    return noise({counters.seed, counters.stream + 1 + moment, counters.step});
  }
};

template <class Kept, class Gradient, class Rule>
struct update_job {
  const weight_slot<Kept>* weights;
  gradient_table<Gradient> gradients;
  group_rule<Rule> settings;
  std::uint64_t seed;
  const progress<Rule>* state;

  LOWPREC_HOST_DEVICE bool is_skipped() const { return !state->latest.applied(); }

  // A tensor counts its own steps, as in PyTorch. With the optimizer's count, Adam would take steps
  // of up to six times its rate on a tensor that joined late.
  LOWPREC_HOST_DEVICE stepped_tensor<Kept, Gradient, Rule> operator[](index_t tensor) const {
    const weight_slot<Kept> slot = weights[tensor];
    const Rule rule = settings.current();
    const std::int64_t missed = *slot.missed_steps;
    const stochastic counters{seed, slot.stream, state->steps};
    return {slot.kept,
            gradients[tensor],
            rule,
            missed == 0 && !settings.is_overridden
                ? state->terms
                : terms_at(rule, larger(state->steps - missed, 1)),
            {state->latest.factors[0], state->latest.factors[1]},
            counters,
            noise(counters)};
  }
};

template <class Pass>
struct update_kernel {
  // The moments of an idle weight decay into them, and stay.
  static constexpr bool may_flush_subnormals = true;
  Pass pass;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using lanes = typename Team::lanes;
    if (pass.job.is_skipped()) return;
    pass.template for_each_change<true>(
        team, item,
        [](const auto& tensor, const typename Team::cursor& at, const lanes& weight,
           const lanes& change)
            LOWPREC_INLINE { tensor.kept.add(at, weight, change, tensor.weight_noise); });
  }
};

// For tensors that sit a step out.
struct count_missed_kernel {
  std::int64_t* const* counts;
  index_t size;
  const verdict* latest;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    if (latest->applied()) team.each_index(size, [&](index_t i) LOWPREC_INLINE { ++*counts[i]; });
  }
};

}  // namespace lowprec::detail
