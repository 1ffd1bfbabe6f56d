// What a step tells its caller.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "lowprec/core/buffer.hpp"
#include "lowprec/train/registry.hpp"
#include "lowprec/train/verdict.hpp"

namespace lowprec {

/// The outcome of a step, valid until the next one. Only reading it waits for the executor.
template <class Exec>
class step_report {
 public:
  step_report(const Exec& exec, const detail::verdict* verdict,
              const std::vector<const detail::tensor_registry*>* suspects)
      : exec_(exec), verdict_(verdict), suspects_(suspects) {}

  /// False if a gradient was infinite or NaN. Then no weight or moment has changed.
  bool applied() const { return read().applied(); }

  /// The first tensor, in the order of `add`, whose gradient was not finite; or an empty string.
  const std::string& culprit() const {
    static const std::string none;
    std::uint32_t number = read().culprit;
    for (const detail::tensor_registry* tensors : *suspects_) {
      if (number < tensors->size()) return (*tensors)[number].name;
      number -= tensors->size();
    }
    return none;
  }

  /// The 2-norm of all gradients, unscaled and before clipping. Infinite for a skipped step.
  double grad_norm() const {
    const detail::verdict found = read();
    if (found.applied()) return found.grad_norm;
    return std::bit_cast<double>(std::uint64_t{0x7ff} << 52U);  // which -ffast-math lets pass
  }

  /// The scale that this step's gradients carried.
  float loss_scale() const { return read().loss_scale; }

  /// True if this step and the one before were skipped and the scaler has no lower scale to try.
  /// The cause then lies in the model or the data.
  bool stuck() const { return read().stuck; }

 private:
  detail::verdict read() const { return detail::fetch(exec_, verdict_); }

  Exec exec_;
  const detail::verdict* verdict_;
  const std::vector<const detail::tensor_registry*>* suspects_;  // of each optimizer in the step
};

}  // namespace lowprec
