// What a step tells its caller.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lowprec/core/buffer.hpp"
#include "lowprec/train/optimizer/core.hpp"

namespace lowprec {

/// The outcome of a step. On a GPU, only reading it waits, and that throws after a further step.
template <class Exec>
class step_report {
 public:
  explicit step_report(const detail::optimizer_core<Exec>& leader)
      : exec_(leader.exec),
        decision_(leader.latest()),
        joint_tensors_(&leader.joint_tensors),
        step_calls_(&leader.step_calls),
        number_(leader.step_calls) {
    if constexpr (detail::backend<Exec>::is_host_memory) known_ = outcome();
  }

  /// False if the step was skipped. Then no weight or moment has changed.
  bool applied() const { return read().applied(); }

  /// Why it was skipped: the first tensor, in the order of `add`, whose gradient was not finite, or
  /// another cause in words. Empty for an applied step.
  const std::string& culprit() const { return *outcome().culprit; }

  /// The 2-norm of all gradients, unscaled and before clipping. Infinite for a skipped step.
  double grad_norm() const {
    const detail::step_decision found = read();
    if (found.applied()) return found.grad_norm;
    return std::bit_cast<double>(std::uint64_t{0x7ff} << 52U);  // which -ffast-math lets pass
  }

  /// The scale that this step's gradients carried.
  float loss_scale() const { return read().loss_scale; }

  /// True if this step and the one before were skipped, and no lower scale will help: the scaler
  /// has none, nobody updates it, or the cause is not a gradient.
  bool stuck() const { return read().stuck; }

 private:
  struct named_decision {
    detail::step_decision step_decision;
    const std::string* culprit;
  };

  detail::step_decision read() const { return outcome().step_decision; }

  named_decision outcome() const {
    if (known_) return *known_;
    if (*step_calls_ != number_)
      detail::fail("step_report", "a later step has replaced it; read it before the next step");
    const detail::step_decision found = detail::fetch(exec_, decision_);
    return {found, &name_of(found.culprit)};
  }

  const std::string& name_of(std::uint32_t culprit) const {
    static const std::string none;
    if (culprit == detail::no_culprit) return none;
    if (culprit >= detail::bad_lr) return describe(culprit);
    auto tensors = joint_tensors_->begin();
    for (; culprit >= (*tensors)->size(); ++tensors) culprit -= (*tensors)->size();
    return (**tensors)[culprit].name;
  }

  static const std::string& describe(std::uint32_t other_culprit) {
    static const std::string causes[] = {"the learning rate (read_lr_from)", "the loss scale",
                                         "a micro-batch that was not accumulated",
                                         "replicas that differ"};
    return causes[other_culprit - detail::bad_lr];
  }

  Exec exec_;
  const detail::step_decision* decision_;
  const std::vector<const detail::tensor_registry*>*
      joint_tensors_;  // of each optimizer in the step
  const std::uint64_t* step_calls_;
  std::uint64_t number_;
  std::optional<named_decision> known_;
};

}  // namespace lowprec
