// Gradient accumulation: the kernels that sum micro-batches in float.
#pragma once

#include <cstdint>

#include "lowprec/train/optimizer/fingerprint.hpp"
#include "lowprec/train/optimizer/gradients.hpp"

namespace lowprec::detail {

enum class accumulate_mode { copy, add, clear };

// A sum of micro-batches is followed by a fingerprint of each chunk of the gradient added last.
LOWPREC_HOST_DEVICE inline std::uint32_t* fingerprints_after(const gradient_slot& sum) {
  return static_cast<std::uint32_t*>(const_cast<void*>(sum.values)) + sum.size;
}

// Copies or adds gradients, times a weight, to arrays that the library owns. Sums are kept
// unscaled, so they outlast a change of the loss scale.
template <class Gradient, class Target>
struct accumulate_kernel {
  gradient_table gradients;
  gradient_table targets;
  const work_item* chunks;
  float weight;
  const float* loss_scale;
  accumulate_mode mode;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using lanes = typename Team::lanes;
    const work_item chunk = chunks[item];
    const gradient_source<Gradient> source = gradients.of<Gradient>(chunk.tensor);
    const gradient_slot slot = targets.slots[chunk.tensor];
    auto* const target = static_cast<Target*>(const_cast<void*>(slot.values));
    const float rescale = (source.is_sum ? *loss_scale : 1) / (targets.are_sums ? *loss_scale : 1);
    fingerprint<Team> added;
    team.each(
        chunk.begin(), chunk.end(source.size), [&](const typename Team::cursor& at) LOWPREC_INLINE {
          if (mode == accumulate_mode::clear) return at.store(target, 0.0F);
          const lanes gradient = source.load(at);
          if (targets.are_sums) added.add(at, gradient);
          at.store(target,
                   lane::mul_add(gradient * rescale, weight,
                                 mode == accumulate_mode::add ? at.load(target) : lanes(0.0F)));
        });
    if (!targets.are_sums) return;
    const std::uint32_t total = added.total(team);
    if (team.leads()) fingerprints_after(slot)[chunk.number] = total;
  }
};

// Looks for a micro-batch that was not accumulated. Gradients that were only cleared are none.
template <class Gradient>
struct unaccumulated_kernel {
  gradient_table gradients;
  const gradient_slot* sums;
  const work_item* chunks;
  float* found;  // raised to one more than the tensor's number

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const work_item chunk = chunks[item];
    const gradient_source<Gradient> source = gradients.of<Gradient>(chunk.tensor);
    fingerprint<Team> now;
    team.each(chunk.begin(), chunk.end(source.size),
              [&](const typename Team::cursor& at)
                  LOWPREC_INLINE { now.add(at, source.load(at)); });
    const std::uint32_t total = now.total(team);
    if (team.leads() && total != 0 && total != fingerprints_after(sums[chunk.tensor])[chunk.number])
      team.raise_to(found, static_cast<float>(chunk.tensor + 1));
  }
};

}  // namespace lowprec::detail
