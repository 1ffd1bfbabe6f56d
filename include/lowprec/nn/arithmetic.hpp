// Which of a layer's three products take the policy's arithmetic, and what that costs each of them.
#pragma once

#include <cmath>
#include <concepts>
#include <initializer_list>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/train/diagnostics/product_errors.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::detail {

template <class P>
class layer_arithmetic {
 public:
  /// These products multiply the layer's own numbers from the next forward on, whatever the
  /// policy's `matmul` is. It replaces any earlier choice.
  void keep_as_stored(std::initializer_list<nn::product> kept = {nn::product::forward,
                                                                 nn::product::input_gradient,
                                                                 nn::product::weight_gradient}) {
    wanted_ = 0;
    for (const nn::product each : kept) wanted_ |= bit_of(each);
  }

  // For diagnostics, which take a layer as const.
  error_samples& product_errors() const requires(!std::same_as<typename P::matmul, as_stored>) {
    return errors_;
  }

 protected:
  void begin_pass() { kept_ = wanted_, is_measured_ = errors_.are_wanted; }
  bool needs_stored_operands(nn::product which) const { return is_kept(which) || is_measured_; }

  // Each of the two functors takes an output and an epilogue.
  template <class Exec, class Out>
  void multiply(nn::product which, const Exec& exec, const auto& under_policy,
                const auto& as_stored, const Out& output, const auto& epilogue) {
    if constexpr (!std::same_as<typename P::matmul, lowprec::as_stored>) {
      if (is_measured_ && errors_.lacks(which) && output.size() > 0)
        errors_.set(which,
                    is_kept(which) ? 0 : relative_error(exec, under_policy, as_stored, output));
      if (is_kept(which)) return as_stored(output, epilogue);
    }
    under_policy(output, epilogue);
  }

 private:
  static unsigned bit_of(nn::product which) { return 1U << static_cast<unsigned>(which); }
  bool is_kept(nn::product which) const { return (kept_ & bit_of(which)) != 0; }

  // Computes the product in both ways, into memory of its own.
  template <class Exec, class Out>
  static double relative_error(const Exec& exec, const auto& under_policy, const auto& as_stored,
                               const Out& like) {
    buffer<float, Exec> memory(0, exec);
    buffer<float, Exec> total(1, exec);
    const auto sums = memory.shaped(like.shape());
    const auto norm = [&] {
      gemm(exec, view(sums.data(), 1, sums.size()), view(sums.data(), sums.size(), 1),
           view(total.data(), 1, 1));
      return std::sqrt(double{fetch(exec, total.data())});
    };
    as_stored(sums, axpby{});
    const double exact = norm();
    under_policy(sums, axpby{.beta = -1});
    return exact > 0 ? norm() / exact : -1;
  }

  unsigned wanted_ = 0;
  unsigned kept_ = 0;
  bool is_measured_ = false;
  mutable error_samples errors_;
};

}  // namespace lowprec::detail
