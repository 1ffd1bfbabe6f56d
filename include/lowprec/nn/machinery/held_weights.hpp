// Keeps a linear layer's weights in int8 from one micro-batch of a step to the next.
#pragma once

#include <optional>
#include <utility>

#include "lowprec/nn/machinery/tied_gradient.hpp"
#include "lowprec/nn/pass_info.hpp"
#include "lowprec/ops/linear/products.hpp"
#include "lowprec/ops/quantize/int8_operand.hpp"
#include "lowprec/train/fp8/quantizer.hpp"

namespace lowprec::detail {

// The two copies take a byte for each weight, so a layer makes them only once it has trained twice
// on the same weights, and never in a stack that recomputes to save memory. They change no bit of
// any result. `Stored` is the type of the weights, and `T` that in which products take them.
template <class Stored, class T, class Exec>
class held_weights {
 public:
  explicit held_weights(const Exec& exec)
      : copies_{{int8_operand<T, Exec>(gemm_side::b, exec)},
                {int8_operand<T, Exec>(gemm_side::b, exec)}} {}

  template <class Parameter>
  void begin_forward(const Parameter& weight, phase now) {
    is_recomputed_ = is_recomputed_ || nn::current_pass().is_recomputation;
    // Only our own optimizers tell when a step ends.
    is_in_use_ = now == phase::training && !is_recomputed_ && weight.record().optimizers > 0 &&
                 backend<Exec>::int8_operands::int8_unit() != nullptr;
    if (!is_in_use_) return;
    const bool is_new_step = std::exchange(stamp_, weight.stamp()).is_stale();
    if (is_new_step) earlier_backwards_ = std::exchange(backwards_, 0);
    is_in_use_ = backwards_ > 0 || earlier_backwards_ > 1;
    // Anyone with a view may have written the weights, which only their fingerprint shows.
    if (is_in_use_ && !is_new_step && is_watching_ && !watch_->sees_change()) return;
    for (copy& each : copies_) each.is_current = false;
    is_watching_ = is_in_use_;
    if (!is_in_use_) return;
    if (!watch_) watch_.emplace(view(weight.values().data(), weight.size()), weight.executor());
    watch_->remember();
  }

  void note_backward() { ++backwards_; }

  // What a product should take in place of `w`, or null.
  template <product Which>
  const int8_operand<T, Exec>* operand_for(const auto& a, const array_view<const T, 2>& w) {
    auto& [operand, is_current] = copies_[Which == product::forward ? 0 : 1];
    const auto b = Which == product::forward ? transposed(w) : w;
    if (!is_in_use_ || !gemm_takes_int8(operand.executor(), a, b)) return nullptr;
    if (!is_current) quantize(operand.executor(), b, operand);
    is_current = true;
    return &operand;
  }

 private:
  struct copy {
    int8_operand<T, Exec> operand;
    bool is_current = false;
  };

  copy copies_[2];  // for the forward, and for the input's gradient
  version_stamp stamp_;
  std::optional<fingerprint_watch<Stored, Exec>> watch_;
  index_t backwards_ = 0;          // in this step
  index_t earlier_backwards_ = 0;  // in the last
  bool is_recomputed_ = false;
  bool is_in_use_ = false;  // by the latest pass
  bool is_watching_ = false;
};

// For every other layer and arithmetic.
struct no_held_weights {
  explicit no_held_weights(const auto& /*exec*/) {}
};

}  // namespace lowprec::detail
