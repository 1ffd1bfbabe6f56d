// Which of a layer's three products take the policy's arithmetic, and what that costs each of them.
#pragma once

#include <cmath>
#include <concepts>
#include <initializer_list>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/pass_memory.hpp"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/train/diagnostics/product_errors.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::detail {

template <class Matmul>
class layer_arithmetic {
  static constexpr bool is_as_stored = std::same_as<Matmul, as_stored>;

 public:
  /// These products too multiply the layer's own numbers from the next forward on, whatever the
  /// policy's `matmul` is.
  void keep_as_stored(std::initializer_list<nn::product> kept = {nn::product::forward,
                                                                 nn::product::input_gradient,
                                                                 nn::product::weight_gradient}) {
    for (const nn::product each : kept) kept_ |= bit_of(each);
  }

  // For diagnostics, which take a layer as const.
  error_samples& product_errors() const requires(!is_as_stored) { return errors_; }

 protected:
  // What a forward decides, for itself, its recomputation and its backward.
  struct pass_choices {
    unsigned kept = 0;
    bool is_measured = false;
  };

  pass_choices choices_for(phase now) const {
    return {kept_, errors_.are_wanted && now == phase::training};
  }
  void begin_pass(phase now) {
    if (!is_recomputing) pass_ = choices_for(now);
  }

  bool keeps(nn::product which) const { return (pass_.kept & bit_of(which)) != 0; }
  bool measures(nn::product which) const { return pass_.is_measured && errors_.lacks(which); }

  // Each of the two functors takes an output and an epilogue.
  template <class Exec, class Out>
  void multiply(nn::product which, const Exec& exec, const auto& under_policy,
                const auto& unquantized, const Out& output, const auto& epilogue) {
    if constexpr (!is_as_stored && (backend<Exec>::is_host_memory || !product_arithmetic<Matmul>)) {
      if (keeps(which)) {
        errors_.set_kept(which);
        return unquantized(output, epilogue);
      }
      if (measures(which) && output.size() > 0)
        errors_.set(which, relative_error(exec, under_policy, unquantized, output));
    }
    under_policy(output, epilogue);
  }

  pass_choices pass_;

 private:
  static unsigned bit_of(nn::product which) { return 1U << static_cast<unsigned>(which); }

  // Computes the product in both ways, into memory of its own.
  template <class Exec, class Out>
  static double relative_error(const Exec& exec, const auto& under_policy, const auto& unquantized,
                               const Out& like) {
    buffer<float, Exec> memory(0, exec);
    buffer<float, Exec> total(1, exec);
    const auto sums = memory.shaped(like.shape());
    const auto norm = [&] {
      gemm(exec, view(sums.data(), 1, sums.size()), view(sums.data(), sums.size(), 1),
           view(total.data(), 1, 1));
      return std::sqrt(double{fetch(exec, total.data())});
    };
    unquantized(sums, axpby{});
    const double exact = norm();
    under_policy(sums, axpby{.beta = -1});
    return exact > 0 ? norm() / exact : -1;
  }

  unsigned kept_ = 0;
  mutable error_samples errors_;
};

}  // namespace lowprec::detail
