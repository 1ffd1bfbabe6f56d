// The update kernel, whatever the rule.
//
// A pass applies a rule: `for_each_change<WritesMoments>(team, item, on_change)` computes each
// weight's change, and calls `on_change(tensor, at, weight, change)`. update_kernel's callback adds
// and rounds it, in `weight_storage::apply_change`. That of diagnostics only measures.
#pragma once

#include <cstdint>

#include "lowprec/train/optimizer/decision.hpp"
#include "lowprec/train/optimizer/groups.hpp"
#include "lowprec/train/storage/sync.hpp"

namespace lowprec::detail {

struct weight_slot {
  void* weights;
  void* extra;
  std::uint64_t stream;        // of its noise
  std::int64_t* missed_steps;  // applied ones, in which it was frozen or had no gradient
};

// All that a kernel knows of one tensor in this step.
template <class Storage, class Gradient, class Rule>
struct updated_tensor {
  Storage storage;
  gradient_source<Gradient> source;
  Rule rule;
  terms_of<Rule> terms;
  float grad_scale[2];
  noise weight_noise;
  // The usual case: the user's own gradient, and one multiplier, which cannot make it overflow.
  bool is_plain = !source.is_sum && grad_scale[0] <= 1 && grad_scale[1] == 1;

  // Unscaled and clipped.
  template <class Cursor>
  LOWPREC_LANEWISE auto gradient(const Cursor& at) const {
    if (is_plain) return at.load(static_cast<const Gradient*>(source.values)) * grad_scale[0];
    return clamp_to_finite<float>(source.load(at) * grad_scale[0] * grad_scale[1]);
  }

  template <class Cursor>
  LOWPREC_LANEWISE void prefetch(const Cursor& at) const {
    source.prefetch(at);
    at.prefetch(storage.weights, prefetched_elements);
    if constexpr (Storage::keeps_extra) at.prefetch(storage.extra, prefetched_elements);
  }
};

// The arguments of one launch, which covers tensors of one type and one group.
template <class Storage, class Gradient, class Rule>
struct update_job {
  static constexpr bool keeps_extra = Storage::keeps_extra;

  const weight_slot* weights;
  gradient_table gradients;
  group_rule<Rule> settings;
  std::uint64_t seed;
  const step_state* state;
  const terms_of<Rule>* shared_terms;

  LOWPREC_HOST_DEVICE bool is_skipped() const { return !state->latest.applied(); }

  // A tensor counts its own steps, as in PyTorch. With the optimizer's count, Adam would take steps
  // of up to six times its rate on a tensor that joined late.
  LOWPREC_HOST_DEVICE updated_tensor<Storage, Gradient, Rule> operator[](index_t tensor) const {
    const weight_slot slot = weights[tensor];
    const Rule rule = settings.current();
    const std::int64_t missed = *slot.missed_steps;
    const stochastic counters{seed, slot.stream, state->steps};
    return {storage_at<Storage>(slot.weights, slot.extra),
            gradients.of<Gradient>(tensor),
            rule,
            missed == 0 && !settings.is_overridden
                ? *shared_terms
                : terms_at(rule, larger(state->steps - missed, 1)),
            {state->latest.grad_scale[0], state->latest.grad_scale[1]},
            noise(counters)};
  }
};

template <class Pass>
struct update_kernel {
  // The moments of a weight without gradients decay into subnormals, which are slow.
  static constexpr bool may_flush_subnormals = true;
  static constexpr int resident_teams = resident_teams_of<Pass>;
  Pass pass;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using lanes = typename Team::lanes;
    if (pass.job.is_skipped()) return;
    pass.template for_each_change<true>(
        team, item,
        [](const auto& tensor, const auto& at, const lanes& weight, const lanes& change)
            LOWPREC_INLINE {
              tensor.storage.apply_change(at, weight, change, tensor.weight_noise);
            });
  }
};

// For tensors that are frozen or have no gradient in an applied step.
struct count_missed_kernel {
  std::int64_t* const* counts;
  index_t size;
  const step_decision* latest;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    if (latest->applied()) team.each_index(size, [&](index_t i) LOWPREC_INLINE { ++*counts[i]; });
  }
};

}  // namespace lowprec::detail
